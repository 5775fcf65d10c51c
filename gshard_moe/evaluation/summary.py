"""Every figure that `eval` gives for one set's translations, by direction and as means."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gshard_moe.config import Direction
from gshard_moe.evaluation.groups import GROUPS, TIERS, group_of, resource_tiers
from gshard_moe.evaluation.held_out import HeldOut, Translations
from gshard_moe.evaluation.scores import SpBleu, chrf_plus_plus
from gshard_moe.evaluation.wrong_language import LanguageCheck
from gshard_moe.runs.folder import RunFolder

Entry = dict[str, Any]

_AVERAGED = ("bleu", "chrf", "chrfpp", "spbleu", "wrong_language")


class Summarizer:
    def __init__(self, run: RunFolder, held_out: HeldOut, spbleu: SpBleu | None) -> None:
        self._held_out, self._spbleu = held_out, spbleu
        self._sizes = run.directions()
        self._tiers = resource_tiers(self._sizes)
        # A run does not record what a public model was trained on.
        self._knows_training = not (run.path / "imported_tokenizer").exists()
        self._checks: dict[Direction, LanguageCheck] = {}

    def __call__(self, translations: Translations) -> dict[str, Any]:
        directions = {
            str(direction): score._asdict() | self._entry(direction, translations[direction])
            for direction, score in self._held_out.score(translations).items()
        }
        entries = directions.values()
        return {
            **{f"mean_{name}": mean for name, mean in _means(entries).items()},
            **({"spbleu_signature": self._spbleu.signature} if self._spbleu else {}),
            "tiers": _means_by("tier", TIERS, entries),
            "groups": _means_by("group", GROUPS, entries),
            "directions": directions,
        }

    def _entry(self, direction: Direction, hypotheses: Sequence[str]) -> Entry:
        references = [line[1:] for line in self._held_out.lines[direction]]
        if direction not in self._checks:
            first_references = [own[0] for own in references]
            self._checks[direction] = LanguageCheck(first_references, direction.target)
        is_zero_shot = self._knows_training and direction not in self._sizes
        blank = self._held_out.blank_references(direction)
        return {
            "chrfpp": chrf_plus_plus(hypotheses, references),
            **({"spbleu": self._spbleu(hypotheses, references)} if self._spbleu else {}),
            "sentences": len(hypotheses),
            "blank_references": {"count": len(blank), "places": blank},
            "train_pairs": self._sizes.get(direction, 0),
            "tier": self._tiers.get(direction),
            "group": group_of(direction, is_zero_shot),
            **self._held_out.faults(direction, hypotheses),
            **self._checks[direction](hypotheses),
        }


def _means_by(key: str, names: Collection[str], entries: Collection[Entry]) -> dict[str, Entry]:
    members = {name: [entry for entry in entries if entry[key] == name] for name in names}
    return {name: {"directions": len(own), **_means(own)} for name, own in members.items() if own}


def _means(entries: Collection[Mapping[str, Any]]) -> dict[str, float | None]:
    """Each is over the directions that have a figure."""
    means = {}
    for name in _AVERAGED:
        if figures := [entry[name] for entry in entries if name in entry]:
            known = [figure for figure in figures if figure is not None]
            means[name] = statistics.fmean(known) if known else None
    return means
