"""From sentence pairs to batches: tokenising, judging and packing."""
