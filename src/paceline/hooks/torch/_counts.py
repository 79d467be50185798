"""Checks that we see every collective, against the count that each process group keeps.

A back end may count one call several times or not at all. So we read its count around each call
that we see, and whatever else it adds went past us.
"""

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from paceline._native import spans as native
from paceline.hooks.core import Watch
from paceline.hooks.torch._groups import Groups
from paceline.journal import Uncounted
from paceline.recorder import note

_FIRST_CHECKED_STEPS = 8
_CHECK_EVERY = 32
# Once may be chance: another thread's call can straddle the start of a step.
_SHORT_STEPS_TO_NOTE = 2


class Tally(native.Tally):
    """A group's own count."""

    def __init__(self, group: object) -> None:
        super().__init__()
        self.at_start = self.expected = count_of(group)
        self.in_flight = self.last_added = 0

    def take_unseen(self, group: object) -> int:
        """Return what it has added unseen, which from now on counts as seen."""
        if self.expected is None or self.in_flight or (now := count_of(group)) is None:
            return 0
        unseen, self.expected = now - self.expected, now
        return max(unseen, 0)


class CountCheck:
    """
    Attributes:
        active: Whether counts are read in this step.
        has_fallen_short: Whether any step has ended with calls that we did not see.
    """

    def __init__(self, dist: Any, groups: Groups) -> None:
        self.active = self.has_fallen_short = False
        self.tallies: WeakKeyDictionary[object, Tally] = WeakKeyDictionary()
        self._dist = dist
        self._groups = groups
        self._always = self._is_checked = False
        self._short_steps: Counter[str] = Counter()

    def read_in_every_step(self) -> None:
        """Call this between steps."""
        self._always = self.active = True
        self._start_tallies()

    def tally(self, group: object) -> Tally:
        if (known := self.tallies.get(group)) is None:
            known = self.tallies[group] = Tally(group)
        return known

    def around(self, group: object, watch: Watch) -> Watch:
        """Return `watch`, which now also credits us with what its call adds to the count."""
        if self.active and (tally := self.tally(group)).expected is not None:
            return _credited(tally, group, watch)
        return watch

    def on_step(self, ended: int) -> None:
        for group, tally in list(self.tallies.items()) if self.active else ():
            if unseen := tally.take_unseen(group):
                self.has_fallen_short = True
                self._count_short_step(group, tally, unseen)
        self._is_checked = ended < _FIRST_CHECKED_STEPS or ended % _CHECK_EVERY == 0
        self.active = self._is_checked or self._always
        if self.active:
            self._start_tallies()

    def _start_tallies(self) -> None:
        for group in {*self._dist.distributed_c10d._world.pg_map, *self.tallies}:
            if (tally := self.tally(group)).expected is not None:
                tally.at_start = tally.expected = count_of(group)

    def _count_short_step(self, group: object, tally: Tally, unseen: int) -> None:
        if self._is_checked and (channel := self._groups.channel(group)):
            self._short_steps[channel.name] += 1
            if self._short_steps[channel.name] == _SHORT_STEPS_TO_NOTE:
                theirs = (tally.expected or 0) - (tally.at_start or 0)
                note(Uncounted(channel.name, theirs - unseen, theirs))


def _credited(tally: Tally, group: object, watch: Watch) -> Watch:
    tally.in_flight += 1
    before = count_of(group)
    try:
        yield from watch
    finally:
        after = count_of(group)
        if tally.expected is not None and before is not None and after is not None:
            tally.last_added = after - before
            tally.expected += tally.last_added
        tally.in_flight -= 1


def count_of(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # Only gloo, NCCL, UCC and XCCL count.
        return None
