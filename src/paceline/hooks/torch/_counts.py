"""Checks that we see every collective, against the count that each process group keeps.

A back end may count one call several times or not at all. So we read its count around each call
that we see, and whatever else it adds went past us.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from paceline._native import spans as native
from paceline.hooks.core import Watch
from paceline.hooks.torch._groups import Groups
from paceline.journal import Uncounted
from paceline.recorder import note

_FIRST_CHECKED_STEPS = 8
_CHECK_EVERY = 32
# A single call, as for a set-up, hides too little waiting to cast doubt on a whole job.
_SHORT_STEPS_TO_NOTE = 2


class Tally(native.Tally):
    """A group's own count.

    Attributes:
        at_start: Of this step, or None if that is not known.
        last_added: What the latest call added, and so what a shortcut credits for one like it.
    """

    def __init__(self, count: int | None) -> None:
        super().__init__()
        self.at_start = self.expected = count
        self.begun = self.ended = self.last_added = 0

    def read(self, group: object) -> tuple[int, int] | None:
        """Return the count that we expect and the group's, unless another thread is calling."""
        ended, expected, count = self.ended, self.expected, _count(group)
        if self.begun != ended or expected is None or count is None:
            return None
        return expected, count


class CountCheck:
    """
    Attributes:
        active: Whether counts are read in this step.
    """

    def __init__(self, dist: Any, groups: Groups) -> None:
        self.active = False
        self._tallies: WeakKeyDictionary[object, Tally] = WeakKeyDictionary()
        self._dist = dist
        self._groups = groups
        self._always = self._is_checked = False
        self._short_steps: Counter[str] = Counter()

    def read_in_every_step(self) -> None:
        """Call this between steps."""
        self._start_tallies()
        self._always = self.active = True

    def tally(self, group: object) -> Tally:
        if (known := self._tallies.get(group)) is None:
            count = _count(group)
            # If every step is followed, the group is new, and all its calls are of this step.
            known = self._tallies[group] = Tally(0 if self._always and count else count)
        return known

    def around(self, group: object, watch: Watch) -> Watch:
        """Return `watch`, which now also credits us with what its call adds to the count."""
        if self.active and (tally := self.tally(group)).expected is not None:
            return _credited(tally, group, watch)
        return watch

    def end_step(self, ended: int) -> list[Uncounted]:
        """Return the groups that were found to have counted more than we saw."""
        short = list(self._shortfalls()) if self.active else []
        for each in short if self._is_checked else ():
            self._short_steps[each.group] += 1
            if self._short_steps[each.group] == _SHORT_STEPS_TO_NOTE:
                note(each)
        self._is_checked = ended < _FIRST_CHECKED_STEPS or ended % _CHECK_EVERY == 0
        self.active = self._is_checked or self._always
        if self.active:
            self._start_tallies()
        return short

    def _all(self) -> Iterator[tuple[object, Tally]]:
        for group in {*self._dist.distributed_c10d._world.pg_map, *self._tallies}:
            if (tally := self.tally(group)).expected is not None:
                yield group, tally

    def _start_tallies(self) -> None:
        for group, tally in self._all():
            tally.at_start = None
            if (counts := tally.read(group)) and tally.expected is not None:
                tally.at_start = counts[1]
                tally.expected += counts[1] - counts[0]  # Another thread may have added since.

    def _shortfalls(self) -> Iterator[Uncounted]:
        for group, tally in self._all():
            if tally.at_start is not None and (counts := tally.read(group)):
                ours, theirs = (count - tally.at_start for count in counts)
                if ours < theirs and (channel := self._groups.channel(group)):
                    yield Uncounted(channel.name, ours, theirs)


def _credited(tally: Tally, group: object, watch: Watch) -> Watch:
    tally.begun += 1
    before = _count(group)
    try:
        yield from watch
    finally:
        after = _count(group)
        if tally.expected is not None and before is not None and after is not None:
            tally.last_added = after - before
            tally.expected += tally.last_added
        tally.ended += 1


def _count(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # Only gloo, NCCL, UCC and XCCL count.
        return None
