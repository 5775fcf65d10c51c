"""The languages of a batch's tokens, which it holds if the model's router uses them."""

from collections.abc import Mapping

import jax

from gshard_moe.routing import Languages


def languages_of(batch: Mapping[str, jax.Array]) -> Languages | None:
    if "target_language" not in batch:
        return None
    return Languages(batch["source_language"], batch["target_language"])
