"""The record of a run: which files its folder holds, and what has happened to it.

The folder has all that is needed to resume, score or translate, wherever it is moved.
"""

import dataclasses
import datetime
import functools
import importlib.metadata
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import pydantic
from etils import epath

from gshard_moe import migration
from gshard_moe.cluster.processes import on_leader
from gshard_moe.config import Config, Direction, changed_keys, to_yaml
from gshard_moe.config.loading import Tree, load_over, read_tree
from gshard_moe.config.parsing import parse_yaml
from gshard_moe.config.run import ENDLESS, PROMPT, LoraConfig
from gshard_moe.config.section import Fixed
from gshard_moe.data.tokenizers import imported, vocabulary
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import UserError
from gshard_moe.runs.checkpoints import Checkpoints
from gshard_moe.runs.ranking import Patience
from gshard_moe.storage import json_lines, lock
from gshard_moe.storage.buckets import S3
from gshard_moe.storage.json_lines import Line
from gshard_moe.storage.paths import PathName, as_path
from gshard_moe.storage.writes import write_file, write_json

# A folder has the lowest version that describes it. 2 adds weights in bfloat16 and int8, and 3
# checkpoints of adapters.
FORMAT_VERSION = 3
FLOAT32_VERSION, REDUCED_VERSION = 1, 2

INFO, CONFIG, _HISTORY, _TEACHER = "run.json", "config.yaml", "history.jsonl", "teacher.json"
CHECKPOINTS, EVAL, REPORT = "checkpoints", "eval", "report.html"
METRICS, DISCARDED, EVENTS = "metrics.jsonl", "metrics.discarded.jsonl", "tensorboard"
TRANSLATIONS = "teacher_translations"  # which are written before the run starts
TIMING = "timing.json"  # beside the runs of a sweep at equal time
LADDER, SCALE = "ladder.json", "scale.json"  # the settings and the result of `scale`
FILES = (
    *(CONFIG, _HISTORY, _TEACHER, CHECKPOINTS, EVAL, REPORT),
    *(METRICS, DISCARDED, *vocabulary.FILES, imported.FOLDER, INFO),
)

