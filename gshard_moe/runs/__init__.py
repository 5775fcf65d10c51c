"""A run folder: its record, checkpoints and metrics, and the config and the model that it gives."""
