"""From what the user asks for, a run's record and its parent's, to the config that trains."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from gshard_moe import migration
from gshard_moe.config import Config, DataConfig, Direction, changed_keys
from gshard_moe.config.loading import load_config, load_over
from gshard_moe.config.run import PROMPT
from gshard_moe.errors import UserError
from gshard_moe.routing.stacks import uses_languages
from gshard_moe.runs.record import Record, Start
from gshard_moe.storage.paths import PathName, as_path

log = logging.getLogger(__name__)

RATE, _WARMUP = "train.optimizer.learning_rate", "train.optimizer.warmup_steps"
LORA_PARTS, _LORA_PRECISION = "train.lora.parts", "train.lora.precision"
_BASE_WIDTH = "train.optimizer.base_width"
_LANGUAGES = "model.routing.languages"
_BATCH = "data.row_length", "data.batch_rows"  # which must suit the routing groups
_GROWING = "data.vocab.size", "data.vocab.target_size", "data.vocab.sample_sentences"
_GENTLER = 50  # than training from scratch. docs/results.md has the measurement.
_LORA_BOLDER = 10  # than fine-tuning all weights, as Biderman et al. (2024) found best
_WARMUP_SHARE = 10  # at most one step in so many
_UNKNOWN_STEPS = 1000  # stand for a budget of time or epochs there

# These say how far to train, which an ended run has done.
_ENDS = "train.steps", "train.time", "train.epochs", "train.patience"
_SCORING = "decode.", "eval.", "data.dev", "data.test"
_PLACES = {"path", "files", "references", "data_dir"}  # of a source


def load_run_config(
    name: PathName | None = None,
    overrides: Sequence[str] = (),
    *,
    workdir: PathName | None = None,
    init_from: PathName | None = None,
    teacher: PathName | None = None,
) -> Config:
    """The config that a command reads from `--config`, `--set` and the flags of the same names.

    Without a `name`, it is that of the run in `workdir`, that of the parent `init_from`, or the
    default student of `teacher`. A named one may rely on the parent's model.
    """
    record = Record.find(workdir) if workdir else None
    config = _read(name, overrides, record, init_from, teacher)
    if config.train.lora.rank and init_from and not record:
        return with_frozen_precision(config, None, Record.open(init_from))
    return config


def _read(
    name: PathName | None,
    overrides: Sequence[str],
    record: Record | None,
    init_from: PathName | None,
    teacher: PathName | None,
) -> Config:
    if name:
        parent = Record.open(init_from) if init_from and not record else record
        if not (parent and (init_from or parent.is_fine_tuned)):
            return load_config(name, overrides)
        base = parent.config.model_dump(
            include={"model": True, "data": {"row_length", "batch_rows", "prompt", "vocab"}}
        )
        return load_over(base, name, overrides)
    if record:
        return record.config_with(overrides)
    if init_from:
        tree = Record.open(init_from).derived_tree()
        del tree["data"]["normalize"], tree["data"]["join_files"]
        return load_over(tree, None, overrides)
    if teacher:
        return _default_student(open_teacher(teacher), overrides)
    raise UserError("Give a --config, such as tiny, or the --workdir of a run to resume.")


def with_frozen_precision(config: Config, record: Record | None, parent: Record | None) -> Config:
    """Fills in the precision of the weights that LoRA adapts, which it does not change."""
    source = record or parent
    if not (source and (parent or source.origin)):
        raise UserError(
            "LoRA adapts a trained model. Give --init_from and a new --workdir, or set "
            "train.lora.rank to null."
        )
    step = source.checkpoints.select_one("latest") if parent else 0
    precision = source.checkpoints.precision(step)
    if config.is_chosen(_LORA_PRECISION) and config[_LORA_PRECISION] not in (precision, None):
        raise UserError(
            f"{source.path} holds its weights in {precision}, not {config[_LORA_PRECISION]}. Leave "
            f"out {_LORA_PRECISION}, or start from an export with that --precision."
        )
    return config.with_values({_LORA_PRECISION: precision})


def open_teacher(workdir: PathName) -> Record:
    if not (record := Record.find(workdir)):
        raise UserError(
            f"The teacher is missing: {as_path(workdir)} holds no run. Give `distill` its folder "
            "as --teacher."
        )
    return record


def default_workdir(name: PathName, config: Config) -> Path:
    """The folder under `runs/` that is named after the config file or preset."""
    path = Path("runs", Path(name).stem)
    record = Record.find(path)
    key = "data.train" if config.data.train else "data.prepared"
    if record and record.config[key] != config[key]:
        raise UserError(f"{record.path} holds a run on other text. Name a --workdir.")
    return path


def resolve(
    config: Config,
    record: Record | None,
    parent: Record | None,
    *,
    dtype: str,
    directions_of: Callable[[DataConfig], Collection[Direction]] = lambda data: (),
) -> Config:
    """The config that trains. Refuses one that does not fit the run. It reads and writes nothing.

    A new run has no `record`, and has a `parent` if it is fine-tuned. `dtype` is the fastest of
    the devices. `directions_of` is asked only if the router needs a list of languages.
    """
    earlier = record or parent
    values: dict[str, Any] = {}
    if earlier and (parent or earlier.is_fine_tuned):
        values |= _inherited(config, earlier.config)
        schedule = _gentle_schedule(config, values, earlier) if parent else earlier.config
        values |= {key: schedule[key] for key in (RATE, _WARMUP) if not config.is_chosen(key)}
    if record:
        old = migration.OLD_DEFAULTS.items()
        values |= {k: x for k, x in old if record.config[k] == x and not config.is_given(k)}
        if not config.is_chosen(LORA_PARTS):  # which the embeddings may have joined
            values[LORA_PARTS] = record.config[LORA_PARTS]
    if earlier and not config.is_chosen(_BASE_WIDTH):  # the weights' scales go with it
        values[_BASE_WIDTH] = earlier.config[_BASE_WIDTH]
    if earlier and not config[_LANGUAGES]:
        values[_LANGUAGES] = earlier.config[_LANGUAGES]
    if values.get("model.dtype", config.model.dtype) == "auto":
        began = record.config.model.dtype if record else "auto"
        values["model.dtype"] = dtype if began == "auto" else began
    config = config.with_values(values)

    if record:
        record.require_same_model(config)
    elif parent:
        parent.require_same_model(
            config, [*_GROWING, "data.normalize", PROMPT], keeps_optimizer=False
        )
    if uses_languages(config.model) and not config[_LANGUAGES]:
        config = with_languages(config, directions_of(config.data))
    return config


def with_languages(config: Config, directions: Collection[Direction]) -> Config:
    """Numbers the languages for the router. The numbers index weights, so they never change."""
    found = {language for direction in directions for language in direction if language}
    return config.with_values({_LANGUAGES: sorted(found)})


def refuse_idle_changes(
    record: Record, config: Config, sources: Sequence[Mapping[str, Any]], ending: str
) -> None:
    """Refuses new settings for a run that has ended. A script may repeat any earlier start."""
    differences = [_differences(start, config, sources) for start in record.starts]
    if not (differences and all(differences)):
        return
    remedy = "For a new run with these settings, choose another --workdir."
    if all(key.startswith(_SCORING) for key in differences[-1]):
        remedy = "To score with these settings, give them to `eval` with --set."
    raise UserError(
        f"A change of {', '.join(differences[-1])} can have no effect. {remedy} As it is, {ending}"
    )


def _default_student(teacher: Record, overrides: Sequence[str]) -> Config:
    """The dense model of the teacher's FLOPs, with its text and its settings."""
    tree = teacher.derived_tree()
    tree["model"] = teacher.config.model.dense().model_dump()
    tree["train"] |= {"objective": "cross_entropy", "objective_options": {}, "freeze": []}
    del tree["data"]["normalize"], tree["data"]["join_files"]
    config = load_over(tree, None, overrides)
    if teacher.origin:
        log.warning(
            "The student has new layers to learn, in %s at a learning rate of %g. If the "
            "teacher had those settings for fine-tuning, give a --config.",
            *(config.train.length, config[RATE]),
        )
    return config


