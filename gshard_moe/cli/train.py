"""Train a model, or resume the run in the workdir.

Example:
  gshard-moe train --config=multi30k --workdir=runs/multi30k --num_experts=16
"""

import contextlib
import logging
from pathlib import Path

from gshard_moe.cli import flags
from gshard_moe.cli.devices import start_jax
from gshard_moe.cli.terminal import TrainingProgress
from gshard_moe.errors import UserError

log = logging.getLogger(__name__)


def define(values: flags.Flags) -> None:
    flags.text(values, "config", "A YAML file or a preset. By default, the workdir's own.")
    flags.text(values, "workdir", "The run folder. By default, runs/ and the config's name.")
    flags.number(values, "steps", "Train up to this step. A larger value extends a run.")
    flags.number(values, "num_experts", "Experts in each MoE layer; 1 is the dense model.")
    flags.define_set(values)
    flags.define_devices(values)


def run(values: flags.Flags) -> None:
    from gshard_moe.config import load_config
    from gshard_moe.runs.folder import RunFolder

    folder = RunFolder(values.workdir or Path("runs", Path(values.config or "").stem))
    if values.config:
        config = load_config(values.config, flags.overrides(values))
    elif values.workdir and folder.started():
        config = folder.config(flags.overrides(values))
    else:
        raise UserError("Give a --config, such as tiny, or the --workdir of a run to resume.")
    start_jax(values)

    from gshard_moe.training.loop import train

    with contextlib.closing(TrainingProgress(config.train.steps)) as progress:
        train(config, folder, values.mesh, progress)
    log.info("The run is in %s", folder.path)
