"""Reading plain files, compressed files and members of archives, told apart by their content."""

import codecs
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
from gshard_moe.errors import RunError, UserError
from gshard_moe.storage.buckets import explaining_buckets
from gshard_moe.storage.cache import cached_json
from gshard_moe.storage.objects import Blob

CHUNK_BYTES = 1 << 20
PIECE_BYTES = 32 << 20  # of a large file, for one worker to read
_HEAD_SHARE = 64  # a span's head is this many times smaller
_LONGEST_BYTES = 8 << 20  # more than any line may have

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
ARCHIVE_SUFFIX = r"\.(?:zip|tar(?:\.\w+)?|t(?:gz|bz2?|xz|zst))"

_ZIP, _PARQUET = (b"PK\x03\x04", b"PK\x05\x06"), b"PAR1"
_CLUTTER = re.compile(r"(^|/)(__MACOSX/|\.|_about|(readme|licen[cs]e|info)(\.\w+)?$)|/$", re.I)

# The least that one request to a bucket reads: for a look at a file's start, and for all of it.
_PEEK_BYTES, _AHEAD_BYTES = 1 << 16, 8 << 20

# Text shrinks about 4 times. A file may expand this many times, or else to the given size.
MOST_EXPANSION, ALWAYS_ALLOWED_BYTES = 200, 256 << 20


class Span(NamedTuple):
    """The lines of a plain file that start in a range of its bytes.

    They are read after the file's first lines, from which a reader learns its layout.
    """

    start: int
    end: int
    head_bytes: int
    head_lines: int


class File(NamedTuple):
    """A file on a disk or in a bucket, a member of an archive there, or a span of a file."""

    name: str  # as the user knows it, which may be a URL
    blob: Blob
    member: str | None = None
    span: Span | None = None

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(str(path), Blob.local(path))

    @property
    def stamp(self) -> Any:
        """A value that changes whenever the content does."""
        return self[1:]

    @property
    def size(self) -> float:
        """The bytes that reading it takes, at most."""
        return self.span.end - self.span.start if self.span else self.blob.size

    @contextlib.contextmanager
    def open(self, ahead: int = _AHEAD_BYTES) -> Iterator[io.BufferedReader]:
        """Opens it decompressed. An archive with one file in it stands for that file."""
        with contextlib.ExitStack() as stack:
            with explained(self.name):
                stream = self._open(stack, ahead)
            yield stream

    def chunks(self) -> Iterator[bytes]:
        with self.open() as stream:
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk

    def checked_start(self) -> bytes:
        """Its first bytes. Refuses a Git LFS pointer, an error page or the like."""
        with self.open(_PEEK_BYTES) as stream:
            start = stream.read(8192)
        refuse_stand_in(self.name, start)
        return start

    def inner_name(self) -> str:
        """The name whose extension tells the format."""
        if self.member or not is_archive(self.blob):
            return self.member or posixpath.basename(self.blob.location)
        return _only(members(self.blob), self.name)

    def require_unchanged(self) -> None:
        """Call it after reading, which may otherwise have mixed two versions."""
        if Blob.find(self.blob.location) != self.blob:
            raise UserError(f"{self.name} changed while it was read. Run the command again.")

    def spans(self, encoding: str | None) -> list[Self]:
        """Cuts a large file of plain UTF-8 between lines. Any other stays whole."""
        if self.member or self.blob.size <= PIECE_BYTES:
            return [self]
        wanted = PIECE_BYTES // _HEAD_SHARE
        with explained(self.name), self.blob.open(wanted) as file:
            head = file.read(wanted)
        head = head[: head.rfind(b"\n") + 1]
        is_utf8 = codecs.lookup(encoding or "utf-8").name.startswith("utf-8")
        # Archives and UTF-16 have NULs, and a compressed file starts otherwise when it is read.
        if not (head and is_utf8) or b"\0" in head or not self.checked_start().startswith(head[:8]):
            return [self]
        starts = range(PIECE_BYTES, int(self.blob.size), PIECE_BYTES)
        later = (Span(i, i + PIECE_BYTES, len(head), head.count(b"\n")) for i in starts)
        return [self._replace(span=span) for span in (Span(0, PIECE_BYTES, 0, 0), *later)]

    def own_lines(self) -> int:
        """The number of line ends in its span."""
        return _spanned(self).count(b"\n") - self.span.head_lines if self.span else 0

    def _open(self, stack: contextlib.ExitStack, ahead: int) -> io.BufferedReader:
        size = self.blob.size
        if self.span:
            return _view(io.BytesIO(_spanned(self)), self.name, size)
        stream: Any = stack.enter_context(self.blob.open(ahead))
        if self.member or is_archive(self.blob):
            stream = _view(self._open_member(stream, size, stack), self.name, size)
        else:
            known = None if size == math.inf else int(size)
            stream = _view(stream, self.name, size, 0, known)
            if stream.peek(4).startswith(_PARQUET):  # whose end is sought without reading up to it
                return stream
        if stream.peek(4).startswith(_ZIP):
            archive = stack.enter_context(zipfile.ZipFile(stream))
            inner = archive.open(_only(_without_clutter(archive.namelist()), self.name))
        else:
            inner = xopen(stream, "rb", threads=0)
        return _view(stack.enter_context(inner), self.name, size)

    def _open_member(
        self, file: IO[bytes], size: float, stack: contextlib.ExitStack
    ) -> io.BufferedReader:
        is_zip = file.read(4).startswith(_ZIP)
        file.seek(0)
        if is_zip:
            archive = stack.enter_context(zipfile.ZipFile(file))
            return _view(stack.enter_context(archive.open(self.inner_name())), self.name, size)
        tar = stack.enter_context(xopen(_view(file, self.name, size), "rb", threads=0))
        return _view(tar, self.name, size, *_contents(self.blob)[self.inner_name()])


