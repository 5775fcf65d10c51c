"""Numbers as people type them, for config keys and flags alike."""

import re
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from gshard_moe.config.parsing import parse_yaml, without_commas

_THOUSANDS = {"k": 10**3, "m": 10**6}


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
