"""A TFDS folder's `dataset_info.json`: its splits, their shards, and slices of them."""

import errno
import glob
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from paceline.errors import CorruptDataError
from paceline.records.sources import MAX_SHARDS, Dataset, Indexing, Part
from paceline.records.storage import find_files, kind_of, open_file

INFO = "dataset_info.json"
MAX_METADATA_SIZE = 256 << 20

_MAX_RECORDS = 1 << 48
_MAX_UNLISTED_SHARDS = 100_000  # A few bytes of JSON must not make us list millions of names.
_MAX_NAME = 1024
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_BOUND = r"(-?\d[\d_]{0,24}(?:\.\d+)?)(%|shard)?"
_SLICE = re.compile(rf"([\w-]+)(?:\[(?:{_BOUND})?(:)?(?:{_BOUND})?\])?")


_Name = Annotated[str, msgspec.Meta(max_length=_MAX_NAME, pattern=r"^[^\x00]+$")]


class _SplitInfo(msgspec.Struct, rename="camel"):
    name: _Name
    shard_lengths: list[Annotated[int, msgspec.Meta(ge=0)]] = []
    num_shards: Annotated[int, msgspec.Meta(ge=0)] = 0
    filepath_template: _Name = _TEMPLATE


class _DatasetInfo(msgspec.Struct, rename="camel"):
    name: _Name
    file_format: str = "tfrecord"
    splits: list[_SplitInfo] = []


@dataclass(frozen=True)
class Split:
    paths: list[str]
    lengths: list[int] | None
    """The records in each shard. The oldest folders do not say."""


def read_metadata(path: str) -> bytes:
    with open_file(path) as file:
        if file.size() > MAX_METADATA_SIZE:
            raise CorruptDataError("it passes the limit of 256 MiB for metadata", path=path)
        return file.read(0, file.size())


@contextmanager
def parsing(path: str) -> Iterator[Any]:
    """Yield a file's JSON. A `ValueError` inside the block is reported as damage to the file."""
    try:
        yield msgspec.json.decode(read_metadata(path).decode("utf-8-sig"))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise CorruptDataError(f"it is not as TFDS writes it: {error}", path=path) from None


def find_version(folder: str) -> str:
    """Return `folder` if it holds a dataset, or else the latest version below it."""
    return find_versions(folder)[-1]


def find_versions(folder: str) -> list[str]:
    """Like `find_version`, but return them all, oldest first."""
    if kind_of(f"{folder}/{INFO}"):
        return [folder]
    for depth in ("*", "*/*"):
        found = [
            p.removesuffix(f"/{INFO}") for p in find_files(f"{glob.escape(folder)}/{depth}/{INFO}")
        ]
        versions = [path for path in found if re.search(r"/\d+\.\d+\.\d+$", path)]
        parents = sorted({path.rpartition("/")[0] for path in versions})
        if len(parents) > 1:
            raise ValueError(f"{folder} holds several datasets; choose from {', '.join(parents)}")
        if versions:
            return sorted(versions, key=lambda v: [int(n) for n in v.rpartition("/")[2].split(".")])
    raise FileNotFoundError(errno.ENOENT, f"No {INFO} in or below the folder", folder)


def read_splits(folder: str) -> dict[str, Split]:
    path, splits, unlisted = f"{folder}/{INFO}", {}, 0
    with parsing(path) as document:
        info = msgspec.convert(document, _DatasetInfo, strict=False)  # Its integers are strings.
        if info.file_format != "tfrecord":
            reason = f"the shards are {info.file_format} files, not TFRecord"
            raise CorruptDataError(reason, path=path)
        for split in info.splits:
            lengths = split.shard_lengths
            count = len(lengths) or split.num_shards
            unlisted += count - len(lengths)
            if sum(lengths) > _MAX_RECORDS or count > MAX_SHARDS or unlisted > _MAX_UNLISTED_SHARDS:
                raise ValueError(f"the shards of {split.name!r} are impossible")
            files = (_shard_name(info.name, split, shard, count) for shard in range(count))
            splits[split.name] = Split([f"{folder}/{file}" for file in files], lengths or None)
    return splits


def _shard_name(dataset: str, split: _SplitInfo, shard: int, count: int) -> str:
    width = max(5, len(str(count)))
    index, total = f"{shard:0{width}}", f"{count:0{width}}"
    values = {
        "{DATASET}": dataset,
        "{SPLIT}": split.name,
        "{FILEFORMAT}": "tfrecord",
        "{SHARD_INDEX}": index,
        "{NUM_SHARDS}": total,
        "{SHARD_X_OF_Y}": f"{index}-of-{total}",
    }
    name = re.sub(r"\{\w+\}", lambda field: values.get(field[0], field[0]), split.filepath_template)
    if len(name) > _MAX_NAME:
        raise ValueError(f"a shard's name is longer than {_MAX_NAME:,} characters")
    return name


def parts_of(folder: str, spec: str) -> list[Part]:
    return select(read_splits(find_version(folder.rstrip("/"))), spec)


def select(splits: dict[str, Split], spec: str) -> list[Part]:
    """Return the records that a spec such as `train[:80%]+test` names, in that order."""
    terms = [term.strip() for term in spec.split("+")]
    terms = [name for term in terms for name in (splits if term == "all" and splits else [term])]
    parts = []
    for term in terms:
        if not (match := _SLICE.fullmatch(term)):
            raise _not_a_slice(term)
        if (split := splits.get(match[1])) is None:
            raise ValueError(f"there is no split {match[1]!r}, only {', '.join(splits) or 'none'}")
        if not split.paths:
            raise ValueError(f"the split {match[1]!r} has no shards")
        lengths = split.lengths or [s.count for s in Dataset(split.paths, Indexing()).shards]
        ends = [0, *itertools.accumulate(lengths)]
        start, stop = _bounds(match, ends)
        parts += [
            Part(path, max(start, first) - first, min(stop, last) - first, total=last - first)
            for path, (first, last) in zip(split.paths, itertools.pairwise(ends), strict=True)
            if max(start, first) < min(stop, last)
        ] or [Part(split.paths[0], 0, 0)]
    return parts


def _bounds(match: re.Match[str], ends: list[int]) -> tuple[int, int]:
    """Return a slice in records, given where each shard of the split ends."""
    term, total = match[0], ends[-1]
    _, low, low_unit, colon, high, high_unit = match.groups()
    unit = low_unit or high_unit
    is_one_shard = unit == "shard" and not colon and not high
    if ("[" in term and not colon and not is_one_shard) or high_unit not in (None, unit):
        raise _not_a_slice(term)
    if unit != "%" and "." in term:
        raise _not_a_slice(term)

    def position(text: str, size: int) -> int:
        # Python rounds half to even, as TFDS does.
        number = round(float(text) * size / 100) if unit == "%" else int(text)
        if abs(number) > size or (is_one_shard and number == size):
            things = "shards" if unit == "shard" else "records"
            raise ValueError(f"{term!r} reaches beyond the split's {size} {things}")
        return number + size if number < 0 else number

    size = len(ends) - 1 if unit == "shard" else total
    start = position(low, size) if low else 0
    stop = start + 1 if is_one_shard else position(high, size) if high else size
    return (ends[start], ends[stop]) if unit == "shard" else (start, stop)


def _not_a_slice(term: str) -> ValueError:
    return ValueError(
        f"{term!r} is not a split such as train, train[:80%], train[100:200] or train[3shard]"
    )
