"""Reading plain files, compressed files and members of archives, told apart by their content."""

import contextlib
import functools
import io
import math
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from xopen import xopen

from gshard_moe.data.files.stand_ins import refuse_stand_in
from gshard_moe.errors import UserError
from gshard_moe.storage.cache import cached_json

CHUNK_BYTES = 1 << 20

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
ARCHIVE_SUFFIX = r"\.(?:zip|tar(?:\.\w+)?|t(?:gz|bz2?|xz|zst))"

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_CLUTTER = re.compile(r"(^|/)(__MACOSX/|\.|_about|(readme|licen[cs]e|info)(\.\w+)?$)|/$", re.I)

Stamp = tuple[str, int, int, int]

# Text shrinks about 4 times. A file may expand this many times, or else to the given size.
MOST_EXPANSION, ALWAYS_ALLOWED_BYTES = 200, 256 << 20


class File(NamedTuple):
    """A local file, or a member of a local archive."""

    name: str  # as the user knows it, which may be a URL
    path: Path
    member: str | None = None

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(str(path), path)

    @property
    def stamp(self) -> tuple[Stamp, str | None]:
        """A value that changes whenever the content does."""
        return _stamp(self.path), self.member

    @contextlib.contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Opens it decompressed. An archive with one file in it stands for that file."""
        with contextlib.ExitStack() as stack:
            with explained(self.name):
                stream = self._open(stack)
            yield stream

    def chunks(self) -> Iterator[bytes]:
        with self.open() as stream:
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk

    def checked_start(self) -> bytes:
        """Its first bytes. Refuses a Git LFS pointer, an error page or the like."""
        with self.open() as stream:
            start = stream.read(8192)
        refuse_stand_in(self.name, start)
        return start

    def inner_name(self) -> str:
        """The name whose extension tells the format."""
        if self.member or not is_archive(self.path):
            return self.member or self.path.name
        return _only(members(self.path), self.name)

    def _open(self, stack: contextlib.ExitStack) -> io.BufferedReader:
        # A pipe has no size to compare with.
        size = self.path.stat().st_size if self.path.is_file() else math.inf
        stream = stack.enter_context(self.path.open("rb"))
        if self.member or is_archive(self.path):
            stream = self._open_member(stream, size, stack)
        stream = _view(stream, self.name, size)
        if stream.peek(4).startswith(_ZIP):
            archive = stack.enter_context(zipfile.ZipFile(stream))
            inner = archive.open(_only(_without_clutter(archive.namelist()), self.name))
        else:
            inner = xopen(stream, "rb", threads=0)
        return _view(stack.enter_context(inner), self.name, size)

    def _open_member(
        self, file: io.BufferedReader, size: float, stack: contextlib.ExitStack
    ) -> io.BufferedReader:
        if file.peek(4).startswith(_ZIP):
            archive = stack.enter_context(zipfile.ZipFile(file))
            return _view(stack.enter_context(archive.open(self.inner_name())), self.name, size)
        tar = stack.enter_context(xopen(_view(file, self.name, size), "rb", threads=0))
        return _view(tar, self.name, size, *_contents(_stamp(self.path))[self.inner_name()])


def members(path: Path) -> list[str]:
    """The files in a zip or tar archive, without licences and the like."""
    return _without_clutter(list(_contents(_stamp(path))))


def has_member(path: Path, name: str) -> bool:
    return name in _contents(_stamp(path))


def is_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    with _decompressed(path) as stream:
        start = stream.read(tarfile.BLOCKSIZE)
    return start.startswith(_ZIP) or (start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start)


@functools.lru_cache(64)
def _contents(stamp: Stamp) -> dict[str, list[int]]:
    """An archive's files. Those of a tar come with their offset and size."""
    path = Path(stamp[0])
    with explained(path), _decompressed(path) as stream:
        start = stream.peek(8192)
        refuse_stand_in(path, start)
        if start.startswith(_ZIP):
            with zipfile.ZipFile(path) as archive:
                return {name: [] for name in archive.namelist()}
        return cached_json("tars", stamp, lambda: _tar_index(stream))


class _Header(tarfile.TarInfo):
    """Raises an error for a damaged header, which `tarfile` takes for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError):  # type: ignore[attr-defined]
            raise tarfile.ReadError("it is damaged or cut short") from None


def _tar_index(stream: io.BufferedReader) -> dict[str, list[int]]:
    places, links = {}, {}
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_Header, ignore_zeros=True) as archive:
        end = 0  # of the last member
        for entry in archive:
            end = archive.offset
            name = _plain(entry.name)
            if entry.isreg() and not entry.issparse():
                places[name] = [entry.offset_data, entry.size]
            elif entry.islnk() or entry.issym():
                folder = posixpath.dirname(name) if entry.issym() else ""
                links[name] = _plain(posixpath.join(folder, entry.linkname))
        if archive.offset == end:  # zeros should follow
            raise tarfile.ReadError("it is cut short")
    return places | {name: places[target] for name, target in links.items() if target in places}


@contextlib.contextmanager
def _decompressed(path: Path) -> Iterator[io.BufferedReader]:
    with explained(path), path.open("rb") as file:
        size = path.stat().st_size
        with xopen(_view(file, path, size), "rb", threads=0) as stream:
            yield _view(stream, path, size)


def _plain(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _without_clutter(names: list[str]) -> list[str]:
    return [name for name in names if not _CLUTTER.search(name)]


def _only(names: list[str], archive: str) -> str:
    if len(names) != 1:
        raise UserError(
            f"{archive} holds {len(names)} files: {', '.join(names[:8])}. "
            f"Name one, as in {archive}/{names[0] if names else 'FILE'}."
        )
    return names[0]


def _stamp(path: Path) -> Stamp:
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _view(
    stream: IO[bytes], name: object, packed_bytes: float, start: int = 0, size: int | None = None
) -> io.BufferedReader:
    """A seekable window on `stream` that refuses to expand far beyond `packed_bytes`.

    It has no file name, so xopen goes by the content: a browser may have unpacked `a.gz` already.
    """
    most = max(ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * packed_bytes)
    return io.BufferedReader(_View(stream, name, most, start, size))


@contextlib.contextmanager
def explained(name: object) -> Iterator[None]:
    """Turns any failure to read `name` into a `UserError`."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each decompressor raises its own kinds
        raise UserError(f"Cannot read {name}: {getattr(error, 'strerror', 0) or error}.") from None


class _View(io.RawIOBase):
    def __init__(
        self, stream: IO[bytes], name: object, most: float, start: int, size: int | None
    ) -> None:
        self._stream, self._name, self._most = stream, name, most
        self._start, self._size = start, size
        self._position = 0
        self._is_there = not start  # a seek may mean decompressing, so it waits for a read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        left = math.inf if self._size is None else max(self._size - self._position, 0)
        self._check_expansion()
        with explained(self._name):
            if not self._is_there:
                self._stream.seek(self._start + self._position)
                self._is_there = True
            content = self._stream.read(int(min(len(buffer), left)))
        buffer[: len(content)] = content
        self._position += len(content)
        self._check_expansion()
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self._size is None:
            while self.read(CHUNK_BYTES):
                pass
            self._size = self._position
        position = offset + (0, self._position, self._size or 0)[whence]
        self._is_there &= position == self._position
        self._position = position
        return position

    def _check_expansion(self) -> None:
        if self._position > self._most:
            raise UserError(
                f"{self._name} expands more than {MOST_EXPANSION} times, which real text does "
                "not. If it is sound, unpack it first."
            )
