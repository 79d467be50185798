"""Finds the files of a source, and what their names say about their ranks."""

import errno
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from paceline.errors import SchemaError
from paceline.journal import last_attempt, parse_file_name
from paceline.profile.formats import is_other_json
from paceline.profile.xplane import NO_RANK
from paceline.proto import XPlane, XSpace
from paceline.records import storage

Item = str | os.PathLike[str] | bytes | bytearray | memoryview | XSpace | XPlane
File = str | bytes | XSpace
"""The path of a file, or its content."""

RUN_NAME = "%Y_%m_%d_%H_%M_%S"
"""How JAX, TensorFlow and paceline name a run's folder in `plugins/profile`."""

# Archives are listed so that they are refused by name, not overlooked.
_PROFILE_NAME = re.compile(
    r"(?P<stem>.*?)\.((?P<xspace>xplane\.(pb|riegeli))|(pt\.)?trace\.json|(?P<plain>json))"
    r"(\.gz|(?(plain)(?!)|\.(zst|xz|bz2|zip)))?",
    re.IGNORECASE,
)
_RANK_IN_NAME = re.compile(r"(?:^|[^a-z])(?:rank|worker)[-_]?(\d{1,9})(?!\d)", re.IGNORECASE)
# As torch.profiler.tensorboard_trace_handler names the file of each cycle.
_CYCLE = re.compile(r"(.+)\.\d{13,19}\.pt\.trace\.json(\.gz)?")

_MAX_SEARCHED = 200  # Entries at each depth below a folder that holds no profile.
_MAX_NAMED = 5
_MAX_HOST_DELAY = timedelta(minutes=1)  # Between the hosts of one job, as they start to profile.


def find_files(item: Item) -> Sequence[File]:
    """Return the path of each file that would be opened, or the content if there is no file."""
    if isinstance(item, XSpace | XPlane):
        return [item if isinstance(item, XSpace) else XSpace(planes=[item])]
    if isinstance(item, bytes | bytearray | memoryview):
        return [bytes(item)]
    if not isinstance(item, str | os.PathLike):
        kind = type(item).__name__
        hint = ": call its build()" if hasattr(item, "build") else ""
        raise TypeError(f"a source is a path, bytes, an XSpace or an XPlane, not a {kind}{hint}")
    source = storage.normalize(item)
    is_glob = storage.has_wildcard(source) and not storage.kind_of(source)
    if not (paths := storage.find_files(source, folders=True) if is_glob else [source]):
        raise FileNotFoundError(errno.ENOENT, "No file matches", source)
    found = (_in_folder(path) if is_folder(path) else [path] for path in paths)
    if not (files := [file for group in found for file in group]):
        raise FileNotFoundError(errno.ENOENT, _where_else_to_look(paths[0]), source)
    return without_jax_copies(list(dict.fromkeys(files)))  # A glob may match a file and its folder.


def is_folder(path: str) -> bool:
    return storage.kind_of(path) == "directory"


def children(folder: str) -> list[str]:
    """Return the names in a folder, less hidden ones, with 2 before 10. A missing one has none."""
    names = (entry.name for entry in storage.list_folder(folder))
    return sorted((name for name in names if not name.startswith(".")), key=_natural_order)


def _natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _in_folder(folder: str) -> list[str]:
    """Return the files of the latest profile in a folder."""
    paths = {name: os.path.join(folder, name) for name in children(folder)}
    if journal := [path for name, path in paths.items() if parse_file_name(name)]:
        return journal
    if attempt := last_attempt(folder, children):
        return _in_latest(attempt)

    def below(names: Sequence[str]) -> list[str]:
        return [file for name in names if name in paths for file in _in_folder(paths[name])]

    own = [path for name, path in paths.items() if _is_profile(name, path)]
    by_rank = below([name for name in paths if _RANK_IN_NAME.match(name)])
    if not own and not by_rank and os.path.basename(folder.rstrip("/")) == "profile":
        return _in_latest_run(list(filter(is_folder, paths.values())))
    places = [own, by_rank, below(["plugins"]), below(["profile"]), below(["train"])]
    found = [files for files in places if files]
    if len(found) > 1:
        raise SchemaError(
            f"{folder} holds profiles in several places, such as {found[0][0]} and {found[1][0]}: "
            "name the files or the subfolder that you mean"
        )
    return found[0] if found else []


