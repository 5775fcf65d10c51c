"""The whole training step, against NLLB-MoE, a dense model and the best large product."""

import functools
import statistics
from collections.abc import Callable

import peers
import timing
from gshard_moe.config import Config, load_config
from gshard_moe.experiments.arms import dense_baseline
from gshard_moe.kernels.choice import fastest_dtype
from gshard_moe.models.sizes import step_flops
from ours import OurStep, products
from shapes import DROPLESS, shape, vocab_sizes

ROUNDS = {"small": 15, "medium": 5}
PRODUCT_SIZE = 3072 if peers.DEVICE == "cpu" else 16384
WIDTH_64 = (
    "model={width: 64, hidden: 256, heads: 4, num_experts: 32, expert_hidden: 128}",
    "data={row_length: 64, vocab: {size: 32000, target_size: 4000}}",
)


def versus_peer(name: str, config: Config, rounds: int, pairs: timing.Pairs) -> float:
    """The peer is the faster of its two forms."""
    step = OurStep(config)

    def against(form: str) -> float:
        peer = peers.PeerStep(config, compiled=form == "compiled")
        return pairs.ratio({f"{name} peer, {form}": peer, name: step}, rounds)

    return min(against("eager"), against("compiled"))


def over_dense(name: str, config: Config, pairs: timing.Pairs) -> float:
    sparse, dense = OurStep(config), OurStep(dense_baseline(config))
    calls = config.train.optimizer.expert_every  # of which one moves the experts
    ratio = pairs.ratio({name: sparse, f"{name} dense": dense}, 2 * ROUNDS["small"], calls)
    # Dropped choices cost nothing, so many of them would flatter the ratio.
    pairs.notes[f"{name}_dropped_fraction"] = float(sparse.metrics["dropped_fraction"])
    return ratio


def dropless_over_capacity(pairs: timing.Pairs) -> float:
    steps = {"dropless": OurStep(shape("small", DROPLESS)), "capacity": OurStep(shape("small"))}
    return pairs.ratio(steps, 2 * ROUNDS["small"])


def utilisation(pairs: timing.Pairs) -> float:
    """The medium step's useful FLOP/s over those of the fastest large product."""
    config = shape("medium")
    means = products(PRODUCT_SIZE, "float32") | {"PyTorch": peers.product(PRODUCT_SIZE, "float32")}
    large = {f"product, {name}": run for name, run in means.items()}
    step = "medium, beside products"
    ours = OurStep(config)
    seconds = timing.alternate({step: ours, **large}, 2 * ROUNDS["medium"])
    pairs.seconds |= seconds
    fastest = min(large, key=lambda name: statistics.median(seconds[name]))
    work = served_flops(config, float(ours.metrics["dropped_fraction"])) / (2 * PRODUCT_SIZE**3)
    return work * timing.ratio(seconds, fastest, step)


def served_flops(config: Config, dropped_fraction: float) -> float:
    """Useful FLOPs, less those of the choices that found no slot."""
    wider = config.model.updated(expert_hidden=2 * config.model.expert_width)
    total = step_flops(config, vocab_sizes(config))
    of_experts = step_flops(config.updated(model=wider), vocab_sizes(config)) - total
    return total - dropped_fraction * of_experts


def measurements() -> dict[str, Callable[[timing.Pairs], float]]:
    dtypes = {"": "float32"}
    if fastest_dtype() == "bfloat16":
        dtypes["_bf16"] = "bfloat16"
    found = {}
    for suffix, dtype in dtypes.items():
        for size, rounds in ROUNDS.items():
            name, config = size + suffix, shape(size, f"model.dtype={dtype}")
            found[f"{name}_vs_peer"] = functools.partial(versus_peer, name, config, rounds)
    fastest = f"model.dtype={fastest_dtype()}"
    sparse = {
        "e64": shape("small", fastest, "model.num_experts=64"),
        "fine_grained": shape("fine_grained", fastest),
        "tatoeba": load_config("tatoeba", [fastest]),
        "width_64": load_config("tatoeba", [fastest, *WIDTH_64]),
    }
    for name, config in sparse.items():
        found[f"{name}_over_dense"] = functools.partial(over_dense, name, config)
    return found | {
        "dropless_over_capacity": dropless_over_capacity,
        "medium_utilisation": utilisation,
    }


def main() -> None:
    measures = measurements()
    flags = timing.command_line(__doc__, measures).parse_args()
    pairs = timing.Pairs()
    ratios = {key: measures[key](pairs) for key in flags.keys}
    notes = pairs.notes | {"peak_gigabytes": timing.peak_gigabytes()}
    if large := [statistics.median(v) for k, v in pairs.seconds.items() if k.startswith("product")]:
        notes["product_gflops"] = 2 * PRODUCT_SIZE**3 / min(large) / 1e9
    timing.report(pairs.seconds, ratios, **notes)


if __name__ == "__main__":
    main()
