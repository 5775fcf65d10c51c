"""Gathering what the report shows, and writing it."""

import collections
import logging
import unicodedata
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from etils import epath

from gshard_moe.cluster.processes import is_leader, on_leader
from gshard_moe.config import Config, Direction
from gshard_moe.config.paths import PathName
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import UserError
from gshard_moe.evaluation.checkpoints import Evaluation
from gshard_moe.evaluation.held_out import short_names
from gshard_moe.evaluation.likelihood import Lines
from gshard_moe.evaluation.load import expert_load
from gshard_moe.models import VocabSizes, abstract_model
from gshard_moe.models.sizes import idle_parameters, parameters
from gshard_moe.report import charts, findings
from gshard_moe.runs.checkpoints import Checkpoints
from gshard_moe.runs.files import write_file
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.metrics import read_metrics
from gshard_moe.runs.trained import TrainedModel
from gshard_moe.sharding.mesh import MeshSizes

log = logging.getLogger(__name__)

_SAMPLES, _MEASURED_PAIRS = 30, 500  # in all, and for each direction
_STACKS = {"source": "Encoder", "target": "Decoder"}


def write_report(
    workdir: PathName,
    *,
    step: str | int = "latest",
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
) -> epath.Path:
    """Writes `report.html` in `workdir`, and returns its path."""
    run = RunFolder(workdir)
    config, lines = run.config(overrides), read_metrics(run.path)
    if step == "all":
        raise UserError("A report is about one --step: latest, best or a number.")
    [number] = on_leader(lambda: Checkpoints(run.checkpoints).select(step))
    total = parameters(abstract_model(config.model, VocabSizes(*Vocabulary.load(run.path).sizes)))
    page: dict[str, Any] = {
        "name": run.path.name,
        "step": number,
        "model": config.model,
        "parameters": total,
        "active": total - idle_parameters(config.model),
        "curves": _curves(config, lines),
        "findings": list(findings.about_training(lines)),
        "faults": findings.FAULTS,
    }
    path, has_text = run.path / "report.html", config.data.test or config.data.dev
    try:
        evaluation = Evaluation(run, config, "test" if config.data.test else "dev", mesh)
    except UserError as error:  # the curves are worth having, as for a run that was moved
        if has_text and (overrides or path.exists()):
            raise
        log.warning("The report has no scores. %s", error)
        page["unscored"] = str(error)
    else:
        scored = _scored(config, evaluation, number)
        page |= scored | {"findings": scored["findings"] + page["findings"]}

    if is_leader():
        loader = jinja2.PackageLoader("gshard_moe.report", ".")
        templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
        write_file(path, templates.get_template("page.html").render(page).encode(errors="replace"))
    return path


def _curves(config: Config, lines: Sequence[dict[str, Any]]) -> dict[str, str]:
    found = {
        "Loss": charts.curves(lines, {"loss": "training", "dev_loss": "dev, unsmoothed"}),
        "Dev BLEU": charts.curves(lines, {"dev_bleu": "mean"}),
    }
    if config.model.num_experts > 1:
        extremes = {"max_load": "busiest expert", "min_load": "idlest expert"}
        found["Load, where 1 is even"] = charts.curves(lines, extremes)
        found["Dropped choices"] = charts.curves(lines, {"dropped_fraction": ""}, percent=True)
    return {title: url for title, url in found.items() if url}


def _scored(config: Config, evaluation: Evaluation, step: int) -> dict[str, Any]:
    summary, translations = evaluation.score(step, reuse=True)
    page: dict[str, Any] = {"summary": summary, "findings": []}
    if config.model.num_experts > 1:
        model, held_out = evaluation.model(step), evaluation.held_out.lines
        directions = sorted(held_out, key=lambda direction: -model.directions.get(direction, 0))
        loads = _by_layer(model, {d: held_out[d][:_MEASURED_PAIRS] for d in directions})
        names = list(short_names(directions).values())
        page["heat_maps"] = {layer: charts.heat_map(load, names) for layer, load in loads.items()}
        page["findings"] += findings.about_routers(loads, config.model.routing)
    if not translations:  # a language model
        return page
    entries = dict(sorted(summary["directions"].items(), key=lambda item: -item[1]["train_pairs"]))
    sentences = sum(entry["sentences"] for entry in entries.values())
    page["findings"] += findings.about_output(entries)
    return page | {
        "directions": entries,
        "signatures": sorted({entry["signature"] for entry in entries.values()}),
        "fault_rates": {
            fault: sum(entry[fault] * entry["sentences"] for entry in entries.values()) / sentences
            for fault in findings.FAULTS
        },
        "samples": [_with_writing(line) for line in evaluation.samples(translations, _SAMPLES)],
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
    """That of most letters. `dir="auto"` goes by the first, which may be of a Latin name."""
    kinds = collections.Counter(map(unicodedata.bidirectional, text))
    return "rtl" if kinds["R"] + kinds["AL"] > kinds["L"] else "ltr"
