"""Decoding many sentences, from ids to ids, in a batch that is refilled as they finish."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gshard_moe.cluster.processes import on_all
from gshard_moe.config import DecodeConfig
from gshard_moe.decoding import program
from gshard_moe.decoding.scoring import SHORTEST_ROW, power_of_two
from gshard_moe.decoding.slots import Job, Output, Request, Shape, Slots
from gshard_moe.decoding.weights import Prepared, Preparer
from gshard_moe.hardware.memory import require_memory
from gshard_moe.kernels import choice
from gshard_moe.kernels.decoding import cache_dtype, skips_padding
from gshard_moe.runs.model import TrainedModel

_USUAL_LENGTH = 32
_FULL_BATCH_LENGTH = 128  # longer sentences go in smaller batches, to bound memory
_FEW_SLOTS = 8  # to which the batch shrinks for few sentences
_MOST_COPIES = 2**16  # samples of one request, whose draws differ from those of the next
_PROMPT_ROW = 512  # tokens. Each row reads the shared start again, and attends over all of itself.
_REFILL = 4  # the batch is refilled once one slot in this many is free

_Numbered = tuple[int, Job]

_empty = jax.jit(program.empty, static_argnames=("shape", "precision"))


class Engine:
    def __init__(self, model: TrainedModel, translates: bool = True) -> None:
        self._model, self._translates = model, translates
        self._writable_V = model.vocabulary.writable()
        self._prepared = Preparer(model.graph)
        self._has_encoder = bool(model.config.model.encoder_layers)

    def __call__(
        self, requests: Sequence[Request], decode: DecodeConfig, keep: int = 1
    ) -> list[list[Output]]:
        """Up to `keep` outputs for each request, best first; or with sampling, `keep` samples."""
        if not requests:
            return []
        copies, keep = (keep, 1) if decode.samples else (1, keep)
        jobs = [self._job(request, decode, i) for request in requests for i in range(copies)]
        found: dict[int, list[Output]] = {}
        with self._model.placement.active():
            weights = self._prepared(self._model.weights, decode.precision)
            for length, group in _by_length(jobs):
                shape = self._shape([job for _, job in group], length, decode, keep)
                found.update(self._decode(weights, group, shape, decode))
        return [
            [output for i in range(first, first + copies) for output in found[i]]
            for first in range(0, len(jobs), copies)
        ]

    def _job(self, request: Request, decode: DecodeConfig, copy: int) -> Job:
        vocabulary, routing = self._model.vocabulary, self._model.config.model.routing
        (source, target), (line, part) = request.direction, request.stream
        tags = vocabulary.target_prefix(target)
        length = len(request.source) - request.framing
        if self._has_encoder:
            read, start = request.source, vocabulary.start(target)
        else:  # a prompt's last token is the first input of the search
            *read, start = request.source
        return Job(
            source=read,
            start=start,
            given=[*tags, *request.prefix],
            tags=len(tags),
            limit=len(tags) + max(_limit(length, decode), len(request.prefix)),
            languages=(routing.language_id(source), routing.language_id(target)),
            stream=((part * _MOST_COPIES + copy) % 2**31, decode.seed, line % 2**31),
        )

    def _shape(self, jobs: Sequence[Job], length: int, decode: DecodeConfig, keep: int) -> Shape:
        shards = self._model.placement.count("batch")
        slots = max(1, decode.batch_size * _FULL_BATCH_LENGTH // max(length, _FULL_BATCH_LENGTH))
        # Where idle slots are computed too, a closer fit is worth another compilation.
        enough, growth = _FEW_SLOTS, 8 if skips_padding() else 2
        while enough < len(jobs):
            enough *= growth
        slots = min(slots, enough)
        rows = math.ceil(slots / _REFILL * min(length, _USUAL_LENGTH) / length)
        row_length = length
        if not self._has_encoder and shards == 1:
            together = min(rows, max(_PROMPT_ROW // length, 1))
            rows, row_length = math.ceil(rows / together), together * length
        usual = max(job.tags for job in jobs) + _limit(length, decode)
        return Shape(
            slots=slots + -slots % shards,
            beams=1 if decode.samples else decode.beam_size,
            keep=keep,
            steps=1 + max(usual, *(job.limit for job in jobs)),
            length=length,
            rows=rows + -rows % shards,
            row_length=row_length,
        )

    def _decode(
        self, weights: Prepared, jobs: Sequence[_Numbered], shape: Shape, decode: DecodeConfig
    ) -> Iterator[tuple[int, list[Output]]]:
        self._require_memory(shape, decode)
        options = choice.decoding_options(cache_dtype(decode.precision))
        run, end = (
            _runner(self._model.placement.replicated, **options),
            self._model.vocabulary.ends[1],
        )
        fixed = {"shape": shape, "decode": _compiled_part(decode), "end": end}
        model, decoder = weights
        vocabulary, writable_V = self._model.vocabulary, self._writable_V.copy()
        if self._translates:  # samples of a language model stay unbiased
            writable_V[vocabulary.forbidden(decode)] = False
        else:
            vocabulary = vocabulary.with_prompt(None)
        closing = vocabulary.closing(ends_at_line=not decode.verbatim)
        closing_V = np.isin(np.arange(len(writable_V)), closing) if closing else None
        shared = 0 if self._has_encoder else _shared_start([job for _, job in jobs])
        slots = Slots(shape, jobs, end, shared)
        state = _empty(decoder, shape=shape, precision=decode.precision)
        while slots.waiting or slots.running:
            arrivals = slots.admit()
            wanted = math.ceil(shape.slots / _REFILL) if slots.waiting else shape.slots
            inputs = writable_V, closing_V, arrivals, slots.tasks, np.int32(wanted)
            state, found = run(state, model, decoder, *inputs, **fixed)
            only_reads = shape.slots - len(slots.running) >= wanted
            if not only_reads:
                yield from slots.release(*jax.device_get(found))

    def _require_memory(self, shape: Shape, decode: DecodeConfig) -> None:
        """Counts the cache, and one step's attention scores and logits."""
        config, count = self._model.config.model, self._model.placement.count
        item = jnp.dtype(cache_dtype(decode.precision)).itemsize
        places = shape.steps + shape.length / shape.beams
        cache = 2 * config.decoder_layers * places * config.attention.kv_width * item
        scores = 0 if skips_padding() else 4 * config.heads * places * shape.beams
        logits = 8 * self._model.vocabulary.target.size / count("vocab")
        hypotheses = shape.slots * shape.beams
        size = hypotheses * ((cache + scores) / count("heads") + logits) / count("batch")
        what = f"Decoding {hypotheses:,} hypotheses of up to {shape.steps - 1:,} tokens"
        remedy = "Lower decode.beam_size, decode.batch_size or decode.max_length."
        on_all(lambda: require_memory(self._model.mesh, size, what, remedy))


