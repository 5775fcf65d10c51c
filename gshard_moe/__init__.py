"""Sharded mixture-of-experts translation models in JAX."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gshard_moe.decoding import Translator

__all__ = ["Translator"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` is quick and flags can configure JAX before it starts.
    if name == "Translator":
        from gshard_moe.decoding import Translator

        return Translator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
