"""Decoding many sentences, from ids to ids, in a batch that is refilled as they finish."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gshard_moe.cluster.processes import on_all
from gshard_moe.config import DecodeConfig
from gshard_moe.config.run import ENDLESS
from gshard_moe.decoding import program
from gshard_moe.decoding.scoring import SHORTEST_ROW, power_of_two
from gshard_moe.decoding.slots import Arrivals, Job, Number, Output, Request, Shape, Slots
from gshard_moe.decoding.weights import Prepared, Preparer
from gshard_moe.hardware.memory import require_memory
from gshard_moe.kernels import choice
from gshard_moe.kernels.decoding import cache_dtype, skips_padding
from gshard_moe.runs.model import TrainedModel

_USUAL_LENGTH = 32
FULL_BATCH_LENGTH = 128  # longer sentences go in smaller batches, to bound memory
_FEW_SLOTS = 8  # to which the batch shrinks for few sentences
_MOST_COPIES = 2**16  # samples of one request, whose draws differ from those of the next
_PROMPT_ROW = 512  # tokens. Each row reads the shared start again, and attends over all of itself.
_REFILL = 4  # the batch is refilled once one slot in this many is free
_USUAL_TERMS, _USUAL_TERM_LENGTH = 8, 32

Numbered = tuple[int, Job]

_empty = jax.jit(program.empty, static_argnames=("shape", "precision"))


class Engine:
    def __init__(
        self, model: TrainedModel, translates: bool = True, ensemble: Sequence[TrainedModel] = ()
    ) -> None:
        """The models of the `ensemble` share the vocabulary and the mesh of `model`."""
        self.model, self._models, self._translates = model, [model, *ensemble], translates
        self._writable_V = model.vocabulary.writable()
        self._preparers = [Preparer(own.graph) for own in self._models]
        self._has_encoder = bool(model.config.model.encoder_layers)

    def __call__(
        self, requests: Sequence[Request], decode: DecodeConfig, keep: int = 1
    ) -> list[list[Output]]:
        """Up to `keep` outputs for each request, best first; or with sampling, `keep` samples."""
        if not requests:
            return []
        copies, keep = (keep, 1) if decode.samples else (1, keep)
        jobs = [self.job(request, decode, keep, i) for request in requests for i in range(copies)]
        found = self._outputs(jobs, decode)
        return [
            [output for i in range(first, first + copies) for output in found[i]]
            for first in range(0, len(jobs), copies)
        ]

    def job(self, request: Request, decode: DecodeConfig, keep: int = 1, copy: int = 0) -> Job:
        vocabulary = self.model.vocabulary
        (source, target), (line, part) = request.direction, request.stream
        tags = vocabulary.target_prefix(target)
        length = len(request.source) - request.framing
        if self._has_encoder:
            read, start = request.source, vocabulary.start(target)
        else:  # a prompt's last token is the first input of the search
            *read, start = request.source
        needed = len(request.prefix) + sum(max(map(len, forms)) for forms in request.terms)
        routings = (model.config.model.routing for model in self._models)
        return Job(
            source=read,
            start=start,
            given=[*tags, *request.prefix],
            tags=len(tags),
            limit=len(tags) + max(_limit(length, decode), needed),
            keep=keep,
            languages=tuple((own.language_id(source), own.language_id(target)) for own in routings),
            stream=((part * _MOST_COPIES + copy) % 2**31, decode.seed, line % 2**31),
            terms=request.terms,
        )

    def shape(self, jobs: Sequence[Job], count: int, length: int, decode: DecodeConfig) -> Shape:
        """For `count` jobs like these, whose sources are padded to `length`."""
        shards = self.model.placement.count("batch")
        slots = max(1, decode.batch_size * FULL_BATCH_LENGTH // max(length, FULL_BATCH_LENGTH))
        # Where idle slots are computed too, a closer fit is worth another compilation.
        enough, growth = _FEW_SLOTS, 8 if skips_padding() else 2
        while enough < count:
            enough *= growth
        slots = min(slots, enough)
        rows = math.ceil(slots / _REFILL * min(length, _USUAL_LENGTH) / length)
        row_length = length
        if not self._has_encoder and shards == 1:
            together = min(rows, max(_PROMPT_ROW // length, 1))
            rows, row_length = math.ceil(rows / together), together * length
        usual = max(job.tags for job in jobs) + _limit(length, decode)
        terms = max(len(job.terms) for job in jobs)
        term_lengths = (len(ids) + 1 for job in jobs for forms in job.terms for ids in forms)
        return Shape(
            slots=slots + -slots % shards,
            beams=1 if decode.samples else decode.beam_size,
            keep=max(job.keep for job in jobs),
            steps=1 + max(usual, *(job.limit for job in jobs)),
            length=length,
            rows=rows + -rows % shards,
            row_length=row_length,
            models=len(self._models),
            terms=terms and power_of_two(max(terms, _USUAL_TERMS)),
            term_length=terms and power_of_two(max(_USUAL_TERM_LENGTH, *term_lengths)),
        )

    def prepared(self, decode: DecodeConfig) -> list[Prepared]:
        """Call it, and `batch`, while the model's placement is active."""
        pairs = zip(self._preparers, self._models, strict=True)
        return [prepare(model.weights, decode.precision) for prepare, model in pairs]

    def batch(
        self, weights: Sequence[Prepared], shape: Shape, decode: DecodeConfig, shared: int = 0
    ) -> "Batch":
        self._require_memory(shape, decode)
        vocabulary, writable_V = self.model.vocabulary, self._writable_V.copy()
        if self._translates:  # samples of a language model stay unbiased
            writable_V[vocabulary.forbidden(decode)] = False
        else:
            vocabulary = vocabulary.with_prompt(None)
        closing = vocabulary.closing(ends_at_line=not decode.verbatim)
        closing_V = np.isin(np.arange(len(writable_V)), closing) if closing else None
        options = choice.decoding_options(cache_dtype(decode.precision))
        run, end = _runner(self.model.placement.replicated, **options), vocabulary.ends[1]
        leaves, models = jax.tree.flatten(weights)  # once, as modules are slow to flatten
        fixed = {"models": models, "shape": shape, "decode": compiled_part(decode), "end": end}
        state = _empty([decoder for _, decoder in weights], shape=shape, precision=decode.precision)
        return Batch(
            Slots(shape, end, shared),
            state,
            lambda state, *inputs: run(state, leaves, writable_V, closing_V, *inputs, **fixed),
        )

    def _outputs(self, jobs: Sequence[Job], decode: DecodeConfig) -> dict[int, list[Output]]:
        """By the jobs' numbers."""
        found: dict[int, list[Output]] = {}
        with self.model.placement.active():
            weights = self.prepared(decode)
            for length, group in _by_length(jobs):
                own = [job for _, job in group]
                shape = self.shape(own, len(own), length, decode)
                shared = 0 if self._has_encoder else _shared_start(own)
                found.update(self.batch(weights, shape, decode, shared).finish(group))
        return found

    def _require_memory(self, shape: Shape, decode: DecodeConfig) -> None:
        """Counts the cache, and one step's attention scores and logits."""
        count, item = self.model.placement.count, jnp.dtype(cache_dtype(decode.precision)).itemsize
        places = shape.steps + shape.length / shape.beams
        hypotheses, size = shape.slots * shape.beams, 0.0
        for config in (model.config.model for model in self._models):
            cache = 2 * config.decoder_layers * places * config.attention.kv_width * item
            scores = 0 if skips_padding() else 4 * config.heads * places * shape.beams
            logits = 8 * self.model.vocabulary.target.size / count("vocab")
            size += hypotheses * ((cache + scores) / count("heads") + logits) / count("batch")
        what = f"Decoding {hypotheses:,} hypotheses of up to {shape.steps - 1:,} tokens"
        remedy = "Lower decode.beam_size, decode.batch_size or decode.max_length."
        on_all(lambda: require_memory(self.model.mesh, size, what, remedy))


