"""GShard's group-level gate, for any number of choices."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gshard_moe.errors import UserError
from gshard_moe.kernels.gate import queues, sigmoid_top_k, softmax_top_k
from gshard_moe.routing.record import RouterStats, Routing


def expert_capacity(capacity_factor: float, group_size: int, num_experts: int, k: int = 2) -> int:
    """Slots an expert has in a group. A factor of 1 is the paper's KS/E."""
    # Rounded first, because 1.1 * 100 is a little over 110 in binary.
    slots = math.ceil(round(capacity_factor * k * group_size / num_experts, 9))
    return max(1, min(slots, group_size))


def top2_gating(logits: ArrayLike, capacity: int, **options: Any) -> Routing:
    """The paper's gate: `topk_gating` with two choices."""
    return topk_gating(logits, capacity, k=2, **options)


def topk_gating(
    logits: ArrayLike,
    capacity: int,
    *,
    k: int,
    padding: ArrayLike | None = None,
    score: Literal["softmax", "sigmoid"] = "softmax",
    normalize: Literal["before_drop", "after_drop", "none"] = "before_drop",
    priority: Literal["position", "weight"] = "position",
    bias: ArrayLike | None = None,
    balance_over: Literal["group", "batch"] = "group",
    second_expert: Literal["all", "random"] = "all",
    threshold: float = 0.5,
    key: jax.Array | None = None,
    uniform: ArrayLike | None = None,
) -> Routing:
    """Sends each token to its `k` likeliest experts, while they have room.

    Args:
      logits: [G,S,E]. Groups are routed apart, and all arithmetic is in float32.
      capacity: slots an expert has in a group.
      k: choices per token. A lone one keeps its probability as its weight, as in Switch.
      padding: [G,S], true where padded. Padding takes no slot and adds to no loss.
      score: what turns the logits into probabilities.
      normalize: whether a token's weights are scaled to sum to 1, before or after dropping.
      priority: who gets a slot first: the earliest token, or the one surest of its first choice.
      bias: [E], added to the probabilities for choosing, but not for weighting.
      balance_over: "group" asks for even first choices in each group, as GShard does. "batch" asks
        only that all choices are even over all groups (Qiu et al. 2025).
      second_expert: "random" tries each later choice with probability `weight / threshold`.
      threshold: see `second_expert`.
      key: the source of the draws for "random".
      uniform: [G,S] or [G,S,k-1] draws to use in place of `key`.
    """
    logits_GSE = jnp.asarray(logits, jnp.float32)
    if logits_GSE.ndim != 3 or not 1 <= k <= logits_GSE.shape[-1]:
        raise UserError(f"logits must be [G,S,E] with E of at least {k}; got {logits_GSE.shape}.")
    _check_choice("normalize", normalize, "before_drop", "after_drop", "none")
    _check_choice("score", score, "softmax", "sigmoid")
    _check_choice("priority", priority, "position", "weight")
    _check_choice("balance_over", balance_over, "group", "batch")
    _check_choice("second_expert", second_expert, "all", "random")
    G, S, E = logits_GSE.shape
    real_GS = jnp.ones((G, S), bool) if padding is None else ~jnp.asarray(padding, bool)

    logits_GSE = jnp.where(real_GS[..., None], logits_GSE, 0)  # padding may hold NaN
    bias_E = jnp.zeros(E) if bias is None else jnp.asarray(bias)
    top_k = softmax_top_k if score == "softmax" else sigmoid_top_k
    probs_GSE, log_partition_GS, expert_GSK, prob_GSK = top_k(logits_GSE, bias_E, k)
    weight_GSK = _sum_to_one(prob_GSK) if normalize == "before_drop" else prob_GSK

    tried_GSK = jnp.broadcast_to(real_GS[..., None], (G, S, k))
    if second_expert == "random" and k > 1:
        if (key is None) == (uniform is None):
            raise UserError("second_expert='random' needs either key or uniform.")
        draws = jnp.asarray(uniform) if key is None else jax.random.uniform(key, (G, S, k - 1))
        share_GSK = _sum_to_one(prob_GSK) if normalize == "none" else weight_GSK
        lucky = draws.reshape(G, S, -1) < share_GSK[..., 1:] / threshold
        tried_GSK &= jnp.pad(lucky, [(0, 0), (0, 0), (1, 0)], constant_values=True)

    asked_GSK = jnp.where(tried_GSK, expert_GSK, -1)
    slot_GSK = queue_positions(asked_GSK, E, prob_GSK[..., 0] if priority == "weight" else None)
    kept_GSK = tried_GSK & (slot_GSK < capacity)
    weight_GSK = jnp.where(kept_GSK, weight_GSK, 0)
    if normalize == "after_drop":
        weight_GSK = _sum_to_one(weight_GSK)

    tokens_G = real_GS.sum(1, dtype=jnp.float32)
    balance_G = _unnormalized_balance(probs_GSE, expert_GSK[..., 0], real_GS)
    balance_sum = jnp.sum(balance_G / jnp.maximum(tokens_G, 1))
    if balance_over == "batch":
        chosen_E = count_choices(jnp.where(real_GS[..., None], expert_GSK, -1), E)
        mass_E = (probs_GSE * real_GS[..., None]).sum((0, 1))
        balance_sum = E * jnp.sum(chosen_E * mass_E) / jnp.maximum(chosen_E.sum(), 1)
    denominator = tokens_G + 1e-6 * S if normalize == "after_drop" else S
    return Routing(
        expert=jnp.where(kept_GSK, expert_GSK, -1),
        slot=jnp.where(kept_GSK, slot_GSK, -1),
        weight=weight_GSK,
        aux_loss=jnp.mean(balance_G / denominator / denominator),
        stats=RouterStats(
            tokens=tokens_G.sum(),
            balance_sum=balance_sum,
            z_sum=jnp.sum(real_GS * log_partition_GS**2),
            load=count_choices(asked_GSK, E),
            dropped=(tried_GSK & ~kept_GSK).sum(dtype=jnp.float32),
        ),
    )


