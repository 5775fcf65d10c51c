"""How the model lies on devices. docs/configuration.md explains each key."""

from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from gshard_moe.config.layouts import LAYOUTS, MESH_AXES, TENSORS, Rules, conflict
from gshard_moe.config.section import Section, as_list
from gshard_moe.errors import suggest


def _one_of(what: str, choices: tuple[str, ...]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in choices:
            raise ValueError(f"there is no {what} '{name}'. {suggest(name, choices)}")
        return name

    return AfterValidator(check)


_Rules = dict[
    Annotated[str, _one_of("logical axis", tuple(LAYOUTS["gshard"].rules))],
    Annotated[
        tuple[Annotated[str, _one_of("mesh axis", MESH_AXES)], ...], BeforeValidator(as_list)
    ],
]


class ShardingConfig(Section):
    layout: Annotated[str, _one_of("layout", tuple(LAYOUTS))] = "gshard"
    rules: _Rules = Field(default_factory=dict)
    encoder: _Rules = Field(default_factory=dict)
    decoder: _Rules = Field(default_factory=dict)
    embeddings: _Rules = Field(default_factory=dict)
    pipeline_microbatches: PositiveInt | None = None

    def __hash__(self) -> int:  # it is part of the key under which JAX keeps a program
        return hash(self.layout)

    @property
    def mesh_axes(self) -> set[str]:
        """All that any rule uses."""
        return {axis for part in TENSORS for axes in self.rules_of(part).values() for axis in axes}

    @property
    def own_axes(self) -> set[str]:
        """The mesh axes that this layout, or one of the user's rules, is meant to use."""
        rules = (self.rules, *(getattr(self, part) for part in TENSORS))
        named = {axis for own in rules for axes in own.values() for axis in axes}
        return named | set(LAYOUTS[self.layout].spreads)

    def rules_of(self, part: str | None) -> Rules:
        """The layout's rules, under the user's, under those for one part of the model."""
        return LAYOUTS[self.layout].rules | self.rules | (getattr(self, part) if part else {})

    @model_validator(mode="after")
    def _check(self) -> Self:
        for part, tensors in TENSORS.items():
            for tensor, axes in tensors.items():
                if reason := conflict(axes, self.rules_of(part)):
                    where = f" ({part})" if getattr(self, part) else ""
                    raise ValueError(f"in {tensor}{where}, {reason}; give it to one of them")
        return self