_IN_TRANSLATIONS = re.compile(f"^(.*/)?{TRANSLATIONS}/")
_LIBRARIES = (
    *("gshard-moe", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint"),
    *("sentencepiece", "sacrebleu"),
)


class Teacher(NamedTuple):
    workdir: str
    step: int
    digest: str  # of its weights
    method: str
    text: Sequence[Tree] = ()  # the sources of `data.train` that it has translated
    decoding: Sequence[str] = ()  # the overrides with which it did so


class Start(pydantic.BaseModel, extra="allow", frozen=True):
    """A line of the history. docs/runs.md explains its keys."""

    command: str | None = None
    from_step: int
    config: Config
    changed: dict[str, list[Any]]
    sources: list[dict[str, Any]]
    origin: dict[str, Any] | None = None
    dev_digest: str | None = None
    rows_seen: int = 0

    def parent_starts(self) -> list["Start"]:
        """The starts of the run from which this one took its weights, up to that moment."""
        lines = (self.origin or {}).get("history") or []
        return [Start(**line | {"config": migration.run_config(line["config"])}) for line in lines]

    def has_text(self, sources: Sequence[Mapping[str, Any]], split: str) -> bool:
        """Whether it read the text of these `sources`, as far as it says."""
        old, new = ([x for x in own if x["split"] == split] for own in (self.sources, sources))
        if all(source["digest"] for source in old):
            return not old or [x["digest"] for x in old] == [x["digest"] for x in new]
        return sum(x["lines"] for x in old) == sum(x["lines"] for x in new)


@dataclasses.dataclass(frozen=True)
class Record:
    """What a run folder held when it was read."""

    path: epath.Path
    config: Config
    directions: Mapping[Direction, int]  # that were trained, with their numbers of pairs
    starts: Sequence[Start]
    origin: Mapping[str, Any]  # of its first weights, unless they were random
    teacher: Teacher | None
    has_trained: bool
    has_saved: bool  # so that there ought to be a checkpoint

    @classmethod
    def find(cls, workdir: PathName, shared: bool = False) -> Self | None:
        """Reads a run, or gives None if there is none. If `shared`, the leader reads for all."""
        path = as_path(workdir)
        stored = on_leader(lambda: _read(path)) if shared else _read(path)
        if not stored:
            return None
        info = stored["info"]
        return cls(
            path=path,
            config=load_over(stored["config"], None, ()),
            directions={Direction.parse(name): n for name, n in info["directions"].items()},
            starts=[Start(**line) for line in stored["history"]],
            origin=info.get("origin", {}),
            teacher=stored["teacher"] and Teacher(**stored["teacher"]),
            has_trained="mesh" in info,
            has_saved="origin" in info or stored["has_saved"],
        )

    @classmethod
    def open(cls, workdir: PathName, shared: bool = False) -> Self:
        if not (record := cls.find(workdir, shared)):
            raise UserError(
                f"{as_path(workdir)} holds no run. Give the --workdir that `train` wrote."
            )
        return record

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / CHECKPOINTS)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        was_tuned = any(own[0].command == "train" and own[0].origin for own in self.lineage())
        was_tuned |= self.is_fine_tuned

        def read(name: str) -> bytes:
            content = (self.path / name).read_bytes()
            if name != vocabulary.INDEX:
                return content
            return json.dumps(migration.vocabulary(json.loads(content), was_tuned)).encode()

        try:
            return imported.read_vocabulary(read, self.path)
        except (OSError, json.JSONDecodeError) as error:
            raise UserError(f"Cannot read the vocabulary in {self.path}: {error}.") from None

    @property
    def is_fine_tuned(self) -> bool:
        """Whether it began with `--init_from`."""
        return self.origin.get("command") == "train"

    @property
    def is_open(self) -> bool:
        """Whether a trainer holds it now, or was killed. Trying the lock could turn one away."""
        return (self.path / lock.LOCK_NAME).exists()

    def lora_at(self, step: int) -> LoraConfig | None:
        """LoRA's settings, if this checkpoint holds only adapters."""
        lora = self.config.train.lora
        return lora if lora.rank and step else None

    def history(self) -> list[Line]:
        return [start.model_dump(mode="json", exclude_unset=True) for start in self.starts]

    def metrics(self) -> list[Line]:
        return read_metrics(self.path)

    def lineage(self) -> Iterator[Sequence[Start]]:
        """Yields this run's starts, then those of the run that gave it weights, and so on."""
        starts = self.starts
        while starts:
            yield starts
            starts = starts[0].parent_starts()

    def validations(self, step: int, dev_digest: str | None) -> list[Line]:
        """The validations that early stopping counts: up to `step`, on the same dev set."""
        first = step
        for start in reversed(self.starts):
            if start.dev_digest not in (dev_digest, None):
                break
            first = min(first, start.from_step)
        return [x for x in self.metrics() if "dev_loss" in x and first < x["step"] <= step]

    def has_finished(self) -> bool:
        """Whether it has reached its last step or stopped early, or was never meant to train."""
        settings, step = self.config.train, max(self.checkpoints.steps(), default=0)
        if step == 0 and self.origin.get("command") in ("export", "import"):
            return not self.is_open
        digest = self.starts[-1].dev_digest if self.starts else None
        patience = Patience(settings.patience, self.validations(step, digest))
        return step >= settings.steps or patience.has_run_out

    def config_with(self, overrides: Sequence[str], step: object = None) -> Config:
        """The run's config with `overrides`, which may change anything but the model itself."""
        config = load_over(self.config.model_dump(mode="json"), None, overrides)
        self.require_same_model(config)
        if step == "best" and config.eval.best != self.config.eval.best:
            raise UserError(
                f"This run's checkpoints were ranked by {self.config.eval.best}. To choose by "
                "another metric, score them with `eval --split=dev --step=all`."
            )
        return config

    def derived_tree(self) -> Tree:
        """The config of a model that is made from this one: with no teacher, LoRA or tracker."""
        tree = self.config.model_dump(mode="json")
        tree["decode"]["precision"] = "float32"
        del tree["train"]["lora"], tree["train"]["trackers"]
        if self.config.train.objective == "distillation":
            tree["train"] |= {"objective": "cross_entropy", "objective_options": {}}
        if self.teacher and self.teacher.method == "translations":
            tree["data"]["train"] = self.teacher.text
        return tree

    def derived_config(self, overrides: Sequence[str], but: Collection[str] = ()) -> Config:
        """`derived_tree` with `overrides`, which must fit these weights, apart from `but`."""
        config = load_over(self.derived_tree(), None, overrides)
        self.require_same_model(config, but, keeps_optimizer=False)
        return config

    def require_same_model(
        self, config: Config, but: Collection[str] = (), keeps_optimizer: bool = True
    ) -> None:
        """Refuses a config that the checkpoints here would not fit, the keys in `but` aside."""
        kinds = list(Fixed) if keeps_optimizer and self.has_trained else [Fixed.MODEL]
        keys, model = list(Config.fixed_keys(*kinds)), self.config.model
        if self.has_trained and not keeps_optimizer:
            keys.append(PROMPT)
        if model.num_experts > 1 and model.experts_in != "both":
            keys.append("model.routing.top_k")  # which sets the width of the dense stack
        changes = changed_keys(self.config, config)
        if fixed := [key for key in keys if key in changes and key not in but]:
            details = "; ".join(f"{k} is {changes[k][0]} there, not {changes[k][1]}" for k in fixed)
            remedy = "use `resize`" if fixed == ["model.num_experts"] else "start a new run"
            raise UserError(
                f"{self.path} holds a different model: {details}. "
                f"Keep those values, or {remedy} with another folder."
            )


