"""The settings that `sweep` and `scale` compare, and training them fairly. Each is an arm."""

import contextlib
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from etils import epath

from gshard_moe.cluster.processes import on_all, on_leader
from gshard_moe.config import Config, changed_keys
from gshard_moe.config.loading import with_overrides
from gshard_moe.config.run import BUDGETS
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import Stopped, UserError
from gshard_moe.evaluation.held_out import with_only
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.training.callbacks import Callback
from gshard_moe.training.inputs import Texts, find_texts
from gshard_moe.training.loop import fit
from gshard_moe.training.opening import open_run
from gshard_moe.training.trainer import Trainer

_LONGEST_NAME = 60
_OF_VOCABULARY = {"directions", "train", "normalize", "vocab", "temperature"}

HARMLESS_KEYS = (
    *("decode.", "eval.", "sharding.", "data.dev", "data.test", "data.prepared", "train.eval_"),
    *("train.log_every", "train.checkpoint_every", "train.keep_checkpoints", "train.patience"),
    *("model.remat", "model.fused_attention", "train.deterministic", "train.trackers"),
)


class Arm(NamedTuple):
    name: str  # of its folder
    label: str
    config: Config
    sources: Sequence[Mapping[str, Any]] = ()  # of its text, as a run's history has them

    def seeded(self, number: int) -> Self:
        """The repeat of this arm with another seed. Number 0 is the arm itself."""
        if not number:
            return self
        seed = self.config.seed + number
        return self._replace(name=f"{self.name}-seed{seed}", config=self.config.updated(seed=seed))


def by_count(config: Config, num_experts: Collection[int] | int) -> list[Arm]:
    counts = ({num_experts} if isinstance(num_experts, int) else set(num_experts)) - {1}
    if not counts or min(counts) < 2:
        raise UserError(f"A sweep needs expert counts of 2 or more; got {num_experts}.")
    return [Arm("dense", "dense", dense_baseline(config))] + [
        Arm(f"e{n}", f"{n} experts", config.updated(model=config.model.updated(num_experts=n)))
        for n in sorted(counts)
    ]


def by_value(config: Config, vary: str) -> list[Arm]:
    """`vary` is as in `model.dropout=0,0.1`."""
    key, _, text = (part.strip() for part in vary.partition("="))
    values = _split(text)
    if len(values) < 2 or not all(values):
        raise UserError(
            f"--vary takes a key and two or more values, as in model.dropout=0,0.1; got '{vary}'."
        )
    if key == "seed":
        raise UserError("To vary the seed, give --seeds.")
    arms: list[Arm] = []
    for value in values:
        label = f"{key.rpartition('.')[2]}={value}"
        own = with_overrides(config, [f"{key}={value}"])
        if key == "data.train":  # which would otherwise start afresh, without dev and test sets
            own = own.updated(data=config.data.updated(train=own.data.train))
        name = re.sub(r"[^\w.=+-]+", "_", label)[-_LONGEST_NAME:]
        for earlier in arms:
            if earlier.config == own or earlier.name.lower() == name.lower():
                raise UserError(f"--vary cannot tell {earlier.label} from {label}. Change one.")
        arms.append(Arm(name, label, own))
    return arms


def dense_baseline(config: Config) -> Config:
    """The dense model with the FLOPs of `config`."""
    model = config.model
    count = max(model.num_experts, model.routing.top_k, 2)
    return config.updated(model=model.updated(num_experts=count).dense())


def _split(text: str) -> list[str]:
    """Splits at the commas outside brackets and braces."""
    values, depth = [""], 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]


def with_text(arms: Sequence[Arm], name: str) -> list[Arm]:
    """Fills in the arms' `sources`. All must be scored on the same lines of the set `name`."""
    split = "dev" if name == "dev" else "test"

    def digests(texts: Texts) -> list[tuple[str, ...]]:
        bitexts = texts.held_out[split]
        return sorted((str(b.direction), *b.digests) for b in bitexts)

    first, found = arms[0], []
    usual = find_texts(with_only(first.config, name))
    if not digests(usual):
        raise UserError(f"A sweep is scored on data.{split}. Set that, or change --split.")
    for arm in arms:
        is_usual = arm.config.data == first.config.data
        texts = usual if is_usual else find_texts(with_only(arm.config, name))
        if digests(texts) != digests(usual):
            raise UserError(
                f"{first.label} and {arm.label} would be scored on different text. In "
                f"data.{split}, give each source the `directions` that they have in common."
            )
        found.append(arm._replace(sources=texts.sources))
    return found


def require_comparable(arm: Arm, folder: epath.Path) -> None:
    """A run that is there already must have trained with the arm's settings and text."""
    config, record, _, _ = open_run(arm.config, folder / arm.name)
    if not record:
        return
    if record.origin:
        raise UserError(f"{record.path} began with trained weights. Move it out of the sweep.")
    old, new = record.config.train, config.train
    had, has = (train.seconds or train.epochs or 0 for train in (old, new))
    if (done := max(on_leader(record.checkpoints.steps), default=0)) > new.most_steps:
        raise UserError(f"{record.path} is already at step {done}. Raise --steps.")
    if old.budget != new.budget or had > has:
        raise UserError(f"{record.path} has a budget of {old.length}. Keep that, or raise it.")
    changed = [key for key in changed_keys(record.config, config) if _affects_training(key, config)]
    if changed:
        raise UserError(
            f"{record.path} was trained with other values of {', '.join(changed)}. "
            "Keep those, or sweep in another --workdir."
        )
    if not all(start.has_text(arm.sources, "train") for start in record.starts):
        raise UserError(
            f"{record.path} was trained on other text than data.train holds now, so the runs "
            "cannot be compared. Put that text back, or sweep in another --workdir."
        )


def _affects_training(key: str, config: Config) -> bool:
    if key.removeprefix("train.") in BUDGETS:  # these schedules end there
        return config.train.optimizer.schedule in ("linear", "cosine")
    return not key.startswith(HARMLESS_KEYS)


def share_vocabulary(a: Config, b: Config) -> bool:
    """Whether the same one would be trained for both."""
    return a.data.model_dump(include=_OF_VOCABULARY) == b.data.model_dump(include=_OF_VOCABULARY)


def train_arm(
    arm: Arm,
    folder: epath.Path,
    mesh: MeshSizes,
    vocabulary: Vocabulary | None,
    callbacks: Sequence[Callback],
) -> int:
    """Returns the step reached. The trainer's memory is free once this returns."""
    with Trainer(arm.config, folder / arm.name, mesh=mesh, vocabulary=vocabulary) as trainer:
        late_signal = fit(trainer, callbacks)
    if late_signal:
        message = f"Finished {trainer.path} and stopped. The same command resumes."
        raise Stopped(late_signal, message)
    on_all()
    return trainer.step


@contextlib.contextmanager
def each_warning_once() -> Iterator[None]:
    """The arms share their text and most settings, and so their warnings."""
    said = set()

    def is_new(record: logging.LogRecord) -> bool:
        topic = getattr(record, "topic", record.getMessage())  # its figures may differ by arm
        is_repeat = record.levelno == logging.WARNING and topic in said
        said.add(topic)
        return not is_repeat

    names = [name for name in logging.root.manager.loggerDict if name.startswith("gshard_moe.")]
    with contextlib.ExitStack() as filters:
        for logger in map(logging.getLogger, names):
            logger.addFilter(is_new)
            filters.callback(logger.removeFilter, is_new)
        yield
