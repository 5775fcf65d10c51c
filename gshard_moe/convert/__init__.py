"""Models from other models: importing, resizing and exporting."""
