"""Training, decoding and the whole config. docs/configuration.md explains each key."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from gshard_moe.config.data import DataConfig, Direction
from gshard_moe.config.model import ModelConfig
from gshard_moe.config.section import NO_OPTIONS, Fraction, Options, Section, as_list
from gshard_moe.config.sharding import ShardingConfig
from gshard_moe.errors import UserError

Precision = Literal["float32", "bfloat16", "int8"]
Part = Literal["embeddings", "encoder", "decoder", "routers", "all_but_experts"]


def _distinct(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    return tuple(sorted(set(parts)))


class OptimizerConfig(Section):
    name: Literal["adamw", "adafactor", "muon"] = "adamw"
    learning_rate: PositiveFloat = 0.001
    expert_rate: PositiveFloat = 1.0
    schedule: Literal["rsqrt", "flat_rsqrt", "linear", "cosine", "constant"] = "rsqrt"
    warmup_steps: NonNegativeInt = 1000
    beta1: Fraction = 0.9
    beta2: Fraction = 0.98
    expert_iterations: PositiveInt = 5
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = 1.0


class TrainConfig(Section):
    steps: PositiveInt = 100_000
    microbatches: PositiveInt = 1
    objective: str = "cross_entropy"
    objective_options: Options = NO_OPTIONS
    label_smoothing: Fraction = 0.1
    optimizer: OptimizerConfig = OptimizerConfig()
    deterministic: bool = False
    log_every: PositiveInt = 100
    checkpoint_every: PositiveInt = 1000
    keep_checkpoints: PositiveInt = 3
    eval_every: NonNegativeInt = 1000
    eval_sentences: PositiveInt = 200
    patience: PositiveInt | None = None
    freeze: Annotated[tuple[Part, ...], BeforeValidator(as_list), AfterValidator(_distinct)] = ()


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
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    split_sentences: bool = True
    keep_symbols: bool = True
    verbatim: bool = False

    @property
    def samples(self) -> bool:
        """Whether sampling takes the place of beam search."""
        return self.temperature is not None or self.top_k is not None


class EvalConfig(Section):
    tokenizers: dict[str, Literal["13a", "intl", "char", "zh", "ja-mecab", "ko-mecab", "none"]] = (
        Field(default_factory=dict)
    )


class Config(Section):
    """Every setting of a run. It is immutable: `updated` gives a changed copy."""

    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    model: ModelConfig = ModelConfig()
    sharding: ShardingConfig = ShardingConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()
    eval: EvalConfig = EvalConfig()

    @property
    def group_rows(self) -> int:
        """How many rows of a batch make one routing group."""
        return self.model.routing.group_size // self.data.row_length

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        translates = self.model.encoder_layers > 0
        sources = (*self.data.train, *self.data.dev, *self.data.test)
        for name in (*self.data.directions, *(n for source in sources for n in source.directions)):
            if translates and not Direction.parse(name).source:
                raise ValueError(
                    f"'{name}' is not a direction; write two languages as in de-en, or set "
                    "model.encoder_layers to 0 for a language model"
                )
            if not translates and Direction.parse(name).source:
                raise ValueError(
                    f"a model without an encoder cannot translate {name}; name single languages "
                    "in data.directions, as in [en]"
                )
        routing = self.model.routing
        if not translates and (routing.decoder_by or routing.by) == "source_lang":
            raise ValueError("a language model has no source; route it by target_lang")
        if not translates and not self.data.vocab.shared:
            raise ValueError(
                "a language model has one vocabulary; set data.vocab.target_size and "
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
    def _check_groups(self) -> Self:
        size, length = self.model.routing.group_size, self.data.row_length
        rows, microbatches = self.data.batch_rows, self.train.microbatches
        if rows % microbatches:
            raise ValueError(
                f"data.batch_rows ({rows}) must be a multiple of "
                f"train.microbatches ({microbatches})"
            )
        rows //= microbatches
        if self.model.num_experts > 1 and (size % length or rows % self.group_rows):
            small = [n for n in range(1, min(math.isqrt(rows), 2**16) + 1) if rows % n == 0]
            legal = sorted(n * length for m in small for n in (m, rows // m))
            raise ValueError(
                f"a routing group is a run of whole rows, and groups of {size} tokens do not "
                f"divide a (micro)batch of {rows} rows of {length}; set "
                f"model.routing.group_size to {min(legal, key=lambda n: abs(n - size))}"
            )
        return self


def require_config(value: object) -> None:
    if not isinstance(value, Config):
        raise UserError(f"Expected a Config, as `load_config` returns; got {repr(value)[:80]}.")
