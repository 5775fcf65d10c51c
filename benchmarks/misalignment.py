"""How many sound pairs `check` takes for misaligned, and how often it finds a planted fault.

    python benchmarks/misalignment.py 'mix32/train.{pair}.{lang}.xz'

The corpus pairs each language with English, and is taken to be right: any alarm counts as false.
"""

import sys

import numpy as np

from gshard_moe.config import DataConfig
from gshard_moe.data.corpus.alignment import misaligned_stretches
from gshard_moe.data.corpus.discovery import training_corpus

TRIALS, CONTEXT = 10, 4000  # for each direction, and the pairs in each trial
# The pairs in a stretch, and the lines by which its targets are shifted. None shuffles them.
FAULTS = [(30, 1), (50, 1), (50, 3), (200, 1), (200, 50), (CONTEXT, 1), (50, None), (200, None)]


def is_found(length_N2: np.ndarray, size: int, shift: int | None, rng: np.random.Generator) -> bool:
    """Whether more than half of a stretch is flagged, planted at a random place."""
    start = rng.integers(len(length_N2) - CONTEXT + 1)
    length_C2 = length_N2[start : start + CONTEXT].copy()
    planted = slice((CONTEXT - size) // 2, (CONTEXT + size) // 2)
    target_K = length_C2[planted, 1]
    length_C2[planted, 1] = np.roll(target_K, shift) if shift else rng.permutation(target_K)
    is_flagged_C = np.zeros(CONTEXT, bool)
    for first, last in misaligned_stretches(length_C2):
        is_flagged_C[first - 1 : last] = True
    return is_flagged_C[planted].mean() > 0.5


def main(source: str) -> None:
    corpus = training_corpus(DataConfig(train=source, directions="xx-en"))
    lengths = [np.array([list(map(len, file.read())) for file in b.files]).T for b in corpus]
    pairs = sum(map(len, lengths))
    alarms = sum(last - first + 1 for own in lengths for first, last in misaligned_stretches(own))
    print(f"False alarms: {alarms:,} of {pairs:,} pairs, or {1e4 * alarms / pairs:.2f} in 10,000")
    trials = [own for own in lengths if len(own) >= CONTEXT] * TRIALS
    for size, shift in FAULTS:
        rng = np.random.default_rng(0)
        found = sum(is_found(own, size, shift, rng) for own in trials)
        fault = f"shifted by {shift}" if shift else "shuffled"
        print(f"{size:,} pairs {fault}: {found} of {len(trials)} found")


if __name__ == "__main__":
    main(sys.argv[1])
