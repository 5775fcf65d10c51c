"""The training step: one program, compiled for one mesh."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from gshard_moe.config import Config, ModelConfig, TrainConfig
from gshard_moe.config.data import has_shared_start
from gshard_moe.data.batching.batches import FIELDS, LANGUAGE_FIELDS
from gshard_moe.errors import UserError
from gshard_moe.kernels import choice
from gshard_moe.kernels.update import global_norm
from gshard_moe.layers.adapters import adapter_outline, initial_adapters, merged, with_adapters
from gshard_moe.layers.noise import hash_key, row_keys
from gshard_moe.layers.weights import split_weights, weight_axes
from gshard_moe.models import Model, VocabSizes, abstract_model, build_model
from gshard_moe.models.sizes import parameters
from gshard_moe.routing import RouterStats
from gshard_moe.runs.reduced import stored_shapes
from gshard_moe.sharding import use_layout
from gshard_moe.sharding.layout import Axes
from gshard_moe.sharding.placement import Placement, shardings
from gshard_moe.training import loss
from gshard_moe.training.objective import CrossEntropy, Objective
from gshard_moe.training.optimizer import Optimizer, joined, only_trained, trained_mask
from gshard_moe.training.parametrisation import rate_factors, with_scaled_logits

Arrays = dict[str, jax.Array]
Sums = tuple[Arrays, Mapping[str, RouterStats]]  # the losses and counts that microbatches add up


class State(NamedTuple):
    weights: Any  # with LoRA, only the adapters
    optimizer: Any


class Weight(NamedTuple):
    """An array of the model or of its adapters."""

    path: tuple[Any, ...]
    shape: jax.ShapeDtypeStruct
    axes: Axes
    is_trained: bool


class _Abstract(NamedTuple):
    """What no mesh changes."""

    graph: nnx.GraphDef
    weights: Any  # the shapes of the model's
    axes: Any
    optimizer: Optimizer
    state: State
    state_axes: State


@functools.lru_cache(16)  # `plan` tries hundreds of meshes
def _abstract(model: Model, config: ModelConfig, train: TrainConfig) -> _Abstract:
    lora = train.lora
    (graph, weights), axes = split_weights(model), weight_axes(model)
    own, own_axes = adapter_outline(weights, axes, lora) if lora.rank else (weights, axes)
    trained = trained_mask(own, own_axes, train.freeze)
    factors = None if lora.rank else rate_factors(config, train.optimizer, weights)
    optimizer = Optimizer(train.optimizer, own_axes, config.dtype, trained, factors)
    state = State(own, jax.eval_shape(optimizer.init, own))
    return _Abstract(
        graph, weights, axes, optimizer, state, State(own_axes, optimizer.state_axes(own))
    )


class TrainStep:
    """Shapes and shardings of the state and the batch, and the functions over them.

    A batch is [A,B,L]: A microbatches of B rows. Making this object allocates nothing.
    """

    def __init__(
        self, config: Config, vocab: VocabSizes, mesh: Mesh, objective: Objective | None = None
    ) -> None:
        self.objective = objective or CrossEntropy(config.train)
        self.config, self.vocab, self.mesh = config, vocab, mesh
        with self._tracing():
            self.config = config = config.updated(model=choice.with_dtype(config.model))
        self.placement = placement = Placement(mesh, config.sharding)
        train = config.train
        abstract = _abstract(abstract_model(config.model, vocab), config.model, train)
        self.graph, self.optimizer, self._axes = abstract.graph, abstract.optimizer, abstract.axes
        self.parameters = parameters(abstract.weights)
        self.state_shapes = State(*map(placement.place, abstract.state, abstract.state_axes))
        self._model_shapes, self.base_shapes = self.state_shapes.weights, None
        if train.lora.rank:  # whose adapters lie over a frozen base
            self._model_shapes = placement.place(abstract.weights, abstract.axes)
            self.base_shapes = stored_shapes(self._model_shapes, train.lora.precision or "float32")
        self._shardings = shardings(self.state_shapes)

        # Rows of padding give every device whole routing groups, and change no result.
        rows = config.data.batch_rows // config.train.microbatches
        unit = placement.row_unit(config.group_rows if config.model.num_experts > 1 else 1)
        shape = (config.train.microbatches, rows + -rows % unit, config.data.row_length)
        sharding = placement.sharding((None, "batch", None), shape)
        self.batch_shape = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)

    @functools.cached_property
    def row_AB(self) -> np.ndarray:
        """The number of each row within its batch, or -1 for padding."""
        A, B, _ = self.batch_shape.shape
        row_AB = np.arange(self.config.data.batch_rows).reshape(A, -1)
        return np.pad(row_AB, [(0, 0), (0, B - row_AB.shape[1])], constant_values=-1)

    def weights(self) -> Iterator[Weight]:
        """All that the devices hold of them."""
        own = self.state_shapes.weights, self.optimizer.axes, self.optimizer.trained
        for shapes, axes, trained in (self.base_shapes or {}, self._axes, {}), own:
            axes, trained = flatten_dict(axes), flatten_dict(trained)
            for path, arrays in flatten_dict(shapes).items():
                for inner, shape in jax.tree.leaves_with_path(arrays):  # int8 has two
                    name = (*path, *(key.name for key in inner))
                    yield Weight(name, shape, axes[path], trained.get(path, False))

    def whole_weights(self, weights: Any, base: Any) -> Any:
        """The model's plain weights, from those of the state and any frozen `base`."""
        return self._merged(base, weights) if base else weights

    @functools.cached_property
    def _merged(self) -> Callable[[Any, Any], Any]:
        merge = functools.partial(merged, scale=self.config.train.lora.scale)
        return jax.jit(merge, out_shardings=shardings(self._model_shapes))

    def warnings(self) -> Iterator[str]:
        """Warnings about memory and work that are wasted because sizes do not divide."""
        if uneven := self.placement.uneven(self._model_shapes, self._axes):
            yield (
                f"{len(uneven)} weights do not divide over their mesh axes, and are stored whole "
                f"there. The first is {uneven[0]}."
            )
        if self.row_AB.size > (rows := self.config.data.batch_rows):
            keys = ["model.routing.group_size"] * (self.config.model.num_experts > 1)
            keys += ["sharding.pipeline_microbatches"] * ("stage" in self.mesh.shape)
            yield (
                f"A batch of {rows} rows is padded to {self.row_AB.size}, to divide it over the "
                f"devices. Raise data.batch_rows{''.join(f', or lower {key}' for key in keys)}."
            )

    def initial_state(self, weights: Any = None) -> State:
        """The first state, from random or given weights. No device ever holds all the experts."""

        def create(weights: Any) -> State:
            if self.base_shapes:
                weights = initial_adapters(self.state_shapes.weights, self._key(0))
            elif weights is None:
                rngs = nnx.Rngs(self._key(0))
                _, weights = split_weights(build_model(self.config.model, self.vocab, rngs))
                weights = with_scaled_logits(self.config.model, self.optimizer.config, weights)
            return State(weights, self.optimizer.init(weights))

        with jax.set_mesh(self.mesh):
            return jax.jit(create, out_shardings=self._shardings, donate_argnums=0)(weights)

    def kernels(self) -> dict[str, str]:
        """The form that each operation takes on this mesh."""
        config = self.config
        with self._tracing():
            forms = choice.summary(
                config.model, config.data.row_length, config.train.optimizer.name
            )
        if forms["attention"] == "flash" and has_shared_start(config.data.prompt):
            raise UserError(
                "A TPU's fused attention cannot let the pairs of a row share the start of "
                "data.prompt. Set model.fused_attention to null."
            )
        return forms

    def lower(self, *frozen: Any) -> jax.stages.Lowered:
        self.kernels()  # refuses one that cannot serve
        replicated = self.placement.replicated
        # Pinned, or the compiler may return a sharded weight's update replicated.
        update = jax.jit(
            self._update, out_shardings=(self._shardings, replicated), donate_argnums=0
        )
        step = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated)
        rate = jax.ShapeDtypeStruct((), jnp.float32, sharding=replicated)
        fields = FIELDS + LANGUAGE_FIELDS if self.config.model.routing.languages else FIELDS
        batch = dict.fromkeys(fields, self.batch_shape)
        with self._tracing():
            base = {"base": self.base_shapes} if self.base_shapes else {}
            return update.lower(self.state_shapes, batch, step, rate, *frozen, **base)

    def compile(self, *frozen: Any) -> jax.stages.Compiled:
        """`(state, batch, step, rate, *frozen) -> (state, metrics)`, which consumes the old state.

        With LoRA, it also takes the frozen weights as `base`.
        """
        with self._tracing():
            options = choice.compiler_options(
                self.config.model.dtype, self.config.train.deterministic
            )
        return self.lower(*frozen).compile(options)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        mesh = self.mesh.abstract_mesh if isinstance(self.mesh, Mesh) else self.mesh
        with jax.sharding.use_abstract_mesh(mesh), use_layout(self.config.sharding):
            yield

    def _gradients(
        self, weights: Any, batch: Arrays, step: jax.Array, frozen: Any, base: Any = None
    ) -> tuple[Any, Sums]:
        """The gradients of the whole batch's loss, with None for a frozen weight."""
        tokens = loss.token_counts(batch)
        key = self._key(step)
        mask = self.optimizer.trained
        trained, placed = only_trained(mask, weights), only_trained(mask, self._shardings.weights)

        def share_of_loss(trained: Any, rows: Arrays, row_B: jax.Array) -> tuple[jax.Array, Sums]:
            own = joined(mask, trained, weights)
            scale = self.config.train.lora.scale
            model = nnx.merge(self.graph, with_adapters(base, own, scale) if base else own)
            outcome = self.objective(model, rows, row_keys(key, row_B), frozen)
            losses = loss.losses(outcome, tokens, self.config.model)
            return losses["loss"], (losses, outcome.routers)

        def add(total: Any, microbatch: tuple[Arrays, jax.Array]) -> tuple[Any, Sums]:
            grads, sums = jax.grad(share_of_loss, has_aux=True)(trained, *microbatch)
            total = grads if total is None else optax.tree.add(total, grads)
            return jax.lax.with_sharding_constraint(total, placed), sums

        microbatches = batch, jnp.asarray(self.row_AB, jnp.int32)
        if len(self.row_AB) == 1:
            return add(None, jax.tree.map(lambda x: x[0], microbatches))
        grads, sums = jax.lax.scan(add, optax.tree.zeros_like(trained), microbatches)
        return grads, jax.tree.map(lambda x: x.sum(0), sums)

    def _key(self, step: jax.Array | int) -> jax.Array:
        """All randomness comes from the seed and the step. Step 0 makes the weights."""
        return jax.random.fold_in(hash_key(self.config.seed), step)

    def _update(
        self,
        state: State,
        batch: Arrays,
        step: jax.Array,
        rate: jax.Array,
        frozen: Any = None,
        base: Any = None,
    ) -> tuple[State, Arrays]:
        tokens = loss.token_counts(batch)
        grads, (losses, routers) = self._gradients(state.weights, batch, step, frozen, base)
        metrics = {
            **losses,
            **loss.router_metrics(routers, self.config.model),
            "tokens": jax.tree.reduce(jnp.add, tokens),
        }
        norm = global_norm(grads)
        finite = jnp.isfinite(metrics["loss"] + norm + rate)
        weights, moments = self.optimizer.update(*state, grads, norm, rate, step, finite)
        if not base:  # LoRA leaves the routers as they are
            model = nnx.merge(self.graph, weights)
            model.rebalance(jax.tree.map(lambda x: jnp.where(finite, x, 0), routers))
            weights = joined(self.optimizer.trained, split_weights(model)[1], weights)
        new = State(weights, moments)
        return new, {**metrics, "grad_norm": norm, "learning_rate": rate, "finite": finite}
