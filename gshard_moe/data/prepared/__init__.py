"""A corpus as shards of packed rows: their format, their manifest, and the stream of batches."""
