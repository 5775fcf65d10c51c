"""A set's scores by direction, and their means: overall, by tier and by side of English."""

import functools
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gshard_moe.config import Direction
from gshard_moe.data.languages import base_language
from gshard_moe.decoding.glossary import Glossary
from gshard_moe.evaluation.held_out import HeldOut, Measurements, Translations
from gshard_moe.evaluation.kept import numbers_kept, terms_kept
from gshard_moe.evaluation.wrong_language import LanguageCheck
from gshard_moe.metrics.registry import OTHER_KEYS, TITLES, is_lower_better
from gshard_moe.metrics.scores import Measured, SpBleu
from gshard_moe.runs.model import TrainedModel

Summary = Mapping[str, Any]
Entry = dict[str, Any]

TIERS = ("high", "mid", "low")
# The key in JSON, and the name in tables.
GROUPS = {
    "into_english": "into English",
    "out_of_english": "out of English",
    "non_english": "non-English",
    "zero_shot": "zero-shot",
}

_USUAL = "chrf", "chrfpp"
_SHARES = "wrong_language", "numbers", "terms"
_LEAST_SPREAD = 2  # the largest direction's training pairs over the smallest's


class Summarizer:
    def __init__(
        self,
        model: TrainedModel,
        held_out: HeldOut,
        spbleu: SpBleu | None = None,
        glossary: Glossary | None = None,
    ) -> None:
        self._model, self._held_out = model, held_out
        self._spbleu, self._glossary = spbleu, glossary
        self._tiers = resource_tiers(model.directions)

    def __call__(self, translations: Translations) -> tuple[dict[str, Any], Measurements]:
        found = self._held_out.measured(translations, self._model.config.eval.computed(_USUAL))
        if self._spbleu:
            for d, own in found.items():
                own["spbleu"] = self._held_out.measured_by(self._spbleu, d, translations[d])
        directions = {str(d): self._entry(d, translations[d], found[d]) for d in self._checks}
        entries = directions.values()
        summary = {
            **{f"mean_{name}": mean for name, mean in _means(entries).items()},
            **({"spbleu_signature": self._spbleu.signature} if self._spbleu else {}),
            "tiers": _means_by("tier", TIERS, entries),
            "groups": _means_by("group", GROUPS, entries),
            "directions": directions,
        }
        return summary, found

    @functools.cached_property
    def _checks(self) -> dict[Direction, LanguageCheck]:
        lines = self._held_out.lines
        return {d: LanguageCheck([line[1] for line in lines[d]], d.target) for d in lines}

    def _entry(
        self, direction: Direction, hypotheses: Sequence[str], metrics: Mapping[str, Measured]
    ) -> Entry:
        held_out, trained = self._held_out, self._model.directions
        sources = [line[0] for line in held_out.lines[direction]]
        kept = {"numbers": numbers_kept(sources, hypotheses)}
        if self._glossary:
            kept["terms"] = terms_kept(sources, hypotheses, self._glossary.index(direction))
        blank = held_out.blank_references(direction)
        return {
            **{name: measured.score for name, measured in metrics.items()},
            "signature": held_out.scorers[direction.target].signature,
            **self._checks[direction](hypotheses),
            **kept,
            "sentences": len(hypotheses),
            "blank_references": {"count": len(blank), "places": blank},
            "train_pairs": trained.get(direction, 0),
            "tier": self._tiers.get(direction),
            "group": group_of(direction, self._model.vocabulary.is_zero_shot(direction, trained)),
            **held_out.faults(direction, hypotheses),
        }


def overall(summary: Summary) -> Entry:
    """The means over all directions and any gains, under the keys that one direction has."""
    means = {key.removeprefix("mean_"): x for key, x in summary.items() if key.startswith("mean_")}
    return means | {key: summary[key] for key in ("gain", "interval", "gains") if key in summary}


def cells(scores: Mapping[str, Any]) -> dict[str, str]:
    """The figures of a direction or a mean as a table shows them, by their columns."""
    return {title(name): shown(name, x) for name, x in scores.items() if name not in OTHER_KEYS}


def title(metric: str) -> str:
    return TITLES.get(metric, metric)


def shown(metric: str, figure: float | None, sign: str = "") -> str:
    """A user's metric may lie between 0 and 1, and so gets more digits."""
    form = ".1%" if metric in _SHARES else ".2f" if metric in TITLES else ".4f"
    return "?" if figure is None else format(figure, sign + form)


def gain_rows(runs: Mapping[str, Summary]) -> list[list[str]]:
    """For each metric and each later run: their names, the mean, its gain and its interval."""
    rows = []
    for label, run in runs.items():
        for name, own in run.get("gains", {}).items():
            gain, low, high = (shown(name, x, "+") for x in (own["gain"], *own["interval"]))
            mean = shown(name, run[f"mean_{name}"])
            heading = title(name) + " (lower is better)" * is_lower_better(name)
            rows.append([heading, label, mean, gain, f"{low} to {high}"])
    return sorted(rows, key=lambda row: row[0].casefold())


def by_size(summary: Summary) -> dict[str, Entry]:
    """The directions, from the most training pairs to the fewest."""
    return dict(sorted(summary["directions"].items(), key=lambda item: -item[1]["train_pairs"]))


def _means_by(key: str, names: Collection[str], entries: Collection[Entry]) -> dict[str, Entry]:
    members = {name: [entry for entry in entries if entry[key] == name] for name in names}
    return {name: {"directions": len(own), **_means(own)} for name, own in members.items() if own}


def _means(entries: Collection[Mapping[str, Any]]) -> dict[str, float | None]:
    """Each metric's mean over the directions that have a figure."""
    means = {}
    for name in next(iter(entries)):
        if name not in OTHER_KEYS:
            known = [entry[name] for entry in entries if entry[name] is not None]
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
