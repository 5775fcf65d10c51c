"""Reading YAML, and numbers as people type them, within limits that no real config comes near."""

import json
import re
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError
from ruamel.yaml import YAML, MappingNode, SequenceNode, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError

from gshard_moe.errors import UserError

MOST_BYTES, DEEPEST, MOST_VALUES = 4 << 20, 20, 500_000

_SPLIT_NUMBER = re.compile(r"\d+(,\d+)+(\.\d+)?(?=\s*[,}])")

_THOUSANDS = {"k": 10**3, "m": 10**6}

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile(r"(\d*\.?\d+) *(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?) *")


def parse_yaml(content: str | bytes, origin: str) -> Any:
    """YAML 1.2, in which `no` is Norwegian. No tag can make an object."""
    if len(content) > MOST_BYTES:
        raise UserError(f"{origin} has over {MOST_BYTES >> 20} MiB, so it is not a config.")
    text = content if isinstance(content, str) else _decode(content, origin)
    too_deep = UserError(f"{origin} nests more than {DEEPEST} levels deep, so it is not a config.")
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = DEEPEST + 1  # it counts the values at the bottom as a level
    try:
        if re.search(r"\d,\d", text):
            _refuse_split_numbers(yaml, text, origin)
        tree = yaml.load(text)
    except UserError:
        raise
    except MaxDepthExceededError:
        raise too_deep from None
    except (YAMLError, ValueError, TypeError) as error:
        reason = str(error).replace('"<unicode string>", ', "").split("To suppress")[0].strip()
        raise UserError(f"{origin} is not valid YAML: {reason}") from None

    # An alias can make a short file deep or huge.
    level, count = [tree], 0
    for _ in range(DEEPEST + 1):
        inner = [
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        ]
        if (count := count + sum(map(len, inner))) > MOST_VALUES:
            raise UserError(f"The aliases in {origin} expand to over {MOST_VALUES:,} values.")
        if not (level := [value for values in inner for value in values]):
            return tree
    raise too_deep


def without_commas(number: str) -> str:
    """Respells a number whose commas group thousands or mark the decimals."""
    is_decimal = number.count(",") == 1 and not re.fullmatch(r"[1-9]\d{0,2},\d{3}(\.\d+)?", number)
    return number.replace(",", "." if is_decimal else "")


def _refuse_split_numbers(yaml: YAML, text: str, origin: str) -> None:
    """In `{steps: 10,000}` the comma ends the value, and `000` is a key."""
    nodes, seen = [("", yaml.compose(text))], set()
    while nodes:
        path, node = nodes.pop()
        if id(node) in seen:  # through an alias
            continue
        seen.add(id(node))
        if isinstance(node, SequenceNode):
            nodes += [(path, item) for item in node.value]
        for key, value in node.value if isinstance(node, MappingNode) else ():
            name = f"{path}.{key.value}".removeprefix(".")
            nodes.append((name, value))
            if node.flow_style and (match := _SPLIT_NUMBER.match(text, value.start_mark.index)):
                raise UserError(
                    f"{origin} has a comma in the number {match[0]}, at {name}. Write "
                    f"{without_commas(match[0])}."
                )


def _decode(content: bytes, origin: str) -> str:
    encoding = json.detect_encoding(content)  # YAML marks UTF-8, 16 and 32 as JSON does
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise UserError(
            f"{origin}, line {line}: byte {error.object[error.start]:#x} is not valid "
            f"{error.encoding.upper()}. Save the file as UTF-8."
        ) from None


def parse_number(text: str, kind: type, least: int) -> Any:
    """An int or a float. A ValueError says what to write instead."""
    value = parse_yaml(text, text) if re.fullmatch(r"\s*[\w.+-]+\s*", text) else text
    try:
        number = TypeAdapter(int if kind is int else FiniteFloat).validate_python(value)
    except ValidationError:
        raise ValueError(not_a_number(text, kind)) from None
    if isinstance(value, bool):
        raise ValueError(not_a_number(text, kind))
    if number < least:
        raise ValueError(f"it must be {least} or more; got {text}")
    return number


def parse_duration(value: object) -> float:
    """The seconds in `25m`, `1.5 hours` or `1h30m`. A ValueError says what to write instead."""
    text = " ".join(str(value).lower().split())[:100]
    seconds = sum(float(n) * _SECONDS[unit[0]] for n, unit in _DURATION.findall(text))
    if not re.fullmatch(f"({_DURATION.pattern})+", text) or seconds < 0.001:
        raise ValueError(f"'{value}' is not a time; write it with a unit, as in 90s, 25m or 36h")
    return round(seconds, 3)


def format_duration(seconds: float) -> str:
    """In the largest unit, up to hours, that counts it exactly."""
    unit = next((unit for unit in "hm" if seconds % _SECONDS[unit] == 0), "s")
    return f"{seconds / _SECONDS[unit]:.12g}{unit}"


def not_a_number(value: object, kind: type) -> str:
    text = str(value).strip()
    if kind is int and re.fullmatch(r"\d+(\.\d+)?e\+?\d\d+", text.lower()):
        return f"'{text}' is too large; write a number below 1e18"
    if re.fullmatch(r"\d+(,\d+)+(\.\d+)?", text):
        fix = without_commas(text)
    elif match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([km])", text.lower()):
        fix = str(round(float(match[1]) * _THOUSANDS[match[2]]))
    else:
        fix = "it as in 1000 or 1e3" if kind is int else "it as in 0.5 or 1e-3"
    return f"'{text}' is not a {'whole ' * (kind is int)}number; write {fix}"
