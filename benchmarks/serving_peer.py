"""Our server with CTranslate2 for its engine. `serving.py` starts it.

Arguments: our run, the peer's model, its matrix library, its workers and its batch size.
"""

import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

import ctranslate2

import gshard_moe
from ctranslate2_peer import CORES, LIBRARIES
from gshard_moe.config import DecodeConfig
from gshard_moe.decoding.engine import Engine
from gshard_moe.decoding.slots import Job, Output
from gshard_moe.serving.api import LOOPBACK, Api
from gshard_moe.serving.server import answer, listening
from gshard_moe.serving.service import Service

WAIT_SECONDS = 0.02  # for the clients that were just answered to ask again


class Peer(Engine):
    """Each worker takes the oldest sentence, and fills its batch with those nearest in length."""

    def __init__(
        self, model: gshard_moe.TrainedModel, folder: str, workers: int, size: int
    ) -> None:
        super().__init__(model)
        threads = {"inter_threads": workers, "intra_threads": CORES // workers}
        self._peer = ctranslate2.Translator(folder, compute_type="float32", **threads)
        self._tokens = model.vocabulary.tokens(0)
        self._ids = {token: i for i, token in enumerate(self._tokens)}
        self._inbox: queue.SimpleQueue = queue.SimpleQueue()
        self._waiting: list[tuple[Job, Future]] = []
        self._size, self._lock = size, threading.Lock()
        for _ in range(workers):
            threading.Thread(target=self._work, daemon=True).start()

    def _outputs(self, jobs: Sequence[Job], decode: DecodeConfig) -> dict[int, list[Output]]:
        futures = [Future() for _ in jobs]
        for item in zip(jobs, futures, strict=True):
            self._inbox.put(item)
        return {i: future.result() for i, future in enumerate(futures)}

    def _next_batch(self) -> list[tuple[Job, Future]]:
        with self._lock:
            self._waiting = self._waiting or [self._inbox.get()]
            time.sleep(WAIT_SECONDS * (len(self._waiting) + self._inbox.qsize() < self._size))
            self._waiting += [self._inbox.get() for _ in range(self._inbox.qsize())]
            length = len(self._waiting[0][0].source)
            batch = sorted(self._waiting, key=lambda x: abs(len(x[0].source) - length))[
                : self._size
            ]
            self._waiting = [item for item in self._waiting if item not in batch]
            return batch

    def _work(self) -> None:
        decode = self.model.config.decode
        while batch := self._next_batch():
            results = self._peer.translate_batch(
                [[self._tokens[i] for i in job.source] for job, _ in batch],
                beam_size=decode.beam_size,
                length_penalty=decode.length_penalty,
                max_decoding_length=max(job.limit for job, _ in batch),
            )
            for (_, future), result in zip(batch, results, strict=True):
                ids = [self._ids.get(token, 0) for token in result.hypotheses[0]]
                future.set_result([Output(ids, 0.0, False)])


def main(run: str, folder: str, library: str, workers: str, size: str) -> None:
    os.environ.update(LIBRARIES[library])
    logging.basicConfig(level=logging.INFO, force=True)
    translator = gshard_moe.Translator.load(run)
    translator.engine = Peer(translator.model, folder, int(workers), int(size))
    with listening(LOOPBACK, 0) as listener:
        answer(Api(Service(translator), None), listener)


if __name__ == "__main__":
    main(*sys.argv[1:])
