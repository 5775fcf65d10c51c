"""From sentence pairs to batches: the token cache, packing and mixing."""
