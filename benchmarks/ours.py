"""Our contenders. Making one compiles it; calling it runs it once and waits for the result."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gshard_moe import kernels
from gshard_moe.config import Config
from gshard_moe.data.batching.batches import to_batch
from gshard_moe.kernels.choice import compiler_options
from gshard_moe.layers import MoE
from gshard_moe.layers.noise import hash_key
from gshard_moe.layers.weights import split_weights
from gshard_moe.sharding import make_mesh
from gshard_moe.training.schedule import learning_rate
from gshard_moe.training.step import State, TrainStep
from shapes import EMBEDDING_SIZE, end_marks, random_activations, random_rows, vocab_sizes


class OurStep:
    """The step that `train` runs. Its state takes no memory until the first call."""

    def __init__(self, config: Config) -> None:
        mesh = make_mesh(devices=jax.devices()[:1])
        self.program = TrainStep(config, vocab_sizes(config), mesh)
        self.update = self.program.compile()
        rows = random_rows(config)
        batch = to_batch(rows, np.zeros(len(rows)), end_marks(config))
        where = self.program.batch_shape
        self._batch = {
            k: jax.device_put(v.reshape(where.shape), where.sharding) for k, v in batch.items()
        }
        self._state: State | None = None
        self._steps = itertools.count(1)
        self.metrics: dict[str, jax.Array] = {}

    def __call__(self) -> None:
        if self._state is None:
            self._state = self._evenly_routed()
        train = self.program.config.train
        step = np.int32(next(self._steps))
        rate = np.float32(learning_rate(train.optimizer, train.steps, int(step)))
        self._state, self.metrics = self.update(self._state, self._batch, step, rate)
        jax.block_until_ready(self._state)
        assert self.metrics["finite"]

    def _evenly_routed(self) -> State:
        state = self.program.initial_state()
        model = nnx.merge(self.program.graph, state.weights)
        for embedding in filter(None, (model.embedding, model.source_embedding)):
            embedding.table[...] *= EMBEDDING_SIZE
        model.decoder.norm.scale[...] /= EMBEDDING_SIZE  # the logits keep their size
        return state._replace(weights=split_weights(model)[1])


def our_layer(config: Config) -> Callable[[], object]:
    """The MoE layer's gradients, for its weights and its input."""
    model = config.model

    def build() -> MoE:
        rngs = nnx.Rngs(hash_key(0))
        return MoE(model.width, model.hidden, model.num_experts, routing=model.routing, rngs=rngs)

    graph, state = nnx.split(nnx.jit(build)())

    def loss(state: nnx.State, x_BLM: jax.Array, key: jax.Array) -> jax.Array:
        y_BLM, stats = nnx.merge(graph, state)(x_BLM, train=True, key=key)
        return (y_BLM * y_BLM).sum() + stats.balance_loss

    inputs = state, jnp.asarray(random_activations(config), model.dtype), hash_key(1)
    return _compiled(jax.grad(loss, (0, 1)), inputs, compiler_options(model.dtype))


def products(size: int, dtype: str) -> dict[str, Callable[[], object]]:
    """One large product, by every means that JAX gives us. Zeros would run faster than data."""
    inputs = tuple(jax.random.normal(jax.random.key(i), (size, size), dtype) for i in range(2))
    options = compiler_options(dtype)
    return {
        "XLA": _compiled(jnp.matmul, inputs, None),
        "XLA with our options": _compiled(jnp.matmul, inputs, options),
        "ours": _compiled(kernels.linear, inputs, options),
    }


def _compiled(function: Callable, inputs: tuple, options: dict | None) -> Callable[[], object]:
    run = jax.jit(function).lower(*inputs).compile(options or None)
    return lambda: jax.block_until_ready(run(*inputs))
