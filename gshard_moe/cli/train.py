"""Train a model, or resume the run in the workdir.

Without --config, a run resumes with its own.

Examples:
  gshard-moe train --config=multi30k --workdir=runs/multi30k --num_experts=16
  gshard-moe train --init_from=runs/multi30k --workdir=runs/news --config=news.yaml
"""

import logging
from typing import TYPE_CHECKING

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax
from gshard_moe.cli.progress import showing_training
from gshard_moe.errors import UserError

if TYPE_CHECKING:
    from gshard_moe.config import Config
    from gshard_moe.storage.paths import PathName

log = logging.getLogger(__name__)


def define(values: flags.Flags) -> None:
    flags.define_config(values)
    flags.text(values, "workdir", "The run folder. By default, runs/ and the config's name.")
    flags.number(values, "steps", "Train up to this step. A larger value extends a run.")
    flags.text(values, "init_from", "Fine-tune: a new run starts with this run's latest weights.")
    flags.switch(values, "profile", "Trace five steps, for TensorBoard's profiler or Perfetto.")
    flags.define_devices(values)


def run(values: flags.Flags) -> None:
    config, folder = config_and_folder(values)
    with running_jax(values, config.model.dtype), showing_training(config.train.steps) as progress:
        options = {"mesh": values.mesh, "init_from": values.init_from, "profile": values.profile}
        gshard_moe.train(config, folder, [progress], **options)
    log.info("The run is in %s", folder)


def config_and_folder(values: flags.Flags) -> tuple["Config", "PathName"]:
    from gshard_moe.runs.resolve import default_workdir, load_run_config

    name, overrides = values.config, flags.overrides(values)
    if not (name or values.workdir):
        raise UserError("Give a --config, such as tiny, or the --workdir of a run to resume.")
    config = load_run_config(name, overrides, workdir=values.workdir, init_from=values.init_from)
    return config, values.workdir or default_workdir(name, config)
