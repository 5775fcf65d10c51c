"""Train a student on what a teacher predicts or writes.

Without --config, the student is the dense model of the teacher's FLOPs, with its settings.
The same command resumes.

Examples:
  gshard-moe distill --teacher=runs/e32 --workdir=runs/student
  gshard-moe distill --teacher=runs/e32 --config=my.yaml --workdir=runs/my --method=translations
"""

import logging
from typing import TYPE_CHECKING

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax
from gshard_moe.cli.progress import showing_training

if TYPE_CHECKING:
    from gshard_moe.config import Config
    from gshard_moe.runs.folder import RunFolder

log = logging.getLogger(__name__)


def define(values: flags.Flags) -> None:
    flags.text(values, "teacher", "The run folder of a trained model.")
    flags.text(values, "teacher_step", "latest, best or a number.", "latest")
    help = "tokens: learn the teacher's probabilities. translations: learn its output."
    flags.text(values, "method", help, "tokens")
    flags.define_config(values)
    flags.text(values, "workdir", "The student's run folder.")
    flags.number(values, "steps", "Train up to this step. A larger value extends a run.")
    flags.define_devices(values)


def run(values: flags.Flags) -> None:
    from gshard_moe.runs.folder import RunFolder

    teacher, workdir = flags.required(values, "teacher"), flags.required(values, "workdir")
    if values.config:
        config = gshard_moe.load_config(values.config, flags.overrides(values))
    elif (student := RunFolder(workdir)).started():
        config = student.config(flags.overrides(values))
    else:
        config = _default_student(RunFolder(teacher), flags.overrides(values))
    options = {"method": values.method, "teacher_step": values.teacher_step, "mesh": values.mesh}
    with running_jax(values), showing_training(config.train.steps) as progress:
        gshard_moe.distill(config, workdir, teacher, [progress], **options)
    log.info("The student is in %s", workdir)


def _default_student(teacher: "RunFolder", overrides: list[str]) -> "Config":
    from gshard_moe.config.loading import with_overrides

    theirs = teacher.config()
    train = theirs.train.updated(objective="cross_entropy", objective_options={}, freeze=())
    tree = theirs.updated(model=theirs.model.dense(), train=train).model_dump(mode="json")
    config = with_overrides(tree, ["decode.precision=float32", *overrides])
    if "origin" in teacher.info():
        log.warning(
            "The student has new layers to learn, in %d steps at a learning rate of %g. If the "
            "teacher had those settings for fine-tuning, give a --config.",
            *(config.train.steps, config.train.optimizer.learning_rate),
        )
    return config
