"""What a glossary gains and costs.

    python benchmarks/glossary.py --workdir=models/t5 --text=terms.jsonl

Each line of the text has `en`, `de`, and the `terms` of that sentence, as WMT25's terminology task
has them. `own` translates each sentence alone, with its own terms. `merged` translates all at once,
with one glossary of all the terms, whether or not a reference uses them.
"""

import collections
import csv
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import sacrebleu

import gshard_moe
import timing
from gshard_moe.text.terms import TermIndex

Lines = list[dict[str, Any]]
WARM_UP = 16  # sentences


def measure(translator: gshard_moe.Translator, groups: list[Lines]) -> dict[str, float]:
    """Each group is one call, with a glossary of its lines' terms and then without one."""
    texts, is_kept = collections.defaultdict(list), collections.defaultdict(list)
    seconds: collections.Counter[str] = collections.Counter()
    for lines in groups:
        sources = [line["en"] for line in lines]
        index = TermIndex(pairs := [pair for line in lines for pair in line["terms"].items()])
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".csv") as table:
            csv.writer(table).writerows([("en", "de"), *pairs])
            table.flush()
            for name, glossary in {"with": table.name, "without": None}.items():
                start = time.perf_counter()
                found = translator.translate(sources, "de", glossary=glossary)
                seconds[name] += time.perf_counter() - start
                texts[name] += found
                for source, text in zip(sources, found, strict=True):
                    is_kept[name] += [term.is_in(text) for term in index.find(source)]
    references = [line["de"] for lines in groups for line in lines]
    figures = {"time": seconds["with"] / seconds["without"], "terms": len(is_kept["with"])}
    for name in texts:
        figures[f"BLEU {name}"] = sacrebleu.corpus_bleu(texts[name], [references]).score
        figures[f"terms {name}"] = sum(is_kept[name])
    return figures


def main() -> None:
    parser = timing.command_line(__doc__, ("own", "merged"))
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--text", type=Path, required=True)
    arguments = parser.parse_args()
    lines = list(map(json.loads, arguments.text.read_text("utf-8").splitlines()))
    translator, figures = gshard_moe.Translator.load(arguments.workdir), {}
    for key in arguments.keys:
        groups = [[line] for line in lines] if key == "own" else [lines]
        measure(translator, groups[:WARM_UP])
        figures[key] = measure(translator, groups)
    timing.report({}, {}, **figures)


if __name__ == "__main__":
    main()
