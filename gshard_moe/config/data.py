"""Corpora, vocabulary and batches. docs/configuration.md explains each key."""

import contextlib
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    WrapValidator,
    model_validator,
)

from gshard_moe.config.section import NO_OPTIONS, Fixed, Options, Section, as_list

ANY_LANGUAGE = "xx"
TFDS_PREFIX = "tfds:"
PLAIN_PROMPT = "{source}"
PROMPT_FIELD = re.compile(r"\{(\w+)\}")
_PROMPT_FIELDS = ("source", "source_lang", "target_lang")


class Direction(NamedTuple):
    """A source and a target language. For a language model, the source is empty."""

    source: str
    target: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if re.fullmatch(r"\w+|:\w[\w-]*", text):
            return cls("", text.removeprefix(":"))
        match = re.fullmatch(r"(\w+)-(\w+)", text) or re.fullmatch(r"(\w[\w-]*):(\w[\w-]*)", text)
        if not match or match[1] == match[2] != ANY_LANGUAGE:
            raise ValueError(
                f"'{text}' is not a direction; write two languages as in de-en, "
                "or as in pt-BR:en where a code has a hyphen"
            )
        return cls(match[1], match[2])

    def __str__(self) -> str:
        return ":".join(self) if "-" in self.source + self.target else "-".join(filter(None, self))


_DirectionName = Annotated[str, AfterValidator(lambda text: str(Direction.parse(text)))]
_Directions = Annotated[tuple[_DirectionName, ...], BeforeValidator(as_list)]


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"'{name}' is no text encoding; try cp1252 or utf-16-le") from None
    return name


def dataset_kind(path: str) -> Literal["cldr", "tfds"] | None:
    """The kind of dataset that `path` names, or None if it names files."""
    if path == "cldr":
        return "cldr"
    return "tfds" if path.startswith(TFDS_PREFIX) else None


def _check_set_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,63}", name) or name == "dev":
        raise ValueError(
            f"'{name}' cannot name a test set; use letters, digits, '.', '-' or '_', but not 'dev'"
        )
    return name


_SetName = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_check_set_name)]
_Step = Annotated[PositiveInt | None, Field(exclude_if=lambda step: step is None)]


class Source(Section):
    """Where some text comes from. A plain string stands for `{path: STRING}`."""

    name: _SetName | None = None
    path: str | None = None
    files: dict[str, str] = Field(default_factory=dict)
    format: str | None = None
    options: Options = NO_OPTIONS
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    columns: tuple[str | None, ...] | dict[str, PositiveInt | str] = ()
    bad_rows: Literal["error", "skip"] = "error"
    references: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    directions: _Directions = ()
    weight: PositiveFloat = 1.0
    first_step: _Step = None
    last_step: _Step = None
    tag: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    split: str | None = None
    data_dir: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.path) == bool(self.files):
            raise ValueError("a source needs either 'path' or 'files'")
        if len(list(filter(None, self.columns))) == 1 and self.kind != "tfds":
            raise ValueError("columns must name at least two languages")
        if self.kind == "aligned" and (self.columns or self.format or self.options):
            raise ValueError("line-aligned text has no 'columns', 'format' or 'options'")
        if dataset_kind(str(self)) and (self.encoding or self.options):
            raise ValueError(f"{self} is no file, so it has no 'encoding' or 'options'")
        if self.last_step and not self.is_used_at(self.last_step):
            raise ValueError("its last_step comes before its first_step")
        return self

    @property
    def use(self) -> dict[str, Any]:
        """How training uses its text."""
        return self.model_dump(include={"weight", "tag", "first_step", "last_step"})

    def is_used_at(self, step: int) -> bool:
        return (self.first_step or 1) <= step <= (self.last_step or step)

    @property
    def kind(self) -> Literal["cldr", "tfds", "aligned", "records"]:
        """Aligned text has a file for each language, and records have all in one."""
        if self.files or "{lang}" in str(self):
            return "aligned"
        return dataset_kind(str(self)) or "records"

    def __str__(self) -> str:
        return self.path or ", ".join(self.files.values())


