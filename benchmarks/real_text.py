"""What the handling of text gains and costs, on a run and a test set of your choice.

    python benchmarks/real_text.py --workdir=runs/multi30k --source=test.cs --reference=test.en

Each key rewrites the source in one way. `raw` stands for translating with all handling turned off.
"""

import collections
import functools
import random
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sacrebleu

import gshard_moe
import timing

RAW = {"verbatim": True, "split_sentences": False, "keep_symbols": False}
INVISIBLE = "\xad\u200b\u200e\u2060\ufeff"
SPANS = ["{name}", "%1$s", "%@", "{ $n }", "https://example.org/~a", "a@example.org", "🎉"]
TAG = re.compile(r"</?\w[^<>]*>")
KEYS = ("plain", "time", "decomposed", "invisible", "capitals", "spans", "tags")

Translate = Callable[..., list[str]]


def bleu(outputs: list[str], references: list[str], **options: Any) -> float:
    return round(sacrebleu.corpus_bleu(outputs, [references], **options).score, 2)


def with_insert(line: str, insert: str, spaced: bool) -> str:
    """At a place that the line decides."""
    places = [m.start() for m in re.finditer(" " if spaced else ".", line)] or [len(line)]
    place = random.Random(line).choice(places)
    return line[:place] + " " * spaced + insert + line[place:]


def without_tags(lines: list[str]) -> list[str]:
    return [" ".join(TAG.sub("", line).split()) for line in lines]


def measure(key: str, translate: Translate, sources: list[str], references: list[str]) -> Any:
    if key == "plain":
        ways = {"default": {}, "raw": RAW}
        return {name: bleu(translate(sources, **way), references) for name, way in ways.items()}
    if key == "time":
        pair = {"default": lambda: translate(sources), "raw": lambda: translate(sources, **RAW)}
        return timing.ratio(timing.alternate(pair, 7), *pair)
    if key == "capitals":
        cases = {"as written": sources, "in capitals": [line.upper() for line in sources]}
        return {
            name: bleu(translate(own), references, lowercase=True) for name, own in cases.items()
        }
    if key == "spans":
        spans = [SPANS[i % len(SPANS)] for i in range(len(sources))]
        outputs = translate([with_insert(a, b, True) for a, b in zip(sources, spans, strict=True)])
        pairs = list(zip(outputs, spans, strict=True))
        rest = [" ".join(output.replace(span, "").split()) for output, span in pairs]
        kept = sum(output.count(span) == 1 for output, span in pairs)
        return {"kept once": kept, "of": len(sources), "BLEU of the rest": bleu(rest, references)}
    if key == "tags":
        return of_tags(translate, sources, references)
    if key == "decomposed":
        changed = [unicodedata.normalize("NFD", line) for line in sources]
    else:
        changed = [with_insert(x, INVISIBLE[len(x) % len(INVISIBLE)], False) for x in sources]
    same = sum(map(str.__eq__, translate(changed), translate(sources)))
    return {"same translation": same, "of": len(sources)}


def of_tags(translate: Translate, sources: list[str], references: list[str]) -> dict[str, float]:
    """On the lines that have tags. BLEU is that of the text without them."""
    numbers = [i for i, line in enumerate(sources) if TAG.search(line)]
    if not numbers:
        return {"of": 0}
    sources, wanted = [sources[i] for i in numbers], without_tags([references[i] for i in numbers])
    outputs = translate(sources)
    counts = ([collections.Counter(TAG.findall(x)) for x in own] for own in (sources, outputs))
    return {
        "kept": sum(a == b for a, b in zip(*counts, strict=True)),
        "of": len(sources),
        "with tags": bleu(without_tags(outputs), wanted),
        "without": bleu(translate(without_tags(sources)), wanted),
    }


def main() -> None:
    parser = timing.command_line(__doc__, KEYS)
    for name in "workdir", "source", "reference":
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--source_lang")
    parser.add_argument("--target_lang")
    flags = parser.parse_args()
    texts = [path.read_text("utf-8").splitlines() for path in (flags.source, flags.reference)]
    languages = {"source_lang": flags.source_lang, "target_lang": flags.target_lang}
    translate = functools.partial(gshard_moe.Translator.load(flags.workdir).translate, **languages)
    timing.report({}, {}, **{key: measure(key, translate, *texts) for key in flags.keys})


if __name__ == "__main__":
    main()
