"""The translation server: LibreTranslate's API and a page, over one shared engine."""
