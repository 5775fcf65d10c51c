"""A set's scores by direction, and their means: overall, by tier and by side of English."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gshard_moe.config import Direction
from gshard_moe.data.languages import base_language
from gshard_moe.evaluation.held_out import HeldOut, Translations
from gshard_moe.evaluation.metrics import METRICS, Entry, References, measure
from gshard_moe.evaluation.scores import SpBleu
from gshard_moe.runs.model import TrainedModel

Summary = Mapping[str, Any]

TIERS = ("high", "mid", "low")
# The key in JSON, and the name in tables.
GROUPS = {
    "into_english": "into English",
    "out_of_english": "out of English",
    "non_english": "non-English",
    "zero_shot": "zero-shot",
}

_LEAST_SPREAD = 2  # the largest direction's training pairs over the smallest's


class Summarizer:
    def __init__(self, model: TrainedModel, held_out: HeldOut, spbleu: SpBleu | None) -> None:
        self._model, self._held_out, self._spbleu = model, held_out, spbleu
        self._tiers = resource_tiers(model.directions)
        self._references = {
            d: References(
                [line[1:] for line in lines], d.target, held_out.scorers[d.target], spbleu
            )
            for d, lines in held_out.lines.items()
            if d.source
        }

    def __call__(self, translations: Translations) -> dict[str, Any]:
        directions = {str(d): self._entry(d, translations[d]) for d in self._references}
        entries = directions.values()
        return {
            **{f"mean_{name}": mean for name, mean in _means(entries).items()},
            **({"spbleu_signature": self._spbleu.signature} if self._spbleu else {}),
            "tiers": _means_by("tier", TIERS, entries),
            "groups": _means_by("group", GROUPS, entries),
            "directions": directions,
        }

    def _entry(self, direction: Direction, hypotheses: Sequence[str]) -> Entry:
        trained = self._model.directions
        blank = self._held_out.blank_references(direction)
        return {
            **measure(hypotheses, self._references[direction]),
            "sentences": len(hypotheses),
            "blank_references": {"count": len(blank), "places": blank},
            "train_pairs": trained.get(direction, 0),
            "tier": self._tiers.get(direction),
            "group": group_of(direction, self._model.vocabulary.is_zero_shot(direction, trained)),
            **self._held_out.faults(direction, hypotheses),
        }


def overall(summary: Summary) -> Entry:
    """The means over all directions and any gain, under the keys that one direction has."""
    means = {name: summary[f"mean_{name}"] for name in METRICS if f"mean_{name}" in summary}
    return means | {key: summary[key] for key in ("gain", "interval") if key in summary}


def by_size(summary: Summary) -> dict[str, Entry]:
    """The directions, from the most training pairs to the fewest."""
    return dict(sorted(summary["directions"].items(), key=lambda item: -item[1]["train_pairs"]))


def _means_by(key: str, names: Collection[str], entries: Collection[Entry]) -> dict[str, Entry]:
    members = {name: [entry for entry in entries if entry[key] == name] for name in names}
    return {name: {"directions": len(own), **_means(own)} for name, own in members.items() if own}


def _means(entries: Collection[Mapping[str, Any]]) -> dict[str, float | None]:
    """Each metric's mean over the directions that have a figure."""
    means = {}
    for name in METRICS:
        if figures := [entry[name] for entry in entries if name in entry]:
            known = [figure for figure in figures if figure is not None]
            means[name] = statistics.fmean(known) if known else None
    return means


def resource_tiers(sizes: Mapping[Direction, int]) -> dict[Direction, str]:
    """Thirds of the directions by training size. Equal sizes share a tier."""
    ranked = sorted(sizes.values(), reverse=True)
    return {d: TIERS[ranked.index(size) * len(TIERS) // len(ranked)] for d, size in sizes.items()}


def group_of(direction: Direction, is_zero_shot: bool) -> str:
    if is_zero_shot:
        return "zero_shot"
    source, target = (base_language(language) == "en" for language in direction)
    if source == target:
        return "non_english"
    return "into_english" if target else "out_of_english"


def shown_tiers(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The tiers, unless they would repeat other rows or divide directions of similar size."""
    tiers = summary["tiers"]
    if len(tiers) < 2 or all(tier["directions"] == 1 for tier in tiers.values()):
        return {}
    sizes = [entry["train_pairs"] for entry in summary["directions"].values() if entry["tier"]]
    return tiers if max(sizes) >= _LEAST_SPREAD * min(sizes) else {}


def shown_groups(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The groups by their names in tables. A lone group would repeat the mean of all."""
    groups = summary["groups"]
    return {GROUPS[key]: means for key, means in groups.items()} if len(groups) > 1 else {}


def shown_means(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The rows of means that a table shows, above the mean of all."""
    tiers = {f"{name} resource": means for name, means in shown_tiers(summary).items()}
    return shown_groups(summary) | tiers


def common_means(runs: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The rows of means that all these runs have, and last the mean of all directions."""
    means = [{**shown_means(run), "all": overall(run)} for run in runs]
    names = [name for name in means[0] if all(name in own for own in means)]
    return {name: [own[name] for own in means] for name in names}
