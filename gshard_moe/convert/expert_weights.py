"""The weights of a stack's MoE layers for another number of experts.

Each function gets the new layers with random weights, and the old ones. L counts the layers.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

Layer = dict[str, Any]

_EXPERT_AXIS = {"wg": 2, "bias": 1, "wi": 1, "wv": 1, "wo": 1, "bi": 1, "bo": 1}
_HIDDEN_AXIS = {"wi": 2, "wv": 2, "bi": 1, "wo": 1}  # of a dense layer
_SPREAD = 4.0  # of the router's scores among copies, over that among the old experts
_NEARLY_EVEN = 1e-4  # times a new router: enough to spread the tokens


def from_dense(fresh: Layer, old: Layer) -> Layer:
    """Equal experts under weights that sum to 1 give the same output, whatever the router does."""
    layer = fresh | {k: jnp.broadcast_to(w[:, None], fresh[k].shape) for k, w in old.items()}
    if "shared" in fresh:
        layer["shared"] = fresh["shared"] | {"wo": jnp.zeros_like(fresh["shared"]["wo"])}
    return layer


def from_dense_with_even_router(total: float, fresh: Layer, old: Layer) -> Layer:
    """For weights that are not normalised. Their sum starts at `total`, which the experts undo."""
    layer = from_dense(fresh, old)
    scaled = {key: layer[key] / total for key in ("wo", "bo") if key in layer}
    return layer | scaled | {"wg": _NEARLY_EVEN * layer["wg"]}


def multiplied(fresh: Layer, old: Layer) -> Layer:
    """Several whole sets of the old experts. A random score for each set joins the router.

    So a token picks one set, and in it the experts that it had. With equal scores, or noise for
    each expert, its choices would be copies of its first one.
    """
    E, sets = old["wg"].shape[-1], fresh["wg"].shape[-1] // old["wg"].shape[-1]
    layer = old | {
        k: jnp.concatenate([old[k]] * sets, axis) for k, axis in _EXPERT_AXIS.items() if k in old
    }
    set_LMN = fresh["wg"][..., :sets]
    scale_L11 = _SPREAD * _spread(old["wg"]) / _spread(set_LMN)
    return layer | {"wg": layer["wg"] + jnp.repeat(scale_L11 * set_LMN, E, axis=-1)}


def pruned(kept_LK: np.ndarray, fresh: Layer, old: Layer) -> Layer:
    def kept(w: Any, axis: int) -> Any:
        shape = [size if i in (0, axis) else 1 for i, size in enumerate(w.shape)]
        shape[axis] = -1
        return jnp.take_along_axis(w, kept_LK.reshape(shape), axis)

    return old | {k: kept(old[k], axis) for k, axis in _EXPERT_AXIS.items() if k in old}


def merged(expert_LK: np.ndarray, weight_LK: np.ndarray, old: Layer) -> Layer:
    """One dense layer that gives the weighted sum of these experts, and of any shared ones."""
    chosen = pruned(expert_LK, {}, old)
    chosen["wo"] = chosen["wo"] * weight_LK[..., None, None]
    layer = {}
    for name, axis in _HIDDEN_AXIS.items():
        if name in old:
            parts = list(jnp.unstack(chosen[name], axis=1))
            if shared := old.get("shared"):  # which has no biases
                parts.append(shared.get(name, jnp.zeros_like(shared["wi"][:, 0])))
            layer[name] = jnp.concatenate(parts, axis)
    if "bo" in old:
        layer["bo"] = (chosen["bo"] * weight_LK[..., None]).sum(1)
    return layer


def widened(fresh: Layer, old: Layer) -> Layer:
    """A wider dense layer with the same output, as its new units have no weight in it yet."""
    if fresh["wo"].shape == old["wo"].shape:
        return old
    layer = fresh | {"wo": jnp.zeros_like(fresh["wo"])}
    return {k: w.at[tuple(map(slice, old[k].shape))].set(old[k]) for k, w in layer.items()}


def _spread(w_LME: Any) -> Any:
    return jnp.sqrt(w_LME.var(-1, ddof=1, keepdims=True).mean(1, keepdims=True))