def queue_positions(
    expert_GSK: jax.Array, num_experts: int, priority_GS: jax.Array | None = None
) -> jax.Array:
    """Each choice's place in its expert's queue: all first choices, then all second ones.

    Tokens queue by falling priority, or else in their order. Expert -1 is no choice, and gets -1.
    """
    if priority_GS is not None:
        order_GS1 = jnp.argsort(-jax.lax.stop_gradient(priority_GS), axis=1)[..., None]
        position_GSK = queue_positions(jnp.take_along_axis(expert_GSK, order_GS1, 1), num_experts)
        return jnp.take_along_axis(position_GSK, jnp.argsort(order_GS1, axis=1), 1)
    G, S, K = expert_GSK.shape
    position_GQ = queues(expert_GSK.mT.reshape(G, K * S), num_experts).position_GQ
    return position_GQ.reshape(G, K, S).mT


def count_choices(expert_GSK: jax.Array, num_experts: int) -> jax.Array:
    """How many choices each expert gets, over all groups."""
    expert_GQ = expert_GSK.mT.reshape(len(expert_GSK), -1)
    return queues(expert_GQ, num_experts).length_GE.sum(0, dtype=jnp.float32)


def _check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise UserError(f"{name} is {' or '.join(map(repr, choices))}; got {value!r}.")


def _sum_to_one(weight_GSK: jax.Array) -> jax.Array:
    if weight_GSK.shape[-1] == 1:  # a constant 1 would give the router no gradient
        return weight_GSK
    # A sum too small to square would make the gradient infinite.
    total_GS1 = weight_GSK.sum(-1, keepdims=True)
    return weight_GSK / jnp.where(total_GS1 > 1e-18, total_GS1, 1)


def _unnormalized_balance(
    probs_GSE: jax.Array, first_GS: jax.Array, real_GS: jax.Array
) -> jax.Array:
    """E times the sum over experts of (first choices) x (probability mass), for each group."""
    E = probs_GSE.shape[-1]
    count_GE = queues(jnp.where(real_GS, first_GS, -1), E).length_GE
    mass_GE = (probs_GSE * real_GS[..., None]).sum(1)
    return E * (count_GE * mass_GE).sum(-1)
