"""From packed rows to the arrays that a model takes."""

import functools
import logging
from collections.abc import Mapping, Sequence

import grain
import numpy as np

from gshard_moe.config import DataConfig, Direction, RoutingConfig
from gshard_moe.data.batching.packing import in_row
from gshard_moe.data.batching.token_cache import CachedRows, cached_rows
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.tokenizers.vocabulary import Vocabulary

log = logging.getLogger(__name__)

Batch = dict[str, np.ndarray]
Label = tuple[int, int, int]  # a row's first decoder input, source language and target language

FIELDS = (
    "source",
    "source_segment",
    "source_position",
    "target",
    "target_segment",
    "target_position",
    "target_input",
)
LANGUAGE_FIELDS = ("source_language", "target_language")  # only for a router that uses them


def to_batch(rows_B2L: np.ndarray, start_B: np.ndarray, ends: tuple[int, int]) -> Batch:
    """The [B,L] arrays of `FIELDS`. Segments number a row's sentences from 1; 0 is padding."""
    batch = {}
    index_L = np.arange(rows_B2L.shape[-1])
    for side, token_BL, end in zip(
        ("source", "target"), rows_B2L.swapaxes(0, 1), ends, strict=True
    ):
        is_end_BL = token_BL == in_row(end)
        ended_BL = is_end_BL.cumsum(1) - is_end_BL
        # A full row without an end mark is a part of a language model's long line.
        count_B1 = np.maximum(is_end_BL.sum(1), token_BL.any(1))[:, None]
        real_BL = ended_BL < count_B1
        is_first_BL = np.diff(ended_BL, prepend=-1) > 0
        batch[side] = np.maximum(token_BL, 0)
        batch[f"{side}_segment"] = (ended_BL + 1) * real_BL
        first_BL = np.maximum.accumulate(index_L * is_first_BL, axis=1)
        batch[f"{side}_position"] = (index_L - first_BL) * real_BL
    previous_BL = np.roll(batch["target"], 1, axis=1)
    batch["target_input"] = np.where(batch["target_position"] == 0, start_B[:, None], previous_BL)
    return {name: array.astype(np.int32) for name, array in batch.items()}


def in_batches(
    packed: Mapping[Direction, np.ndarray],
    rows: int,
    vocabulary: Vocabulary,
    routing: RoutingConfig,
) -> list[Batch]:
    """Joins the packed rows of all directions into batches of `rows`, padding the last."""
    labels = [_label(d, vocabulary, routing) for d, own in packed.items() for _ in own]
    extra = -len(labels) % rows
    label_R3 = np.pad(labels, [(0, extra), (0, 0)])
    rows_R2L = np.pad(np.concatenate(list(packed.values())), [(0, extra), (0, 0), (0, 0)])
    whole = _labelled_batch(rows_R2L, label_R3, vocabulary.ends, bool(routing.languages))
    return [{k: v[i : i + rows] for k, v in whole.items()} for i in range(0, len(labels), rows)]


class TrainingRows:
    """An endless, shuffled mix of the corpus, in which row n depends on n and the seed alone.

    So there is no iterator to save, and any process can load any part of any batch.
    """

    def __init__(
        self,
        config: DataConfig,
        corpus: Corpus,
        vocabulary: Vocabulary,
        seed: int,
        routing: RoutingConfig | None = None,
    ) -> None:
        self.parts = parts = cached_rows(corpus, vocabulary, config.row_length)
        _report_skipped(corpus, parts, config.row_length)
        shares = corpus.shares([part.counts["pairs"] for part in parts])
        seeds = np.random.SeedSequence(seed).generate_state(len(parts))
        streams, weights = [], []
        for bitext, part, share, own_seed in zip(corpus, parts, shares, seeds, strict=True):
            if share:
                label = functools.partial(_labelled, _label(bitext.direction, vocabulary, routing))
                stream = grain.MapDataset.source(part).shuffle(int(own_seed)).repeat()
                streams.append(stream.map(label))
                weights.append(share * len(part) / part.counts["pairs"])  # shares count pairs
        self._mix = grain.MapDataset.mix(streams, weights)
        self._length = config.row_length
        self._has_languages = bool(routing and routing.languages)
        self._ends = vocabulary.ends

    def load(self, numbers: np.ndarray) -> Batch:
        """The rows with these numbers, shaped like `numbers`. Number -1 is a row of padding."""
        rows_B2L = np.zeros((numbers.size, 2, self._length), np.int32)
        label_B3 = np.zeros((numbers.size, 3), np.int32)
        for i, number in enumerate(numbers.ravel().tolist()):
            if number >= 0:
                label_B3[i], rows_B2L[i] = self._mix[number]
        batch = _labelled_batch(rows_B2L, label_B3, self._ends, self._has_languages)
        return {name: array.reshape(*numbers.shape, -1) for name, array in batch.items()}


def _label(direction: Direction, vocabulary: Vocabulary, routing: RoutingConfig | None) -> Label:
    source, target = map(routing.language_id, direction) if routing else (0, 0)
    return vocabulary.start(direction.target), source, target


def _labelled(label: Label, row_2L: np.ndarray) -> tuple[Label, np.ndarray]:
    return label, row_2L


def _labelled_batch(
    rows_B2L: np.ndarray, label_B3: np.ndarray, ends: tuple[int, int], has_languages: bool
) -> Batch:
    start_B, *languages = label_B3.T
    batch = to_batch(rows_B2L, start_B, ends)
    if has_languages:
        for name, id_B in zip(LANGUAGE_FIELDS, languages, strict=True):
            batch[name] = np.repeat(id_B[:, None], rows_B2L.shape[-1], axis=1).astype(np.int32)
    return batch


def _report_skipped(corpus: Corpus, parts: Sequence[CachedRows], length: int) -> None:
    def total(kind: str) -> str:
        return f"{sum(part.counts[kind] for part in parts):,}"

    log.info(
        "Corpus: %s %s; skipped %s empty and %s longer than data.row_length (%d)",
        total("pairs"),
        "pairs" if corpus.translates else "lines",
        total("empty"),
        total("too_long"),
        length,
    )
