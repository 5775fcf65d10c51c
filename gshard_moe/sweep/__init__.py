"""Comparing expert counts with a dense model of equal FLOPs."""
