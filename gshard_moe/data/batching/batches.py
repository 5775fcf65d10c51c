"""From packed rows to the arrays that a model takes."""

from collections.abc import Mapping

import numpy as np

from gshard_moe.config import Direction, RoutingConfig
from gshard_moe.data.batching.packing import in_row
from gshard_moe.data.tokenizers.vocabulary import Vocabulary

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
    for side, token_BL, end in zip(
        ("source", "target"), rows_B2L.swapaxes(0, 1), ends, strict=True
    ):
        batch[side] = np.maximum(token_BL, 0)
        batch[f"{side}_segment"], batch[f"{side}_position"] = _sentences(token_BL, end)
    previous_BL = np.roll(batch["target"], 1, axis=1)
    batch["target_input"] = np.where(batch["target_position"] == 0, start_B[:, None], previous_BL)
    return {name: array.astype(np.int32) for name, array in batch.items()}


def joined_batch(rows_B2L: np.ndarray, end: int) -> Batch:
    """`to_batch` for pairs that make one sequence. A place is the target's if it predicts one.

    The start that a row's prompts share is the source's segment -1, which every pair sees.
    """
    prompt_BL, target_BL = rows_B2L.swapaxes(0, 1)
    is_shared_BL = np.logical_and.accumulate(target_BL == in_row(end), axis=1)
    target_BL = target_BL * ~is_shared_BL
    segment_BL, position_BL = _sentences(target_BL, end)
    position_BL += is_shared_BL.sum(1, keepdims=True) * (segment_BL > 1)
    input_BL = np.where(prompt_BL != 0, prompt_BL, np.roll(target_BL, 1, axis=1))
    batch = {
        "source": np.maximum(prompt_BL, 0),
        "source_segment": np.where(is_shared_BL, -1, segment_BL * (target_BL == 0)),
        "source_position": position_BL,
        "target": np.maximum(target_BL, 0),
        "target_segment": segment_BL * (target_BL != 0),
        "target_position": position_BL,
        "target_input": np.maximum(input_BL, 0) * (segment_BL > 0),
    }
    return {name: array.astype(np.int32) for name, array in batch.items()}


def _sentences(token_BL: np.ndarray, end: int) -> tuple[np.ndarray, np.ndarray]:
    """The segment and the position of each place."""
    index_L = np.arange(token_BL.shape[1])
    is_end_BL = token_BL == in_row(end)
    ended_BL = is_end_BL.cumsum(1) - is_end_BL
    # A full row without an end mark is a part of a language model's long line.
    count_B1 = np.maximum(is_end_BL.sum(1), token_BL.any(1))[:, None]
    real_BL = ended_BL < count_B1
    is_first_BL = np.diff(ended_BL, prepend=-1) > 0
    first_BL = np.maximum.accumulate(index_L * is_first_BL, axis=1)
    return (ended_BL + 1) * real_BL, (index_L - first_BL) * real_BL


def in_batches(
    packed: Mapping[Direction, np.ndarray],
    rows: int,
    vocabulary: Vocabulary,
    routing: RoutingConfig,
) -> list[Batch]:
    """Joins the packed rows of all directions into batches of `rows`, padding the last."""
    labels = [row_label(d, vocabulary, routing) for d, own in packed.items() for _ in own]
    extra = -len(labels) % rows
    label_R3 = np.pad(labels, [(0, extra), (0, 0)])
    rows_R2L = np.pad(np.concatenate(list(packed.values())), [(0, extra), (0, 0), (0, 0)])
    whole = labelled_batch(rows_R2L, label_R3, vocabulary, bool(routing.languages))
    return [{k: v[i : i + rows] for k, v in whole.items()} for i in range(0, len(labels), rows)]


def row_label(direction: Direction, vocabulary: Vocabulary, routing: RoutingConfig) -> Label:
    source, target = map(routing.language_id, direction)
    return vocabulary.start(direction.target), source, target


def labelled_batch(
    rows_B2L: np.ndarray, label_B3: np.ndarray, vocabulary: Vocabulary, has_languages: bool
) -> Batch:
    start_B, *languages = label_B3.T
    if vocabulary.is_joined:
        batch = joined_batch(rows_B2L, vocabulary.ends[1])
    else:
        batch = to_batch(rows_B2L, start_B, vocabulary.ends)
    if has_languages:
        for name, id_B in zip(LANGUAGE_FIELDS, languages, strict=True):
            batch[name] = np.repeat(id_B[:, None], rows_B2L.shape[-1], axis=1).astype(np.int32)
    return batch
