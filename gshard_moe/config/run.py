"""Training, decoding and the whole config. docs/configuration.md explains each key."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from gshard_moe.config.data import PLAIN_PROMPT, DataConfig
from gshard_moe.config.model import ModelConfig
from gshard_moe.config.parsing import format_duration, parse_duration
from gshard_moe.config.section import NO_OPTIONS, Fixed, Fraction, Options, Section, as_list
from gshard_moe.config.sharding import ShardingConfig
from gshard_moe.errors import UserError

Precision = Literal["float32", "bfloat16", "int8"]
GROUP_SIZE, PROMPT = "model.routing.group_size", "data.prompt"
BUDGETS = "steps", "time", "epochs"  # of `train`. With a later one, the run fills in its steps
ENDLESS = 2**31 - 1  # steps, for a run whose last one is not known yet

_SAMPLING = "temperature", "top_k", "top_p", "mbr"

Duration = Annotated[str, BeforeValidator(lambda text: format_duration(parse_duration(text)))]
Part = Literal["embeddings", "encoder", "decoder", "routers", "all_but_experts"]
AdaptedPart = Literal["attention", "feed_forward", "experts", "embeddings"]


def _distinct(parts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(set(parts)))


class LoraConfig(Section):
    rank: Annotated[PositiveInt | None, Fixed.OPTIMIZER] = None
    alpha: Annotated[PositiveFloat | None, Fixed.OPTIMIZER] = None
    parts: Annotated[
        tuple[AdaptedPart, ...],
        BeforeValidator(as_list),
        AfterValidator(_distinct),
        Fixed.OPTIMIZER,
    ] = ("attention", "experts", "feed_forward")
    precision: Precision | None = None

    @property
    def scale(self) -> float:
        """Of the product of an adapter's two matrices."""
        return self.alpha / self.rank if self.alpha and self.rank else 1.0


class OptimizerConfig(Section):
    name: Annotated[Literal["adamw", "adafactor", "muon"], Fixed.OPTIMIZER] = "adamw"
    learning_rate: PositiveFloat = 0.001
    base_width: PositiveInt | None = None
    embedding_rate: PositiveFloat = 1.0
    expert_rate: PositiveFloat = 1.0
    schedule: Literal["rsqrt", "flat_rsqrt", "linear", "cosine", "wsd", "constant"] = "rsqrt"
    warmup_steps: NonNegativeInt = 1000
    decay_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    beta1: Fraction = 0.9
    beta2: Fraction = 0.98
    moments: Annotated[Literal["float32", "bfloat16"], Fixed.OPTIMIZER] = "float32"
    expert_iterations: PositiveInt = 5
    expert_every: PositiveInt = 1
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = 1.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name == "adafactor" and self.moments != "float32":
            raise ValueError("Adafactor's moments are small already; set moments to float32")
        return self


class TrainConfig(Section):
    steps: PositiveInt = 100_000
    time: Duration | None = None
    epochs: PositiveFloat | None = None
    plans: tuple[tuple[PositiveInt, PositiveInt], ...] = ()
    microbatches: PositiveInt = 1
    objective: str = "cross_entropy"
    objective_options: Options = NO_OPTIONS
    label_smoothing: Fraction = 0.1
    optimizer: OptimizerConfig = OptimizerConfig()
    deterministic: bool = False
    trackers: Annotated[
        tuple[Literal["mlflow", "wandb"], ...], BeforeValidator(as_list), AfterValidator(_distinct)
    ] = ()
    log_every: PositiveInt = 100
    checkpoint_every: PositiveInt = 1000
    keep_checkpoints: PositiveInt = 3
    eval_every: NonNegativeInt = 1000
    eval_sentences: PositiveInt = 200
    patience: PositiveInt | None = None
    freeze: Annotated[
        tuple[Part, ...], BeforeValidator(as_list), AfterValidator(_distinct), Fixed.OPTIMIZER
    ] = ()
    lora: LoraConfig = LoraConfig()

    @property
    def budget(self) -> str:
        """The one of `BUDGETS` that ends the run."""
        return "time" if self.time else "epochs" if self.epochs else "steps"

    @property
    def length(self) -> str:
        """The budget in words."""
        return self.time or (f"{self.epochs:g} epochs" if self.epochs else f"{self.steps} steps")

    @property
    def seconds(self) -> float | None:
        return parse_duration(self.time) if self.time else None

    @property
    def most_steps(self) -> int:
        """A limit that is known before the corpus is read and a step is timed."""
        return self.steps if self.budget == "steps" else ENDLESS

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.time and self.epochs:
            raise ValueError("a run has one budget; set train.time or train.epochs to null")
        firsts = [first for first, _ in self.plans]
        if firsts and (firsts[0] != 1 or firsts != sorted(firsts)):
            raise ValueError("plans must start at step 1, and be in order")
        if self.lora.alpha and not self.lora.rank:
            raise ValueError("lora.alpha has no effect without train.lora.rank")
        return self


