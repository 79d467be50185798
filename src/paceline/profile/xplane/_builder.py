"""Builds a valid XPlane from names and Python values. This module needs only protobuf."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from paceline.errors import CorruptDataError
from paceline.profile.xplane._check import check_plane, line_faults
from paceline.profile.xplane._line_builder import (
    EventBuilder,
    LineBuilder,
    Metadata,
    Snapshot,
    StatMap,
    Stats,
    checked_time,
    put_stat,
    sort_events,
)
from paceline.profile.xplane._metadata import EventMetadataMap, StatMetadataMap
from paceline.profile.xplane._values import Unsigned, Value, signed
from paceline.proto import XEventMetadata, XLine, XPlane, XStat


class XPlaneBuilder:
    """Builds one plane. Events and stats go by name, and the builder interns their metadata.

    `copy.copy` and `copy.deepcopy` both give a builder that shares nothing with this one.

    Args:
        name: Such as `/host:CPU` or `/device:GPU:0`.
        id: By default the number that ends a device's name, or else 0.

    Attributes:
        event_metadata: The plane's `XEventMetadata` by id, as a `MetadataMap`.
        stat_metadata: The same for its `XStatMetadata`.
    """

    def __init__(self, name: str = "", *, id: int | None = None) -> None:
        if id is None:
            id = int(device[1]) if (device := re.fullmatch(r"/device:.*:([0-9]{1,9})", name)) else 0
        self._adopt(XPlane(id=id, name=name))

    def __reduce__(self) -> tuple[Callable[[XPlane], Self], tuple[XPlane]]:
        return type(self).from_plane, (self.build(),)

    @classmethod
    def from_plane(cls, plane: XPlane) -> Self:
        """Start from a copy of `plane`, keeping its ids. A faulty one is a `CorruptDataError`."""
        _require_valid(plane)
        builder = cls()
        builder._adopt(copy.deepcopy(plane))
        return builder

    def _adopt(self, plane: XPlane) -> None:
        self._plane = plane
        self.event_metadata = EventMetadataMap(plane, plane.event_metadata)
        self.stat_metadata = StatMetadataMap(plane, plane.stat_metadata)
        self._metadata = Metadata(plane, self.event_metadata, self.stat_metadata)
        self._lines: dict[int, LineBuilder] = {}
        lines = [copy.deepcopy(line) for line in plane.lines]
        del plane.lines[:]
        for line in lines:
            self._merge_line(line)

    @property
    def name(self) -> str:
        """The plane's name. Once saved, `/host:CPU` and any `/device:...` show in XProf."""
        return self._plane.name

    @name.setter
    def name(self, name: str) -> None:
        self._plane.name = name

    @property
    def id(self) -> int:
        """The plane's id, which for a device is its number."""
        return self._plane.id

    @id.setter
    def id(self, id: int) -> None:
        self._plane.id = id

    @property
    def lines(self) -> list[LineBuilder]:
        """A read-only list of the lines, in order."""
        return Snapshot(self._lines.values())

    def line(
        self,
        id: int,
        *,
        name: str | None = None,
        timestamp_ns: int | None = None,
        duration_ps: int | None = None,
        display_id: int | None = None,
        display_name: str | None = None,
    ) -> LineBuilder:
        """Return the line with this id, added last if it is new, and set the fields given.

        Offsets count from `timestamp_ns`. When it changes, earlier events keep their times.
        """
        if timestamp_ns is not None:
            timestamp_ns = checked_time("timestamp_ns", timestamp_ns)
        if duration_ps is not None:
            duration_ps = checked_time("duration_ps", duration_ps)
        if id not in self._lines:
            self._lines[id] = LineBuilder(self._metadata, self._plane.lines.add(id=id))
        line = self._lines[id]._line
        if timestamp_ns is not None:
            _rebase(line, timestamp_ns)
        fields = {"name": name, "duration_ps": duration_ps}
        fields |= {"display_id": display_id, "display_name": display_name}
        for field, value in fields.items():
            if value is not None:
                setattr(line, field, value)
        return self._lines[id]

    def get_line(self, id: int) -> LineBuilder | None:
        """Return the line with this id, or None."""
        return self._lines.get(id)

    def add_line(self, line: XLine) -> LineBuilder:
        """Add a copy of a line last. Its events' ids must be in this plane's metadata."""
        return self.add_lines([line])[0]

    def add_lines(self, lines: Iterable[XLine]) -> list[LineBuilder]:
        """Add copies of all these lines, or on an error of none."""
        added = self._checked(list(lines))
        for line in added:
            self._merge_line(line)
        return [self._lines[line.id] for line in added]

    def insert_line(self, index: int, id: int | XLine, *, name: str | None = None) -> LineBuilder:
        """Put a line at `index`: a copy of an `XLine`, or the one with this id, added if new."""
        line = self.line(self.add_line(id).id if isinstance(id, XLine) else id, name=name)
        others = [item for item in self._lines.items() if item[1] is not line]
        others.insert(index, (line.id, line))
        self._lines = dict(others)
        return line

    def set_line(self, index: int, line: XLine) -> LineBuilder:
        """Put a copy of a line in place of the one at `index`."""
        ids = list(self._lines)
        if not -len(ids) <= index < len(ids):
            raise IndexError(f"the plane has {len(ids)} lines, and none at the index {index}")
        self._checked([line], replaced=ids[index])
        self.remove_line(ids[index])
        return self.insert_line(index % len(ids), line)

    def remove_line(self, id: int) -> None:
        """Remove a line with its events, or raise `KeyError`."""
        self._lines.pop(id)._is_removed = True
        del self._plane.lines[[line.id for line in self._plane.lines].index(id)]

    def clear_lines(self) -> None:
        """Remove all lines with their events. The metadata stays."""
        while self._lines:
            self._lines.popitem()[1]._is_removed = True
        del self._plane.lines[:]

    @property
    def stats(self) -> StatMap:
        """The plane's own stats, as a mapping that can be changed."""
        return StatMap(self._metadata, self._plane)

    def set_stat(self, name: str, value: Value) -> None:
        """Set a stat of the plane, in place of any of that name."""
        self.stats[name] = value

    def remove_stat(self, name: str) -> None:
        """Remove a stat of the plane, or raise `KeyError`."""
        del self.stats[name]

    def clear_stats(self) -> None:
        """Remove the plane's own stats."""
        self.stats.clear()

    def clear(self) -> None:
        """Remove everything: the name, the id, the lines, the stats and the metadata."""
        self.clear_lines()
        self.clear_stats()
        self.event_metadata.clear()
        self.stat_metadata.clear()
        self.name, self.id = "", 0
        self._plane.DiscardUnknownFields()

    def event_id(
        self,
        name: str,
        *,
        display_name: str | None = None,
        metadata: bytes | None = None,
        stats: Stats | None = None,
        children: Iterable[str] = (),
    ) -> int:
        """Return the metadata id of the events called `name`, and set what they all share."""
        key = self.event_metadata.intern(name)
        child_ids = [self.event_metadata.intern(child) for child in children]
        entry = self._plane.event_metadata[key]
        self._metadata.set_stats(entry, stats or {})
        entry.child_id.extend(child for child in child_ids if child not in entry.child_id)
        if display_name is not None:
            entry.display_name = display_name
        if metadata is not None:
            entry.metadata = metadata
        return key

    def add_flow(self, producer: EventBuilder, consumer: EventBuilder) -> int:
        """Join two events, of any planes, by an arrow, and return the flow's id.

        A producer may have many consumers. XPlane holds one producer for each consumer, so a
        second one is a `ValueError`.
        """
        flow = producer.stats.get("_p")
        if not isinstance(flow, int):
            flow = producer._fingerprint()
        if consumer.stats.get("_c", flow) != flow:
            raise ValueError("the consumer already has another producer")
        if consumer._metadata.plane.name.startswith("/device:GPU:"):
            # XProf's overview counts a GPU's event only if it has this, as CUDA's launches give it.
            correlation = producer.stats.setdefault("correlation_id", flow % 2**63)
            consumer.stats.setdefault("correlation_id", correlation)
        flow_type = producer.stats.get("_pt", 0)
        for event, role in ((producer, "_p"), (consumer, "_c")):
            event.set_stat(role + "t", flow_type)
            event.set_stat(role, Unsigned(flow % 2**64))
        return flow

    def merge(self, plane: "XPlane | XPlaneBuilder") -> None:
        """Add all that a plane or another builder holds. Its times must count from the same origin.

        Lines with one id become one, and its plane stats replace those of the same name.
        Metadata is shared only where it is the same in every field. A builder that has no name
        takes the plane's, and also its id unless it has one.
        """
        plane = plane.build() if isinstance(plane, XPlaneBuilder) else copy.deepcopy(plane)
        _require_valid(plane)
        if not self.name:
            self.name, self.id = plane.name, self.id or plane.id
        stat_ids = self._merge_stat_metadata(plane)
        _renumber(plane.stats, stat_ids)
        for entry in plane.event_metadata.values():
            _renumber(entry.stats, stat_ids)
        event_ids = self._merge_event_metadata(plane)
        for stat in plane.stats:
            put_stat(self._plane, stat)
        for line in plane.lines:
            for event in line.events:
                event.metadata_id = event_ids[event.metadata_id]
                _renumber(event.stats, stat_ids)
            self._merge_line(line)

    def build(self) -> XPlane:
        """Return the plane, with events in time order and parents first, as XProf needs them."""
        plane = copy.deepcopy(self._plane)
        position = {id: index for index, id in enumerate(self._lines)}
        plane.lines.sort(key=lambda line: position[line.id])
        for line in plane.lines:
            sort_events(line)
        return plane

    def _checked(self, lines: Sequence[XLine], replaced: int | None = None) -> Sequence[XLine]:
        """Refuse lines whose ids are taken, or whose events refer to metadata that is absent."""
        taken = self._lines.keys() - {replaced}
        for line in lines:
            if not isinstance(line, XLine):
                raise TypeError(f"give an XLine, such as a line's build() returns, not {line!r}")
            if line.id in taken:
                raise ValueError(f"the plane already has a line {line.id}: set_line replaces it")
            if fault := next(line_faults(self._plane, line), None):
                raise ValueError(
                    f"{fault}: put the metadata first, or merge the line's whole plane"
                )
            taken.add(line.id)
        return lines

    def _merge_line(self, line: XLine) -> None:
        known = line.id in self._lines
        target = self.line(line.id)._line
        if known:
            timestamp_ns = min(target.timestamp_ns, line.timestamp_ns)
            _rebase(target, timestamp_ns)
            _rebase(line, timestamp_ns)
            line.duration_ps = max(line.duration_ps, target.duration_ps)
            line.name = target.name or line.name
        target.MergeFrom(line)

    def _merge_stat_metadata(self, plane: XPlane) -> dict[int, int]:
        ids = {}
        for key, entry in sorted(plane.stat_metadata.items()):
            ids[key] = entry.id = self.stat_metadata.intern(entry.name)
            self._plane.stat_metadata[entry.id].MergeFrom(entry)
        return ids

    def _merge_event_metadata(self, plane: XPlane) -> dict[int, int]:
        # Entries with children are never shared, since their ids mean something else here.
        known = {_content(own): key for key, own in self.event_metadata.items() if not own.child_id}
        ids = {
            key: known[_content(entry)]
            if _content(entry) in known
            else self.event_metadata.unused_id()
            for key, entry in sorted(plane.event_metadata.items())
        }
        for key, entry in plane.event_metadata.items():
            self._plane.event_metadata[ids[key]].name = entry.name
        for key, entry in sorted(plane.event_metadata.items()):
            entry.id = ids[key]
            entry.child_id[:] = [ids[child] for child in entry.child_id]
            self.event_metadata[entry.id] = entry
        return ids


