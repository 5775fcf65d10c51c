import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gshard_moe.config import Config, DataConfig
from gshard_moe.data.batching.batches import to_batch
from gshard_moe.data.batching.packing import pack
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.data.tokenizers.vocabulary import build_vocabulary
from tests.stored import training_rows

END, START = 9, 10
SENTENCE = st.lists(st.integers(0, 8), max_size=11).map(lambda ids: (*ids, END))


def pairs_in(batch):
    return [
        tuple(
            tuple(batch[side][row, batch[f"{side}_segment"][row] == segment].tolist())
            for side in ("source", "target")
        )
        for row, segments in enumerate(batch["source_segment"])
        for segment in range(1, segments.max() + 1)
    ]


@given(st.lists(st.tuples(SENTENCE, SENTENCE), min_size=1, max_size=60))
def test_packing_loses_repeats_splits_and_crosses_no_pair(pairs):
    rows = pack(*zip(*pairs, strict=True), 12)
    assert sorted(pairs_in(to_batch(rows, np.full(len(rows), START), (END, END)))) == sorted(pairs)


def test_each_sentence_starts_afresh():
    rows = np.array([[[1, END, 0, END, 0, 0], [0, 2, END, 3, END, 0]]])
    batch = to_batch(rows, np.array([START]), (END, END))
    assert batch["source_segment"].tolist() == [[1, 1, 2, 2, 0, 0]]
    assert batch["target_position"].tolist() == [[0, 1, 2, 0, 1, 0]]
    assert batch["target_input"][0, :5].tolist() == [START, 0, 2, START, 3]


@pytest.fixture
def stream(write, tmp_path):
    """400 short German pairs, and 25 long French ones."""
    write("t.de-en.de", "".join(f"a {i}\n" for i in range(400)) + f"\n{'1' * 99}\n")
    write("t.de-en.en", "de.\n" * 402)
    write("t.fr-en.fr", "".join(f"{'b ' * 12}{i}\n" for i in range(25)))
    write("t.fr-en.en", "fr.\n" * 25)

    def stream(rows, seed=0, french=1, **options):
        path = f"{tmp_path}/t.{{pair}}.{{lang}}"
        train = [
            {"path": path, "directions": d, "weight": w}
            for d, w in [("de-en", 1), ("fr-en", french)]
        ]
        config = DataConfig(train=train, directions="xx-en", row_length=32, **options)
        vocabulary = build_vocabulary(config, training_corpus(config))
        batch = training_rows(Config(data=config, seed=seed), vocabulary).load(np.array(rows))
        return [tuple(vocabulary.decode_target(ids[:-1]) for ids in p) for p in pairs_in(batch)]

    return stream


@pytest.mark.parametrize(("temperature", "french", "ratio"), [(1, 1, 16), (2, 1, 4), (1, 8, 2)])
def test_temperature_and_weights_set_the_shares_of_pairs(stream, temperature, french, ratio):
    pairs = stream(range(2000), french=french, temperature=temperature)
    counts = collections.Counter(target for _, target in pairs)
    assert counts["de."] / counts["fr."] == pytest.approx(ratio, rel=0.05)
    assert len(set(pairs)) == 425


def test_a_row_depends_on_its_number_and_the_seed_alone(stream):
    late = 10**9
    assert stream([late, -1, 5]) == stream([late]) + stream([5])
    assert stream(range(20)) != stream(range(20), seed=1)
