"""The items of a JSON list, one at a time, however large the file and however it is laid out."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gshard_moe.data.files.lines import LONGEST_LINE
from gshard_moe.data.formats.readers import SourceFile
from gshard_moe.errors import UserError

_LONGEST_ITEM = 16 * LONGEST_LINE  # characters, of which an escaped one takes up to twelve
_SPACE = re.compile(r"\s*")


def list_items(file: SourceFile) -> Iterator[Any]:
    """Sets `file.line` to where each item starts; or to its number, if they share a line."""
    text = _Text(file)
    text.take("[")
    mark = text.take("]") if text.peek() == "]" else ","
    number = 0
    while mark == ",":
        item, number = text.item(), number + 1
        file.line = number if text.is_one_line else file.line
        yield item
        mark = text.take(",]")
    if text.peek():
        raise text.error("more follows the end of the list")


class _Text:
    def __init__(self, file: SourceFile) -> None:
        self._file, self._pieces = file, file.text()
        self._buffer, self._position, self._line = "", 0, 1
        self._decode = json.JSONDecoder(strict=False).raw_decode

    @property
    def is_one_line(self) -> bool:
        return self._line == 1

    def peek(self) -> str:
        """The next character that is no space; none at the end of the file."""
        while True:
            self._move_to(_SPACE.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def take(self, marks: str) -> str:
        if not (mark := self.peek()) or mark not in marks:
            raise self.error(f"expected {' or '.join(map(repr, marks))}")
        self._position += 1
        return mark

    def item(self) -> Any:
        self.peek()
        self._file.line = self._line
        while True:
            try:
                item, end = self._decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # The item may only have been cut off at the end of the buffer.
                if len(self._buffer) - self._position > _LONGEST_ITEM or not self._read_more():
                    self._move_to(error.pos)
                    raise self.error(error.msg) from None
            except (ValueError, RecursionError):
                raise self.error("an item is too large") from None
            else:
                self._move_to(end)
                return item

    def error(self, reason: str) -> UserError:
        # Unlike a line, a broken item has no sure end, so it cannot be skipped.
        return UserError(
            f"{self._file.name}, line {self._line} is broken JSON ({reason}). "
            "The file must be one list of objects, or have one object on each line."
        )

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        if (piece := next(self._pieces, None)) is None:
            return False
        self._buffer, self._position = self._buffer[self._position :] + piece, 0
        return True
