"""Scanning files whose lines belong together. A bad line takes its partners with it."""

import json
from collections.abc import Sequence
from pathlib import Path

from gshard_moe.cache import cached
from gshard_moe.data.files.bad_rows import NOT_UNICODE, SkippedRows, listing_in
from gshard_moe.data.files.text import Text, TextFile, invalid_lines
from gshard_moe.errors import UserError


def scan_aligned(texts: Sequence[Text], lenient: bool) -> tuple[list[TextFile], set[SkippedRows]]:
    if not lenient:
        return [TextFile.scan(*text) for text in texts], set()
    in_order = sorted(texts, key=lambda text: text.file.name)  # as de-en and en-de share rows
    key = [(text.file.name, text.file.stamp, text.encoding) for text in in_order]
    entry = cached("invalid", key, lambda new: _list_invalid(in_order, new))
    rows, skipped = json.loads((entry / "lines.json").read_text())
    files = [TextFile.scan(*text, tuple(skipped)) for text in texts]
    return files, {SkippedRows(rows, len(skipped), entry)}


def require_equal_lengths(names: Sequence[str], lines: Sequence[int]) -> None:
    for name, count in zip(names, lines, strict=True):
        if count != lines[0]:
            raise UserError(
                f"{names[0]} has {lines[0]} lines but {name} has {count}. "
                "Line n of one must translate line n of the other."
            )


def _list_invalid(texts: Sequence[Text], entry: Path) -> None:
    counts, invalid = zip(*(invalid_lines(text) for text in texts), strict=True)
    if any(invalid):  # or else a missing line could pass for a skipped one
        require_equal_lengths([text.file.name for text in texts], counts)
    culprits = {i: text for text, indices in zip(texts, invalid, strict=True) for i in indices}
    with listing_in(entry) as skip:
        for i in sorted(culprits):
            place = culprits[i].place(i)
            skip(place["file"], place["line"], NOT_UNICODE)
    (entry / "lines.json").write_text(json.dumps([counts[0], sorted(culprits)]))
