"""Paths, buckets, whole-or-nothing writes, locks and the cache. It imports no JAX."""
