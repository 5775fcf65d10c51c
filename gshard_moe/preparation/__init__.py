"""From text to shards of rows, on any number of machines: `prepare`, `check` and `clean`."""
