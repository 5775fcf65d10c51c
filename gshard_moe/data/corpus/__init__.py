"""From a config's sources to sentence pairs by direction."""