@functools.lru_cache(1)  # a reader opens its file several times
def _spanned(file: File) -> bytes:
    assert file.span
    start, end, head_bytes, _ = file.span
    with explained(file.name), file.blob.open(_PEEK_BYTES) as stream:
        head = stream.read(head_bytes)
        buffered = io.BufferedReader(_View(stream, file.name, math.inf, max(start - 1, 0), None))
        skipped = len(buffered.readline(PIECE_BYTES + 1)) - 1 if start else 0
        body = buffered.read(max(end - start - skipped, 0))
        rest = buffered.readline(_LONGEST_BYTES) if body and not body.endswith(b"\n") else b""
    return b"".join([head, body, rest])


def members(blob: Blob) -> list[str]:
    """The files in a zip or tar archive, without licences and the like."""
    return _without_clutter(list(_contents(blob)))


def has_member(blob: Blob, name: str) -> bool:
    return name in _contents(blob)


@functools.lru_cache(64)
def is_archive(blob: Blob) -> bool:
    if blob.size == math.inf:  # a pipe cannot be read twice
        return False
    with _decompressed(blob, _PEEK_BYTES) as stream:
        start = stream.read(tarfile.BLOCKSIZE)
    return start.startswith(_ZIP) or (start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start)


@functools.lru_cache(64)
def _contents(blob: Blob) -> dict[str, list[int]]:
    """An archive's files. Those of a tar come with their offset and size."""
    with explained(blob.location), _decompressed(blob, _AHEAD_BYTES) as stream:
        start = stream.peek(8192)
        refuse_stand_in(blob.location, start)
        if start.startswith(_ZIP):
            with blob.open(_PEEK_BYTES) as file, zipfile.ZipFile(file) as archive:
                return {name: [] for name in archive.namelist()}
        return cached_json("tars", blob, lambda: _tar_index(stream))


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
def _decompressed(blob: Blob, ahead: int) -> Iterator[io.BufferedReader]:
    name, size, _ = blob
    with (
        explained(name),
        blob.open(ahead) as file,
        xopen(_view(file, name, size), "rb", threads=0) as stream,
    ):
        yield _view(stream, name, size)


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
        with explaining_buckets():
            yield
    except (UserError, RunError, MemoryError):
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
