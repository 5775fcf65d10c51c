"""What a sweep says of each run, of an arm's runs with several seeds, and of their gains."""

import io
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from gshard_moe.config import Direction
from gshard_moe.evaluation.gains import Samples, add_gains
from gshard_moe.evaluation.held_out import short_names
from gshard_moe.evaluation.summary import by_size
from gshard_moe.models.sizes import idle_parameters, parameters
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import seconds_between

_SEED_KEYS = ("seed", "workdir", "step", "train_seconds", "dev_loss", "mean_bleu")


class Result(NamedTuple):
    entry: dict[str, Any]
    samples: Samples


def run_entry(model: TrainedModel, summary: dict[str, Any]) -> dict[str, Any]:
    record, config = model.record, model.config
    lines, total = record.metrics(), parameters(model.abstract)
    seconds = seconds_between(lines)
    tokens = sum(line["tokens_per_second"] * s for line, s in zip(lines, seconds, strict=True))
    return {
        "num_experts": config.model.num_experts,
        "seed": config.seed,
        "workdir": str(record.path),
        "step": summary["step"],
        "parameters": total,
        "active_parameters": total - idle_parameters(config.model),
        "train_seconds": sum(seconds),
        "tokens_per_second": tokens / sum(seconds),
        "dev_loss": record.checkpoints.scores(summary["step"]).get("dev_loss"),
        **{key: mean for key, mean in summary.items() if key.startswith("mean_")},
        **{key: summary[key] for key in ("tiers", "groups", "directions")},
    }


def arm_entry(own: Sequence[Result], baseline: Sequence[Result] | None) -> dict[str, Any]:
    """Means over the seeds, with gains over any `baseline`. Runs with the same seed are paired."""
    entry, samples = _mean(own)
    del entry["seed"]
    entry["seeds"] = [{key: result.entry[key] for key in _SEED_KEYS} for result in own]
    if baseline:
        shared = samples.keys() & baseline[0].samples.keys()
        by_seed = {key: _scores(own, *key) - _scores(baseline, *key) for key in shared}
        add_gains(entry, samples, *_mean(baseline), by_seed)
    return entry


def _scores(results: Sequence[Result], metric: str, direction: str) -> np.ndarray:
    return np.array([result.entry["directions"][direction][metric] for result in results])


def _mean(results: Sequence[Result]) -> Result:
    samples = {name: np.mean([r.samples[name] for r in results], 0) for name in results[0].samples}
    return Result(_mean_of([result.entry for result in results]), samples)


def _mean_of(values: Sequence[Any]) -> Any:
    """The mean of trees. What has no mean, such as a path, is taken from the first."""
    first = values[0]
    if isinstance(first, dict):
        return {key: _mean_of([own[key] for own in values if key in own]) for key in first}
    are_numbers = all(isinstance(value, int | float) for value in values)
    return statistics.fmean(values) if are_numbers and len(set(values)) > 1 else first


def gain_plot(runs: Sequence[dict[str, Any]]) -> bytes:
    """GShard's plot of each language's gain, as SVG. The first of the `runs` is the baseline."""
    baseline, *others = runs
    names = list(by_size(baseline))
    labels = short_names([Direction.parse(name) for name in names]).values()
    figure = Figure(figsize=(min(max(6, len(names) / 8), 24), 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="black", linewidth=0.8)
    reach = len(names) // 20  # the line is a moving mean over this many neighbours on each side
    for run in others:
        gain_D = np.array([run["directions"][name]["gain"] for name in names])
        trend_D = [gain_D[max(i - reach, 0) : i + reach + 1].mean() for i in range(len(names))]
        [line] = axes.plot(trend_D, label=run["label"])
        axes.plot(gain_D, ".", color=line.get_color(), alpha=0.5)
    axes.set_xticks(range(len(names)), labels, rotation=90 if len(names) > 12 else 0, fontsize=7)
    axes.set_xlabel("from the most training pairs to the fewest")
    axes.set_ylabel(f"BLEU gain over {baseline['label']}", parse_math=False)
    axes.margins(x=0.01 if reach else 0.1)
    for text in axes.legend().get_texts():
        text.set_parse_math(False)
    content = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gains"}):
        figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return content.getvalue()
