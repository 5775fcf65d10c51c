"""Moving tokens to their experts and back. Each method has a module."""
