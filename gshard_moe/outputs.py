"""Files and folders that the user names for results. They never take the place of a run's own."""

import contextlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gshard_moe.config.buckets import is_in_bucket, upload
from gshard_moe.config.paths import PathName, as_path
from gshard_moe.errors import RunError, UserError

RUN_FILES = (
    *("run.json", "config.yaml", "history.jsonl", "checkpoints", "eval", "report.html"),
    *("metrics.jsonl", "metrics.discarded.jsonl"),
    *("vocabulary.json", "sentencepiece.model", "sentencepiece.target.model"),
    "imported_tokenizer",
)
_SHARED_FOLDERS = ("eval", "tensorboard")  # a new file in them does no harm


def require_outside_runs(name: PathName) -> None:
    """Refuses a path that is, or lies in, a run's own files. It may lie beside them."""
    given = as_path(name)
    is_local = "://" not in os.fspath(given)
    for path in {given, as_path(os.path.realpath(given)) if is_local else given}:
        for part in path, *path.parents:
            is_own = part.name in (*RUN_FILES, *_SHARED_FOLDERS)
            is_harmless = part.name in _SHARED_FOLDERS and part != path and not path.exists()
            if is_own and not is_harmless and (part.parent / "run.json").exists():
                raise UserError(
                    f"Cannot write {given}: {part.name} belongs to the run in {part.parent}. "
                    "Choose another path."
                )


def output_file(name: str, flag: str) -> Path:
    """The file that `flag` names, if `write_output` can write it."""
    if "://" in name:
        raise UserError(f"{flag} is a local file; got {name}.")
    path = Path(name).expanduser()
    require_outside_runs(path)
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"Cannot write {name}; {flag} must be a file in a folder that exists.")
    needed = [path] if path.exists() else []
    if not is_stream(path):
        needed.append(path.resolve().parent)
    if not all(os.access(place, os.W_OK) for place in needed):
        raise UserError(f"Cannot write {name}; choose another {flag}.")
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended well."""
    draft = hidden_beside(path, "partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(name: PathName) -> Iterator[Path]:
    """A local folder that gets this name, or is uploaded to it, once the block has ended well."""
    require_outside_runs(name)
    with _uploaded(name) if is_in_bucket(name) else _renamed(name) as draft:
        yield draft


@contextlib.contextmanager
def _uploaded(name: PathName) -> Iterator[Path]:
    path = as_path(name)
    mark = path / ".unfinished"  # lists our files, so that the same command may be repeated
    if mark.exists():
        ours = {mark.name, *mark.read_text().splitlines()}
        if all(entry.name in ours for entry in path.iterdir()):
            path.rmtree()
    if path.exists():
        raise UserError(f"{path} exists already. Choose a new folder.")
    mark.write_bytes(b"")
    with tempfile.TemporaryDirectory() as draft:
        yield Path(draft)
        mark.write_text("\n".join(os.listdir(draft)))
        upload(Path(draft), path)
    mark.unlink(missing_ok=True)


@contextlib.contextmanager
def _renamed(name: PathName) -> Iterator[Path]:
    path = Path(name).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} exists already. Choose a new folder.")
    draft = hidden_beside(path, "partial")
    shutil.rmtree(draft, ignore_errors=True)  # of a process that was killed
    draft.mkdir(parents=True)
    try:
        yield draft
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def hidden_beside(path: Path, suffix: str) -> Path:
    """A name that belongs to `path`, and is short however long that one is."""
    return path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}.{suffix}")


def write_output(path: Path, text: str) -> None:
    """Through a link, which stays one."""
    with (
        explaining_failure(path),
        path.open("ab") if is_stream(path) else replacing(path.resolve()) as file,
    ):
        file.write(text.encode())


@contextlib.contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. It is left as it was.") from None


def is_stream(path: Path) -> bool:
    """A pipe or a device. `/dev/stdout` is one even if the shell has sent it to a file."""
    is_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (path.exists() and not path.is_file())
