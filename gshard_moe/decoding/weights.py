"""A model's weights at a precision, prepared so that a step only has to read them."""

import functools
import weakref
from typing import Any, NamedTuple

import jax
from flax import nnx

from gshard_moe.kernels import decoding
from gshard_moe.layers.cached_stack import CachedStack
from gshard_moe.layers.weights import summed_axis
from gshard_moe.models import Model, Seq2Seq

Prepared = tuple[Model, CachedStack]


class _Kept(NamedTuple):
    key: tuple[str, list[int]]
    prepared: Prepared
    watchers: list[weakref.ref[jax.Array]]  # which drop it before an id can be used again


class Preparer:
    """Gives the model without its decoder, and the decoder. Call it on the model's mesh."""

    def __init__(self, graph: nnx.GraphDef) -> None:
        self._graph = graph
        # The graph is no static argument, as a router that holds a list cannot be hashed.
        self._converted = jax.jit(functools.partial(_converted, graph), static_argnums=1)
        self._kept: list[_Kept] = []  # at most one

    def __call__(self, weights: Any, precision: str) -> Prepared:
        if decoding.is_slow_to_prepare():
            return self._kept_copy(weights, precision)
        if precision != "float32":
            return self._converted(weights, precision)
        # By their numbers, as `nnx.merge` leaves a cycle that would keep old weights alive.
        leaves, structure = jax.tree.flatten(weights)
        numbered = nnx.merge(self._graph, jax.tree.unflatten(structure, range(len(leaves))))
        model = _computing_in("float32", jax.tree.map(leaves.__getitem__, numbered))  # no copy
        return model, _unstacked(_detach_decoder(model))

    def _kept_copy(self, weights: Any, precision: str) -> Prepared:
        """The prepared weights, which are kept for as long as the originals exist."""
        leaves = jax.tree.leaves(weights)
        key = precision, list(map(id, leaves))
        if found := [entry.prepared for entry in self._kept if entry.key == key]:
            return found[0]
        self._kept.clear()
        prepared = self._converted(weights, precision)
        if all(isinstance(w, jax.Array) for w in leaves):  # NumPy's can change in place
            forget = functools.partial(_forget, weakref.ref(self))
            self._kept[:] = [_Kept(key, prepared, [weakref.ref(w, forget) for w in leaves])]
        return prepared


def _forget(owner: weakref.ref[Preparer], _: object) -> None:
    if preparer := owner():
        preparer._kept.clear()


@jax.jit
def _unstacked(stack: Any) -> CachedStack:
    return CachedStack(stack)


def _converted(graph: nnx.GraphDef, weights: Any, precision: str) -> Prepared:
    outliers = "encoder" not in weights  # an LLM's activations have them

    def convert(path: Any, w: jax.Array) -> Any:
        axis = summed_axis(path)
        return w if axis is None else decoding.prepared_weight(w, axis, precision, outliers)

    model = nnx.merge(graph, jax.tree.map_with_path(convert, weights))
    model = _computing_in(decoding.activation_dtype(precision), model)
    model.embedding.prepare_output(precision, outliers)
    if isinstance(model, Seq2Seq) and decoding.is_slow_to_prepare():
        periods = [own for repeat in model.encoder.repeats for own in repeat.one_by_one()]
        model.encoder.repeats = nnx.List(periods)
    return model, CachedStack(_detach_decoder(model))


def _computing_in(dtype: Any, model: Model) -> Model:
    """All layers follow the type of the embedded tokens."""
    for embedding in filter(None, [model.embedding, model.source_embedding]):
        embedding.dtype = dtype
    return model


def _detach_decoder(model: Model) -> Any:
    decoder = model.decoder
    del model.decoder
    return decoder
