"""Text in, text out. `translate`, `eval` and scoring during training all come through here."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gshard_moe.config import DecodeConfig, Direction
from gshard_moe.data.files.lines import one_line
from gshard_moe.decoding.beam_search import Hypotheses, beam_search
from gshard_moe.decoding.decoder import Decoder
from gshard_moe.decoding.room import require_room
from gshard_moe.decoding.routes import Pair, RouteTracer
from gshard_moe.decoding.splitting import split_line
from gshard_moe.errors import UserError
from gshard_moe.routing import Languages
from gshard_moe.runs.trained import TrainedModel

log = logging.getLogger(__name__)

_SHORTEST_SHAPE = 16
_FULL_BATCH_LENGTH = 128  # longer sentences go in smaller batches, to bound memory


class Hypothesis(NamedTuple):
    text: str
    score: float  # the log-probability over the length penalty


class _Part(NamedTuple):
    """A line, or a part of a long one."""

    hypotheses: list[Hypothesis]
    ids: Pair | None = None  # of its source and its best translation


class Translator(Decoder):
    """A trained model that translates.

    >>> Translator.load("runs/quickstart").translate(["vor 12 Tagen"], target_lang="en")
    """

    def __init__(self, model: TrainedModel) -> None:
        """See `load`."""
        if not model.config.model.encoder_layers:
            raise UserError("This run holds a language model. Use `generate`.")
        super().__init__(model)
        self.vocabulary = model.vocabulary
        self.decode, self.longest = model.config.decode, model.config.data.row_length
        self.source_languages = {direction.source for direction in model.directions}
        writable_V, end = self.vocabulary.writable(), self.vocabulary.ends[1]
        self._search = model.placement.jit(
            functools.partial(search, model.graph, writable_V, end=end),
            *("beams", "steps", "alpha", "keep"),
        )

    def translate(
        self,
        sentences: Sequence[str],
        target_lang: str | None = None,
        source_lang: str | None = None,
        **options: Any,
    ) -> list[str]:
        """One line for each sentence. `options` override keys of the config's `decode`."""
        found = self.nbest(sentences, 1, target_lang, source_lang, **options)
        return [hypotheses[0].text for hypotheses in found]

    def nbest(
        self,
        sentences: Sequence[str],
        n: int,
        target_lang: str | None = None,
        source_lang: str | None = None,
        **options: Any,
    ) -> list[list[Hypothesis]]:
        """Up to `n` translations of each sentence, best first."""
        lines, _ = self._lines(sentences, n, target_lang, source_lang, options)
        return list(map(_joined, lines))

    def nbest_with_routes(
        self,
        sentences: Sequence[str],
        n: int,
        target_lang: str | None = None,
        source_lang: str | None = None,
        **options: Any,
    ) -> list[tuple[list[Hypothesis], dict[str, Any]]]:
        """As `nbest`, and for the best translation the routes that `--routes` writes."""
        if self.model.config.model.num_experts == 1:
            raise UserError("This model is dense, so its tokens have no routes.")
        lines, direction = self._lines(sentences, n, target_lang, source_lang, options)
        pairs = [part.ids for parts in lines for part in parts if part.ids]
        traced = iter(self._tracer(pairs, direction))
        found = []
        for parts in lines:
            own = [next(traced) for part in parts if part.ids]
            routes = {
                side: [t for part in own for t in part[side]] for side in ("source", "target")
            }
            found.append((_joined(parts), routes))
        return found

    @functools.cached_property
    def _tracer(self) -> RouteTracer:
        return RouteTracer(self.model)

    def _lines(
        self,
        sentences: Sequence[str],
        n: int,
        target_lang: str | None,
        source_lang: str | None,
        options: Mapping[str, Any],
    ) -> tuple[list[list[_Part]], Direction]:
        if isinstance(sentences, str):
            raise UserError("Pass a list of sentences, not one string.")
        decode = self.decode.updated(**options)
        if not 1 <= n <= decode.beam_size:
            raise UserError(f"nbest must be from 1 to the beam size, {decode.beam_size}; got {n}.")
        language = self.check_languages(source_lang, target_lang)
        source = self.vocabulary.choose_source(source_lang, self.source_languages)
        if not source and self.model.config.model.routing.languages:
            log.warning("The router is told each sentence's languages. Give source_lang too.")
        direction = Direction(source, language)
        room = self.longest - len(self.vocabulary.source_prefix(direction)) - 1

        def fits(text: str) -> bool:
            return len(self.vocabulary.source.ragged([text]).token_T) <= room

        lines = [split_line(one_line(sentence), fits) for sentence in sentences]
        if long := sum(len(parts) > 1 for parts in lines):
            log.warning(
                "%d of %d lines have over %d tokens, the most that this model was trained on, "
                "and are translated in parts.",
                *(long, len(lines), self.longest),
            )
        found = iter(self._nbest([part for parts in lines for part in parts], n, direction, decode))
        return [list(itertools.islice(found, len(parts))) for parts in lines], direction

    def _nbest(
        self, texts: list[str], n: int, direction: Direction, decode: DecodeConfig
    ) -> list[_Part]:
        prefix, end = self.vocabulary.source_prefix(direction), self.vocabulary.ends[0]
        sources = list(self.vocabulary.source.ragged(texts).framed(prefix, end))
        results = [_Part([Hypothesis("", 0.0)]) for _ in texts]
        order = sorted((i for i, text in enumerate(texts) if text), key=lambda i: len(sources[i]))
        cut = 0
        for indices, shape in self._batches(order, sources, decode.batch_size):
            batch = [sources[i] for i in indices]
            found, limit_B = self._decode(batch, shape, direction, decode, n)
            cut += np.sum(found.length_BK[:, 0] == limit_B)
            for i, *row in zip(indices, *found, strict=False):
                hypotheses = [
                    Hypothesis(self.vocabulary.decode_target(ids[:length].tolist()), float(score))
                    for rank, (ids, length, score) in enumerate(zip(*row, strict=True))
                    if rank == 0 or np.isfinite(score)
                ]
                ids_KT, length_K, _ = row
                best = [*ids_KT[0, : length_K[0]].tolist(), self.vocabulary.ends[1]]
                results[i] = _Part(hypotheses, (sources[i], best))
        if cut:
            log.warning("%d of %d translations stopped at the length limit.", cut, len(texts))
        return results

    def check_languages(self, source: str | None, target: str | None) -> str:
        """Refuses languages that the model has not seen, and returns the target language."""
        if source is not None:
            self.vocabulary.choose_source(source, self.source_languages)
        return self.vocabulary.choose_language(target, "target_lang")

    def _batches(
        self, order: list[int], sources: list[list[int]], batch_size: int
    ) -> Iterator[tuple[list[int], tuple[int, int]]]:
        """Sentences of like length, with one of a few padded shapes, as each is compiled."""

        def padded_length(i: int) -> int:
            return max(_SHORTEST_SHAPE, _power_of_two(len(sources[i])))

        shards = self.model.placement.count("batch")
        for length, group in itertools.groupby(order, padded_length):
            indices = list(group)
            most = max(1, batch_size * _FULL_BATCH_LENGTH // max(length, _FULL_BATCH_LENGTH))
            size = min(most, _power_of_two(len(indices)))
            for start in range(0, len(indices), size):
                yield indices[start : start + size], (math.ceil(size / shards) * shards, length)

    def _decode(
        self,
        sources: list[list[int]],
        shape: tuple[int, int],
        direction: Direction,
        decode: DecodeConfig,
        keep: int,
    ) -> tuple[Hypotheses, np.ndarray]:
        forced = self.vocabulary.target_prefix(direction.target)

        def limit(source_length: int) -> int:
            return len(forced) + (decode.max_length or 2 * source_length + 16)

        steps = limit(shape[1]) + 1
        remedy = "Lower decode.beam_size, decode.batch_size or decode.max_length."
        require_room(self.model, shape[0], decode.beam_size, steps, remedy)
        token_BL, real_BL = np.zeros(shape, np.int32), np.zeros(shape, bool)
        limit_B = np.full(shape[0], -1, np.int32)
        for row, ids in enumerate(sources):
            token_BL[row, : len(ids)], real_BL[row, : len(ids)] = ids, True
            limit_B[row] = limit(len(ids))
        start_B = np.full(shape[0], self.vocabulary.start(direction.target), np.int32)
        found = self._search(
            self.model.weights,
            *(token_BL, real_BL, start_B, limit_B),
            self._language_ids(direction, shape[0]),
            np.full(shape[0], forced[0], np.int32) if forced else None,
            beams=decode.beam_size,
            steps=steps,
            alpha=decode.length_penalty,
            keep=keep,
        )
        return found, limit_B


def search(
    graph: nnx.GraphDef,
    writable_V: np.ndarray,
    weights: Any,
    token_BL: jax.Array,
    real_BL: jax.Array,
    start_B: jax.Array,
    limit_B: jax.Array,
    languages: Languages | None = None,
    forced_B: jax.Array | None = None,
    **options: Any,
) -> Hypotheses:
    """`forced_B` is each output's first token. `options` are those of `beam_search`."""
    model = nnx.merge(graph, weights)
    beams, steps = options["beams"], options["steps"]
    logits_of, cache = model.start_decoding(token_BL, real_BL, beams, steps, languages)

    def step(token_BK: jax.Array, position: jax.Array, *args: Any) -> tuple[jax.Array, Any]:
        logits_BKV, cache = logits_of(token_BK, position, *args)
        V = logits_BKV.shape[-1]
        allowed_V = np.pad(writable_V, (0, V - len(writable_V)))
        next_BKV = jnp.where(allowed_V, jax.nn.log_softmax(logits_BKV), -jnp.inf)
        if forced_B is not None:
            certain_B1V = jnp.where(jnp.arange(V) == forced_B[:, None, None], 0, -jnp.inf)
            next_BKV = jnp.where(position == 0, certain_B1V, next_BKV)
        return next_BKV, cache

    return beam_search(step, cache, start_B, limit_B, **options)


def _joined(parts: list[_Part]) -> list[Hypothesis]:
    """A line that was translated in parts has one translation, with their mean score."""
    if len(parts) == 1:
        return parts[0].hypotheses
    texts, scores = zip(*(part.hypotheses[0] for part in parts), strict=True)
    return [Hypothesis(" ".join(filter(None, texts)), sum(scores) / len(scores))]


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()
