"""From an objective's terms and the routers' statistics to the loss and the logged metrics."""

import collections
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp

from gshard_moe.config import ModelConfig, RoutingConfig
from gshard_moe.errors import UserError
from gshard_moe.models.sizes import moe_layer_names
from gshard_moe.routing import RouterStats
from gshard_moe.training.objective import Outcome, Term

_TAKEN_NAMES = {
    *("step", "loss", "balance_loss", "z_loss", "grad_norm", "learning_rate", "tokens", "finite"),
    *("dropped_fraction", "max_load", "min_load", "dev_loss", "dev_bleu", "skipped_steps"),
    *("tokens_per_second", "step_seconds", "input_wait_fraction", "utilisation"),
    *("tokens_seen", "epochs", "last_step", "parent_dev_loss", "parent_dev_bleu"),
}


def token_counts(batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    return {side: jnp.count_nonzero(batch[f"{side}_segment"]) for side in ("source", "target")}


def losses(
    outcome: Outcome, tokens: Mapping[str, jax.Array], model: ModelConfig
) -> dict[str, jax.Array]:
    """`loss` and its terms, per real token of the whole batch. Router losses add over layers."""
    if taken := sorted(_TAKEN_NAMES & outcome.terms.keys()):
        raise UserError(f"A metric is already called '{taken[0]}'. Rename the objective's term.")
    values: dict[str, jax.Array] = collections.defaultdict(lambda: jnp.zeros(()))

    def add(name: str, term: Term, counts: Mapping[str, jax.Array]) -> None:
        if jnp.ndim(term.total):
            raise UserError(f"The term '{name}' has the shape {term.total.shape}. Give its sum.")
        per_token = term.total / jnp.maximum(counts[term.side], 1)
        values[name] += per_token
        values["loss"] += term.weight * per_token

    for name, term in outcome.terms.items():
        add(name, term, tokens)
    # Without an encoder, the decoder routes the prompts too.
    routed = tokens if model.encoder_layers else {"target": tokens["source"] + tokens["target"]}
    for name, term in _router_terms(outcome.routers, model.routing):
        add(name, term, routed)
    return {name: values[name] for name in ("loss", "balance_loss", "z_loss", *values)}


def _router_terms(
    routers: Mapping[str, RouterStats], config: RoutingConfig
) -> Iterator[tuple[str, Term]]:
    balance_weight = config.balance_weight if config.balance == "loss" else 0
    for side in "source", "target":
        if stats := routers.get(side):
            yield "balance_loss", Term(stats.balance_sum.sum(), balance_weight, side)
            yield "z_loss", Term(stats.z_sum.sum(), config.z_weight, side)
            for name, sum_L in stats.loss_sums.items():
                yield f"router/{name}", Term(sum_L.sum(), 1.0, side)


def router_metrics(routers: Mapping[str, RouterStats], model: ModelConfig) -> dict[str, jax.Array]:
    """The share of dropped choices and the extremes of the load, overall and by layer."""
    if not routers:
        return {"dropped_fraction": jnp.zeros(())}
    load_LE = jnp.concatenate([stats.load for stats in routers.values()])
    dropped_L = jnp.concatenate([stats.dropped for stats in routers.values()])
    metrics = _load_metrics(load_LE, dropped_L)
    layers = [name for side in routers for name in moe_layer_names(model, side)]
    by_layer = jax.vmap(_load_metrics)(load_LE, dropped_L)
    for name, value_L in by_layer.items():
        metrics |= {f"{name}/{layer}": x for layer, x in zip(layers, value_L, strict=True)}
    return metrics


def _load_metrics(load: jax.Array, dropped: jax.Array) -> dict[str, jax.Array]:
    # A choice of an expert that does not exist is dropped without adding to any load.
    choices = jnp.maximum(load.sum(), dropped.sum())
    relative = load / jnp.maximum(load.mean(-1, keepdims=True), 1e-9)  # 1 is even
    return {
        "dropped_fraction": dropped.sum() / jnp.maximum(choices, 1),
        "max_load": relative.max(),
        "min_load": relative.min(),
    }