def _inherited(config: Config, old: Config) -> dict[str, Any]:
    """The parent's model, batch and optimizer where nothing sets them, and its vocabulary."""

    def is_open(key: str) -> bool:
        if key.startswith(("data.vocab.", PROMPT)):  # a preset's size asks for no more pieces
            return not config.is_chosen(key)
        return key.startswith(("model.", "train.optimizer.", *_BATCH)) and not config.is_given(key)

    return {key: value for key, value in old.leaves() if is_open(key)}


def _gentle_schedule(config: Config, values: Mapping[str, Any], parent: Record) -> dict[str, Any]:
    steps = config.train.steps if config.train.budget == "steps" else _UNKNOWN_STEPS
    warmup = min(values.get(_WARMUP, config[_WARMUP]), steps // _WARMUP_SHARE)
    rate = gentle_rate(parent)
    if config.train.lora.rank:
        rate = float(f"{_LORA_BOLDER * rate:.3g}")
    return {RATE: rate, _WARMUP: warmup}


def gentle_rate(parent: Record) -> float:
    """The rate for fine-tuning. It follows the first ancestor's, or it would shrink each time."""
    firsts = [starts[0] for starts in parent.lineage()]
    rate = (firsts[-1] if firsts else parent).config[RATE]
    if not (firsts and firsts[-1].command == "import"):
        rate = float(f"{rate / _GENTLER:.3g}")
    return min(parent.config[RATE], rate)


def _differences(start: Start, new: Config, sources: Sequence[Mapping[str, Any]]) -> list[str]:
    """Text that has only moved is no change."""

    def unplaced(config: Config, key: str) -> list[dict[str, Any]]:
        return [source.model_dump(exclude=_PLACES) for source in config[key]]

    keys = [key for key in changed_keys(start.config, new) if key not in (*_ENDS, "data.prepared")]
    for split in "train", "dev", "test":
        key, has_text = f"data.{split}", start.has_text(sources, split)
        if key in keys and has_text and unplaced(start.config, key) == unplaced(new, key):
            keys.remove(key)
        elif key not in keys and not has_text and split == "train":
            keys.append(f"the text of {key}")
    return keys
