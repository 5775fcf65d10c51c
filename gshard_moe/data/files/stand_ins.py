"""Recognising the pointer files and error pages that a failed clone or download leaves."""

import re

from gshard_moe.errors import UserError

_AGAIN = "Download the file again, from the address of its raw content."
_STAND_INS = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/": (
        "is a Git LFS pointer, not the file itself. Install Git LFS and run `git lfs pull`."
    ),
    rb"(\.\./)*(\.git)?/annex/objects/\S+\s*\Z": (
        "is a git-annex pointer, not the file itself. Run `git annex get`."
    ),
    rb"(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?(<!doctype html|<html.*?<(head|title|body|/html)\b)": (
        f"is an HTML page, such as a server sends for an error or a login. {_AGAIN}"
    ),
    rb"(<\?xml[^>]*>\s*)?<Error>\s*<Code>|(404:? Not Found|403:? Forbidden|Entry not found)\s*\Z": (
        f"holds only a server's error message. {_AGAIN}"
    ),
}


def refuse_stand_in(name: object, start: bytes) -> None:
    """Refuses a file whose `start`, at least a few kilobytes, is a pointer or an error page."""
    start = start[:8192].removeprefix(b"\xef\xbb\xbf").lstrip()
    for pattern, message in _STAND_INS.items():
        if re.match(pattern, start, re.IGNORECASE | re.DOTALL):
            raise UserError(f"{name} {message}")
