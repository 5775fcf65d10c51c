"""Starting a new run with the weights and the vocabulary of another.

Letters in names: N new rows of a table, P old rows that they are drawn from, M the width.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh

from gshard_moe.config import Config
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.prepared.folder import Prepared
from gshard_moe.data.tokenizers.growth import Drawn, Rows, new_ids
from gshard_moe.preparation.rows import grown_vocabulary
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import Record
from gshard_moe.runs.resolve import RATE, gentle_rate

log = logging.getLogger(__name__)


def start_from(
    parent: Record, config: Config, corpus: Corpus | Prepared, path: epath.Path, mesh: Mesh | None
) -> None:
    """Writes checkpoint 0 of the run in `path`, whose lock is held."""
    vocabulary, changes = grown_vocabulary(config, parent.config, parent.vocabulary, corpus)
    _describe(config, parent, has_new_rows=bool(new_ids(changes, 0) or new_ids(changes, 1)))
    old = TrainedModel.load(parent, mesh=mesh, config=config)
    new = TrainedModel(config, vocabulary, {**old.directions, **corpus.sizes}, old.mesh)

    def with_new_rows(weights: Any) -> Any:
        for side, part in enumerate(("source_embedding", "embedding")):
            for name, table in weights.get(part, {}).items():
                own = [change[side] for change in changes]
                weights[part][name] = with_rows(table, new.shapes[f"{part}.{name}"][0], own)
        return weights

    new.convert(old, with_new_rows)
    new.write_run(path, "train", old)
    log.info("Starting from step %d of %s", old.step, parent.path)


def _describe(config: Config, parent: Record, has_new_rows: bool) -> None:
    own, old, gentle = config.train.optimizer, parent.config, gentle_rate(parent)
    log.info(
        "Fine-tuning with %s at a learning rate of %g, after %d steps of warm-up. A higher %s "
        "learns more and forgets more.",
        *(own.name, own.learning_rate, own.warmup_steps, RATE),
    )
    if own.learning_rate >= old[RATE] > gentle:
        log.warning(
            "That is the rate for training from scratch, so the model may forget what it knew. "
            "Without %s it is %g.",
            *(RATE, gentle),
        )
    if old.model.num_experts > 1 and config.model.routing.top_k != old.model.routing.top_k:
        log.warning("Another model.routing.top_k changes the model's outputs from the first step.")
    if has_new_rows and {"embeddings", "all_but_experts"} & set(config.train.freeze):
        log.warning("The new tokens cannot be learnt, as train.freeze holds the embeddings.")


def with_rows(table: jax.Array, size: int, changes: Iterable[Rows]) -> jax.Array:
    """A table or a bias with `size` rows. A change may build on those before it."""
    table = jnp.pad(table, [(0, size - len(table))] + [(0, 0)] * (table.ndim - 1))
    for rows in changes:
        if isinstance(rows, Drawn):
            table = table.at[np.array(rows.ids)].set(_drawn(table[np.array(rows.like)], rows.ids))
        elif rows:
            table = table.at[np.array(list(rows))].set(_means(table, rows))
    return table


def _means(table: jax.Array, origins: Mapping[int, Sequence[int]]) -> jax.Array:
    count_N = np.array([len(own) for own in origins.values()])
    parts = table[np.concatenate(list(origins.values()))]
    sums = jax.ops.segment_sum(parts, np.repeat(np.arange(len(count_N)), count_N), len(count_N))
    return (sums.T / count_N).T


def _drawn(old_PM: jax.Array, ids: Sequence[int]) -> jax.Array:
    """Draws rows with the mean and the covariance of the old ones, which the model can copy.

    They must start far apart: T5's entries are near 20, and a step moves one by the learning rate.
    """
    mean_M = old_PM.mean(0)
    if old_PM.ndim == 1:  # a bias, in which noise would only favour some of them
        return mean_M
    # Seeded by the id, so that a token is the same mixture in the input and the output table.
    weight_NP = np.stack([np.random.default_rng(i).standard_normal(len(old_PM)) for i in ids])
    weight_NP /= np.linalg.norm(weight_NP, axis=1, keepdims=True)
    return mean_M + jnp.matmul(weight_NP.astype(np.float32), old_PM - mean_M, precision="highest")
