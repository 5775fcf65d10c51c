"""The whole training step against NLLB-MoE, einsum dispatch and a dense model. Takes --json."""

import statistics
from collections.abc import Callable

import jax
import torch

import timing
from gshard_moe.models import VocabSizes
from gshard_moe.sharding.cpu import float32_options
from gshard_moe.training.cost import step_flops
from nllb import DEVICE, finish, peer_step
from shapes import OurStep, shape

RATIOS = {
    "small_vs_peer": ("small peer", "small"),
    "small_vs_repaired_peer": ("small repaired peer", "small"),
    "medium_vs_peer": ("medium peer", "medium"),
    "medium_vs_repaired_peer": ("medium repaired peer", "medium"),
    "small_e64_vs_peer": ("e64 peer", "e64"),
    "small_e64_vs_repaired_peer": ("e64 repaired peer", "e64"),
    "index_vs_einsum": ("einsum", "small"),
    "e8_over_dense": ("small", "dense"),
    "e64_over_dense": ("e64", "dense"),
    "dropless_over_capacity": ("dropless", "small"),
}


def matmuls(size: int) -> dict[str, Callable[[], object]]:
    """One large product by every means at hand."""
    a, b = jax.numpy.ones((size, size)), torch.ones(size, size, device=DEVICE)
    out = torch.empty_like(b)
    plain, tuned = (jax.jit(lambda a: a @ a).lower(a).compile(o) for o in (None, float32_options()))
    return {
        "matmul": lambda: plain(a).block_until_ready(),
        "matmul, tuned": lambda: tuned(a).block_until_ready(),
        "matmul, torch": lambda: (torch.mm(b, b, out=out), finish()),
    }


def main() -> None:
    small, e64, medium = shape("small"), shape("small", "model.num_experts=64"), shape("medium")
    size = 3072 if DEVICE == "cpu" else 16384

    def with_peers(name: str, config: object) -> dict[str, Callable[[], None]]:
        return {
            name: OurStep(config),
            f"{name} peer": peer_step(config, False),
            f"{name} repaired peer": peer_step(config, True),
        }

    contenders = with_peers("small", small) | {
        "dense": OurStep(shape("small", "model.num_experts=1", "model.expert_hidden=1024")),
        "einsum": OurStep(shape("small", "model.routing.dispatch=einsum")),
        "dropless": OurStep(shape("small", "model.routing.capacity_factor=null")),
    }
    seconds = timing.alternate(contenders | with_peers("e64", e64), 5)
    seconds |= timing.alternate(with_peers("medium", medium) | matmuls(size), 3)

    ratios = {name: timing.ratio(seconds, *pair) for name, pair in RATIOS.items()}
    rate = 2 * size**3 / min(statistics.median(v) for k, v in seconds.items() if "matmul" in k)
    useful = step_flops(medium, VocabSizes(medium.data.vocab.size))
    for name in "medium", "medium peer", "medium repaired peer":
        ratios[f"{name} utilisation".replace(" ", "_")] = (
            useful / statistics.median(seconds[name]) / rate
        )
    timing.report(seconds, ratios, matmul_gflops=rate / 1e9)


if __name__ == "__main__":
    main()