_Sources = Annotated[tuple[Source, ...], BeforeValidator(as_list)]


def _check_temperature(value: Any, convert: Callable[[Any], Any]) -> Any:
    with contextlib.suppress(ValidationError):
        value = convert(value)
        steps = [step for step, _ in value] if isinstance(value, tuple) else [0]
        if steps and steps == sorted(set(steps)):
            return value
    raise ValueError(
        "give a number above 0, or pairs of a step and such a number in order, as in "
        f"[[0, 1], [1000, 5]]; got {value!r}"
    )


_Schedule = tuple[tuple[NonNegativeInt, PositiveFloat], ...]
_Temperature = Annotated[PositiveFloat | _Schedule, WrapValidator(_check_temperature)]


def _check_prompt(prompt: str) -> str:
    """Without a place for the source, that follows the prompt."""
    fields = PROMPT_FIELD.findall(prompt)
    if unknown := [name for name in fields if name not in _PROMPT_FIELDS]:
        raise ValueError(
            f"{{{unknown[0]}}} is unknown; a prompt has {{source}}, {{source_lang}} and "
            "{target_lang}, and the target follows it"
        )
    if "{{" in prompt and "source" not in fields:
        raise ValueError("write its fields in single braces, as in {source}")
    if fields.count("source") > 1:
        raise ValueError("it has {source} more than once")
    if "source" in fields:
        return prompt
    return prompt + " " * bool(prompt[-1:].strip()) + PLAIN_PROMPT


def has_shared_start(prompt: str | None) -> bool:
    """Whether text stands before the source, which the pairs of a row then share."""
    return prompt is not None and not prompt.startswith(PLAIN_PROMPT)


class VocabConfig(Section):
    size: Annotated[PositiveInt, Fixed.MODEL] = 32000
    algorithm: Annotated[Literal["bpe", "unigram"], Fixed.MODEL] = "bpe"
    model: str | None = None
    target_size: Annotated[PositiveInt | None, Fixed.MODEL] = None
    target_model: str | None = None
    sample_sentences: Annotated[PositiveInt, Fixed.MODEL] = 1_000_000

    @property
    def shared(self) -> bool:
        return self.target_size is None and self.target_model is None


class DataConfig(Section):
    directions: _Directions = ()
    train: _Sources = ()
    dev: _Sources = ()
    test: _Sources = ()
    prepared: Annotated[str, Field(min_length=1)] | None = None
    join_files: bool = False
    checksums: dict[str, str] = Field(default_factory=dict)
    normalize: Annotated[bool, Fixed.MODEL] = True
    prompt: Annotated[Annotated[str, AfterValidator(_check_prompt)] | None, Fixed.OPTIMIZER] = None
    vocab: VocabConfig = VocabConfig()
    temperature: _Temperature = 5.0
    row_length: Annotated[int, Field(ge=4)] = 128
    batch_rows: PositiveInt = 64

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if any(source.name for source in (*self.train, *self.dev)):
            raise ValueError("only the sources of data.test can have a 'name'")
        if any(source.first_step or source.last_step for source in (*self.dev, *self.test)):
            raise ValueError("only the sources of data.train can have a first or a last step")
        return self

    @property
    def temperatures(self) -> tuple[tuple[int, float], ...]:
        """Pairs of a step and the temperature there."""
        return self.temperature if isinstance(self.temperature, tuple) else ((0, self.temperature),)

    @property
    def all_directions(self) -> list[Direction]:
        """Those of `directions`, and of each source."""
        sources = (*self.train, *self.dev, *self.test)
        names = (*self.directions, *(name for source in sources for name in source.directions))
        return list(map(Direction.parse, names))

    @property
    def named_languages(self) -> set[str]:
        """The languages that `directions` names, without the wildcard."""
        names = {name for text in self.directions for name in Direction.parse(text)}
        return names - {ANY_LANGUAGE, ""}
