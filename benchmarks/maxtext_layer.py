"""MaxText's MoE layer, forward and backward. A ratio is its time over ours.

MaxText needs Python 3.12 or later, and is best kept in an environment of its own. It declares its
dependencies only in extras for accelerators, so these commands name those that its layer imports:

    python3.12 -m venv ../maxtext
    ../maxtext/bin/pip install -e . maxtext==0.2.7 aqtp chex drjax jaxtyping ml-collections \\
        omegaconf pathwaysutils psutil qwix tiktoken tokamax transformers
    ../maxtext/bin/python benchmarks/maxtext_layer.py
"""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import timing
from gshard_moe.config import Config
from ours import our_layer
from shapes import random_activations, shape

os.environ["DECOUPLE_GCLOUD"] = "TRUE"  # MaxText then replaces its cloud clients with stubs
with contextlib.redirect_stdout(sys.stderr):  # it prints a line for each stub
    from maxtext.configs import pyconfig
    from maxtext.layers.initializers import nd_dense_init
    from maxtext.layers.moe import RoutedMoE
    from maxtext.utils.maxtext_utils import get_mesh_from_config

ROUNDS = {"small": 15, "medium": 5}
CASES = {f"{size}_e{experts}": (size, experts) for size in ROUNDS for experts in (8, 64)}

CAPACITY = {"sparse_matmul": False, "capacity_factor": 1.0}
# A group size and settings. It dispatches by einsum, which costs less in small groups. They drop
# more tokens, but leave the experts' FLOPs as they are.
FORMS = {
    "groups_of_32": (32, CAPACITY),
    "groups_of_64": (64, CAPACITY),
    "groups_of_64_fused": (64, CAPACITY | {"prefuse_moe_weights": True}),
    "groups_of_2048": (2048, CAPACITY),  # as ours
    "ragged": (64, {"sparse_matmul": True, "moe_use_direct_token_gather": True}),
}


def maxtext_settings(config: Config, **form: Any) -> pyconfig.HyperParameters:
    model = config.model
    # Its experts are gated, so two thirds of the hidden width make equal FLOPs. That is rounded
    # down to whole tiles.
    tile = model.hidden // 32
    hidden = model.hidden * 2 // 3 // tile * tile
    return pyconfig.initialize(
        ["", str(Path(pyconfig.__file__).with_name("base.yml"))],
        run_name="layer",
        base_output_directory="unused",
        hardware="cpu",
        skip_jax_distributed_system=True,
        enable_checkpointing=False,
        log_config=False,
        decoder_block="mixtral",
        dtype=model.dtype,
        base_emb_dim=model.width,
        base_mlp_dim=hidden,
        base_moe_mlp_dim=hidden,
        mlp_activations=["relu", "linear"],
        num_experts=model.num_experts,
        num_experts_per_tok=model.routing.top_k,
        megablox=False,  # a TPU kernel
        **form,
    )


def maxtext_layer(config: Config, group_size: int, **form: Any) -> timing.Run:
    """The gradients for its weights and its input. It is spared the router's losses."""
    settings = maxtext_settings(config, **form)
    layer = RoutedMoE(
        settings,
        settings.num_experts,
        settings.num_experts_per_tok,
        get_mesh_from_config(settings),
        kernel_init=nd_dense_init(1.0, "fan_in", "truncated_normal"),
        kernel_axes=("embed", None),
        rngs=nnx.Rngs(0),
        intermediate_dim=settings.moe_mlp_dim,
        dtype=settings.dtype,
    )
    graph, weights, rest = nnx.split(layer, nnx.Param, ...)

    def loss(weights: nnx.State, x_GSM: jax.Array) -> jax.Array:
        y_GSM, *_ = nnx.merge(graph, weights, rest, copy=True)(x_GSM)
        return (y_GSM * y_GSM).sum()

    x_BLM = jnp.asarray(random_activations(config), settings.dtype)
    x_GSM = x_BLM.reshape(-1, group_size, config.model.width)  # it routes each row by itself
    run = jax.jit(jax.grad(loss, (0, 1))).lower(weights, x_GSM).compile()
    return lambda: jax.block_until_ready(run(weights, x_GSM))


def compare(case: str, pairs: timing.Pairs) -> dict[str, float]:
    """The peer is the fastest of its forms."""
    size, experts = CASES[case]
    config = shape(size, f"model.num_experts={experts}")
    layer = our_layer(config)

    def against(name: str, other: timing.Run) -> float:
        return pairs.ratio({f"{case} {name}": other, f"{case} ours": layer}, ROUNDS[size])

    ratios = {}
    for name, (group_size, form) in FORMS.items():
        # On a CPU, `ragged_dot` gives every token to every expert. With 64, that takes gigabytes.
        if name == "ragged" and experts == 64:
            continue
        ratios[f"{case}_vs_{name}"] = against(name, maxtext_layer(config, group_size, **form))
    return {f"{case}_vs_maxtext": min(ratios.values()), **ratios}


def main() -> None:
    flags = timing.command_line(__doc__.splitlines()[0], CASES).parse_args()
    pairs, ratios = timing.Pairs(), {}
    for case in flags.keys:
        ratios |= compare(case, pairs)
    timing.report(pairs.seconds, ratios, peak_gigabytes=timing.peak_gigabytes())


if __name__ == "__main__":
    main()
