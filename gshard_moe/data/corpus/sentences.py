"""Keeping out what is not sentences: numbers, labels and markup."""

from collections.abc import Collection, Mapping, Sequence

from gshard_moe.config import Direction, Source
from gshard_moe.data.files.text import TextFile
from gshard_moe.data.languages import is_language, is_placeholder
from gshard_moe.errors import UserError

_MARKUP, _NOTHING = "markup", "no text"


def not_sentences(
    found: Mapping[Direction, Sequence[TextFile]], named: Collection[str], source: Source
) -> dict[str, str]:
    """What each language holds that only `xx` asked for, and that is none. Others are an error."""
    chosen = {*named, *source.files, *source.columns}
    unfit = {}
    for direction, files in found.items():
        for i, file in enumerate(files):
            language = direction[min(i, 1)]
            partner = files[0 if i else 1] if direction.source else None
            if not language or not (kind := _kind(file, partner)):
                continue
            if language not in chosen and not (kind == _MARKUP and is_language(language)):
                unfit[language] = kind
            elif kind != _NOTHING and not is_placeholder(language):
                raise UserError(_message(file, language, kind))
    return unfit


def _kind(file: TextFile, partner: TextFile | None) -> str | None:
    contents = file.contents
    if not contents.sampled:
        return _NOTHING if file.lines else None
    if contents.is_markup and not (file.origin and file.origin.has_inline_markup):
        return _MARKUP
    if contents.is_numbers:
        return "only numbers or identifiers"
    return "only labels" if partner and contents.is_labels_for(partner.contents) else None


def _message(file: TextFile, language: str, kind: str) -> str:
    name = file.file.name
    what = f"The column for '{language}' in {name}" if file.origin else name
    if kind == _MARKUP:
        remedy = (
            "Take the text out of it first. For TMX, XLIFF, JSON or WMT's XML, name one file, "
            "without {lang}, and set the source's format if the extension does not tell it."
        )
    else:
        remedy = (file.origin and file.origin.advice) or "Check the source's columns or files."
    return f"{what} holds {kind}, such as '{file.contents.example}', and not sentences. {remedy}"
