"""What a glossary gains and costs.

    python benchmarks/glossary.py --workdir=models/t5 --text=terms.jsonl

Each line of the text has `en`, `de`, and the `terms` of that sentence, as WMT25's terminology task
has them. All the terms make up one glossary.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import sacrebleu

import gshard_moe
import timing
from gshard_moe.config import Direction
from gshard_moe.decoding.glossary import Glossary
from gshard_moe.evaluation.kept import terms_kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    lines = list(map(json.loads, arguments.text.read_text("utf-8").splitlines()))
    sources, references = ([line[side] for line in lines] for side in ("en", "de"))
    translator, found = gshard_moe.Translator.load(arguments.workdir), {}

    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".csv") as table:
        pairs = [pair for line in lines for pair in line["terms"].items()]
        csv.writer(table).writerows([("en", "de"), *pairs])
        table.flush()
        index = Glossary(table.name).index(Direction("en", "de"))

        def run(name: str, glossary: str | None) -> timing.Run:
            return lambda: found.update(
                {name: translator.translate(sources, "de", glossary=glossary)}
            )

        runs = {"with": run("with", table.name), "without": run("without", None)}
        seconds = timing.alternate(runs, 2)
    figures = {"time": timing.ratio(seconds, "with", "without")}
    for name, texts in found.items():
        figures[f"BLEU {name}"] = sacrebleu.corpus_bleu(texts, [references]).score
        figures[f"terms {name}"] = terms_kept(sources, texts, index)
    timing.report(seconds, figures, terms=sum(len(index.find(text)) for text in sources))


if __name__ == "__main__":
    main()
