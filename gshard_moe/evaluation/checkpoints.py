"""Scoring a run's checkpoints, and saving what they wrote under `eval/`."""

import hashlib
import json
import logging
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from gshard_moe.config import Config, Direction
from gshard_moe.data.corpus import expand, held_out_corpus
from gshard_moe.decoding import Translator
from gshard_moe.errors import UserError
from gshard_moe.evaluation.held_out import TIERS, HeldOut, Result, mean_bleu, resource_tiers
from gshard_moe.runs.checkpoints import Checkpoints
from gshard_moe.runs.files import write_file, write_json
from gshard_moe.runs.folder import RunFolder
from gshard_moe.sharding.processes import is_leader, leader_first, on_leader, require_same

log = logging.getLogger(__name__)

_SAMPLES = 6


def evaluate(
    run: RunFolder, which: str, split: str, mesh: str | None, overrides: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """For each chosen checkpoint, the summary that `eval --json` prints."""
    config, sizes = run.config(overrides), run.directions()
    checkpoints = Checkpoints(run.checkpoints)
    steps = on_leader(lambda: checkpoints.select(which))
    corpus = leader_first(lambda: held_out_corpus(config.data, split, sizes))
    if not corpus:
        raise UserError(f"This run has no {split} set. Add --set data.{split}='PATH.{{lang}}'.")
    if missing := set(expand(config.data.directions, sizes)) - {b.direction for b in corpus}:
        names = ", ".join(sorted(map(str, missing)))
        log.warning("data.%s has no text for %s, so the means leave that out.", split, names)
    held_out = HeldOut(corpus, config.eval)
    require_same("text", list(held_out.lines.values()))
    on_leader(lambda: (run.path / "eval").mkdir(exist_ok=True))  # fails now if it is read-only
    translator = Translator.load(run.path, steps[0], mesh=mesh, overrides=overrides)
    label = split + _variant(run.config(), config, split)
    for step in steps:
        if step != steps[0]:
            translator.restore(checkpoints, step)
        log.info("Translating the %s set with checkpoint %d", split, step)
        results = held_out.score(translator)
        folder = run.path / "eval" / str(step) / label
        summary = {"step": step, "split": split, **_summarize(results, sizes, folder)}
        summary["samples"] = _samples(held_out, results)
        if is_leader():
            for direction, result in results.items():
                text = "".join(f"{line}\n" for line in result.hypotheses)
                write_file(_hypotheses_path(folder, direction), text.encode())
            write_json(folder / "scores.json", summary)
        yield summary


def _variant(stored: Config, config: Config, split: str) -> str:
    """A suffix that keeps the results for other files or settings apart from the usual ones."""

    def settings(c: Config) -> str:
        decode = c.decode.updated(batch_size=1)
        parts = [c.data.directions, getattr(c.data, split), decode, c.eval, c.model]
        return json.dumps(parts, default=dict)

    if settings(config) == settings(stored):
        return ""
    return "-" + hashlib.sha256(settings(config).encode()).hexdigest()[:8]


def _hypotheses_path(folder: epath.Path, direction: Direction) -> epath.Path:
    return folder / f"{direction.source}.{direction.target}.txt"


def _summarize(
    results: dict[Direction, Result], sizes: dict[Direction, int], folder: epath.Path
) -> dict[str, Any]:
    tier_of, tiers = resource_tiers(sizes), {}
    for tier in TIERS:
        if scores := [r.score for d, r in results.items() if tier_of.get(d) == tier]:
            tiers[tier] = {
                "directions": len(scores),
                "bleu": statistics.fmean(score.bleu for score in scores),
                "chrf": statistics.fmean(score.chrf for score in scores),
            }
    directions = {
        str(direction): {
            **result.score._asdict(),
            "sentences": len(result.hypotheses),
            "hypotheses": str(_hypotheses_path(folder, direction)),
            "train_pairs": sizes.get(direction, 0),
            "tier": tier_of.get(direction),
        }
        for direction, result in results.items()
    }
    return {
        "mean_bleu": mean_bleu(results),
        "mean_chrf": statistics.fmean(result.score.chrf for result in results.values()),
        "tiers": tiers,
        "directions": directions,
    }


def _samples(held_out: HeldOut, results: dict[Direction, Result]) -> list[dict[str, str]]:
    """A few lines, evenly spread over the whole set whatever their quality."""
    lines = [
        {"direction": str(d), "source": line[0], "hypothesis": hypothesis, "reference": line[1]}
        for d, result in results.items()
        for line, hypothesis in zip(held_out.lines[d], result.hypotheses, strict=True)
    ]
    return lines[:: -(-len(lines) // _SAMPLES)]
