"""Ranks that disagree: about the operation with one number, or about which comes first."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

from paceline.analysis.failures import _stacks
from paceline.analysis.failures._partings import find_earlier_parting
from paceline.analysis.findings import Call, Parting, Reason, Side
from paceline.analysis.frames import users_line
from paceline.analysis.model import NONE, Operation, RecordedJob
from paceline.journal import GRADIENT_WAIT, RECV, SEND

_SAME_OPERATION = {GRADIENT_WAIT: "all_reduce", RECV: SEND}
# Their members may pass different sizes, if all know them.
_MAY_BE_UNEVEN = {"all_gather", "reduce_scatter", "gather", "scatter", SEND, RECV}
_SHAPE = re.compile(r"(\w+)\[([\d, ]{0,400})\]")

_Parts = Mapping[int, Operation]


@dataclass(frozen=True)
class _Mismatch:
    parts: _Parts
    in_size: bool
    all_entered: bool
    passed: bool
    """Whether every member got beyond it."""


def find_mismatch(job: RecordedJob, *, beside_roots: bool = False) -> Parting | None:
    """Return the first operation about which its members disagree, or what led to that.

    With `beside_roots`, some rank is stuck by itself, so only a mismatch that must hang counts.
    """
    found = [] if job.misnumbered else list(_mismatches(job))
    if beside_roots and not any(not m.passed and (m.all_entered or not m.in_size) for m in found):
        return None
    if not found:
        return None
    first = found[0]
    if first.in_size:
        return _parting(job, Reason.SHAPES, first.parts, _size)
    return _parting(job, Reason.OTHER_COLLECTIVE, first.parts, _name)


def explain_cycle(job: RecordedJob, waits: Mapping[int, Call]) -> Parting:
    """Describe ranks that wait for each other, each in the given operation."""
    parts = {}
    for number, call in waits.items():
        same = (each for each in job.by_number[number].position.history if each.call == call)
        parts[number] = next(same, Operation(call))
    return _parting(job, Reason.DEADLOCK, parts, lambda part: part.call)


def _mismatches(job: RecordedJob) -> Iterator[_Mismatch]:
    """Yield them in the order in which ranks issued them."""
    parts: dict[tuple[str, int], dict[int, Operation]] = defaultdict(dict)
    for rank in job.ranks:
        for part in rank.position.history:
            parts[part.call.group, part.call.seq][rank.number] = part
    found = []
    for (group, seq), its in parts.items():
        kinds = {(part.call.name, part.shape): part for part in its.values()}.values()
        if len(kinds) == 1:
            continue
        if in_size := len(set(map(_name, kinds))) == 1:
            its = {number: part for number, part in its.items() if part.shape}
            if len({_size(part) for part in kinds if part.shape}) < 2:
                continue
        members = job.members.get(group, range(job.world_size))
        ranks = [job.by_number[number] for number in members if number in job.by_number]
        reached = [
            min((c.seq for c in r.position.waits if c.group == group), default=None)
            or r.position.entered.get(group, NONE)
            for r in ranks
        ]
        lowest = min(reached, default=NONE)
        number, part = next(iter(its.items()))
        if not (in_size and lowest > seq and part.call.name in _MAY_BE_UNEVEN):
            history = job.by_number[number].position.history
            order = part.step or 0, history.index(part) - len(history), seq
            found.append((order, group, _Mismatch(its, in_size, lowest >= seq, lowest > seq)))
    # Ranks' orders need not agree, but within a group the numbers do.
    found.sort(key=lambda each: each[0])
    groups = dict.fromkeys(group for _, group, _ in found)
    for group in groups:
        yield from (m for _, g, m in sorted(found, key=lambda each: each[0][2]) if g == group)


def _name(part: Operation) -> str:
    return _SAME_OPERATION.get(part.call.name, part.call.name)


def _size(part: Operation) -> Hashable:
    """Tensors of one dtype and as many elements fit, whatever their shapes."""
    if not (shape := _SHAPE.fullmatch(part.shape)):
        return part.shape
    return shape[1], math.prod(map(int, re.findall(r"\d+", shape[2])))


def _parting(
    job: RecordedJob, reason: Reason, parts: _Parts, key: Callable[[Operation], Hashable]
) -> Parting:
    camps = defaultdict(list)
    for number, part in parts.items():
        camps[key(part)].append(number)
    sides = [_side(job, sorted(ranks), parts) for ranks in sorted(camps.values(), key=len)]
    if earlier := find_earlier_parting(job, [side.ranks for side in sides]):
        return earlier
    step = min((part.step for part in parts.values() if part.step is not None), default=None)
    parting = Parting(reason, [], sides, step)
    if reason != Reason.SHAPES and (lone := _lone_side(job, sides, parts)):
        others = [side for side in sides if side is not lone]
        return Parting(Reason.LONE_COLLECTIVE, lone.ranks, [lone, *others], step)
    outvoted = len(sides[-1].ranks) > len(parts) / 2
    # In a cycle of several groups, how many wait in each says nothing.
    if outvoted and (reason != Reason.DEADLOCK or len(sides) == 2):
        return replace(parting, ranks=sorted(n for side in sides[:-1] for n in side.ranks))
    return parting


def _side(job: RecordedJob, ranks: list[int], parts: _Parts) -> Side:
    rank, part = job.by_number[ranks[0]], parts[ranks[0]]
    key = part.call.group, part.call.seq
    is_there = any((call.group, call.seq) == key for call in rank.position.waits)
    frames = (_stacks.seen_at(rank) or _stacks.raised_at(rank)) if is_there else ()
    source = users_line(frames) or part.source
    return Side(ranks, part.call, part.shape, source=source, frames=frames)


def _lone_side(job: RecordedJob, sides: list[Side], parts: _Parts) -> Side | None:
    """Return the one rank whose collective no other has called, while the others' are routine."""
    if job.world_size <= 2:
        return None

    def is_routine(side: Side) -> bool:
        part = parts[side.ranks[0]]
        history = job.by_number[side.ranks[0]].position.history
        calls = (each.call for each in history if each.call.seq < part.call.seq)
        return any((c.group, c.name) == (part.call.group, part.call.name) for c in calls)

    def is_lone(side: Side) -> bool:
        call = parts[side.ranks[0]].call
        others = (rank for rank in job.ranks if rank.number != side.ranks[0])
        theirs = (each.call for rank in others for each in rank.position.history)
        made = any((c.group, c.name) == (call.group, call.name) for c in theirs)
        return len(side.ranks) == 1 and call.name not in (SEND, RECV) and not made

    unusual = [side for side in sides if not is_routine(side)]
    return unusual[0] if len(unusual) == 1 and is_lone(unusual[0]) else None
