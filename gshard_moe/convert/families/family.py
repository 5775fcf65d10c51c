"""What a family must say of itself, and what the families' configs have in common."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gshard_moe.config import ModelConfig
from gshard_moe.config.model import ARCHITECTURES, KEYED_SWITCHES
from gshard_moe.errors import UserError

Tree = dict[str, Any]


class Settings(dict[str, Any]):
    """A `config.json`."""

    def __missing__(self, key: str) -> Any:
        raise UserError(f"config.json lacks '{key}'.")

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if isinstance(value, str) and value.replace(".", "").isdecimal():
            raise UserError(f"config.json has the number of '{key}' in quotes. Remove them.")
        return value

    def require(self, key: str, value: Any) -> None:
        """Refuses another value of a setting that our model does not have."""
        if self.get(key, value) != value:
            raise UserError(f"config.json has {key}={self[key]}, and only {value} is supported.")

    def choice(self, key: str, default: str, choices: Mapping[str, str]) -> str:
        if (value := self.get(key, default)) not in choices:
            raise UserError(f"config.json has {key}={value}. Supported: {', '.join(choices)}.")
        return choices[value]


class Names(NamedTuple):
    """Their name for each of our weights. `stack` is encoder or decoder; numbers count from 0."""

    whole: Mapping[str, str]  # outside the layers, with `{stack}`
    layer: str  # what the names in a layer start with, with `{stack}` and `{layer}`
    in_layer: Mapping[str, str]  # with `{expert}`, and `{last}`, the number of the last sublayer
    shared: str  # one more name for a table that both sides use
    ignored: str  # a pattern for tensors that no model reads, or that each works out itself
    expert_output_scale: float = 1.0  # our weights over theirs


class Family(NamedTuple):
    model_types: Sequence[str]
    names: Callable[[str, ModelConfig], Names]  # for a model type
    read: Callable[[Settings], Tree]  # gives our `model` keys
    write: Callable[[ModelConfig], Tree]
    misfits: Callable[[ModelConfig], Iterator[str]]  # why Transformers cannot hold a model
    stale_output: bool = False  # a stored output layer may be wrong where the config ties it


def experts(count: int, encoder: Sequence[bool], decoder: Sequence[bool]) -> Tree:
    """Our keys for experts in the layers that are marked."""
    places = [[n for n, sparse in enumerate(stack, 1) if sparse] for stack in (encoder, decoder)]
    if not any(places):
        return {"num_experts": 1}
    every = min(places[0] + places[1])
    if places != [list(range(every, len(stack) + 1, every)) for stack in (encoder, decoder)]:
        raise UserError(
            f"The model has experts in the encoder's layers {places[0]} and the decoder's "
            f"{places[1]}. Only experts in every n-th layer of both are supported."
        )
    return {"num_experts": count, "moe_every": every}


def their_choice(value: str, choices: Mapping[str, str]) -> str:
    return next(theirs for theirs, ours in choices.items() if ours == value)


def block_misfits(model: ModelConfig) -> Iterator[str]:
    """The keys that leave the block of the model's family."""
    for key in KEYED_SWITCHES:
        if getattr(model.switches, key) != getattr(ARCHITECTURES[model.architecture], key):
            yield f"{model.architecture} needs model.{key}=null, not {getattr(model, key)}"
    if model.attention.kv_heads != model.heads:
        yield f"it needs model.kv_heads=null, not {model.kv_heads}"


def expert_misfits(model: ModelConfig, name: str, top_k: int | None) -> Iterator[str]:
    """`name` is the family's model with experts. Without a `top_k`, it takes any weights."""
    routing = model.routing
    wanted = {
        "routing.top_k": (routing.top_k, top_k or routing.top_k),
        "routing.router": (routing.router, "top_k"),
        "routing.score": (routing.score, "softmax"),
        "routing.balance": (routing.balance, "loss"),
        "routing.encoder_by": (routing.encoder_by or routing.by, "token"),
        "routing.decoder_by": (routing.decoder_by or routing.by, "token"),
        "experts_in": (model.experts_in if model.encoder_layers else "both", "both"),
        "shared_experts": (model.shared_experts, 0),
    }
    for key, (value, needed) in wanted.items():
        if value != needed:
            yield f"{name} needs model.{key}={needed}, not {value}, from when it gets experts"
    if (top_k or 1) > 1 and routing.normalize == "none":
        yield f"{name} normalises its weights, so it cannot have model.routing.normalize=none"