def _is_profile(name: str, path: str) -> bool:
    match = _PROFILE_NAME.fullmatch(name)
    return match is not None and not (match["plain"] and is_other_json(path))


def _in_latest(run: str) -> list[str]:
    if not (files := _in_folder(run)):
        raise FileNotFoundError(errno.ENOENT, "The latest run holds no profile", run)
    return files


def _in_latest_run(runs: Sequence[str]) -> list[str]:
    """Each host of a JAX job names the run by its own clock, so one job may have several."""
    if not any(map(_in_folder, reversed(runs))):
        return []
    files = _in_latest(runs[-1])
    with suppress(ValueError):  # There is one run, or the names are no times.
        earlier, latest = (datetime.strptime(os.path.basename(r), RUN_NAME) for r in runs[-2:])
        hosts = set(map(os.path.basename, _in_folder(runs[-2])))
        other_hosts = hosts and hosts.isdisjoint(map(os.path.basename, files))
        if other_hosts and latest - earlier <= _MAX_HOST_DELAY:
            raise SchemaError(
                f"{runs[-2]} and {runs[-1]} began within a minute on different hosts: "
                "name each run that belongs to the job"
            )
    return files


def _where_else_to_look(folder: str) -> str:
    if not (found := _subfolders_with_profiles(folder)):
        return "The folder holds no profile"
    listed = ", ".join(found[:_MAX_NAMED]) + (", ..." if found[_MAX_NAMED:] else "")
    advice = "Give one, or several if they are the hosts of one job."
    return f"The folder holds no profile, but these do: {listed}. {advice}"


def _subfolders_with_profiles(parent: str) -> list[str]:
    """Look among a folder's subfolders, and failing that among theirs."""
    folders, found = [parent], []
    for _ in range(2):
        below: list[str] = []
        for folder in folders:
            with suppress(OSError):
                below += (os.path.join(folder, name) for name in children(folder))
        folders = below[:_MAX_SEARCHED]
        for folder in folders:
            with suppress(OSError, SchemaError):
                found += [folder] if _in_folder(folder) else []
        if found:
            break
    return found


def without_jax_copies(files: Sequence[File]) -> list[File]:
    """Leave out the JSON in which JAX repeats an XSpace that is among `files`."""
    copies = set()
    for file in files:
        if isinstance(file, str) and (name := _PROFILE_NAME.fullmatch(file)) and name["xspace"]:
            for_perfetto = os.path.join(os.path.dirname(file), "perfetto_trace.json.gz")
            copies |= {f"{name['stem']}.trace.json", f"{name['stem']}.trace.json.gz", for_perfetto}
    return [file for file in files if not (isinstance(file, str) and file in copies)]


def stem_of(path: str) -> str:
    """Return a path without the suffix of its format."""
    return match["stem"] if (match := _PROFILE_NAME.fullmatch(path)) else path


def ranks_in_names(files: Sequence[File]) -> list[int]:
    """Return a rank for each file, in case it states none, if all names or all folders show one."""
    paths = [file if isinstance(file, str) else "" for file in files]
    for labels in (
        map(os.path.basename, paths),
        map(os.path.basename, map(os.path.dirname, paths)),
    ):
        found = [int(match[1]) for label in labels if (match := _RANK_IN_NAME.search(label))]
        if len(found) == len(files):
            return found
    return [NO_RANK] * len(files)


def process_of(file: File) -> str | None:
    """Return what the files of one process have in common, if the name shows that."""
    match = _CYCLE.fullmatch(file) if isinstance(file, str) else None
    return match[1] if match else None
