"""New run folders from trained ones: resizing and exporting."""
