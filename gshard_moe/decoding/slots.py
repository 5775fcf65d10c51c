"""The host's account of the batch: requests, the slots that they get, and their outputs.

Letters in names: B slots, T steps, R rows of L tokens of sources, and S that those share.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gshard_moe.config import Direction
from gshard_moe.decoding.beam_search import Hypotheses

Array = Any  # NumPy's on the host, and JAX's in the program


class Request(NamedTuple):
    source: Sequence[int]  # all that the model reads first: with its tags and end mark, or a prompt
    direction: Direction
    prefix: Sequence[int] = ()  # the tokens that the translation must begin with
    stream: tuple[int, int] = (0, 0)  # with `decode.seed`, it fixes the draws of sampling
    framing: int = 0  # how many of the source's tokens make the translation no longer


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


class Job(NamedTuple):
    """A search, or one sample."""

    source: Sequence[int]
    start: int
    given: Sequence[int]  # the tokens that the output begins with
    tags: int  # how many of those only name the language
    limit: int
    languages: tuple[int, int]
    stream: tuple[int, int, int]


class Tasks(NamedTuple):
    """The job in each slot."""

    length_B: Array
    start_B: Array
    tags_B: Array
    limit_B: Array
    given_BT: Array  # -1 where the search chooses
    language_B2: Array
    stream_B3: Array


class Arrivals(NamedTuple):
    """The sources of new jobs, packed into rows. Padding has the slot B."""

    token_RL: Array
    slot_RL: Array
    position_RL: Array
    is_new_B: Array
    shared: Array  # tokens that all sources begin with. Each row begins with them, for slot 0


class Slots:
    def __init__(
        self, shape: Shape, jobs: Iterable[tuple[int, Job]], end: int, shared: int = 0
    ) -> None:
        """`jobs` are numbered, and are started in their order. They share their first tokens."""
        self.waiting = collections.deque(jobs)
        self.running: dict[int, int] = {}  # the number of the job in a slot
        self._shape, self._end, self._shared = shape, end, shared

        def zeros(*sizes: int) -> np.ndarray:
            return np.zeros((shape.slots, *sizes), np.int32)

        self.tasks = Tasks(
            length_B=zeros(),
            start_B=zeros(),
            tags_B=zeros(),
            limit_B=zeros(),
            given_BT=zeros(shape.steps),
            language_B2=zeros(2),
            stream_B3=zeros(3),
        )

    def admit(self) -> Arrivals:
        """Starts as many jobs as the free slots and the rows have room for."""
        self.tasks = Tasks(*map(np.copy, self.tasks))  # a program may still read the old ones
        B, R, L = self._shape.slots, self._shape.rows, self._shape.row_length
        token_RL, position_RL = np.zeros((2, R, L), np.int32)
        slot_RL, is_new_B = np.full((R, L), B, np.int32), np.zeros(B, bool)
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
        return Arrivals(token_RL, slot_RL, position_RL, is_new_B, np.int32(S))

    def release(self, done_B: np.ndarray, found: Hypotheses) -> Iterator[tuple[int, list[Output]]]:
        """Frees the slots that are done, and yields their jobs' numbers and outputs."""
        for slot in [slot for slot in self.running if done_B[slot]]:
            limit = self.tasks.limit_B[slot]
            ranked = enumerate(zip(*(x[slot] for x in found), strict=True))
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
        row = len(job.source), job.start, job.tags, job.limit, given_T, job.languages, job.stream
        for column, value in zip(self.tasks, row, strict=True):
            column[slot] = value