def write_start(
    path: epath.Path,
    config: Config,
    vocabulary: Vocabulary,
    directions: Mapping[Direction, int],
    start: Mapping[str, Any],
    teacher: Teacher | None = None,
    **facts: Any,
) -> None:
    """`run.json` gets the `facts`, and the history `start` as well. The config completes a run."""
    old, before = read_info(path), Record.find(path)
    if before and not (path / _HISTORY).exists():
        json_lines.append(path / _HISTORY, map(json_lines.encode, before.history()))
    sizes = {str(direction): size for direction, size in directions.items()}
    facts["versions"] = versions()
    info = {"format_version": FLOAT32_VERSION} | old | facts
    if config.train.lora.rank:
        info["format_version"] = FORMAT_VERSION
    write_json(path / INFO, info | {"directions": old.get("directions", {}) | sizes})
    line = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": "train",
        "from_step": 0,
        "to_step": None if config.train.steps == ENDLESS else config.train.steps,
        "changed": changes_as_json(before.config if before else config, config),
        "sources": [],
        "devices": {"kind": jax.devices()[0].device_kind, "count": jax.device_count()},
        "origin": old.get("origin"),
        **facts,
        **start,
        "config": config.model_dump(mode="json"),
    }
    json_lines.append(path / _HISTORY, [json_lines.encode(line)])
    for name, content in vocabulary.files().items():
        write_file(path / name, content)
    if teacher:
        write_json(path / _TEACHER, teacher._asdict())
    tree = config.model_dump(mode="json")
    if teacher and teacher.method == "translations":
        tree = _with_translations_in("", tree)
    write_file(path / CONFIG, to_yaml(Config.checked(tree)).encode())


def note_saved(path: epath.Path, has_checkpoint: bool = True) -> None:
    info = read_info(path)
    if info.get("has_checkpoint") != has_checkpoint:
        write_json(path / INFO, info | {"has_checkpoint": has_checkpoint})


def note_steps(path: epath.Path, settings: Mapping[str, Any]) -> None:
    """Keeps the config up to date with the steps that a budget of time comes to."""
    tree = parse_yaml((path / CONFIG).read_bytes(), CONFIG)
    tree["train"] |= settings
    write_file(path / CONFIG, to_yaml(Config.checked(tree)).encode())


