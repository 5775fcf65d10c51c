"""From a user's line to what a model can read, and from its output back to a line."""
