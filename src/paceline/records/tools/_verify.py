"""Checking every CRC, and the counts that manifests and TFDS metadata keep beside the shards."""

import contextlib
import glob
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.errors import CorruptDataError, PacelineError
from paceline.records._damage import Loss
from paceline.records.sources import (
    SUFFIX,
    Part,
    ShardSpec,
    expand,
    finish_publishing,
    list_source,
    manifest_path,
    read_manifest,
)
from paceline.records.storage import absolute, find_files, kind_of
from paceline.records.tfds import INFO, read_splits
from paceline.records.tools._inspect import Tally, tally
from paceline.records.tools._names import chosen_version, is_metadata, without_notes
from paceline.records.tools._passes import Passes, Progress


class Fault(NamedTuple):
    path: str
    reason: str
    offset: int | None = None
    size: int | None = None
    """Of the damaged range."""
    records: int | None = None
    """How many are lost, if that is known."""

    @staticmethod
    def of(loss: Loss) -> "Fault":
        return Fault(loss.path, loss.reason, loss.offset, loss.size, loss.records)


class Expected(NamedTuple):
    """What the metadata file `origin` says of one shard."""

    origin: str
    records: int | None
    size: int | None


@dataclass
class Inventory:
    """The files of a source that the readers may refuse, and what is wrong before any is read."""

    present: list[str] = field(default_factory=list)
    expected: dict[str, Expected] = field(default_factory=dict)
    """By the path of each shard that is present or missing."""
    faults: list[Fault] = field(default_factory=list)
    overlap: PacelineError | None = None
    """Why the source holds some records twice, if it does."""

    def stored_count(self) -> tuple[int, list[str]] | None:
        """Return how many records there should be and which files say so, if each is listed."""
        counts = [shard.records for shard in self.expected.values() if shard.records is not None]
        if len(counts) < len(self.expected) or not self.expected.keys() >= set(self.present):
            return None
        return sum(counts), sorted({shard.origin for shard in self.expected.values()})


class Findings(NamedTuple):
    files: list[Tally]
    faults: list[Fault]
    counted: int
    """How many of the files were compared with a stored count."""


def verify(names: Sequence[str], progress: Progress) -> Findings:
    inventory = take_inventory(names)
    faults, counted = inventory.faults, 0
    if inventory.overlap:
        faults.append(Fault(names[0], str(inventory.overlap)))
    passes = Passes([*map(Part, inventory.present)], progress, report=lambda _: None)
    files = tally(passes, "Verifying", use_indexes=False)
    for file in files:
        faults += map(Fault.of, file.losses)
        if (expected := inventory.expected.get(file.path)) and expected.records is not None:
            counted += 1
            faults += _compare(file, expected)
    return Findings(files, faults, counted)


def take_inventory(names: Sequence[str]) -> Inventory:
    """Find the files of some sources. A manifest or a `dataset_info.json` stands for its shards."""
    inventory = Inventory()
    data = without_notes([name for name in names if not is_metadata(name)])
    names = [*data, *filter(is_metadata, names)]
    found = _list(names)
    if _finish_replacing(found):
        found = _list(names)
    metadata = [*filter(is_metadata, found)]
    shards = {absolute(path): path for path in found if not is_metadata(path)}

    expected: dict[str, Expected] = {}
    for origin in dict.fromkeys([*metadata, *_metadata_beside(shards.values())]):
        try:
            listed = dict(_read_expected(origin))
        except CorruptDataError as error:
            inventory.faults.append(Fault(origin, error.reason))
            continue
        expected |= {absolute(path): shard for path, shard in listed.items()}
        if origin in metadata:
            shards |= {absolute(path): path for path in listed}

    missed, inventory.overlap = _strict_errors(data)
    is_one_file = found == names and len(found) == 1
    for path in [*missed, *([] if is_one_file else _absent_siblings(shards.values()))]:
        if missed or absolute(path) in expected:
            shards[absolute(path)] = path

    for key, path in shards.items():
        if key in expected:
            inventory.expected[path] = expected[key]
        if kind_of(path):
            inventory.present.append(path)
        else:
            lost = expected[key].records if key in expected else None
            inventory.faults.append(Fault(path, "the shard is missing", records=lost))
    return inventory


def _list(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(path for name in names for path in _paths_of(name)))


def _paths_of(name: str) -> list[str]:
    """Return the files that a name leads to, with a folder's metadata."""
    if kind_of(name) != "directory":
        return [part.path for part in list_source(name)]
    folder = name.rstrip("/")
    metadata = [*filter(is_metadata, find_files(f"{glob.escape(folder)}/*.json"))]
    try:
        return [*metadata, *(part.path for part in list_source(name))]
    except FileNotFoundError as nothing:
        try:
            return metadata or [f"{chosen_version(name)}/{INFO}"]
        except FileNotFoundError:
            raise nothing from None


def _finish_replacing(paths: Collection[str]) -> bool:
    """Return whether any set was half replaced, so that its files have other names now."""
    renamed = False
    for manifest in {path if path.endswith(SUFFIX) else manifest_path(path) for path in paths}:
        with contextlib.suppress(CorruptDataError):  # It is reported when the manifest is read.
            renamed |= manifest is not None and finish_publishing(manifest)
    return renamed


def _strict_errors(names: Sequence[str]) -> tuple[list[str], PacelineError | None]:
    """Return the first shard that the readers would miss, and their error for an overlap."""
    try:
        if names:
            expand(names, from_shell=True)
    except FileNotFoundError as error:
        return [] if kind_of(error.filename) else [error.filename], None  # A folder of metadata.
    except CorruptDataError:
        pass  # It is reported when the manifest is read.
    except PacelineError as error:
        return [], error
    return [], None


def _metadata_beside(paths: Collection[str]) -> list[str]:
    manifests = filter(None, map(manifest_path, paths))
    infos = (os.path.join(os.path.dirname(path), INFO) for path in paths)
    return [path for path in dict.fromkeys([*manifests, *infos]) if kind_of(path)]


def _read_expected(origin: str) -> Iterator[tuple[str, Expected]]:
    folder = os.path.dirname(origin)
    if origin.endswith(SUFFIX):
        finish_publishing(origin)
        for shard in read_manifest(origin):
            yield os.path.join(folder, shard.name), Expected(origin, shard.records, shard.size)
        return
    # TFDS's own byte counts mean different things in different releases.
    for split in read_splits(folder or ".").values():
        for number, path in enumerate(split.paths):
            yield path, Expected(origin, split.lengths[number] if split.lengths else None, None)


def _absent_siblings(paths: Collection[str]) -> list[str]:
    """Return the shards that the names of others imply, and that do not exist."""
    named = set(map(absolute, paths))
    specs = dict.fromkeys(filter(None, map(ShardSpec.of_shard, paths)))
    from_zero = (spec for spec in specs if absolute(spec.path(spec.count)) not in named)
    siblings = (path for spec in from_zero for path in spec.paths())
    return [path for path in siblings if absolute(path) not in named and not kind_of(path)]


def _compare(file: Tally, expected: Expected) -> list[Fault]:
    origin, records, size = expected
    assert records is not None
    if records - file.records != sum(loss.records or 0 for loss in file.losses):
        reason = f"it has {file.records} intact records, but {origin} says {records}"
        return [Fault(file.path, reason, records=max(records - file.records, 0))]
    if size not in (None, file.size):
        return [Fault(file.path, f"it has {file.size} bytes, but {origin} says {size}")]
    return []