class DecodeConfig(Section):
    beam_size: PositiveInt = 4
    length_penalty: NonNegativeFloat = 0.8
    max_length: PositiveInt | None = None
    batch_size: PositiveInt = 64
    precision: Precision = "float32"
    no_repeat_ngram: NonNegativeInt = 0
    repetition_penalty: PositiveFloat = 1.0
    temperature: NonNegativeFloat | None = None
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    mbr: Annotated[int, Field(ge=2, le=1024)] | None = None
    mbr_metric: str = "chrf"
    split_sentences: bool = True
    keep_symbols: bool = True
    verbatim: bool = False

    @property
    def samples(self) -> bool:
        """Whether sampling takes the place of beam search."""
        return any(getattr(self, key) is not None for key in _SAMPLING)

    def searching(self, **changes: Any) -> Self:
        """These settings with beam search."""
        return self.updated(**dict.fromkeys(_SAMPLING), **changes)


class EvalConfig(Section):
    tokenizers: dict[str, Literal["13a", "intl", "char", "zh", "ja-mecab", "ko-mecab", "none"]] = (
        Field(default_factory=dict)
    )
    metrics: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    best: str = "bleu"

    def computed(self, usual: Sequence[str] = ()) -> list[str]:
        """BLEU, the metrics that are listed or else the `usual` ones, and that of `best`."""
        names = dict.fromkeys(["bleu", *(self.metrics or usual), self.best])
        return [name for name in names if name != "loss"]


