"""Sizing a run for hardware that need not be present."""
