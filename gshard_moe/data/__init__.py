"""From corpora to batches: sources become aligned text, and that becomes shards of packed rows."""
