"""Layouts: rules from logical axes to mesh axes. docs/sharding.md explains each."""

from typing import NamedTuple

Rules = dict[str, tuple[str, ...]]

MESH_AXES = ("data", "stage", "sequence", "expert", "model")


class Layout(NamedTuple):
    rules: Rules
    spreads: tuple[str, ...]  # the axes that take devices by default; `data` takes the rest


# Every layout has these, and so nests with expert parallelism.
_BASE: Rules = {
    # Outside the experts, the `expert` axis is one more data axis.
    "batch": ("data", "expert"),
    "group": ("data", "expert"),
    # Inside them it holds the experts, and groups keep only the `data` axis.
    "expert": ("expert",),
    "expert_group": ("data",),
    **dict.fromkeys(("length", "embed", "heads", "mlp", "vocab"), ()),
    **dict.fromkeys(("weight_embed", "expert_embed", "layer"), ()),
}
_TENSORS: Rules = dict.fromkeys(("heads", "mlp", "vocab"), ("model",))
_WEIGHTS: Rules = {"weight_embed": ("data", "expert"), "expert_embed": ("data",)}
_SEQUENCES: Rules = {
    "length": ("sequence",),
    "group": ("data", "sequence", "expert"),
    "expert_group": ("data", "sequence"),
}

LAYOUTS = {
    "gshard": Layout(_BASE | _TENSORS, ("expert",)),
    "data_parallel": Layout(_BASE, ()),
    "fsdp": Layout(_BASE | _TENSORS | _WEIGHTS, ()),
    "mesh_tf": Layout(_BASE | _TENSORS, ("model",)),
    "gspmd_2d": Layout(_BASE | _TENSORS | _WEIGHTS | {"embed": ("model",)}, ("model", "expert")),
    "sequence": Layout(_BASE | _TENSORS | _SEQUENCES, ("sequence",)),
    "pipeline": Layout(_BASE | _TENSORS | {"layer": ("stage",)}, ("stage",)),
}

# The model's tensors, for checking rules before anything is built. In a pipeline, activations
# have a `layer` axis too.
_STACK = {
    "the residual stream": ("layer", "batch", "length", "embed"),
    "attention's queries": ("layer", "batch", "heads", "length"),
    "a feed-forward layer's activations": ("layer", "batch", "length", "mlp"),
    "attention's weights": ("layer", "weight_embed", "heads"),
    "a feed-forward layer's weights": ("layer", "weight_embed", "mlp"),
    "the routed tokens": ("layer", "group", "embed"),
    "a shared expert's activations": ("layer", "group", "mlp"),
    "the experts' inputs": ("layer", "expert", "expert_group", "embed"),
    "the experts' activations": ("layer", "expert", "expert_group", "mlp"),
    "the experts' weights": ("layer", "expert", "expert_embed", "mlp"),
}
TENSORS = {
    "encoder": _STACK,
    "decoder": _STACK,
    "embeddings": {
        "the embedding table": ("vocab", "weight_embed"),
        "the embedded tokens": ("batch", "length", "embed"),
        "the logits": ("batch", "length", "vocab"),
        "the logits of the loss": ("group", "vocab"),
    },
}


def conflict(axes: tuple[str, ...], rules: Rules) -> str | None:
    """Why a tensor with these logical axes cannot follow `rules`, if it cannot."""
    owners: dict[str, str] = {}
    for name in axes:
        for axis in rules[name]:
            if axis in owners:
                return f"both '{owners[axis]}' and '{name}' are split over the mesh axis '{axis}'"
            owners[axis] = name
    return None
