"""One engine for many callers: their sentences join the batch that is being decoded."""

import collections
import contextvars
import math
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from gshard_moe.config import DecodeConfig, Direction
from gshard_moe.decoding.engine import FULL_BATCH_LENGTH, Batch, Engine, compiled_part
from gshard_moe.decoding.lines import first_pass, second_pass
from gshard_moe.decoding.scoring import power_of_two
from gshard_moe.decoding.slots import Job, Output, Request, Shape, Terms
from gshard_moe.decoding.weights import Prepared
from gshard_moe.runs.model import TrainedModel

_MOST_STEPS = 8  # before the engine looks for new sentences
_FINISHING = 8  # or it does so once one sentence in this many has finished
_RETURN_SECONDS = 0.004  # for clients that were just answered to ask again, and join the next steps
_TERMS = 32  # in a sentence, up to which nothing more is compiled

# It is set once nobody waits for what this thread translates.
ABANDONED: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("abandoned")


class Abandoned(Exception):
    """Ends the work for a client that has left."""


class _Lanes(NamedTuple):
    """The programs that can decode a job. Idle slots cost time, so few jobs take the small one."""

    decode: DecodeConfig
    small: Shape
    large: Shape


class _Call:
    def __init__(self, jobs: Sequence[Job], lanes: Sequence[_Lanes]) -> None:
        self.pending = collections.deque(enumerate(zip(jobs, lanes, strict=True)))
        self.found: dict[int, list[Output]] = {}
        self.size = len(jobs)
        self.abandoned = ABANDONED.get(threading.Event())
        self.result: Future[dict[int, list[Output]]] = Future()


class SharedEngine(Engine):
    """Any thread may call it. Callers take turns, so that a long text holds up no short one."""

    def __init__(self, model: TrainedModel, ensemble: Sequence[TrainedModel] = ()) -> None:
        super().__init__(model, ensemble=ensemble)
        self.sentences = 0  # that are waiting or being decoded
        self._inbox: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._calls: collections.deque[_Call] = collections.deque()
        self._batches: dict[tuple[DecodeConfig, Shape], Batch] = {}
        self._weights: list[Prepared] = []
        self._closing, self._is_closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)

    def start(self, direction: Direction, has_terms: bool) -> None:
        """Compiles the programs that requests need, and starts to take them."""
        decode, end = self.model.config.decode, self.model.vocabulary.ends[0]
        passes: list[tuple[DecodeConfig, Terms]]
        passes = [(first_pass(decode), ()), (second_pass(decode), ())]
        passes += [(second_pass(decode), [[[end]] * 2])] if has_terms else []
        with self.model.placement.active():
            self._weights = self.prepared(decode)
            for own, terms in passes:
                job = self.job(Request([end] * 2, direction, terms=terms), own)
                for length in self._usual_length, self.model.config.data.row_length:
                    lanes = self._lanes(job, own, length)
                    for shape in lanes.small, lanes.large:
                        batch = self._batch(lanes.decode, shape)
                        list(batch.advance(batch.slots.admit(), shape.slots + 1, most_steps=1))
        self._thread.start()

    def close(self) -> None:
        with self._closing:
            self._is_closed = True
            self._inbox.put(None)
        self._thread.join()
        self._fail(Abandoned())

    def _outputs(self, jobs: Sequence[Job], decode: DecodeConfig) -> dict[int, list[Output]]:
        call = _Call(jobs, [self._lanes(job, decode, len(job.source)) for job in jobs])
        with self._closing:
            if self._is_closed:
                raise Abandoned
            self._inbox.put(call)
        return call.result.result()

    @property
    def _usual_length(self) -> int:
        return min(FULL_BATCH_LENGTH, power_of_two(self.model.config.data.row_length))

    def _lanes(self, job: Job, decode: DecodeConfig, length: int) -> _Lanes:
        is_long, longest = length > self._usual_length, self.model.config.data.row_length
        padded = power_of_two(max(length, longest)) if is_long else self._usual_length
        compiled, usual = compiled_part(decode), compiled_part(first_pass(self.model.config.decode))
        is_rare = is_long or job.terms or compiled != usual

        small = self.shape([job], 1, padded, decode)
        small = small._replace(keep=small.beams, terms=small.terms and max(small.terms, _TERMS))
        # Sentences arrive a few at a time, so the large lane reads few rows, and is seldom full.
        half = decode.updated(batch_size=math.ceil(decode.batch_size / 2))
        slots = self.shape([job], 1 if is_rare else half.batch_size, padded, half).slots
        return _Lanes(compiled, small, small._replace(slots=max(slots, small.slots)))

    def _batch(self, decode: DecodeConfig, shape: Shape) -> Batch:
        if (decode, shape) not in self._batches:
            verbatim = self.model.config.decode.verbatim
            own = self.batch(self._weights, shape, decode.updated(verbatim=verbatim))
            self._batches[decode, shape] = own
        return self._batches[decode, shape]

    def _work(self) -> None:
        with self.model.placement.active():
            while self._receive():
                try:
                    self._drop_abandoned()
                    self._fill()
                    count = len(self._calls)
                    for batch in self._batches.values():
                        self._advance(batch)
                    self._await_calls(count - len(self._calls))
                except Exception as error:  # a batch's state may be lost, so all start afresh
                    self._batches.clear()
                    self._fail(error)

    def _fail(self, error: Exception) -> None:
        while self._calls:
            self._calls.pop().result.set_exception(error)

    def _receive(self) -> bool:
        """Takes the new calls, and waits for one if there is no work. False once it is closed."""
        self._count()
        while not (self._calls and self._inbox.empty()):
            if not (call := self._inbox.get()):
                return False
            self._calls.append(call)
        self._count()
        return True

    def _await_calls(self, count: int) -> None:
        end = time.monotonic() + _RETURN_SECONDS
        while self._inbox.qsize() < count and time.monotonic() < end:
            time.sleep(_RETURN_SECONDS / 10)

    def _count(self) -> None:
        self.sentences = sum(call.size - len(call.found) for call in self._calls)

    def _drop_abandoned(self) -> None:
        for call in [call for call in self._calls if call.abandoned.is_set()]:
            self._calls.remove(call)
            for batch in self._batches.values():
                batch.slots.drop({(call, i) for i in range(call.size)})
            call.result.set_exception(Abandoned())

    def _fill(self) -> None:
        """Gives the free slots to one sentence of each call in turn."""
        turns = collections.deque(call for call in self._calls if call.pending)
        while turns:
            call = turns.popleft()
            i, (job, lanes) = call.pending[0]
            large = self._batch(lanes.decode, lanes.large)
            is_busy = large.slots.running or self.sentences > lanes.small.slots
            slots = (large if is_busy else self._batch(lanes.decode, lanes.small)).slots
            if len(slots.waiting) < slots.free:
                call.pending.popleft()
                slots.waiting.append(((call, i), job))
                self._calls.remove(call)
                self._calls.append(call)  # so that the others come first the next time
                turns += [call] if call.pending else []

    def _advance(self, batch: Batch) -> None:
        slots = batch.slots
        while slots.waiting or slots.running:
            arrivals = slots.admit()
            finishing = 0 if slots.waiting else math.ceil(len(slots.running) / _FINISHING)
            for (call, i), outputs in batch.advance(arrivals, slots.free + finishing, _MOST_STEPS):
                call.found[i] = outputs
                if len(call.found) == call.size:
                    self._calls.remove(call)
                    call.result.set_result(call.found)
            if finishing:
                return
