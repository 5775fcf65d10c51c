"""Metrics of translations: the built-in ones, and those that users register."""