def _require_valid(plane: XPlane) -> None:
    if not hasattr(plane, "event_metadata"):
        raise TypeError(f"give an XPlane, not a {type(plane).__name__}")
    if faults := check_plane(plane):
        raise CorruptDataError(f"the plane {plane.name!r} is faulty: {'; '.join(faults[:3])}")


def _rebase(line: XLine, timestamp_ns: int) -> None:
    """Count a line's offsets from another timestamp, leaving its events where they are."""
    if shift_ps := (line.timestamp_ns - timestamp_ns) * 1000:
        timed = [event for event in line.events if not event.HasField("num_occurrences")]
        if any(abs(event.offset_ps + shift_ps) >= 2**63 for event in timed):
            raise ValueError(f"line {line.id} would span over 106 days, which XPlane cannot hold")
        for event in timed:
            event.offset_ps += shift_ps
        if line.duration_ps:
            line.duration_ps = max(0, line.duration_ps + shift_ps)
        line.timestamp_ns = timestamp_ns


def _renumber(stats: Iterable[XStat], ids: Mapping[int, int]) -> None:
    for stat in stats:
        stat.metadata_id = ids[stat.metadata_id]
        if stat.HasField("ref_value"):
            stat.ref_value = ids[signed(stat.ref_value)] % 2**64


def _content(entry: XEventMetadata) -> bytes:
    anonymous = copy.deepcopy(entry)
    anonymous.ClearField("id")
    return anonymous.SerializeToString()
