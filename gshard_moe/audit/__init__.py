"""What is in a corpus, and what looks wrong with it."""
