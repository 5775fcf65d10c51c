"""Chips, processor features and compiler options."""
