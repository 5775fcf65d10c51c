"""The perplexity of a bigram model on a language model's own tokens, to set beside `eval`'s.

    python benchmarks/bigram.py runs/multi30k_lm

It is interpolated Kneser-Ney, with the discount that is best on the dev set.
"""

import collections
import itertools
import math
import sys
from collections.abc import Sequence

from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.discovery import held_out_corpus, training_corpus
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.runs.record import Record

Counts = collections.Counter[tuple[int, int]]


def bigrams(corpus: Sequence[Bitext], vocabulary: Vocabulary) -> Counts:
    counts: Counts = collections.Counter()
    for bitext in corpus:
        for ids in vocabulary.encode_target([line[1] for line in bitext.lines() if line[1]]):
            counts.update(itertools.pairwise([vocabulary.start(bitext.direction.target), *ids]))
    return counts


def perplexity(train: Counts, held_out: Counts, discount: float, size: int) -> float:
    total, followers, leaders = (collections.Counter[int]() for _ in range(3))
    for (a, b), count in train.items():
        total[a] += count
        followers[a] += 1
        leaders[b] += 1

    def probability(a: int, b: int) -> float:
        lower = (max(leaders[b] - discount, 0) + discount * len(leaders) / size) / len(train)
        if not total[a]:
            return lower
        return (max(train[a, b] - discount, 0) + discount * followers[a] * lower) / total[a]

    nats = -sum(count * math.log(probability(*pair)) for pair, count in held_out.items())
    return math.exp(nats / held_out.total())


def main() -> None:
    run = Record.open(sys.argv[1])
    data, vocabulary = run.config.data, run.vocabulary
    train, size = bigrams(training_corpus(data), vocabulary), vocabulary.target.size + 1
    dev, test = (
        bigrams(held_out_corpus(data, split, run.directions), vocabulary)
        for split in ("dev", "test")
    )
    discount = min((n / 20 for n in range(1, 21)), key=lambda d: perplexity(train, dev, d, size))
    for name, counts in ("dev", dev), ("test", test):
        found = perplexity(train, counts, discount, size)
        print(f"{name}: perplexity {found:.2f} on {counts.total():,} tokens (discount {discount})")


if __name__ == "__main__":
    main()
