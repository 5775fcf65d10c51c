"""Gathering what the report shows, and writing it."""

import collections
import logging
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from gshard_moe.cluster.processes import is_leader
from gshard_moe.config import Direction
from gshard_moe.errors import UserError
from gshard_moe.evaluation.evaluate import Checkpoint, Evaluation, Scored
from gshard_moe.evaluation.expert_load import expert_load
from gshard_moe.evaluation.held_out import set_names, short_names
from gshard_moe.evaluation.likelihood import Lines
from gshard_moe.evaluation.summary import by_size, shown_means, shown_tiers
from gshard_moe.models.sizes import idle_parameters, parameters
from gshard_moe.report import drawing, problems, training
from gshard_moe.report.drawing import write_page
from gshard_moe.report.scale_page import scale_report
from gshard_moe.report.sweep_page import is_sweep, sweep_report
from gshard_moe.routing.stacks import routed_by
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import REPORT, SCALE, Record
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.paths import PathName, as_path

log = logging.getLogger(__name__)

_SAMPLES, _WORST = 30, 15
_MEASURED_PAIRS = 500  # of each direction
_DATA_KEYS = (
    *("step", "parameters", "active", "findings"),
    *("history", "curves", "expert_load", "scores"),
)
_STACKS = {"source": "Encoder", "target": "Decoder"}


def write_report(
    workdir: PathName,
    *,
    step: str | int = "latest",
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
) -> epath.Path:
    """Writes `report.html` in the folder of a run, a sweep or a ladder, and returns its path."""
    return as_path(report_data(workdir, step=step, mesh=mesh, overrides=overrides)["report"])


def report_data(
    workdir: PathName,
    *,
    step: str | int = "latest",
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
) -> dict[str, Any]:
    """Writes the report, and returns the data behind its plots and tables, as `--json` prints."""
    folder = as_path(workdir)
    is_ladder = (folder / SCALE).exists() and not Record.find(folder)
    if is_ladder or is_sweep(folder):
        if step != "latest" or overrides:
            raise UserError(
                "This report shows what `sweep` or `scale` scored. Leave out --step and --set."
            )
        return scale_report(folder) if is_ladder else sweep_report(folder)
    run = Record.open(folder)
    page = _gather(run, step, mesh, overrides)
    _write(run, page)
    return {"report": str(run.path / REPORT), **{key: page[key] for key in _DATA_KEYS}}


def _gather(
    run: Record, step: str | int, mesh: MeshSizes, overrides: Sequence[str]
) -> dict[str, Any]:
    config, lines = run.config_with(overrides), run.metrics()
    if step == "all":
        raise UserError("A report is about one --step: latest, best or a number.")
    model = TrainedModel.of(run, config, mesh)
    [checkpoint] = Checkpoint.select(run, step)
    total = parameters(model.abstract)
    page: dict[str, Any] = {
        "name": run.path.name,
        "step": checkpoint.step,
        "model": config.model,
        "parameters": total,
        "active": total - idle_parameters(config.model),
        "curves": training.curves(config, lines),
        "history": run.history(),
        "findings": list(problems.about_training(lines)),
        "faults": problems.FAULTS,
        "scores": [],
        "expert_load": {},
    }
    try:
        evaluation = Evaluation(model, set_names(config, "test" if config.data.test else "dev"))
    except UserError as error:  # the curves are worth having, as for a run that was moved
        if (config.data.test or config.data.dev) and (overrides or (run.path / REPORT).exists()):
            raise
        log.warning("The report has no scores. %s", error)
        return page | {"unscored": str(error)}
    results = evaluation.score(checkpoint, reuse=True)
    page["scores"] = [scored.summary for scored in results]
    details = _details(evaluation, checkpoint, results[0])
    return page | details | {"findings": details["findings"] + page["findings"]}


def _write(run: Record, page: dict[str, Any]) -> None:
    if not is_leader():
        return
    starts = training.starts(page["history"])
    drawn = {
        "starts": starts,
        "curves": training.pictures(page["curves"], starts),
        "heat_maps": {
            layer: drawing.heat_map(np.array(load["choices"]), load["languages"])
            for layer, load in page["expert_load"].items()
        },
    }
    write_page(run.path, "page.html", page | drawn)


def _details(evaluation: Evaluation, checkpoint: Checkpoint, scored: Scored) -> dict[str, Any]:
    """The parts of the page that are about the first set."""
    model, held_out = evaluation.model, evaluation.sets[0].held_out
    config, (summary, translations, _) = model.config, scored
    page: dict[str, Any] = {"summary": summary, "findings": []}
    if config.model.num_experts > 1:
        evaluation.load(checkpoint)
        directions = sorted(held_out.lines, key=lambda d: -model.directions.get(d, 0))
        loads = _by_layer(model, {d: held_out.lines[d][:_MEASURED_PAIRS] for d in directions})
        names = list(short_names(directions).values())
        page["expert_load"] = {
            layer: {"languages": names, "choices": load_DE.tolist()}
            for layer, load_DE in loads.items()
        }
        # A load that follows the languages says nothing about a router's health.
        stacks = tuple(name for name, by in routed_by(config.model).items() if by == "token")
        judged = {layer: load for layer, load in loads.items() if layer.lower().startswith(stacks)}
        page["findings"] += problems.about_routers(judged, config.model.routing)
    if not translations:  # a language model
        return page
    entries = by_size(summary)
    sentences = sum(entry["sentences"] for entry in entries.values())
    page["findings"] += problems.about_output(entries)
    return page | {
        "directions": entries,
        "means": shown_means(summary),
        "has_tiers": bool(shown_tiers(summary)),
        "signatures": sorted({entry["signature"] for entry in entries.values()}),
        "fault_rates": {
            fault: sum(entry[fault] * entry["sentences"] for entry in entries.values()) / sentences
            for fault in problems.FAULTS
        },
        "samples": [_with_writing(line) for line in held_out.samples(translations, _SAMPLES)],
        "worst": [_with_writing(line) for line in held_out.worst(translations, _WORST)],
    }


def _by_layer(model: TrainedModel, lines: Lines) -> dict[str, np.ndarray]:
    return {
        f"{_STACKS[side]} layer {(i + 1) * model.config.model.moe_every}": load_DLE[:, i]
        for side, load_DLE in expert_load(model, lines).items()
        for i in range(load_DLE.shape[1])
    }


def _with_writing(sample: dict[str, str]) -> dict[str, Any]:
    source, target = Direction.parse(sample["direction"])
    texts = [
        (sample["source"], source),
        *((sample[k], target) for k in ("hypothesis", "reference")),
    ]
    return {
        "direction": sample["direction"],
        "texts": [
            {"text": text, "lang": language, "dir": _writing_direction(text)}
            for text, language in texts
        ],
    }


def _writing_direction(text: str) -> str:
    """The direction of most letters. `dir="auto"` goes by the first, as in a Latin name."""
    kinds = collections.Counter(map(unicodedata.bidirectional, text))
    return "rtl" if kinds["R"] + kinds["AL"] > kinds["L"] else "ltr"
