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

from gshard_moe.cluster.processes import on_leader
from gshard_moe.config import Config
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.prepared.folder import Prepared
from gshard_moe.data.tokenizers.growth import Drawn, Rows, new_ids
from gshard_moe.preparation.rows import grown_vocabulary
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import Record
from gshard_moe.runs.reduced import at_precision
from gshard_moe.runs.resolve import LORA_PARTS, RATE, gentle_rate
from gshard_moe.sharding.placement import shardings

log = logging.getLogger(__name__)

_TABLES = "source_embedding", "embedding"


def start_from(
    parent: Record, config: Config, corpus: Corpus | Prepared, path: epath.Path, mesh: Mesh | None
) -> Config:
    """Writes checkpoint 0 of the run in `path`, whose lock is held, and returns its config.

    LoRA also adapts the embeddings if there are new tokens, unless the user has chosen its parts.
    """
    vocabulary, changes = grown_vocabulary(config, parent.config, parent.vocabulary, corpus)
    has_new_rows, lora = bool(new_ids(changes, 0) or new_ids(changes, 1)), config.train.lora
    if lora.rank and has_new_rows and not config.is_chosen(LORA_PARTS):
        config = config.with_values({LORA_PARTS: [*lora.parts, "embeddings"]})
    _describe(config, parent, has_new_rows)
    old = TrainedModel.of(parent, config, mesh)
    new = TrainedModel(config, vocabulary, {**old.directions, **corpus.sizes}, old.mesh)
    old.precision = new.precision = lora.precision if lora.rank and lora.precision else "float32"
    old.restore(on_leader(lambda: parent.checkpoints.select_one("latest")))

    def with_new_rows(tables: Any) -> Any:
        for side, part in enumerate(_TABLES):
            for name, table in tables.get(part, {}).items():
                size, own = new.shapes[f"{part}.{name}"][0], [change[side] for change in changes]
                tables[part][name] = with_rows(table[...].astype(jnp.float32), size, own)
        return at_precision(tables, new.precision)

    # The other weights are not copied, as they may fill the devices.
    placed = {part: shardings(x) for part, x in new.outline().items() if part in _TABLES}
    tables = jax.jit(with_new_rows, out_shardings=placed)({k: old.weights[k] for k in placed})
    new.weights = old.weights | tables
    new.write_run(path, "train", old, new.precision)
    log.info("Starting from step %d of %s", old.step, parent.path)
    return config


def _describe(config: Config, parent: Record, has_new_rows: bool) -> None:
    own, old, gentle = config.train.optimizer, parent.config, gentle_rate(parent)
    log.info(
        "Fine-tuning with %s at a learning rate of %g, after %d steps of warm-up. A higher %s "
        "learns more and forgets more.",
        *(own.name, own.learning_rate, own.warmup_steps, RATE),
    )
    lora = config.train.lora
    if own.learning_rate >= old[RATE] > gentle and not lora.rank:
        log.warning(
            "That is the rate for training from scratch, so the model may forget what it knew. "
            "Without %s it is %g.",
            *(RATE, gentle),
        )
    if old.model.num_experts > 1 and config.model.routing.top_k != old.model.routing.top_k:
        log.warning("Another model.routing.top_k changes the model's outputs from the first step.")
    if has_new_rows and {"embeddings", "all_but_experts"} & set(config.train.freeze):
        log.warning("The new tokens cannot be learnt, as train.freeze holds the embeddings.")
    elif has_new_rows and lora.rank and "embeddings" not in lora.parts:
        log.warning("The new tokens cannot be learnt, as %s lacks the embeddings.", LORA_PARTS)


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
