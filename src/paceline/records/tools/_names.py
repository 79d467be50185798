"""The names on a command line, before they are taken as sources."""

import errno
import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from paceline._common import warn
from paceline.errors import CorruptDataError
from paceline.records.sources import (
    SUFFIX,
    Part,
    Source,
    expand,
    finish_publishing,
    read_manifest,
    without_sidecars,
)
from paceline.records.storage import find_files, has_wildcard, kind_of, normalize
from paceline.records.tfds import INFO, find_version, find_versions, parts_of, read_splits


@contextmanager
def as_files(names: Sequence[str]) -> Iterator[list[str]]:
    """Yield the names, with standard input and pipes saved to temporary files.

    Detecting a format and inferring a schema each read the data before it is used.
    """
    with ExitStack() as cleanup:

        def save(name: str) -> str:
            is_pipe = os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name))
            if name != "-" and not is_pipe:
                return name
            if name == "-" and sys.stdin is None:
                raise OSError(errno.EBADF, "Standard input is closed", name)
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="paceline-"))
            stream = cleanup.enter_context(open(name, "rb")) if is_pipe else sys.stdin.buffer
            with open(f"{folder}/{'pipe' if is_pipe else 'stdin'}", "wb") as copy:
                shutil.copyfileobj(stream, copy)
            return copy.name

        yield [save(normalize(name)) for name in names]


def is_metadata(path: str) -> bool:
    """Return whether a file lists shards: a manifest, or TFDS's `dataset_info.json`."""
    return path.endswith(SUFFIX) or os.path.basename(path) == INFO


def parts_named(names: Sequence[str], split: str | None) -> list[Part]:
    """Expand a command's sources. Metadata and TFDS folders stand for the shards that they list."""

    def source(name: str) -> Source:
        if split:
            return parts_of(chosen_version(name), split)
        if tfds_dataset(name):
            return [
                Part(path, total=found.lengths[number] if found.lengths else None)
                for found in read_splits(chosen_version(name)).values()
                for number, path in enumerate(found.paths)
            ]
        if name.endswith(SUFFIX) and kind_of(name):
            finish_publishing(name)
            return [os.path.join(os.path.dirname(name), s.name) for s in read_manifest(name)]
        return name

    return expand([*map(source, names)], from_shell=True)


def tfds_dataset(name: str) -> str | None:
    """Return the TFDS version folder that a name stands for, if it stands for nothing more."""
    if os.path.basename(name) == INFO:
        return os.path.dirname(name) or "."
    if kind_of(name) != "directory":
        return None
    folder = name.rstrip("/")
    files = without_sidecars(find_files(f"{glob.escape(folder)}/*"))
    if files and not kind_of(f"{folder}/{INFO}"):
        return None
    try:
        dataset = find_version(folder)
        listed = {path for split in read_splits(dataset).values() for path in split.paths}
    except (CorruptDataError, FileNotFoundError):
        return None  # Other libraries write a file of that name too.
    return dataset if listed and listed.issuperset(files) else None


def chosen_version(name: str) -> str:
    """Like `find_version`, with a warning if that passes over others."""
    folder = (os.path.dirname(name) or ".") if os.path.basename(name) == INFO else name.rstrip("/")
    *older, latest = find_versions(folder)
    if older:
        warn(f"{name} holds several versions, and only the latest is read: {latest}")
    return latest


def without_notes(names: Sequence[str]) -> list[str]:
    """Leave out the indexes and notes that the shell's glob took in, as our own globs do."""
    files = [name for name in names if os.path.isfile(name)]
    notes = set(files) - set(without_sidecars(files) or files)
    if notes:
        warn(f"left out, as they are not record files: {', '.join(sorted(notes))}")
    return [name for name in names if name not in notes]


def notes_left_out(name: str, paths: Sequence[str]) -> list[str]:
    """Return the `.json` and `.txt` files of a folder or glob that were taken for notes."""
    pattern = f"{glob.escape(name.rstrip('/'))}/*" if kind_of(name) == "directory" else name
    matches = set(find_files(pattern)) - set(paths) if has_wildcard(pattern) else ()
    return sorted(path for path in matches if path.endswith((".json", ".txt")))
