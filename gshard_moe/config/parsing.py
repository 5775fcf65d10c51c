"""Reading YAML within limits that no real config comes near."""

import json
import re
from typing import Any

from ruamel.yaml import YAML, MappingNode, SequenceNode, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError

from gshard_moe.errors import UserError

MOST_BYTES, DEEPEST, MOST_VALUES = 4 << 20, 20, 500_000

_SPLIT_NUMBER = re.compile(r"\d+(,\d+)+(\.\d+)?(?=\s*[,}])")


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
    """For a number whose commas group thousands, or else mark the decimals."""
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
