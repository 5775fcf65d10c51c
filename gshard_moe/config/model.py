"""The model, its family and its routing. docs/configuration.md explains each key."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from gshard_moe.config.section import NO_OPTIONS, Fixed, Fraction, Options, Section

ArchitectureName = Literal["gshard", "t5", "m2m", "marian", "llama", "qwen3"]
Positions = Literal["sinusoidal", "relative", "rotary"]
Activation = Literal["relu", "gelu", "swish", "swiglu", "geglu"]

_KEYS_OF_POSITIONS = {
    "rope_base": "rotary",
    "rope_scaling": "rotary",
    "position_buckets": "relative",
    "position_distance": "relative",
}
GATED_ACTIVATIONS = ("swiglu", "geglu")

StackName = Literal["encoder", "decoder"]
RoutedBy = Literal["token", "source_lang", "target_lang"]


class Architecture(NamedTuple):
    """The defaults are our own model's."""

    norm: Literal["rms", "layer"] = "rms"
    norm_epsilon: float = 1e-6
    norm_first: bool = True  # or else after each residual sum, and none at a stack's end
    biases: bool = False  # in attention and feed-forward layers
    positions: Positions = "sinusoidal"
    sinusoids: Literal["interleaved", "fairseq", "halves"] = "interleaved"  # their arrangement
    qk_norm: bool = False
    scales_scores: bool = True  # by the root of the head size
    scaled: Literal["input", "output"] = "input"  # where `model.scale_embeddings` acts
    output_bias: bool = False


KEYED_SWITCHES = ("positions", "qk_norm", "norm_epsilon")  # which keys of `model` override

ARCHITECTURES = {
    "gshard": Architecture(),
    "t5": Architecture(positions="relative", scales_scores=False, scaled="output"),
    "m2m": Architecture(norm="layer", norm_epsilon=1e-5, biases=True, sinusoids="fairseq"),
    "marian": Architecture(
        norm="layer",
        norm_epsilon=1e-5,
        norm_first=False,
        biases=True,
        sinusoids="halves",
        output_bias=True,
    ),
    "llama": Architecture(positions="rotary"),
    "qwen3": Architecture(positions="rotary", qk_norm=True),
}


class AttentionSizes(NamedTuple):
    heads: int
    kv_heads: int  # each serves an equal group of the query heads
    head_size: int

    @property
    def width(self) -> int:
        """Of the queries, and of the result."""
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        """Of the keys, and of the values."""
        return self.kv_heads * self.head_size


class RopeScaling(Section):
    """Llama 3's, which slows the rotations that are too slow to repeat within `original_length`."""

    factor: Annotated[float, Field(ge=1)]
    low_frequency: PositiveFloat = 1.0  # turns in that length, below which the whole factor acts
    high_frequency: PositiveFloat = 4.0  # above which none does
    original_length: PositiveInt = 8192

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low_frequency >= self.high_frequency:
            raise ValueError("low_frequency must be below high_frequency")
        return self


class RoutingConfig(Section):
    router: str = "top_k"
    options: Options = NO_OPTIONS
    by: Annotated[RoutedBy, Fixed.MODEL] = "token"
    encoder_by: Annotated[RoutedBy | None, Fixed.MODEL] = None
    decoder_by: Annotated[RoutedBy | None, Fixed.MODEL] = None
    languages: Annotated[tuple[str, ...], Fixed.MODEL] = ()
    top_k: PositiveInt = 2
    group_size: PositiveInt = 1024
    capacity_factor: PositiveFloat | None = 1.0
    eval_capacity_factor: PositiveFloat | None = None
    priority: Literal["position", "weight"] = "position"
    second_expert: Literal["all", "random"] = "random"
    threshold: PositiveFloat = 0.5
    score: Annotated[Literal["softmax", "sigmoid"], Fixed.MODEL] = "softmax"
    normalize: Literal["before_drop", "after_drop", "none"] = "before_drop"
    dispatch: Literal["auto", "einsum", "index"] = "auto"
    output_masking: Fraction = 0.0
    balance: Annotated[Literal["loss", "bias"], Fixed.MODEL] = "loss"
    balance_over: Literal["group", "batch"] = "group"
    bias_rate: NonNegativeFloat = 0.001
    balance_weight: NonNegativeFloat = 0.01
    z_weight: NonNegativeFloat = 0.001

    @property
    def sums_to_one(self) -> bool:
        """Whether a token's weights do, before any is dropped. A lone choice keeps its score."""
        return self.top_k > 1 and self.normalize != "none"

    @property
    def num_languages(self) -> int:
        """How many ids there are, counting the one for an unknown language."""
        return len(self.languages) + 1

    def language_id(self, language: str | None) -> int:
        """The place of a language in `languages`, counted from 1. Any other language is 0."""
        return self.languages.index(language) + 1 if language in self.languages else 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.balance == "bias" and {self.by, self.encoder_by, self.decoder_by} - {"token", None}:
            raise ValueError(
                "a bias would move whole languages between experts at every step; "
                "with routing by language, set balance to loss"
            )
        return self


