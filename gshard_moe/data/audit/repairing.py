"""A corpus with its entities and garbled text repaired, which is what `clean` goes on to judge."""

import dataclasses
import functools
import json
from pathlib import Path

import numpy as np

from gshard_moe.cache import cached
from gshard_moe.data.batching.faults import Fault
from gshard_moe.data.batching.repairs import is_xml, repairs
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.files.archives import File
from gshard_moe.data.files.text import TextFile

_VERSION = 1
_TEXT, _FAULTS = "text.txt", "faults.json"


def repair(bitext: Bitext, faults: Fault) -> tuple[Bitext, np.ndarray]:
    """The bitext without `faults`, and [N]: those that each pair had."""
    files, fault_N = [], np.zeros(bitext.size, np.uint8)
    in_xml = is_xml(bitext)
    for file in bitext.files[:2]:
        key = [_VERSION, file.digest, in_xml, faults]
        entry = cached("repairs", key, functools.partial(_write, file, in_xml, faults))
        changes = json.loads((entry / _FAULTS).read_text())
        files.append(TextFile.scan(File.at(entry / _TEXT)) if changes else file)
        for i, fault in changes:
            fault_N[i] |= fault
    return dataclasses.replace(bitext, files=tuple(files)), fault_N


def _write(file: TextFile, in_xml: bool, faults: Fault, entry: Path) -> None:
    changes, start = [], 0
    with (entry / _TEXT).open("w", encoding="utf-8", newline="") as output:
        for block in file.blocks():
            for i, (text, fault) in repairs(block, in_xml, faults).items():
                block[i] = text
                changes.append([start + i, fault])
            output.writelines(f"{text}\n" for text in block)
            start += len(block)
    if not changes:
        (entry / _TEXT).unlink()
    (entry / _FAULTS).write_text(json.dumps(changes))