class Config(Section):
    """Every setting of a run. It is immutable: `updated` gives a changed copy."""

    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    model: ModelConfig = ModelConfig()
    sharding: ShardingConfig = ShardingConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()
    eval: EvalConfig = EvalConfig()

    _inherited: frozenset[str] = PrivateAttr(frozenset())

    @classmethod
    def of(cls, tree: Mapping[str, Any], inherited: Collection[str] = ()) -> Self:
        """The values of the `inherited` keys come from a preset or a run, and not from the user."""
        config = cls.checked(tree, context=inherited)
        fitted = [k for k in (GROUP_SIZE, PROMPT) if config.is_given(k) and not names(tree, k)]
        config._inherited = frozenset([*inherited, *fitted])
        return config

    def __getitem__(self, key: str) -> Any:
        """The value of a dotted key."""
        return functools.reduce(getattr, key.split("."), self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and dict(self) == dict(other)

    def __hash__(self) -> int:
        return hash(self.model)

    def is_given(self, key: str) -> bool:
        """Whether anything but the default has set a key."""
        return names(self, key)

    def is_chosen(self, key: str) -> bool:
        """Whether the user has set a key."""
        return self.is_given(key) and key not in self._inherited

    def updated(self, **changes: Any) -> Self:
        """A copy with other sections, as in `updated(model=config.model.updated(width=256))`."""
        sections = {name: new for name, new in changes.items() if isinstance(new, Section)}
        chosen = changed_keys(self, self.model_copy(update=sections))
        return self.of(self.given() | changes, self._inherited - chosen.keys())

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with these dotted keys filled in. They do not count as the user's choice."""
        tree = self.model_dump(exclude_unset=True)
        for key, value in values.items():
            *sections, name = key.split(".")
            section = tree
            for inner in sections:
                section = section.setdefault(inner, {})
            section[name] = value
        return self.of(tree, {*self._inherited, *values})

    @property
    def group_rows(self) -> int:
        """How many rows of a batch make one routing group."""
        return self.model.routing.group_size // self.data.row_length

    @property
    def translates(self) -> bool:
        """False for a language model."""
        return bool(self.model.encoder_layers) or self.data.prompt is not None

    @model_validator(mode="after")
    def _fit_prompt(self, info: ValidationInfo) -> Self:
        """Only a translator without an encoder has a prompt, and it always has one."""
        directions, has_prompt = self.data.all_directions, self.data.prompt is not None
        has_sources = any(d.source for d in directions) if directions else has_prompt
        needs_prompt = has_sources and not self.model.encoder_layers
        if needs_prompt == has_prompt:
            return self
        if has_prompt and PROMPT not in (info.context or ()):
            raise ValueError(
                f"{PROMPT} is for a translator without an encoder; set it to null, or set "
                "model.encoder_layers to 0 and give directions such as de-en"
            )
        data = self.data.updated(prompt=PLAIN_PROMPT if needs_prompt else None)
        return self.model_copy(update={"data": data})

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        lone = [direction for direction in self.data.all_directions if not direction.source]
        if self.translates and lone:
            raise ValueError(
                f"'{lone[0]}' is not a direction; write two languages as in de-en, or for a "
                "language model set model.encoder_layers to 0 and name only single languages"
            )
        routing = self.model.routing
        if not self.translates and (routing.decoder_by or routing.by) == "source_lang":
            raise ValueError("a language model has no source; route it by target_lang")
        if not self.model.encoder_layers and not self.data.vocab.shared:
            raise ValueError(
                "a model without an encoder has one vocabulary; set data.vocab.target_size and "
                "data.vocab.target_model to null"
            )
        return self

    @model_validator(mode="after")
    def _check_freeze(self) -> Self:
        parts = set(self.train.freeze)
        if self.model.num_experts == 1 and (idle := parts & {"routers", "all_but_experts"}):
            raise ValueError(f"train.freeze has {min(idle)}, but the model has no experts")
        if "encoder" in parts and not self.model.encoder_layers:
            raise ValueError("train.freeze has encoder, but the model has none")
        return self

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        model, absent = self.model, {"experts"}
        if model.num_experts > 1:
            has_dense_stack = model.encoder_layers and model.experts_in != "both"
            absent = set() if model.moe_every > 1 or has_dense_stack else {"feed_forward"}
        if self.train.lora.rank and absent >= set(self.train.lora.parts):
            raise ValueError("the model has none of train.lora.parts, so there is nothing to train")
        return self

    @model_validator(mode="after")
    def _fit_groups(self, info: ValidationInfo) -> Self:
        """A group size that the user has not chosen follows the shape of the batch."""
        size, length = self.model.routing.group_size, self.data.row_length
        rows, microbatches = self.data.batch_rows, self.train.microbatches
        if rows % microbatches:
            raise ValueError(
                f"data.batch_rows ({rows}) must be a multiple of "
                f"train.microbatches ({microbatches})"
            )
        rows //= microbatches
        if self.model.num_experts == 1 or (size % length == 0 and rows % self.group_rows == 0):
            return self
        small = [n for n in range(1, min(math.isqrt(rows), 2**16) + 1) if rows % n == 0]
        legal = sorted(n * length for m in small for n in (m, rows // m))
        nearest = min(legal, key=lambda n: abs(n - size))
        if info.context is None or (self.is_given(GROUP_SIZE) and GROUP_SIZE not in info.context):
            raise ValueError(
                f"a routing group is a run of whole rows, and groups of {size} tokens do not "
                f"divide a (micro)batch of {rows} rows of {length}; set {GROUP_SIZE} to {nearest}"
            )
        routing = self.model.routing.updated(group_size=nearest)
        return self.model_copy(update={"model": self.model.updated(routing=routing)})


def steps_for(epochs: float, epoch_steps: float) -> int:
    # Rounded first, as a run adds up its epochs step by step.
    return min(math.ceil(round(epochs * epoch_steps, 6)), ENDLESS)


def names(tree: Any, key: str) -> bool:
    """Whether a mapping or a section gives a value for a dotted key."""
    for name in key.split("."):
        if isinstance(tree, Section):
            tree = tree.given()
        if not isinstance(tree, Mapping) or name not in tree:
            return False
        tree = tree[name]
    return True


def changed_keys(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """The dotted keys whose values differ, each with both values. What a run fills in is none."""
    before, after = dict(old.leaves()), dict(new.leaves())
    del before["train.plans"]
    if new.train.budget != "steps":
        del before["train.steps"]
    return {key: (before[key], after[key]) for key in before if before[key] != after[key]}


def require_config(value: object) -> None:
    if not isinstance(value, Config):
        raise UserError(f"Expected a Config, as `load_config` returns; got {repr(value)[:80]}.")
