"""The shares of the source's numbers and glossary terms that the translations hold."""

import collections
import re
import unicodedata
from collections.abc import Sequence

from gshard_moe.text.normalization import without_invisible
from gshard_moe.text.spans import Masked
from gshard_moe.text.terms import TermIndex

_THOUSANDS = re.compile(r"(?<=\d)(?<!\d{4})(?<!\b0)[.,'’\s](?=(?:\d\d,)*\d{3}(?!\d))")


def numbers_kept(sources: Sequence[str], translations: Sequence[str]) -> float | None:
    wanted, written = (list(map(_numbers, texts)) for texts in (sources, translations))
    total = sum(own.total() for own in wanted)
    kept = sum((own & other).total() for own, other in zip(wanted, written, strict=True))
    return kept / total if total else None


def terms_kept(
    sources: Sequence[str], translations: Sequence[str], index: TermIndex
) -> float | None:
    kept = [
        term.is_in(Masked(translation).text)
        for source, translation in zip(sources, translations, strict=True)
        for term in index.find(Masked(without_invisible(source)).text)
    ]
    return sum(kept) / len(kept) if kept else None


def _numbers(text: str) -> collections.Counter[str]:
    """Runs of digits, in a form that does not depend on the script or the separators."""
    runs = re.findall(r"\d+", _THOUSANDS.sub("", text))
    spelled = ("".join(str(unicodedata.decimal(digit)) for digit in run) for run in runs)
    return collections.Counter(run.lstrip("0") for run in spelled)
