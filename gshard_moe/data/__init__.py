"""From corpora to batches: sources become line-aligned files, and those become packed rows."""