class ModelConfig(Section):
    architecture: Annotated[ArchitectureName, Fixed.MODEL] = "gshard"
    width: Annotated[PositiveInt, Fixed.MODEL] = 512
    hidden: Annotated[PositiveInt, Fixed.MODEL] = 2048
    heads: Annotated[PositiveInt, Fixed.MODEL] = 8
    head_size: Annotated[PositiveInt | None, Fixed.MODEL] = None
    kv_heads: Annotated[PositiveInt | None, Fixed.MODEL] = None
    qk_norm: Annotated[bool | None, Fixed.MODEL] = None
    norm_epsilon: Annotated[PositiveFloat | None, Fixed.MODEL] = None
    encoder_layers: Annotated[NonNegativeInt, Fixed.MODEL] = 6
    decoder_layers: Annotated[PositiveInt, Fixed.MODEL] = 6
    num_experts: Annotated[PositiveInt, Fixed.MODEL] = 8
    expert_hidden: Annotated[PositiveInt | None, Fixed.MODEL] = None
    shared_experts: Annotated[NonNegativeInt, Fixed.MODEL] = 0
    moe_every: Annotated[PositiveInt, Fixed.MODEL] = 2
    experts_in: Annotated[Literal["both", "encoder", "decoder"], Fixed.MODEL] = "both"
    activation: Annotated[Activation, Fixed.MODEL] = "relu"
    tie_output: Annotated[bool, Fixed.MODEL] = True
    scale_embeddings: Annotated[bool, Fixed.MODEL] = True
    positions: Annotated[Positions | None, Fixed.MODEL] = None
    rope_base: Annotated[float, Field(gt=1), Fixed.MODEL] = 10_000.0
    rope_scaling: Annotated[RopeScaling | None, Fixed.MODEL] = None
    position_buckets: Annotated[int, Field(ge=4), Fixed.MODEL] = 32
    position_distance: Annotated[int, Field(le=2**16), Fixed.MODEL] = 128
    dropout: Fraction = 0.1
    attention_dropout: Fraction = 0.0
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    remat: bool | Literal["exchanges", "products"] = False
    fused_attention: bool | None = None
    routing: RoutingConfig = RoutingConfig()

    @property
    def switches(self) -> Architecture:
        """The family's, apart from those that a key of its own overrides."""
        own = {key: getattr(self, key) for key in KEYED_SWITCHES}
        given = {key: value for key, value in own.items() if value is not None}
        return ARCHITECTURES[self.architecture]._replace(**given)

    @property
    def is_gated(self) -> bool:
        """Whether a feed-forward layer has a third matrix."""
        return self.activation in GATED_ACTIVATIONS

    @property
    def changes_scores(self) -> bool:
        """Whether attention has a bias or dropout, which take memory for each query and key."""
        return self.switches.positions == "relative" or self.attention_dropout > 0

    @property
    def attention(self) -> AttentionSizes:
        head_size = self.head_size or self.width // self.heads
        return AttentionSizes(self.heads, self.kv_heads or self.heads, head_size)

    @property
    def expert_width(self) -> int:
        """The hidden width of one expert."""
        return self.expert_hidden or self.hidden

    @property
    def active_experts(self) -> int:
        """How many experts serve one token."""
        return self.routing.top_k + self.shared_experts if self.num_experts > 1 else 1

    @property
    def expert_stacks(self) -> list[StackName]:
        stacks: tuple[StackName, ...] = "encoder", "decoder"
        return [stack for stack in stacks if self.has_experts(stack)]

    def has_experts(self, stack: StackName) -> bool:
        layers = self.encoder_layers if stack == "encoder" else self.decoder_layers
        is_chosen = self.experts_in in ("both", stack)
        return self.num_experts > 1 and is_chosen and layers >= self.moe_every

    def dense(self) -> Self:
        """The dense model of equal FLOPs. Each MoE layer becomes as wide as a token's experts."""
        if self.num_experts == 1:
            return self
        hidden = self.active_experts * self.expert_width
        return self.updated(num_experts=1, expert_hidden=hidden, shared_experts=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.head_size is None and self.width % self.heads:
            raise ValueError(
                f"width {self.width} is not a multiple of heads {self.heads}; "
                "change one, or set model.head_size"
            )
        if self.heads % self.attention.kv_heads:
            raise ValueError(
                f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})"
            )
        if self.num_experts > 1 and self.moe_every > max(self.encoder_layers, self.decoder_layers):
            raise ValueError(
                f"moe_every is {self.moe_every}, but no stack has that many layers, so none would "
                "hold experts; lower model.moe_every, or set model.num_experts to 1"
            )
        if self.num_experts > 1 and not self.expert_stacks:
            raise ValueError(
                f"the {self.experts_in} has under {self.moe_every} layers, so none would hold "
                "experts; change model.experts_in, or lower model.moe_every"
            )
        if self.attention_dropout and self.fused_attention:
            raise ValueError("the fused kernels lack attention_dropout; set one of them off")
        if 1 < self.num_experts < self.routing.top_k:
            raise ValueError(
                f"a token cannot choose {self.routing.top_k} of {self.num_experts} experts; "
                "lower model.routing.top_k"
            )
        return self

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        positions = self.switches.positions
        for key, kind in _KEYS_OF_POSITIONS.items():
            if positions != kind and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} has no effect unless model.positions is {kind}")
        if positions == "relative" and self.position_distance <= self.position_buckets // 2:
            raise ValueError("position_distance must be over half of position_buckets")
        if positions == "relative" and self.fused_attention:
            raise ValueError(
                "the fused kernels lack relative positions; set model.fused_attention to false"
            )
        if positions == "rotary" and self.attention.head_size % 2:
            raise ValueError("rotary positions need an even model.head_size")
        has_halves = positions == "sinusoidal" and self.switches.sinusoids != "interleaved"
        if has_halves and (self.width % 2 or self.width < 4):
            raise ValueError(f"{self.architecture} needs an even model.width of at least 4")
        return self
