"""How precisely a run computes. That stays as it began, on any machine and with any preset."""

import logging

from gshard_moe.cluster.processes import on_leader
from gshard_moe.config import Config
from gshard_moe.kernels.choice import with_dtype
from gshard_moe.runs.folder import RunFolder

log = logging.getLogger(__name__)


def settled(config: Config, run: RunFolder) -> Config:
    """`config`, with `model.dtype: auto` resolved, and Muon's iterations as `run` has them."""
    dtype, iterations = on_leader(lambda: (_dtype(config, run), _iterations(config, run)))
    optimizer = config.train.optimizer.updated(expert_iterations=iterations)
    return config.updated(
        model=config.model.updated(dtype=dtype), train=config.train.updated(optimizer=optimizer)
    )


def _dtype(config: Config, run: RunFolder) -> str:
    is_chosen = config.model.dtype == "auto" and run.started()
    return with_dtype((run.config() if is_chosen else config).model).dtype


def _iterations(config: Config, run: RunFolder) -> int:
    wanted = config.train.optimizer.expert_iterations
    if not (run.started() and run.has_trained()):
        return wanted
    kept = run.config().train.optimizer.expert_iterations
    if kept != wanted:
        log.info("%s keeps train.optimizer.expert_iterations at %d, not %d", run.path, kept, wanted)
    return kept
