"""Step time and memory against experts, group size and tokens. Draws docs/scaling.svg."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

import timing
from ours import OurStep
from shapes import shape

SWEEPS = {
    "experts": {n: (f"model.num_experts={n}",) for n in (4, 16, 64, 256)},
    "group size, with 4,096 tokens": {
        n: (f"model.routing.group_size={n}", "data.batch_rows=64") for n in (256, 1024, 4096)
    },
    "tokens a side": {n * 64: (f"data.batch_rows={n}",) for n in (32, 320)},
}
DENSE = {1: ("model.num_experts=1", "model.expert_hidden=1024")}


def main() -> None:
    figure = Figure((10, 5), layout="constrained")
    columns = figure.subplots(2, 3, sharex="col").T
    seconds, memory = {}, {}
    for (title, points), axes in zip(SWEEPS.items(), columns, strict=True):
        points = DENSE | points if title == "experts" else points
        steps = {f"{title}: {n}": OurStep(shape("small", *own)) for n, own in points.items()}
        seconds |= timing.alternate(steps, 3)
        for name, step in steps.items():
            used = step.update.memory_analysis()
            memory[name] = round((used.argument_size_in_bytes + used.temp_size_in_bytes) / 2**20)
        curves = (
            [statistics.median(seconds[name]) for name in steps],
            [memory[name] for name in steps],
        )
        for axis, curve, unit in zip(axes, curves, ("seconds a step", "MiB"), strict=True):
            axis.semilogx(list(points), curve, "o-")
            axis.set(ylabel=unit, ylim=(0, 1.1 * max(curve)))
            axis.set_xticks(list(points), [f"{n:,}" for n in points])
            axis.minorticks_off()
        axes[1].set_xlabel(title)
    figure.savefig(Path(__file__).parents[1] / "docs/scaling.svg", metadata={"Date": None})
    timing.report(seconds, {}, mebibytes=memory)


if __name__ == "__main__":
    main()
