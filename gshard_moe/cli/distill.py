"""Train a student on what a teacher predicts or writes.

Without --config, the student is the dense model of the teacher's FLOPs, with its settings.
The same command resumes.

Examples:
  gshard-moe distill --teacher=runs/e32 --workdir=runs/student
  gshard-moe distill --teacher=runs/e32 --config=my.yaml --workdir=runs/my --method=translations
"""

import logging
from typing import Any

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax
from gshard_moe.cli.progress import showing_training

log = logging.getLogger(__name__)

_OPTIONS = ("method", "teacher_step", "mbr", "mbr_metric", "mesh")


def define(values: flags.Flags) -> None:
    flags.text(values, "teacher", "The run folder of a trained model.")
    flags.text(values, "teacher_step", "latest, best or a number.", "latest")
    help = "tokens: learn the teacher's probabilities. translations: learn its output."
    flags.text(values, "method", help, "tokens")
    flags.define_mbr(values)
    flags.define_config(values)
    flags.text(values, "workdir", "The student's run folder.")
    flags.number(values, "steps", "Train up to this step. A larger value extends a run.")
    flags.define_devices(values)


def run(values: flags.Flags) -> None:
    teacher, workdir = flags.required(values, "teacher"), flags.required(values, "workdir")
    overrides = flags.overrides(values, decoding=())  # --mbr is for the teacher
    config = gshard_moe.load_run_config(values.config, overrides, workdir=workdir, teacher=teacher)
    options: dict[str, Any] = {name: values[name].value for name in _OPTIONS}
    with running_jax(values), showing_training(config.train.steps) as progress:
        gshard_moe.distill(config, workdir, teacher, [progress], **options)
    log.info("The student is in %s", workdir)
