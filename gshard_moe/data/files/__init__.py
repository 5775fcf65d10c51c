"""From a path, a pattern or a URL to lines of text."""
