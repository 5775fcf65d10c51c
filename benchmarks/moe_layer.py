"""The MoE layer alone, forward and backward. A ratio is another layer's time over ours."""

import timing
from ours import our_layer
from peers import LAYERS, PeerLayer
from shapes import DROPLESS, shape

ROUNDS = {"small": 15, "medium": 5}
CASES = {f"{size}_e{experts}": (size, experts) for size in ROUNDS for experts in (8, 64)}


def compare(case: str, pairs: timing.Pairs) -> dict[str, float]:
    """A peer is the faster of its two forms."""
    size, experts = CASES[case]
    overrides = [f"model.num_experts={experts}"]
    config = shape(size, *overrides)
    layer = our_layer(config)

    def against(name: str, other: timing.Run) -> float:
        return pairs.ratio({f"{case} {name}": other, f"{case} ours": layer}, ROUNDS[size])

    ratios = {}
    for name in LAYERS:
        eager = against(f"{name}, eager", PeerLayer(name, config, compiled=False))
        compiled = against(f"{name}, compiled", PeerLayer(name, config, compiled=True))
        ratios[f"{case}_vs_{name}"] = min(eager, compiled)
    dropless = shape(size, *overrides, DROPLESS)
    ratios[f"{case}_dropless_over_capacity"] = against("ours, dropless", our_layer(dropless))
    return ratios


def main() -> None:
    flags = timing.command_line(__doc__, CASES).parse_args()
    pairs, ratios = timing.Pairs(), {}
    for case in flags.keys:
        ratios |= compare(case, pairs)
    timing.report(pairs.seconds, ratios, peak_gigabytes=timing.peak_gigabytes())


if __name__ == "__main__":
    main()
