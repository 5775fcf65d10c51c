"""Sharded mixture-of-experts translation models in JAX."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gshard_moe.decoding import Generator, Translator

__all__ = ["Generator", "Translator"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` is quick and flags can configure JAX before it starts.
    if name in __all__:
        from gshard_moe import decoding

        return getattr(decoding, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
