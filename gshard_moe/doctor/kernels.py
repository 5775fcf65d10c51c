"""The kernels that a run would use, against their references, on a device of this process."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gshard_moe.config import Config
from gshard_moe.errors import RunError
from gshard_moe.kernels import attention, choice, fused, grouped, loss, mixture, products, update
from gshard_moe.kernels.formula import Weights
from gshard_moe.kernels.masks import Segments
from gshard_moe.kernels.native.products import as_one_expert
from gshard_moe.training.step import TrainStep

# Of the difference's norm over the reference's.
_TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}
_WIDTH = 128
_FUSED = "Set model.fused_attention to false"
_REMEDIES = {
    "native": "Set GSHARD_MOE_NATIVE=0",
    "cudnn": _FUSED,
    "flash": _FUSED,
    "hopper": "Set model.dtype to float32",
}


class _Case(NamedTuple):
    forms: dict[str, Callable[..., Any]]
    call: Callable[..., Any]  # takes a form, and then the inputs
    inputs: list[np.ndarray]


def check_kernels(program: TrainStep) -> str:
    chosen = program.kernels()
    fast = {name: chosen[name] for name in _CASES if chosen.get(name, "reference") != "reference"}
    for name, form in fast.items():
        case = _CASES[name](program.config)
        dtype = "float32" if name == "update" else chosen["dtype"]
        remedy = f"{_REMEDIES.get(form, 'Try another device or JAX')}, and please report it."
        try:
            error = _error(case, form, dtype)
        except Exception as failure:  # each compiler raises its own kinds
            reason = str(failure).partition("\n")[0]
            raise RunError(f"The {form} kernel for {name} fails: {reason}. {remedy}") from None
        if not error < _TOLERANCE[dtype]:
            raise RunError(f"The {form} kernel for {name} is off by {error:.2%}. {remedy}")
    names = ", ".join(f"{name} {form}" for name, form in fast.items())
    return f"{names}: as their references, in {chosen['dtype']}"


def _error(case: _Case, form: str, dtype: str) -> float:
    """The largest among the result and its gradients."""

    def results(form: str, dtype: str) -> list[np.ndarray]:
        inputs = [x.astype(jnp.dtype(dtype)) for x in case.inputs]
        with jax.default_matmul_precision("highest" if dtype == "float32" else None):
            found = jax.jit(functools.partial(case.call, case.forms[form]))(*inputs)
        return [np.asarray(x, np.float64) for x in jax.tree.leaves(found)]

    pairs = zip(results(form, dtype), results("reference", "float32"), strict=True)
    return np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])


def _with_gradients(call: Callable[..., jax.Array]) -> Callable[..., Any]:
    def both(form: Callable[..., Any], *inputs: jax.Array) -> Any:
        y, pullback = jax.vjp(functools.partial(call, form), *inputs)
        return y, pullback(jnp.asarray(_random(*y.shape) + 0.25, y.dtype))

    return both


def _random(*shape: int, seed: int = 0, scale: float = 1) -> np.ndarray:
    """Values that bfloat16 holds exactly, so that rounding them flips no ReLU."""
    values = np.random.default_rng([seed, *shape]).normal(0, scale, shape)
    return np.asarray(values).astype(jnp.bfloat16).astype(np.float32)


def _weight(*shape: int, seed: int = 0) -> np.ndarray:
    return _random(*shape, seed=seed, scale=_WIDTH**-0.5)


def _products(config: Config) -> _Case:
    forms: dict[str, Callable[..., Any]] = {
        "reference": jnp.matmul,
        "xla_cpu": products.cpu_linear,
        "native": lambda x, w: as_one_expert(fused.product, w, x),
    }
    inputs = [_random(64, _WIDTH), _weight(_WIDTH, _WIDTH)]
    return _Case(forms, _with_gradients(lambda form, x, w: form(x, w)), inputs)


def _attention(config: Config) -> _Case:
    L, D = config.data.row_length, config.model.attention.head_size
    segment_BL = np.stack([1 + 3 * np.arange(L) // L, np.ones(L)]).astype(np.int32)
    mask = Segments(jnp.asarray(segment_BL), jnp.asarray(segment_BL), causal=True)
    inputs = [_random(2, 2, L, D), _random(2, 2, D, L, seed=1), _random(2, 2, L, D, seed=2)]
    return _Case(attention.FORMS, _with_gradients(lambda form, *x: form(*x, mask)), inputs)


def _grouped(config: Config) -> _Case:
    count_E = choice.HOPPER_TILE * np.array([2, 0, 1], np.int32)

    def call(form: Callable[..., Any], x_RM: jax.Array, *matrices: jax.Array) -> jax.Array:
        return form(Weights(*matrices), x_RM, jnp.asarray(count_E))  # type: ignore[arg-type]

    matrices = [_weight(len(count_E), _WIDTH, _WIDTH, seed=seed) for seed in (0, 1)]
    rows = _random(4 * choice.HOPPER_TILE, _WIDTH)
    return _Case(grouped.FORMS, _with_gradients(call), [rows, *matrices])


def _mixture(config: Config) -> _Case:
    expert_NK = jnp.arange(400).reshape(-1, 2) % 4 - 1

    def call(form: Callable[..., Any], x_NM: jax.Array, weight_NK: jax.Array, *w: Any) -> jax.Array:
        return form(Weights(*w), x_NM, weight_NK, expert_NK)

    matrices = [_weight(3, _WIDTH, _WIDTH, seed=seed) for seed in (0, 1)]
    forms = {"reference": mixture.reference, "native": mixture.mix_experts}
    return _Case(forms, _with_gradients(call), [_random(200, _WIDTH), _random(200, 2), *matrices])


def _loss(config: Config) -> _Case:
    V, token_BL = 500, np.arange(64, dtype=np.int32).reshape(2, -1)

    def call(form: Callable[..., Any], x_BLM: jax.Array, table_VM: jax.Array) -> jax.Array:
        return form(x_BLM, table_VM, jnp.asarray(7 * token_BL), jnp.asarray(token_BL < 60), V, 0.1)

    return _Case(loss.FORMS, _with_gradients(call), [_random(2, 32, _WIDTH), _weight(V, _WIDTH)])


def _update(config: Config) -> _Case:
    settings = config.train.optimizer
    rule = update.Rule(settings.name, 0, settings.beta1, settings.beta2)
    step = update.Step(jnp.int32(1), rate=0.1, decay=0.1, clip=1.0, finite=True)

    def call(form: Callable[..., Any], w: jax.Array, grad: jax.Array) -> Any:
        return form(rule, step, w, update.initial_moments(rule, w), grad)

    return _Case(update.FORMS, call, [_weight(_WIDTH, 32), _weight(_WIDTH, 32, seed=1)])


_CASES = {
    "products": _products,
    "attention": _attention,
    "grouped": _grouped,
    "mixture": _mixture,
    "loss": _loss,
    "update": _update,
}
