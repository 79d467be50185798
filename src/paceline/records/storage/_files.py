"""Reading a file at any offset, wherever it is. All record data and indexes come through here."""

import contextlib
import errno
import os
import re
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple, Self, cast

from paceline._native.framing import masked_crc32c

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+(://|::)")
_MAX_READ = 1 << 30  # macOS refuses 2 GiB and more.
_CLOCK_TICK_NS = 10_000_000  # Linux stamps files with a clock of at least 100 Hz.


class FileObjectName(str):
    """Stands for a user's open file wherever a path is expected. Its text is only for messages."""

    file: BinaryIO

    @staticmethod
    def of(file: BinaryIO) -> "FileObjectName":
        text = getattr(file, "name", None)
        name = FileObjectName(text if isinstance(text, str) else f"<{type(file).__name__}>")
        name.file = file
        return name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FileObjectName) and self.file is other.file

    def __hash__(self) -> int:
        return id(self.file)


def is_url(path: str) -> bool:
    return not isinstance(path, FileObjectName) and _URL.match(path) is not None and "://" in path


def normalize(path: PathLike) -> str:
    """Return a URL as it is, and anything else as a local path."""
    name = os.fsdecode(path)
    return name.removeprefix("file://") if "://" in name else os.path.expanduser(name)


def name_of(file: PathLike | BinaryIO) -> str:
    """Like `normalize`, for what may also be an open file."""
    if isinstance(file, bytes) and b"\0" in file:
        raise ValueError("bytes are taken for a path: wrap a file's content in io.BytesIO")
    if isinstance(file, str | bytes | os.PathLike) or not hasattr(file, "read"):
        return normalize(cast("PathLike", file))
    return FileObjectName.of(file)


def absolute(path: str) -> str:
    return path if is_url(path) or isinstance(path, FileObjectName) else os.path.abspath(path)


def resolve(path: PathLike) -> str:
    """Return what names the same place from any working directory."""
    return absolute(normalize(path))


class FileIdentity(NamedTuple):
    """What tells one local file from another, whatever their names."""

    device: int
    inode: int
    modified_ns: int

    def check(self, path: str) -> None:
        """Raise if another file has taken this one's place at `path`.

        Appending or `touch` changes only the time, and some FUSE mounts change only the inode.
        """
        now = identity_of(path)
        if now and now.inode != self.inode and now.modified_ns != self.modified_ns:
            raise replaced_error(path)


def identity_of(path: str) -> FileIdentity | None:
    """Return None for a URL, an open or a missing file, or where the filesystem has no inodes."""
    if is_url(path) or isinstance(path, FileObjectName):
        return None
    with contextlib.suppress(OSError):
        if (status := os.stat(path)).st_ino:
            return FileIdentity(status.st_dev, status.st_ino, status.st_mtime_ns)
    return None


def replaced_error(path: str) -> OSError:
    return OSError(errno.ESTALE, "The file was replaced after its source was opened", path)


class File(ABC):
    """An open file with no position of its own, so threads and forked children can share it."""

    path: str
    has_path = True
    """False for a user's open file, whose `path` is only for messages."""

    @abstractmethod
    def size(self) -> int:
        """Return the size in bytes. That of a remote file changes only with `refresh`."""

    @abstractmethod
    def stamp(self) -> str:
        """Return a text that changes when the file does."""

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes, or fewer at the end of the file."""

    def readinto(self, offset: int, into: memoryview) -> int:
        """Read the next stretch of a pass over the file. Returns 0 only at its end."""
        data = self.read(offset, len(into))
        into[: len(data)] = data
        return len(data)

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Return what `read` would for each offset and size."""
        return [self.read(offset, size) for offset, size in ranges]

    @abstractmethod
    def refresh(self) -> None:
        """Notice whether the file has grown."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalFile(File):
    """Opens `path`, or with `fd` keeps a duplicate of that descriptor."""

    def __init__(self, path: str, fd: int | None = None) -> None:
        self.path, self.has_path = path, fd is None
        self.fd = -1
        # A pipe must not block the open.
        self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK) if fd is None else os.dup(fd)
        mode = os.fstat(self.fd).st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not stat.S_ISREG(mode):
            raise OSError(errno.ESPIPE, "Not a regular file; save the data to one first", path)

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def stamp(self) -> str:
        # No program can set the ctime back. Some filesystems keep none, so the ends count too.
        status, sample = os.fstat(self.fd), 4096
        # A change within the same tick of the filesystem's clock would leave the stamp as it is.
        tick_ns = _CLOCK_TICK_NS if status.st_ctime_ns % 10**9 else 10**9 + _CLOCK_TICK_NS
        if 0 <= (age_ns := time.time_ns() - status.st_ctime_ns) < tick_ns:
            time.sleep((tick_ns - age_ns) / 1e9)
        ends = self.read(0, sample) + self.read(max(status.st_size - sample, 0), sample)
        return f"{status.st_mtime_ns}-{masked_crc32c(ends):08x}-{status.st_ctime_ns}"

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self.fd, min(size, _MAX_READ), offset)
        if 0 < len(data) < size:
            data += self.read(offset + len(data), size - len(data))
        return data

    def readinto(self, offset: int, into: memoryview) -> int:
        return os.preadv(self.fd, [into[:_MAX_READ]], offset)

    def refresh(self) -> None:
        """A local file is always seen as it is now."""

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close
