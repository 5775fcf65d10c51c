"""muP (Yang et al. 2022): rates that were tuned at one width serve the others.

Its factor on the logits is folded into the last norm's scale, so the model itself is unchanged.
The rules assume that the hidden widths and the number of heads grow with the width.
"""

from typing import Any

import jax

from gshard_moe.config import ModelConfig, OptimizerConfig
from gshard_moe.layers.weights import summed_axis
from gshard_moe.sharding.placement import dotted

_LAST_NORM = "decoder.norm.scale"

# A weight's rate is divided by the growth in width to this power. Muon's update already grows as
# the root of the width, and Adafactor's shrinks with the weight that it changes.
_POWERS = {
    "adamw": {"matrix": 1, "router": 1, "table": 0.5, "last_norm": 0.5},
    "muon": {"matrix": 0.5, "router": 1, "table": 0.5, "last_norm": 0.5},
    "adafactor": {"matrix": 0.5, "router": 0.5},
}


def rate_factors(model: ModelConfig, optimizer: OptimizerConfig, weights: Any) -> Any:
    """What multiplies each weight's learning rate."""
    growth, powers = _growth(model, optimizer), _POWERS[optimizer.name]
    if model.scale_embeddings and model.switches.scaled == "output":  # T5's tables do not shrink
        powers = powers | {"table": 0}
    return jax.tree.map_with_path(lambda path, _: growth ** -powers.get(_role(path), 0), weights)


def with_scaled_logits(model: ModelConfig, optimizer: OptimizerConfig, weights: Any) -> Any:
    """New weights, with the scale that the last norm starts at."""
    factor = _growth(model, optimizer) ** -0.5
    return jax.tree.map_with_path(
        lambda path, w: w * factor if _role(path) == "last_norm" else w, weights
    )


def _growth(model: ModelConfig, optimizer: OptimizerConfig) -> float:
    return model.width / (optimizer.base_width or model.width)


def _role(path: Any) -> str:
    name = dotted(path)
    if name.endswith("feed_forward.wg"):
        return "router"
    if name == _LAST_NORM:
        return "last_norm"
    return {-2: "matrix", -1: "table", None: "other"}[summed_axis(path)]
