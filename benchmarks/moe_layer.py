"""The MoE layer alone, forward and backward, against its peers. Takes --json."""

import os
from collections.abc import Callable

import jax
import numpy as np
import torch
from fairscale.nn.moe import MOELayer, Top2Gate
from flax import nnx
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import timing
from gshard_moe.config import ModelConfig
from gshard_moe.layers import MoE
from gshard_moe.layers.noise import hash_key
from gshard_moe.sharding.cpu import float32_options
from nllb import DEVICE, finish, nllb
from shapes import shape


def ours(model: ModelConfig, x: np.ndarray, **routing: object) -> Callable[[], object]:
    rngs, config = nnx.Rngs(hash_key(0)), model.routing.updated(**routing)
    graph, state = nnx.split(
        MoE(model.width, model.hidden, model.num_experts, routing=config, rngs=rngs)
    )

    def loss(state: nnx.State, x: jax.Array, key: jax.Array) -> jax.Array:
        y, stats = nnx.merge(graph, state)(x, train=True, key=key)
        return (y * y).sum() + stats.balance_loss

    inputs = state, jax.device_put(x), hash_key(1)
    run = jax.jit(jax.grad(loss, (0, 1))).lower(*inputs).compile(float32_options())
    return lambda: jax.block_until_ready(run(*inputs))


def backward(layer: torch.nn.Module, x: np.ndarray) -> Callable[[], None]:
    layer, inputs = layer.to(DEVICE), torch.tensor(x, device=DEVICE, requires_grad=True)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.05)

    def run() -> None:
        layer.zero_grad()
        layer(inputs).square().sum().backward()
        finish()

    return run


def mixtral(model: ModelConfig, implementation: str) -> torch.nn.Module:
    """Its experts are gated, so two thirds of the hidden width make equal FLOPs."""
    config = MixtralConfig(
        hidden_size=model.width,
        intermediate_size=model.hidden * 2 // 3 // 16 * 16,
        num_local_experts=model.num_experts,
        hidden_act="relu",
        experts_implementation=implementation,
    )
    return MixtralSparseMoeBlock(config)


def fairscale(model: ModelConfig) -> torch.nn.Module:
    M, H, nn = model.width, model.hidden, torch.nn
    experts = [
        nn.Sequential(nn.Linear(M, H, bias=False), nn.ReLU(), nn.Linear(H, M, bias=False))
        for _ in range(model.num_experts)
    ]
    return MOELayer(Top2Gate(M, model.num_experts), nn.ModuleList(experts))


def main() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    seconds, ratios = {}, {}
    for size, experts in ("small", 8), ("small", 64), ("medium", 8), ("medium", 64):
        model = shape(size, f"model.num_experts={experts}").model
        x = np.random.default_rng(0).normal(size=(64, 32, model.width)).astype(np.float32)
        peers = {
            "Transformers grouped_mm": backward(mixtral(model, "grouped_mm"), x),
            "NLLB repaired": backward(
                nllb(shape(size, f"model.num_experts={experts}"), True).model.encoder.layers[1].ffn,
                x,
            ),
            "fairscale": backward(fairscale(model), x),
        }
        own = {
            "ours": ours(model, x),
            "ours, dropless": ours(model, x, capacity_factor=None),
        }
        found = timing.alternate(own | peers, 7 if size == "small" else 3)
        label = f"{size}_e{experts}"
        seconds |= {f"{label} {name}": values for name, values in found.items()}
        ratios[f"{label}_vs_fastest_peer"] = min(
            timing.ratio(found, name, "ours") for name in peers
        )
    timing.report(seconds, ratios)


if __name__ == "__main__":
    main()
