"""The host's account of the batch: requests, the slots that they get, and their outputs.

Letters in names: B slots, T steps, R rows of L tokens of sources, and S that those share;
A models, and N terms in F forms of U tokens.
"""

import collections
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gshard_moe.config import Direction
from gshard_moe.decoding.beam_search import FORMS, Hypotheses

Array = Any  # NumPy's on the host, and JAX's in the program
Number = Any  # whatever the caller knows a job by
Terms = Sequence[Sequence[Sequence[int]]]  # the tokens of each form of each term


class Request(NamedTuple):
    source: Sequence[int]  # all that the model reads first: with its tags and end mark, or a prompt
    direction: Direction
    prefix: Sequence[int] = ()  # the tokens that the translation must begin with
    stream: tuple[int, int] = (0, 0)  # with `decode.seed`, it fixes the draws of sampling
    framing: int = 0  # how many of the source's tokens make the translation no longer
    terms: Terms = ()  # that the translation must hold. Only beam search can be given any


class Output(NamedTuple):
    ids: list[int]  # without the end mark
    score: float
    is_cut: bool  # by the length limit


class Shape(NamedTuple):
    """The sizes of a decoding program. Each new shape is compiled."""

    slots: int
    beams: int
    keep: int
    steps: int
    length: int  # of the longest source
    rows: int  # of sources, which are read at a time
    row_length: int
    models: int = 1
    terms: int = 0
    term_length: int = 0  # with room for an end


class Job(NamedTuple):
    """A search, or one sample."""

    source: Sequence[int]
    start: int
    given: Sequence[int]  # the tokens that the output begins with
    tags: int  # how many of those only name the language
    limit: int
    keep: int
    languages: Sequence[tuple[int, int]]  # as each model numbers them
    stream: tuple[int, int, int]
    terms: Terms


class Tasks(NamedTuple):
    """The job in each slot."""

    length_B: Array
    start_B: Array
    tags_B: Array
    limit_B: Array
    keep_B: Array
    given_BT: Array  # -1 where the search chooses
    language_BA2: Array
    stream_B3: Array
    term_BNFU: Array  # padded with -1


class Arrivals(NamedTuple):
    """The sources of new jobs, packed into rows. Padding has the slot B."""

    token_RL: Array
    slot_RL: Array
    position_RL: Array
    is_new_B: Array
    is_kept_B: Array  # false where an earlier job is over, or was dropped
    shared: Array  # tokens that all sources begin with. Each row begins with them, for slot 0


class Slots:
    def __init__(self, shape: Shape, end: int, shared: int = 0) -> None:
        """The `waiting` jobs are numbered, and start in order. All have `shared` first tokens."""
        self.waiting: collections.deque[tuple[Number, Job]] = collections.deque()
        self.running: dict[int, Number] = {}  # the number of the job in a slot
        self._shape, self._end, self._shared = shape, end, shared

        def zeros(*sizes: int) -> np.ndarray:
            return np.zeros((shape.slots, *sizes), np.int32)

        self.tasks = Tasks(
            length_B=zeros(),
            start_B=zeros(),
            tags_B=zeros(),
            limit_B=zeros(),
            keep_B=zeros() + 1,
            given_BT=zeros(shape.steps),
            language_BA2=zeros(shape.models, 2),
            stream_B3=zeros(3),
            term_BNFU=zeros(shape.terms, FORMS, shape.term_length),
        )

    @property
    def free(self) -> int:
        return self._shape.slots - len(self.running)

    def admit(self) -> Arrivals:
        """Starts as many jobs as the free slots and the rows have room for."""
        self.tasks = Tasks(*map(np.copy, self.tasks))  # a program may still read the old ones
        B, R, L = self._shape.slots, self._shape.rows, self._shape.row_length
        token_RL, position_RL = np.zeros((2, R, L), np.int32)
        slot_RL, is_new_B = np.full((R, L), B, np.int32), np.zeros(B, bool)
        is_kept_B = np.isin(range(B), list(self.running))
        free = (slot for slot in range(B) if slot not in self.running)
        row, used, S = 0, self._shared, self._shared
        while self.waiting and (slot := next(free, None)) is not None:
            source = self.waiting[0][1].source
            length = len(source) - S
            if used + length > L:
                row, used = row + 1, S
            if row == R:
                break
            self.running[slot], job = self.waiting.popleft()
            self._describe(slot, job)
            token_RL[row, :S], slot_RL[row, :S], position_RL[row, :S] = source[:S], 0, range(S)
            place = row, slice(used, used + length)
            token_RL[place], slot_RL[place] = source[S:], slot
            position_RL[place] = range(S, len(source))
            is_new_B[slot] = True
            used += length
        return Arrivals(token_RL, slot_RL, position_RL, is_new_B, is_kept_B, np.int32(S))

    def drop(self, numbers: Collection[Number]) -> None:
        """Frees the slots of these running jobs, which the next `admit` tells the program."""
        self.running = {slot: own for slot, own in self.running.items() if own not in numbers}

    def release(self, done_B: Array, found: Hypotheses) -> Iterator[tuple[Number, list[Output]]]:
        """Frees the slots that are done, and yields their jobs' numbers and outputs."""
        for slot in [slot for slot in self.running if done_B[slot]]:
            limit = self.tasks.limit_B[slot]
            keep = self.tasks.keep_B[slot]
            ranked = enumerate(zip(*(x[slot, :keep] for x in found), strict=True))
            outputs = [
                Output(ids[:length].tolist(), float(score), bool(length == limit))
                for rank, (ids, length, score) in ranked
                if rank == 0 or np.isfinite(score)
            ]
            yield self.running.pop(slot), outputs

    def _describe(self, slot: int, job: Job) -> None:
        given_T = np.full(self._shape.steps, -1)
        given_T[: len(job.given)] = job.given
        given_T[job.limit] = self._end
        term_NFU = np.full(self.tasks.term_BNFU.shape[1:], -1)
        for term_FU, forms in zip(term_NFU, job.terms, strict=False):
            for term_U, ids in zip(term_FU, forms, strict=True):
                term_U[: len(ids)] = ids
        numbers = len(job.source), job.start, job.tags, job.limit, job.keep
        row = *numbers, given_T, job.languages, job.stream, term_NFU
        for column, value in zip(self.tasks, row, strict=True):
            column[slot] = value
