"""Preparing a student's config from its teacher, and training it."""

import json
import os
from collections.abc import Sequence
from typing import Any

from gshard_moe.cluster.processes import on_leader
from gshard_moe.config import Config
from gshard_moe.config.paths import PathName
from gshard_moe.config.run import require_config
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.decoding import Translator
from gshard_moe.distillation.translations import translated_corpus
from gshard_moe.errors import Stopped, UserError
from gshard_moe.evaluation.settings import decode_settings, json_digest
from gshard_moe.runs.checkpoints import Checkpoints
from gshard_moe.runs.files import is_remote, write_json
from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.lock import exclusive
from gshard_moe.runs.trained import TrainedModel
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.sharding.placement import Placement
from gshard_moe.training.callbacks import Callback
from gshard_moe.training.loop import fit
from gshard_moe.training.trainer import Trainer

_METHODS = ("tokens", "translations")
_RECORD, _TRANSLATIONS = "teacher.json", "teacher_translations"
_MEANING = ("architecture", "scale_embeddings", "tie_output")  # of a weight, given its shape


def distill(
    config: Config,
    workdir: PathName,
    teacher: PathName,
    callbacks: Sequence[Callback] = (),
    *,
    method: str = "tokens",
    teacher_step: str | int = "latest",
    mesh: MeshSizes = None,
) -> int:
    """Trains the student that `config` describes, or resumes it. Returns the step reached.

    With the method `tokens`, it learns the teacher's distribution over each next token. With
    `translations`, it learns the teacher's translations of the training text. A config without
    `data.train` takes the teacher's text.
    """
    require_config(config)
    if method not in _METHODS:
        raise UserError(f"--method is {' or '.join(_METHODS)}; got '{method}'.")
    source, run = RunFolder(teacher), RunFolder(workdir)
    theirs = source.config()
    if bool(theirs.model.encoder_layers) != bool(config.model.encoder_layers):
        raise UserError("The teacher and the student must both translate, or both lack an encoder.")
    if not config.data.train:
        keys = {"directions", "train", "dev", "test", "checksums"}
        lacking = {
            key: value
            for key, value in theirs.data
            if key in keys and not getattr(config.data, key)
        }
        config = config.updated(data=config.data.updated(**lacking))
    record = on_leader(lambda: _record(source, run, method, teacher_step))

    vocabulary = None
    if method == "tokens":
        config, vocabulary = _on_tokens(config, theirs, record), Vocabulary.load(source.path)
        if config.model.num_experts == 1:  # so the teacher's experts decide the default mesh
            mesh = dict(Placement.on_devices(theirs.model, config.sharding, mesh).mesh.shape)
    else:
        config = _on_translations(config, source, run, record, mesh)
    with Trainer(config, run.path, mesh=mesh, vocabulary=vocabulary) as trainer:
        on_leader(lambda: write_json(run.path / _RECORD, record))
        late_signal = fit(trainer, callbacks, strict=True)
    if late_signal:
        raise Stopped(late_signal, f"Finished {run.path} and stopped.", finished=True)
    return trainer.step


def _record(teacher: RunFolder, run: RunFolder, method: str, step: str | int) -> dict[str, Any]:
    """Unless `step` is a number, a student goes on with the checkpoint that it had."""
    path = str(teacher.path) if is_remote(teacher.path) else os.path.abspath(teacher.path)
    checkpoints = Checkpoints(teacher.checkpoints)

    def chosen() -> dict[str, Any]:
        number = checkpoints.select_one(step)
        digest = checkpoints.digest(number)
        return {"workdir": path, "step": number, "digest": digest, "method": method}

    if not run.started():
        return chosen()
    if not (run.path / _RECORD).exists():
        raise UserError(f"{run.path} holds a run without a teacher. Choose another --workdir.")
    record: dict[str, Any] = json.loads((run.path / _RECORD).read_bytes())
    began = f"{run.path} began with --method={record['method']} and step {record['step']}"
    is_gone, is_named = record["step"] not in checkpoints.steps(), step not in ("latest", "best")
    if is_gone and path == record["workdir"] and method == record["method"]:
        if is_named:
            return chosen()
        if method == "translations":  # which are made already
            return record
        raise UserError(
            f"{began}, which the teacher no longer keeps. To go on with another, give its number "
            "as --teacher_step."
        )
    number = checkpoints.select_one(step) if is_named else record["step"]
    if is_gone or checkpoints.digest(number) != record["digest"] or method != record["method"]:
        raise UserError(f"{began} of {record['workdir']}. Keep those, or choose another --workdir.")
    return record | {"workdir": path}


def _on_tokens(config: Config, teacher: Config, record: dict[str, Any]) -> Config:
    """Both read the same batches, and so need the same numbers for tokens and languages."""
    if config.train.objective not in ("cross_entropy", "distillation"):
        raise UserError(
            f"Distilling tokens would replace the objective '{config.train.objective}'. "
            "Take that out of the config, or give --method=translations."
        )
    is_alike = all(getattr(config.model, key) == getattr(teacher.model, key) for key in _MEANING)
    options = {
        "inherit": is_alike,
        **config.train.objective_options,
        "teacher": record["workdir"],
        "step": record["step"],
    }
    languages = teacher.model.routing.languages or config.model.routing.languages
    return config.updated(
        model=config.model.updated(routing=config.model.routing.updated(languages=languages)),
        data=config.data.updated(vocab=teacher.data.vocab),
        train=config.train.updated(objective="distillation", objective_options=options),
    )


def _on_translations(
    config: Config, teacher: RunFolder, run: RunFolder, record: dict[str, Any], mesh: MeshSizes
) -> Config:
    if not config.model.encoder_layers:
        raise UserError("A language model has nothing to translate. Give --method=tokens.")
    theirs = teacher.config()

    def load() -> Translator:
        return Translator(TrainedModel.load(teacher, record["step"], mesh, theirs))

    Placement.on_devices(config.model, config.sharding, mesh)  # refuses a bad mesh before the work
    digest = json_digest([record["digest"], decode_settings(theirs.decode)])
    root = run.path if is_remote(run.path) else run.path.resolve()
    with exclusive(run.path):
        on_leader(lambda: None if run.started() else run.check(config))
        data = translated_corpus(config.data, root / _TRANSLATIONS, digest, load)
    return config.updated(data=data)
