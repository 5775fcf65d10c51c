"""What every part of a config has in common, and how its mistakes are explained."""

import enum
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
)

from gshard_moe.config.parsing import not_a_number
from gshard_moe.errors import UserError, suggest

Fraction = Annotated[float, Field(ge=0, lt=1)]

_NUMBER_KINDS = {"int_parsing": int, "int_from_float": int, "float_parsing": float}


class _HashableDict(dict[str, Any]):
    """Compiled programs are cached by their config."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(sorted(self)))


# The keyword arguments of a router, an objective or a reader.
Options = Annotated[
    dict[str, JsonValue],
    BeforeValidator(lambda value: {} if value is None else value),  # null clears inherited ones
    AfterValidator(_HashableDict),
]
NO_OPTIONS = _HashableDict()


def as_list(value: Any) -> Any:
    """Lets one item, or null, stand for a list."""
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else [value]


class Fixed(enum.Enum):
    """Marks a field that checkpoints depend on, and that therefore cannot change during a run."""

    MODEL = enum.auto()
    OPTIMIZER = enum.auto()  # from the first step on


class Section(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Mapping[str, Any], context: Any = None) -> Self:
        try:
            return cls.model_validate(values, context=context)
        except ValidationError as error:
            raise UserError("\n".join(map(cls._explain, error.errors()))) from None

    @classmethod
    def fixed_keys(cls, *kinds: Fixed) -> Iterator[str]:
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section):
                yield from (f"{name}.{key}" for key in field.default.fixed_keys(*kinds))
            elif any(kind in field.metadata for kind in kinds):
                yield name

    def updated(self, **changes: Any) -> Self:
        return self.checked(self.given() | changes)

    def leaves(self) -> Iterator[tuple[str, Any]]:
        """Every dotted key with its value."""
        for name, value in self:
            if isinstance(type(self).model_fields[name].default, Section):
                yield from ((f"{name}.{key}", leaf) for key, leaf in value.leaves())
            else:
                yield name, value

    def given(self) -> dict[str, Any]:
        """The fields that were set, and not left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(map(str, problem["loc"])).removesuffix(".[key]")
        if problem["type"] == "extra_forbidden":
            return f"Unknown config key '{key}'. {cls._suggest(problem['loc'])}"
        if problem["type"] == "value_error":
            reason = str(problem["ctx"]["error"]).removesuffix(".")
            return f"Bad config{key and ' at ' + key}: {reason}{'' if reason[-1] == '?' else '.'}"
        if kind := _NUMBER_KINDS.get(problem["type"]):
            return f"Bad config at {key}: {not_a_number(problem['input'], kind)}."
        if problem["type"] == "model_type":
            return f"Bad config at {key}: {problem['input']!r} is not a mapping of keys."
        return f"Bad config at {key}: {problem['msg']}; got {problem['input']!r}."

    @classmethod
    def _suggest(cls, location: tuple[int | str, ...]) -> str:
        name = str(location[-1])
        if elsewhere := [key for key, _ in cls().leaves() if key.endswith(f".{name}")]:
            return f"Did you mean '{elsewhere[0]}'?"
        section: Any = cls
        for part in location[:-1]:
            if isinstance(part, str):
                annotation = section.model_fields[part].annotation
                section = (get_args(annotation) or [annotation])[0]
        return suggest(name, section.model_fields)
