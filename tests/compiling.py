"""Most programs in tests run only once or twice, so it pays to compile them quickly."""

import importlib.metadata
import os

QUICK = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
}
# XLA's older code generator takes half the time. A later XLA would abort on the flag.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    QUICK["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"


def as_for_users():
    """The environment for a process that compiles with the defaults."""
    return {name: value for name, value in os.environ.items() if name not in QUICK}