class Batch:
    """Slots on the devices, which jobs enter and leave while others are being decoded."""

    def __init__(self, slots: Slots, state: program.State, run: Callable[..., Any]) -> None:
        self.slots, self._state, self._run = slots, state, run

    def advance(
        self, arrivals: Arrivals, wanted: int, most_steps: int = ENDLESS
    ) -> Iterable[tuple[Number, list[Output]]]:
        """Decodes until `wanted` slots are free, and gives the jobs that have finished."""
        inputs = arrivals, self.slots.tasks, np.int32(wanted), np.int32(most_steps)
        self._state, found = self._run(self._state, *inputs)
        only_reads = self.slots.free >= wanted
        return () if only_reads else self.slots.release(*jax.device_get(found))

    def finish(self, jobs: Sequence[Numbered]) -> Iterator[tuple[int, list[Output]]]:
        slots, size = self.slots, self.slots.free
        slots.waiting += jobs
        while slots.waiting or slots.running:
            arrivals = slots.admit()
            yield from self.advance(arrivals, math.ceil(size / _REFILL) if slots.waiting else size)


@functools.cache
def _runner(replicated: jax.sharding.Sharding, **options: Any) -> Callable[..., Any]:
    """The decoding program. All engines share it, so that models of one shape compile once."""

    def run(state: program.State, leaves: Any, *inputs: Any, models: Any, **fixed: Any) -> Any:
        return program.run(state, models.unflatten(leaves), *inputs, **fixed)

    return jax.jit(
        run,
        static_argnames=("models", "shape", "decode", "end"),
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


def _by_length(jobs: Sequence[Job]) -> Iterator[tuple[int, list[Numbered]]]:
    """Groups that share a padded length. The longest jobs come first, so that all end together."""
    shortest, merged = SHORTEST_ROW, 0
    if skips_padding():  # so that one program serves all usual lengths
        shortest, merged = _USUAL_LENGTH, FULL_BATCH_LENGTH

    def padded(job: Numbered) -> int:
        return max(shortest, power_of_two(max(len(job[1].source), 1)))

    order = sorted(enumerate(jobs), key=lambda job: -len(job[1].source))
    for _, members in itertools.groupby(order, lambda job: max(padded(job), merged)):
        group = list(members)
        yield padded(group[0]), group


def compiled_part(decode: DecodeConfig) -> DecodeConfig:
    """Drops the settings that the program does not read, so that they cause no compilation."""
    unread = "max_length", "batch_size", "seed", "split_sentences", "keep_symbols", "verbatim"
    return DecodeConfig(**decode.model_dump(exclude={*unread, "mbr", "mbr_metric"}))
