"""How often a many-to-many run answers in the language that was asked for.

    gshard-moe eval --workdir=runs/multi30k_many --json > scores.json
    python benchmarks/target_language.py runs/multi30k_many scores.json

A line's language is the one in whose training text its words are likeliest, by naive Bayes.
"""

import collections
import json
import math
import re
import sys
from pathlib import Path

from gshard_moe.config import Direction
from gshard_moe.data.corpus.discovery import held_out_corpus, training_corpus
from gshard_moe.runs.record import Record


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def main() -> None:
    run, scores = Record.open(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
    data = run.config.data
    counts = {
        language: collections.Counter(w for line in bitext.lines() for w in words(line[1]))
        for language, bitext in {b.direction.target: b for b in training_corpus(data)}.items()
    }
    totals = {language: own.total() for language, own in counts.items()}

    def share(lines: list[str], wanted: str) -> float:
        def is_wanted(line: list[str]) -> bool:
            odds = {
                language: sum(math.log((own[w] + 0.1) / totals[language]) for w in line)
                for language, own in counts.items()
            }
            return bool(line) and max(odds, key=odds.__getitem__) == wanted

        return sum(is_wanted(words(line)) for line in lines) / len(lines)

    references = {b.direction: b for b in held_out_corpus(data, scores["split"], run.directions)}
    for name, entry in scores["directions"].items():
        direction = Direction.parse(name)
        ours = share(Path(entry["hypotheses"]).read_text().split("\n")[:-1], direction.target)
        theirs = share([line[1] for line in references[direction].lines()], direction.target)
        print(f"{name}: BLEU {entry['bleu']:.1f}, on target {ours:.1%} (references {theirs:.1%})")


if __name__ == "__main__":
    main()
