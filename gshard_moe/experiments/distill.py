"""Preparing a student's config from its teacher, and training it."""

from collections.abc import Sequence

from etils import epath

from gshard_moe.config import Config
from gshard_moe.config.run import require_config
from gshard_moe.data.prepared.folder import with_prepared
from gshard_moe.decoding import Translator
from gshard_moe.errors import UserError
from gshard_moe.evaluation.held_out import decode_settings
from gshard_moe.experiments.translations import translated_corpus
from gshard_moe.runs.claiming import exclusive
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import TRANSLATIONS, Record, Teacher
from gshard_moe.runs.resolve import load_run_config
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.sharding.placement import Placement
from gshard_moe.storage.cache import json_digest
from gshard_moe.storage.paths import PathName, as_path
from gshard_moe.training.callbacks import Callback
from gshard_moe.training.loop import finish
from gshard_moe.training.opening import choose_teacher, open_run
from gshard_moe.training.trainer import Trainer

_METHODS = ("tokens", "translations")
_TEXT = ("directions", "train", "dev", "test", "checksums", "prepared")
# What decides the meaning of a weight, given its shape.
_MEANING = ("switches", "scale_embeddings", "tie_output", "rope_base", "rope_scaling")


def distill(
    config: Config | None,
    workdir: PathName,
    teacher: PathName,
    callbacks: Sequence[Callback] = (),
    *,
    method: str = "tokens",
    teacher_step: str | int = "latest",
    mbr: int | None = None,
    mbr_metric: str | None = None,
    mesh: MeshSizes = None,
) -> int:
    """Trains the student that `config` describes, or resumes it. Returns the step reached.

    With the method `tokens`, it learns the teacher's distribution over each next token. With
    `translations`, it learns the teacher's translations of the training text, which `mbr` and
    `mbr_metric` choose among samples. A config without `data.train` takes the teacher's text.
    Without a `config`, a new student is the dense model of the teacher's FLOPs, with its settings.
    """
    if method not in _METHODS:
        raise UserError(f"--method is {' or '.join(_METHODS)}; got '{method}'.")
    given = {"mbr": mbr, "mbr_metric": mbr_metric}
    choosing = [f"decode.{key}={value}" for key, value in given.items() if value]
    if choosing and method != "translations":
        raise UserError("--mbr chooses among translations. Give --method=translations too.")
    path = as_path(workdir)
    student = Record.find(path, shared=True)
    if student and not student.teacher:
        raise UserError(f"{path} holds a run without a teacher. Choose another --workdir.")
    chosen = choose_teacher(teacher, teacher_step, method, student)
    source = Record.open(teacher, shared=True)
    if config is None:
        config = load_run_config(workdir=path, teacher=teacher)
    require_config(config)
    config = with_prepared(config, has_vocabulary=True)
    if not config.data.train:
        theirs = source.derived_tree()["data"]
        lacking = {key: theirs[key] for key in _TEXT if not getattr(config.data, key)}
        config = config.updated(data=config.data.updated(**lacking))

    vocabulary = None
    if method == "tokens":
        config, vocabulary = _on_tokens(config, source.config, chosen), source.vocabulary
        if config.model.num_experts == 1:  # so the teacher's experts decide the default mesh
            mesh = dict(Placement.on_devices(source.config.model, config.sharding, mesh).mesh.shape)
    else:
        before = list(student.teacher.decoding) if student and student.teacher else choosing
        if choosing not in ([], before):
            raise UserError(f"{path} has translations with another --mbr. Choose a new --workdir.")
        chosen = chosen._replace(decoding=before)
        if not (student and student.config.data.train == config.data.train):
            chosen = chosen._replace(text=config.data.model_dump(mode="json")["train"])
        elif chosen.text and not (path / TRANSLATIONS).exists():  # so they are made again
            config = config.updated(data=config.data.updated(train=chosen.text))
        config = _on_translations(config, source, chosen, path, mesh)
    trainer = Trainer(config, path, mesh=mesh, vocabulary=vocabulary)
    trainer.teacher = chosen
    return finish(trainer, callbacks)


def _on_tokens(config: Config, teacher: Config, chosen: Teacher) -> Config:
    """Both read the same batches, and so need the same numbers for tokens and languages."""
    if config.train.objective not in ("cross_entropy", "distillation"):
        raise UserError(
            f"Distilling tokens would replace the objective '{config.train.objective}'. "
            "Take that out of the config, or give --method=translations."
        )
    if len({(bool(own.model.encoder_layers), own.translates) for own in (teacher, config)}) > 1:
        raise UserError(
            "To distil tokens, the teacher and the student must both translate or both be "
            "language models, and both have an encoder or both lack one. Between any two "
            "translators, --method=translations works."
        )
    is_alike = all(getattr(config.model, key) == getattr(teacher.model, key) for key in _MEANING)
    options = {
        "inherit": is_alike,
        **config.train.objective_options,
        "teacher": chosen.workdir,
        "step": chosen.step,
    }
    languages = teacher.model.routing.languages or config.model.routing.languages
    same = {key: getattr(teacher.data, key) for key in ("vocab", "normalize", "prompt")}
    return config.updated(
        model=config.model.updated(routing=config.model.routing.updated(languages=languages)),
        data=config.data.updated(**same),
        train=config.train.updated(objective="distillation", objective_options=options),
    )


def _on_translations(
    config: Config,
    teacher: Record,
    chosen: Teacher,
    path: epath.Path,
    mesh: MeshSizes,
) -> Config:
    if not (config.translates and teacher.config.translates):
        raise UserError("A language model has nothing to translate. Give --method=tokens.")

    def load() -> Translator:
        return Translator(TrainedModel.load(teacher, chosen.step, mesh, overrides=chosen.decoding))

    Placement.on_devices(config.model, config.sharding, mesh)  # refuses a bad mesh before the work
    settings = decode_settings(teacher.config_with(chosen.decoding).decode)
    data = teacher.config.data
    if data.prompt is not None:
        settings |= {"prompt": data.prompt, "row_length": data.row_length}
    digest = json_digest([chosen.digest, settings])
    with exclusive(path):
        _, student, _, before = open_run(config, path)
        earlier = (
            student.config.data if student and before and before.digest == chosen.digest else None
        )
        data = translated_corpus(config.data, path / TRANSLATIONS, digest, load, earlier)
    return config.updated(data=data)
