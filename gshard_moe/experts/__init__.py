"""Comparing and changing the number of experts, and exporting weights."""
