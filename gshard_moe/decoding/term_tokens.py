"""A glossary's terms in a model's tokens."""

import re
from collections.abc import Sequence

from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.text.terms import Term, forms, is_spaced, replaced

_ANCHOR = "1"  # a word that no piece joins to the next
_RARE = 3  # tokens, from which a model is unlikely to know a word


def term_ids(vocabulary: Vocabulary, term: Term) -> list[list[int]]:
    """The tokens of a term's forms: after another word, and at the start."""
    within, first = forms(term.targets[0])
    texts = [_ANCHOR, _ANCHOR + " " * is_spaced(within) + within, first]
    anchor, joined, start = vocabulary.target_ids(vocabulary.normalized(texts))
    return [joined[len(anchor) :], start]


def code_switched(vocabulary: Vocabulary, source: str, terms: Sequence[Term], attempt: str) -> str:
    """The source, with the target terms in it that are rare and that the `attempt` lacks.

    A model cannot tell where such a word belongs, but with one vocabulary it can copy it.
    """

    def written(term: Term) -> str:
        is_rare = len(term_ids(vocabulary, term)[0]) >= _RARE
        return term.targets[0] if is_rare and not term.is_in(attempt) else term.source

    if vocabulary.source is not vocabulary.target:
        return source
    return replaced(source, {term.source: written(term) for term in terms})


def respelled(vocabulary: Vocabulary, text: str, term: Term) -> str:
    """Repairs a term with a character that the vocabulary lacks, as T5's lacks Ö."""
    if term.is_in(text):
        return text
    for form, ids in zip(forms(term.targets[0]), term_ids(vocabulary, term), strict=True):
        damaged = vocabulary.decode_target(ids)
        if damaged and (found := re.search(rf"(?<!\w){re.escape(damaged)}", text)):
            return f"{text[: found.start()]}{form}{text[found.end() :]}"
    return text