def read_info(path: epath.Path) -> Tree:
    require_place_for_run(path)
    info = _read_json(path / INFO)
    if info is None:
        return {}
    if not isinstance(version := info.get("format_version"), int):
        raise UserError(f"{path / INFO} is damaged, or not from gshard-moe.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this gshard-moe reads up to "
            f"{FORMAT_VERSION}. Upgrade gshard-moe."
        )
    return info


def require_place_for_run(path: epath.Path) -> None:
    if os.fspath(path).startswith(S3):
        raise UserError(
            f"Cannot use {path} for a run, as Orbax keeps no checkpoints in S3. Give a local "
            "path, or one that starts with gs://."
        )


def run_and_step(name: PathName, step: str | int) -> tuple[epath.Path, str | int]:
    """A checkpoint's folder names its own step."""
    path = as_path(name)
    if path.name.isdecimal() and path.parent.name == CHECKPOINTS:
        return path.parent.parent, path.name
    return path, step


def read_metrics(folder: epath.Path) -> list[dict[str, Any]]:
    return json_lines.read(folder / METRICS, is_metrics_line)


def seconds_between(lines: Sequence[Mapping[str, Any]]) -> list[float]:
    """The time in training steps from the line before each. Validation and saving do not count."""
    steps = [0, *(line["step"] for line in lines)]
    pairs = zip(steps, lines, strict=False)
    return [(line.get("step_seconds") or 0) * (line["step"] - before) for before, line in pairs]


def is_metrics_line(line: Mapping[str, Any]) -> bool:
    has_numbers = all(isinstance(value, int | float | None) for value in line.values())
    return has_numbers and isinstance(line.get("step"), int)


def changes_as_json(old: Config, new: Config) -> dict[str, list[Any]]:
    as_json = pydantic.TypeAdapter(dict[str, tuple[Any, Any]]).dump_python
    return as_json(changed_keys(old, new), mode="json")


@functools.cache
def versions() -> dict[str, str | None]:
    def version(name: str) -> str | None:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:  # run from a checkout
            return None

    return {name: version(name) for name in _LIBRARIES}


def _read(path: epath.Path) -> Tree | None:
    """What the files hold, in today's format."""
    info = read_info(path)
    if not (info and (path / CONFIG).exists()):
        return None
    teacher = _read_json(path / _TEACHER)

    def in_place(tree: Tree) -> Tree:
        tree = migration.run_config(tree)
        is_translated = teacher and teacher["method"] == "translations"
        return _with_translations_in(f"{path}/", tree) if is_translated else tree

    tree = in_place(read_tree(path / CONFIG))
    lines = json_lines.read(path / _HISTORY, _is_start) if (path / _HISTORY).exists() else None
    history = migration.history(lines, info, tree)
    history = [line | {"config": in_place(line["config"])} for line in history]
    logged = functools.partial(read_metrics, path)
    saved = migration.has_saved(info, history[-1] if history else {}, path / CHECKPOINTS, logged)
    return {
        "info": info,
        "config": tree,
        "history": history,
        "teacher": teacher,
        "has_saved": saved,
    }


def _read_json(path: epath.Path) -> Tree | None:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else None
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged, or not from gshard-moe.") from None


def _is_start(line: Line) -> bool:
    try:
        Start.model_validate(line)
    except pydantic.ValidationError:
        return False
    return True


def _with_translations_in(folder: str, tree: Tree) -> Tree:
    """A student's training text lies in its own folder, wherever that is now."""

    def moved(source: Tree) -> Tree:
        files = {
            language: _IN_TRANSLATIONS.sub(lambda _: f"{folder}{TRANSLATIONS}/", name)
            for language, name in source["files"].items()
        }
        return source | {"files": files}

    return tree | {"data": tree["data"] | {"train": list(map(moved, tree["data"]["train"]))}}
