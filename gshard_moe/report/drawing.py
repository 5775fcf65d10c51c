"""Drawing the reports: their charts, as data URLs of SVG, and the pages themselves."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import matplotlib
import numpy as np
from etils import epath
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gshard_moe.cluster.processes import is_leader
from gshard_moe.evaluation.summary import cells, overall
from gshard_moe.runs.record import REPORT
from gshard_moe.storage.writes import write_file

_MOST_POINTS = 2000
_FULL_COLOUR = 4  # times an even load


def curves(
    series: Mapping[str, Mapping[str, Sequence[float]]], starts: Sequence[int], percent: bool
) -> str:
    """Each label's `values` against its `steps`, with a line at each of `starts`."""
    figure = Figure(figsize=(3.4, 2.4), layout="constrained")
    axes = figure.subplots()
    for label, own in series.items():
        count = len(own["steps"])
        shown = slice(None, None, -(1 + count // _MOST_POINTS))
        marker = "." if count < 20 else ""
        axes.plot(own["steps"][shown], own["values"][shown], marker=marker, label=label)
    for step in starts:
        axes.axvline(step, color="#596273", linestyle=":", linewidth=1, gid=f"start-{step}")
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(series) > 1:
        axes.legend(frameon=False, fontsize=8)
    axes.set(xlabel="step", xlim=(0, None))
    if min(min(own["values"]) for own in series.values()) >= 0:
        axes.set_ylim(0)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    return _url(figure)


def race(curves: Mapping[str, Mapping[str, Sequence[float]]], cost: str, unit: str) -> str:
    """Each label's `bleu` against its `cost`."""
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    lines = [axes.plot(own[cost], own["bleu"], marker=".")[0] for own in curves.values()]
    for text in axes.legend(lines, list(curves), frameon=False, fontsize=8).get_texts():
        text.set_parse_math(False)
    axes.set(xlabel=f"{unit} of training", ylabel="dev BLEU", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    return _url(figure)


def frontiers(result: Mapping[str, Any]) -> str:
    """The fitted frontiers of `scale`, over a dot for each run."""
    figure = Figure(figsize=(5, 3.4), layout="constrained")
    axes, curves = figure.subplots(), result["frontiers"]
    for family, is_sparse in ("dense", False), ("experts", True):
        [line] = axes.plot(np.divide(curves["seconds"], 60), curves[family], label=family)
        own = [x for x in result["points"] if (x["experts"] > 1) == is_sparse]
        minutes, losses = [x["budget"] / 60 for x in own], [x["dev_loss"] for x in own]
        axes.plot(minutes, losses, ".", color=line.get_color(), alpha=0.6)
    return _on_log_axis(figure, "minutes of training")


def ladder(points: Sequence[Mapping[str, Any]]) -> str:
    """Dev loss against width, with a line for each budget and count of experts."""
    figure = Figure(figsize=(5, 3.4), layout="constrained")
    axes, counts = figure.subplots(), sorted({x["experts"] for x in points})
    for budget, experts in sorted({(x["budget"], x["experts"]) for x in points}):
        own = [x for x in points if (x["budget"], x["experts"]) == (budget, experts)]
        label = f"{experts} experts" if experts > 1 else "dense"
        axes.plot(
            [x["width"] for x in own],
            [x["dev_loss"] for x in own],
            marker=".",
            color=f"C{counts.index(experts)}",
            label=label if budget == points[0]["budget"] else None,
        )
    return _on_log_axis(figure, "width")


def _on_log_axis(figure: Figure, label: str) -> str:
    [axes] = figure.axes
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=label, ylabel="dev loss")
    axes.legend(frameon=False, fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    return _url(figure)


def heat_map(load_DE: np.ndarray, languages: Sequence[str]) -> str:
    """Each language's share of choices for each expert, over an even share."""
    D, E = load_DE.shape
    relative_ED = (load_DE / load_DE.mean(1, keepdims=True)).T
    width, height = min(max(D / 8 + 1.6, 3.4), 40), min(max(E / 14, 1), 5) + 0.8
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    style: dict[str, Any] = {"cmap": "magma_r", "vmin": 0, "vmax": min(_FULL_COLOUR, E)}
    image = axes.imshow(relative_ED, aspect="auto", interpolation="none", **style)
    axes.set_xticks(range(D), languages, rotation=90 if D > 4 else 0, fontsize=7)
    axes.set_ylabel("expert")
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    figure.colorbar(image, extend="max", pad=0.01)
    return _url(figure)


def _url(figure: Figure) -> str:
    content = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "report"}):
        figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"


def write_page(folder: epath.Path, template: str, values: Mapping[str, Any]) -> epath.Path:
    if is_leader():
        loader = jinja2.PackageLoader("gshard_moe.report", ".")
        templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
        text = templates.get_template(template).render(values, cells=cells, overall=overall)
        write_file(folder / REPORT, text.encode(errors="replace"))
    return folder / REPORT
