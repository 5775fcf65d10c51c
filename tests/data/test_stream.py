"""The format of a shard, and the order of the rows."""

import collections
import io

import grain
import numpy as np
import pytest

from gshard_moe.data.prepared.shards import RowFormat
from gshard_moe.data.prepared.stream import RowOrder


@pytest.mark.parametrize(("sides", "bits"), [(2, 16), (1, 16), (2, 17), (2, 18)])
def test_a_shard_gives_back_its_rows_and_shows_any_changed_bit(sides, bits):
    rng = np.random.default_rng(0)
    rows = rng.integers(2**bits - 1, size=(5, 2, 13), dtype=np.int32)
    rows[:, :, :3], rows[:, : 2 - sides] = (-1, 0, 2**bits - 2), 0
    format = RowFormat(13, sides, bits, 0)
    records = [record.tobytes() for record in np.load(io.BytesIO(format.encode(rows, "a")))]
    np.testing.assert_array_equal(format.decode(records), rows)
    assert all(format.is_sound(record, "a", i) for i, record in enumerate(records))

    first = np.unpackbits(np.frombuffer(records[0], np.uint8))
    changed = [np.packbits(first ^ bit).tobytes() for bit in np.eye(len(first), dtype=np.uint8)]
    assert not any(format.is_sound(x, "a", 0) for x in (*changed, records[1], records[0][:-1], b""))
    assert not format.is_sound(records[0], "b", 0)


def test_the_order_is_the_mix_in_which_earlier_releases_trained():
    rows, weights, seed = [50, 1, 7, 3000], [0.3, 0.0123, 0, 2.7], 5
    seeds = np.random.SeedSequence(seed).generate_state(4).tolist()
    streams = [
        grain.MapDataset.source([(i, row) for row in range(rows[i])]).shuffle(seeds[i]).repeat()
        for i in (0, 1, 3)
    ]
    mix = grain.MapDataset.mix(streams, list(filter(None, weights)))
    order = RowOrder(rows, {0: weights}, seed)
    numbers = [*range(500), *range(4 * 10**9, 4 * 10**9 + 100)]
    assert [order[n] for n in numbers] == [mix[n] for n in numbers]


def test_new_shares_repeat_and_skip_no_row_of_a_bitext():
    phases = {0: [1, 1, 0], 100: [0, 3, 1], 107: [1, 3, 0], 300: [1, 1, 2]}
    order = RowOrder([40, 70, 1000], phases, 0)
    drawn = [order[n] for n in range(700)]
    for bitext, weights in enumerate(np.eye(3)):
        own = [row for row in drawn if row[0] == bitext]
        alone = RowOrder([40, 70, 1000], {0: weights.tolist()}, 0)
        assert own == [alone[n] for n in range(len(own))]
    counts = [collections.Counter(i for i, _ in part) for part in (drawn[:100], drawn[300:])]
    assert counts == [{0: 50, 1: 50}, {0: 100, 1: 100, 2: 200}]
