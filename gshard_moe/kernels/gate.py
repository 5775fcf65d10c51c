"""A gate's two passes over all tokens and experts: choosing, and queueing.

Letters in names: those of `gshard_moe.routing`, and Q the choices of a group.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gshard_moe.kernels import choice
from gshard_moe.kernels.native import library


class Choices(NamedTuple):
    probs_GSE: jax.Array
    log_partition_GS: jax.Array
    expert_GSK: jax.Array
    prob_GSK: jax.Array


class Queues(NamedTuple):
    position_GQ: jax.Array
    length_GE: jax.Array


def softmax_top_k(logits_GSE: jax.Array, bias_E: jax.Array, k: int) -> Choices:
    """The experts with the most probability plus bias. Ties go to the lowest index."""
    form = native_top_k if choice.rows(logits_GSE.dtype) == "native" else reference_top_k
    return form(logits_GSE, bias_E, k)


def sigmoid_top_k(logits_GSE: jax.Array, bias_E: jax.Array, k: int) -> Choices:
    """Scores each expert by itself. For the balance loss they sum to 1, as in DeepSeek-V3."""
    probs_GSE = jax.nn.softmax(jax.nn.log_sigmoid(logits_GSE))
    chosen = _top_k(jax.nn.sigmoid(logits_GSE), bias_E, k)
    return Choices(probs_GSE, jax.nn.logsumexp(logits_GSE, axis=-1), *chosen)


def queues(expert_GQ: jax.Array, num_experts: int) -> Queues:
    """Choices queue for their expert in their order. Expert -1 is no choice, and gets -1."""
    form = native_queues if choice.rows(jnp.float32) == "native" else reference_queues
    return form(expert_GQ, num_experts)


def reference_top_k(logits_GSE: jax.Array, bias_E: jax.Array, k: int) -> Choices:
    probs_GSE = jax.nn.softmax(logits_GSE)
    chosen = _top_k(probs_GSE, bias_E, k)
    return Choices(probs_GSE, jax.nn.logsumexp(logits_GSE, axis=-1), *chosen)


def _top_k(score_GSE: jax.Array, bias_E: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """[G,S,K] experts, and their scores."""
    # Not lax.top_k: a TPU sorts for it, and the partitioner may gather its operand.
    experts, scores, left_GSE = [], [], score_GSE + bias_E
    for _ in range(k):
        expert_GS = jnp.argmax(left_GSE, axis=-1)
        experts.append(expert_GS)
        scores.append(_of_expert(score_GSE, expert_GS))
        left_GSE = jnp.where(_is_expert(left_GSE, expert_GS), -jnp.inf, left_GSE)
    return jnp.stack(experts, -1), jnp.stack(scores, -1)


def reference_queues(expert_GQ: jax.Array, num_experts: int) -> Queues:
    asks_GQE = jax.nn.one_hot(expert_GQ, num_experts, dtype=jnp.int32)
    return Queues((jnp.cumsum(asks_GQE, axis=1) * asks_GQE).sum(-1) - 1, asks_GQE.sum(1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def native_top_k(logits_GSE: jax.Array, bias_E: jax.Array, k: int) -> Choices:
    G, S, E = logits_GSE.shape
    results = [
        library.like(logits_GSE),
        jax.ShapeDtypeStruct((G, S), jnp.float32),
        jax.ShapeDtypeStruct((G, S, k), jnp.int32),
        jax.ShapeDtypeStruct((G, S, k), jnp.float32),
    ]
    bias_E = jnp.broadcast_to(bias_E, E).astype(jnp.float32)
    return Choices(*library.call("softmax_top_k", results, logits_GSE, bias_E))


@native_top_k.defjvp
def _top_k_tangents(k: int, inputs: Any, tangents: Any) -> tuple[Choices, Choices]:
    found, dlogits_GSE = native_top_k(*inputs, k), tangents[0]
    dlog_partition_GS = (found.probs_GSE * dlogits_GSE).sum(-1)
    dprobs_GSE = found.probs_GSE * (dlogits_GSE - dlog_partition_GS[..., None])
    dprobs = [_of_expert(dprobs_GSE, found.expert_GSK[..., i]) for i in range(k)]
    none: Any = np.zeros(found.expert_GSK.shape, jax.dtypes.float0)
    return found, Choices(dprobs_GSE, dlog_partition_GS, none, jnp.stack(dprobs, -1))


def native_queues(expert_GQ: jax.Array, num_experts: int) -> Queues:
    expert_GQ = expert_GQ.astype(jnp.int32)
    lengths = jax.ShapeDtypeStruct((len(expert_GQ), num_experts), jnp.int32)
    return Queues(*library.call("queue_positions", [library.like(expert_GQ), lengths], expert_GQ))


def _is_expert(like_GSE: jax.Array, expert_GS: jax.Array) -> jax.Array:
    return jax.nn.one_hot(expert_GS, like_GSE.shape[-1], dtype=bool)


def _of_expert(value_GSE: jax.Array, expert_GS: jax.Array) -> jax.Array:
    """Picks one expert's value without a gather, whose gradient would be a scatter."""
    return jnp.where(_is_expert(value_GSE, expert_GS), value_GSE, 0).sum(-1)
