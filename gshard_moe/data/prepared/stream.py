"""The rows that training reads: an endless, shuffled mix, in which any row can be read alone."""

import bisect
import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np

from gshard_moe.config import Config
from gshard_moe.data.batching.batches import Batch, labelled_batch, row_label
from gshard_moe.data.prepared.folder import Prepared
from gshard_moe.data.prepared.manifest import REMAKE, Entry
from gshard_moe.data.prepared.shards import shard_name
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import RunError

_RAREST = 100  # the whole number that stands for the smallest share
_SHUFFLE_ROUNDS = 4
_AHEAD = 4  # batches


class _Phase(NamedTuple):
    """A stretch of the stream in which the shares stay the same."""

    first_row: int
    proportions: Mapping[int, int]  # by bitext
    offsets: Mapping[int, int]  # to add to what `_drawn` counts, for the earlier phases


class RowOrder:
    """Which row of which bitext is row n. That depends on n and the seed alone.

    Bitexts take turns in fixed proportions, and each is shuffled anew for each of its epochs.
    Stored runs resume in this order, so it must never change.
    """

    def __init__(
        self, rows: Sequence[int], weights: Mapping[int, Sequence[float]], seed: int
    ) -> None:
        """`weights` has each bitext's share of the rows, from a row on."""
        self._rows = rows
        self._seeds = np.random.SeedSequence(seed).generate_state(len(rows)).tolist()
        self._phases: list[_Phase] = []
        drawn: dict[int, int] = collections.defaultdict(int)
        for first, own in sorted(weights.items()):
            if self._phases:
                _, proportions, offsets = self._phases[-1]
                drawn |= {i: offsets[i] + count for i, count in _drawn(first, proportions)}
            scale = _RAREST / min(filter(None, own))
            proportions = {i: int(weight * scale) for i, weight in enumerate(own) if weight}
            offsets = {i: drawn[i] - count for i, count in _drawn(first, proportions)}
            self._phases.append(_Phase(first, proportions, offsets))

    def __getitem__(self, number: int) -> tuple[int, int]:
        place = bisect.bisect_right(self._phases, number, key=lambda phase: phase.first_row)
        _, proportions, offsets = self._phases[place - 1]
        counts = zip(_drawn(number, proportions), _drawn(number + 1, proportions), strict=True)
        bitext, turn = next(before for before, after in counts if before != after)
        epoch, index = divmod(offsets[bitext] + turn, self._rows[bitext])
        seed = (self._seeds[bitext] + epoch) % 2**32
        last = self._rows[bitext] - 1
        return bitext, grain.experimental.index_shuffle(index, last, seed, _SHUFFLE_ROUNDS)


def _drawn(rows: int, proportions: Mapping[int, int]) -> Iterator[tuple[int, int]]:
    """How many of the first `rows` each bitext has. Each takes its share of what is left."""
    whole = sum(proportions.values())
    for bitext, part in proportions.items():
        left = rows * (whole - part) // whole
        yield bitext, rows - left
        rows, whole = left, whole - part


class TrainingRows:
    """There is no iterator to save, and any process can load any part of any batch."""

    def __init__(
        self,
        config: Config,
        prepared: Prepared,
        vocabulary: Vocabulary,
        rows_before: Callable[[int], int] | None = None,
        last_step: int | None = None,
    ) -> None:
        """`rows_before` gives the first row of a step, for a run whose batch size has changed."""
        rows_before = rows_before or (lambda step: (step - 1) * config.data.batch_rows)
        steps, routing = prepared.phases(last_step or config.train.steps), config.model.routing
        weights = {rows_before(step): prepared.row_weights(step) for step in steps}
        self._order = RowOrder([bitext.rows for bitext in prepared], weights, config.seed)
        self._batch_rows = config.data.batch_rows
        self._prepared, self._format = prepared, prepared.manifest.row_format
        self._shards = [_Shards(bitext) for bitext in prepared]
        self._label_D3 = np.array([row_label(x.direction, vocabulary, routing) for x in prepared])
        self._has_languages = bool(routing.languages)
        self._vocabulary = vocabulary

    def batches(
        self, places: np.ndarray, seen: int, steps: int, then: Callable[[Batch], Any] = dict
    ) -> Iterator[Any]:
        """The rows at these `places` of each batch after `seen` rows, loaded ahead in threads."""

        def load(step: int) -> Any:
            first = seen + step * self._batch_rows
            return then(self.load(np.where(places < 0, -1, first + places)))

        threads = _AHEAD if self._prepared.store.is_remote else 1
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=_AHEAD)
        return iter(grain.MapDataset.range(steps).map(load).to_iter_dataset(options))

    def locate(self, number: int) -> tuple[int, str, int]:
        """A row's bitext, its shard, and its place in that."""
        bitext, row = self._order[number]
        return bitext, *self._shards[bitext].locate(row)

    def load(self, numbers: np.ndarray) -> Batch:
        """The rows with these numbers, shaped like `numbers`. Number -1 is a row of padding."""
        rows_B2L = np.zeros((numbers.size, 2, self._format.length), np.int32)
        label_B3 = np.zeros((numbers.size, 3), np.int32)
        is_real_B = numbers.ravel() >= 0
        if picked := list(map(self.locate, numbers.ravel()[is_real_B].tolist())):
            rows_B2L[is_real_B] = self._read(picked)
            label_B3[is_real_B] = self._label_D3[[bitext for bitext, _, _ in picked]]
        batch = labelled_batch(rows_B2L, label_B3, self._vocabulary, self._has_languages)
        return {name: array.reshape(*numbers.shape, -1) for name, array in batch.items()}

    def _read(self, picked: Sequence[tuple[int, str, int]]) -> np.ndarray:
        store, format = self._prepared.store, self._format
        _, names, rows = zip(*picked, strict=True)
        sizes = [format.record.itemsize] * len(rows)
        records = store.ranges(names, list(map(format.offset, rows)), sizes)
        for (bitext, name, row), record in zip(picked, records, strict=True):
            if not format.is_sound(record, name, row):
                own = self._prepared.bitexts[bitext]
                remedy = REMAKE if self._prepared.config.prepared else "Run the same command."
                raise RunError(
                    f"The shard {store.path(name)} is damaged or missing, at row {row}. It holds "
                    f"{own.direction} of {own.origin}. The checkpoints are unharmed. {remedy}"
                )
        return format.decode(records)


class _Shards:
    def __init__(self, bitext: Entry) -> None:
        self._files = bitext.shards

    def locate(self, row: int) -> tuple[str, int]:
        """The shard that holds a row of the bitext, and the row's place in it."""
        first_row_S, first_shard_F = self._firsts
        shard = int(first_row_S.searchsorted(row, "right")) - 1
        file = int(first_shard_F.searchsorted(shard, "right")) - 1
        name = shard_name(self._files[file][0], shard - int(first_shard_F[file]))
        return name, row - int(first_row_S[shard])

    @functools.cached_property
    def _firsts(self) -> tuple[np.ndarray, np.ndarray]:
        rows = [count for _, own in self._files for count in own]
        return np.cumsum([0, *rows]), np.cumsum([0, *(len(own) for _, own in self._files)])
