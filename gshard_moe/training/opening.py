"""The first steps of opening a run, which `train`, `doctor` and `sweep` share. They only read."""

import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from etils import epath

from gshard_moe.cluster.processes import on_all, on_leader, require_same
from gshard_moe.config import Config, DataConfig, Direction
from gshard_moe.data.prepared.folder import with_prepared
from gshard_moe.errors import UserError
from gshard_moe.kernels.choice import fastest_dtype
from gshard_moe.runs.claiming import require_new
from gshard_moe.runs.record import Record, Teacher
from gshard_moe.runs.resolve import open_teacher, resolve, with_frozen_precision
from gshard_moe.storage.paths import PathName, as_path


class Opened(NamedTuple):
    config: Config  # that trains
    record: Record | None  # unless the run is new
    parent: Record | None  # of a new run that is fine-tuned
    teacher: Teacher | None


def open_run(
    config: Config,
    path: epath.Path,
    init_from: PathName | None = None,
    directions_of: Callable[[DataConfig], Collection[Direction]] = lambda data: (),
    has_vocabulary: bool = False,
) -> Opened:
    """The leader reads the records, so that all processes resolve the config alike."""
    record, parent = Record.find(path, shared=True), None
    if record and init_from and record.origin.get("workdir") != str(as_path(init_from)):
        raise UserError(
            f"{path} holds a run that did not start from {as_path(init_from)}. Choose a new "
            "--workdir, or resume that run without --init_from."
        )
    if not record:
        parent = Record.open(init_from, shared=True) if init_from else None
        on_leader(lambda: require_new(path, is_copy=bool(parent)))
    if parent:
        on_leader(lambda: parent.checkpoints.select_one("latest"))

    teacher, options = record.teacher if record else None, config.train.objective_options
    if config.train.objective == "distillation" and isinstance(options.get("teacher"), str):
        asked = str(options["teacher"]), str(options.get("step", "latest"))
        teacher = choose_teacher(*asked, "tokens", record)
        config = config.with_values({"train.objective_options.step": teacher.step})
    config = with_prepared(config, has_vocabulary or bool(parent or (record and record.origin)))
    if config.train.lora.rank:
        config = with_frozen_precision(config, record, parent)
    dtype = on_all(fastest_dtype, lambda found: found[0])  # devices open only if all ask
    config = resolve(config, record, parent, dtype=dtype, directions_of=directions_of)
    return Opened(config, record, parent, teacher)


def require_same_config(config: Config) -> None:
    """Refuses processes whose configs differ. Each host may have the text at its own path."""
    paths: dict[str, Any] = dict.fromkeys(["train", "dev", "test", "prepared"], True)
    paths["vocab"] = {"model", "target_model"}
    require_same("config", config.model_dump(mode="json", exclude={"data": paths}))


def choose_teacher(
    workdir: PathName, step: str | int, method: str, student: Record | None
) -> Teacher:
    """A student goes on with the weights that it began with, unless they are gone."""
    return Teacher(*on_leader(lambda: _teacher(workdir, str(step), method, student)))


def _teacher(workdir: PathName, step: str, method: str, student: Record | None) -> Teacher:
    path = os.fspath(as_path(workdir))
    checkpoints, old = open_teacher(path).checkpoints, student and student.teacher

    def chosen() -> Teacher:
        number = checkpoints.select_one(step)
        return Teacher(path, number, checkpoints.digest(number), method)

    if not (student and old):
        return chosen()
    began = f"{student.path} began with --method={old.method} and step {old.step}"
    is_another_step = step not in ("latest", "best", str(old.step))
    is_gone = old.step not in checkpoints.steps()
    if is_gone and (path, method) == (old.workdir, old.method):
        if is_another_step:
            return chosen()
        if method == "translations":  # which are made already
            return old
        raise UserError(
            f"{began}, which the teacher no longer keeps. To go on with another, give `distill` "
            "its number as --teacher_step."
        )
    number = checkpoints.select_one(step) if is_another_step else old.step
    if is_gone or (checkpoints.digest(number), method) != (old.digest, old.method):
        raise UserError(
            f"{began} of {old.workdir}. This teacher has other weights, or the method differs. "
            "Keep those, or choose another --workdir."
        )
    return old._replace(workdir=path, step=number)