@functools.cache
def _runner(replicated: jax.sharding.Sharding, **options: Any) -> Callable[..., Any]:
    """The decoding program. All engines share it, so that models of one shape compile once."""
    return jax.jit(
        program.run,
        static_argnames=("shape", "decode", "end"),
        donate_argnums=0,
        out_shardings=(None, replicated),
        compiler_options=options,
    )


def _limit(source_length: int, decode: DecodeConfig) -> int:
    return decode.max_length or 2 * source_length + 16


def _shared_start(jobs: Sequence[Job]) -> int:
    """How many tokens all prompts begin with. A router may treat languages differently."""
    columns = zip(*([job.languages, *job.source] for job in jobs), strict=False)
    alike = itertools.takewhile(lambda column: len(set(column)) == 1, columns)
    return len(list(alike)[1:])


def _by_length(jobs: Sequence[Job]) -> Iterator[tuple[int, list[_Numbered]]]:
    """Groups that share a padded length. The longest jobs come first, so that all end together."""
    shortest, merged = SHORTEST_ROW, 0
    if skips_padding():  # so that one program serves all usual lengths
        shortest, merged = _USUAL_LENGTH, _FULL_BATCH_LENGTH

    def padded(job: _Numbered) -> int:
        return max(shortest, power_of_two(max(len(job[1].source), 1)))

    order = sorted(enumerate(jobs), key=lambda job: -len(job[1].source))
    for _, members in itertools.groupby(order, lambda job: max(padded(job), merged)):
        group = list(members)
        yield padded(group[0]), group


def _compiled_part(decode: DecodeConfig) -> DecodeConfig:
    """Drops the settings that the program does not read, so that they cause no compilation."""
    unread = "max_length", "batch_size", "seed", "split_sentences", "keep_symbols", "verbatim"
    return DecodeConfig(**decode.model_dump(exclude=set(unread)))
