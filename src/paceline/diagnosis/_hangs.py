"""Which rank a stalled job is waiting for.

A rank in a collective waits for the members that have not entered it. Whoever is waited for, and
waits for nobody, is at fault. NCCL only queues a collective, so there the victims block somewhere
later, and only their counts of collectives show them to be ahead. The rules are tried in the order
in which they stand here.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from paceline.diagnosis import _stacks
from paceline.diagnosis._job import NONE, Job, Note, Rank
from paceline.diagnosis._verdict import Finding
from paceline.diagnosis._words import counted, duration, name_ranks, sentence

_HEARTBEAT_MS = 500
SILENCE_MS = 6 * _HEARTBEAT_MS

_LOOK_AT_THE_STACK = "Find out what the innermost line of the stack is waiting for."
_CHECK_THE_HOST = "Check whether its host went down, is frozen or has lost its network."
EVEN_OUT_THE_STEPS = "Make every rank run the same number of steps: look for uneven data."


@dataclass(frozen=True)
class _Suspicion:
    ranks: list[int]
    state: str
    """Completes "Rank 2 is ..."."""
    advice: str = _LOOK_AT_THE_STACK


@dataclass(frozen=True)
class _Call:
    name: str
    group: str
    seq: int


def find_hang(job: Job) -> Finding:
    return _Stall(job).finding()


class _Stall:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._ranks = {rank.number: rank for rank in job.ranks}
        self._running = [rank for rank in job.ranks if not rank.finished] or job.ranks
        self._entered = {rank.number: _entered(rank) for rank in job.ranks}
        self._calls = {rank.number: call for rank in job.ranks if (call := _open_call(rank))}
        self._missing = {
            call: [m for m in self._members(call.group) if self._count(m, call.group) < call.seq]
            for call in set(self._calls.values())
        }

    def _members(self, group: str) -> Sequence[int]:
        return self._job.members.get(group, range(self._job.world_size))

    def _count(self, number: int, group: str) -> int:
        """Return the number of the last collective that a rank entered in a group."""
        return self._entered.get(number, {}).get(group, NONE)

    def finding(self) -> Finding:
        rules = (
            self._never_started,
            self._stopped,
            self._awaited,
            self._mismatched,
            self._silent,
            self._behind,
            self._odd_one_out,
        )
        suspicion = next(filter(None, (rule() for rule in rules)), None) or self._everyone()
        numbers = suspicion.ranks
        rank = next((self._ranks[number] for number in numbers if number in self._ranks), None)
        frames = (_stacks.seen_at(rank) or _stacks.raised_at(rank)) if rank else []
        inner = _stuck_in(rank) if rank else None
        source = _stacks.users_line(frames) or (inner.fields.get("source") if inner else None)
        verb = "is" if len(numbers) == 1 else "are"
        where = f" at {source}" if source else ""
        workers = _workers(rank) if rank else {}
        if busy := [stack for stack in workers if _stacks.in_users_code(stack)]:
            where += f", with a worker at {_stacks.users_line(list(busy[0]))}"
        return Finding(
            kind="hang",
            ranks=numbers,
            cause=inner.fields["phase"] if inner else _stacks.phase_of(frames),
            summary=sentence(f"{name_ranks(numbers)} {verb} {suspicion.state}{where}"),
            evidence=" ".join(map(sentence, self._evidence(numbers[0]))),
            advice=suspicion.advice,
            span=inner.name if inner else None,
            source=source,
            host=self._job.common_host(numbers),
            stack=frames + _listed(workers),
        )

    def _never_started(self) -> _Suspicion | None:
        ranks = self._job.never_started
        advice = "Check that its host is up, that it was started, and that it can reach rank 0."
        return _Suspicion(ranks, "missing, and never joined the job", advice) if ranks else None

    def _stopped(self) -> _Suspicion | None:
        stopped = [
            rank.number
            for rank in self._job.ranks
            if any(note.fields.get("state") == "stopped" for note in _stacks.threads(rank, "rank"))
        ]
        advice = "Find what sent it SIGSTOP or attached a debugger; `kill -CONT` resumes it."
        return _Suspicion(stopped, "stopped by a signal", advice) if stopped else None

    def _awaited(self) -> _Suspicion | None:
        awaited = {member for missing in self._missing.values() for member in missing}
        waiting = {number for number, call in self._calls.items() if self._missing[call]}
        roots = sorted(awaited - waiting)
        if not roots:
            return None
        # Members of a collective that cannot finish are not each at fault for a later one.
        outside = [number for number in roots if number not in self._calls]
        if not outside and (mismatch := self._mismatched(roots)):
            return mismatch
        roots = outside or roots
        # A rank whose journal never reached us may be waiting like the others.
        if not (recorded := [number for number in roots if number in self._ranks]):
            return _Suspicion(roots, "silent", _CHECK_THE_HOST)
        return self._holding_up(self._not_ahead(recorded))

    def _not_ahead(self, numbers: list[int]) -> list[int]:
        """Leave out each rank that has entered a collective which another of them has not."""
        chosen = set(numbers)
        groups = {group for number in numbers for group in self._entered[number]}
        ahead = set()
        for group in groups:
            counts = {n: self._count(n, group) for n in self._members(group) if n in chosen}
            least = min(counts.values(), default=NONE)
            ahead |= {number for number, count in counts.items() if count > least}
        return sorted(chosen - ahead) or numbers

    def _holding_up(self, numbers: list[int]) -> _Suspicion:
        if all(self._ranks[number].finished for number in numbers):
            return _Suspicion(numbers, "finished, while the others still wait", EVEN_OUT_THE_STEPS)
        return _Suspicion(numbers, "stuck")

    def _mismatched(self, among: list[int] | None = None) -> _Suspicion | None:
        """Find ranks that entered different collectives, at one number or in a cycle of waits."""
        calls = {number: self._calls[number] for number in among or self._calls}
        names = defaultdict(set)
        for call in calls.values():
            names[call.group, call.seq].add(call.name)
        disputed = {n: call for n, call in calls.items() if len(names[call.group, call.seq]) > 1}
        deadlocked = {n: call for n, call in calls.items() if self._missing[call]}
        involved = disputed or deadlocked
        if len(set(involved.values())) < 2:
            return None
        # The minority is wrong. In a tie, so is the side whose call the job seldom makes.
        callers = Counter(involved.values())
        usual = {call: self._times_called(call.name) for call in callers}
        odd = _least({n: (callers[call], usual[call]) for n, call in involved.items()})
        advice = "Make all ranks call the same collectives in the same order: look for a branch "
        advice += "that depends on the rank or on its data."
        return _Suspicion(odd, f"out of step, in {involved[odd[0]].name}", advice)

    def _times_called(self, name: str) -> int:
        index = self._job.names.index(name)
        return int(np.sum(self._job.ranks[0].collectives.name == index))

    def _silent(self) -> _Suspicion | None:
        beats = {
            rank.number: beat.time
            for rank in self._job.ranks
            if rank.exit_status is None and (beat := rank.last("heartbeat"))
        }
        latest = max(beats.values(), default=0)
        silent = [number for number, time in beats.items() if time < latest - SILENCE_MS]
        return _Suspicion(silent, "silent", _CHECK_THE_HOST) if silent else None

    def _behind(self) -> _Suspicion | None:
        outside = [number for number in self._ranks if number not in self._calls]
        behind = self._not_ahead(outside)
        return self._holding_up(behind) if len(behind) < len(outside) else None

    def _odd_one_out(self) -> _Suspicion | None:
        """Where no counter tells, the victims are waiting, or look alike, or have come further."""
        ranks = self._running
        working = [rank.number for rank in ranks if not _in_collective(rank)]
        if 0 < len(working) < len(ranks):
            return _Suspicion(working, "stuck")
        places = {
            rank.number: (*_stacks.seen_at(rank), *(note.name for note in rank.unfinished))
            for rank in ranks
        }
        alike = Counter(places.values())
        if len(alike) == 1 or not working:
            return None
        rare = _least({number: (alike[place],) for number, place in places.items()})
        if len({places[number] for number in rare}) > 1:
            rare = _least({number: _progress(self._ranks[number]) for number in rare})
        return _Suspicion(rare, "stuck")

    def _everyone(self) -> _Suspicion:
        ranks = [rank.number for rank in self._running]
        if len(ranks) > 1 and len(self._calls) == len(ranks):
            advice = "Every rank arrived, so check the links between the hosts, and that all "
            advice += "ranks pass tensors of the same size."
            return _Suspicion(ranks, "stuck in a collective", advice)
        return _Suspicion(ranks, "stuck")

    def _evidence(self, suspect: int) -> list[str]:
        ranks = self._job.ranks
        idle = [note.fields.get("idle_ns", 0) for rank in ranks for note in rank.noted("stall")]
        steps = counted(min(rank.steps_done for rank in ranks), "step")
        lines = [
            f"after {steps} the job made no progress for {duration(max(idle) / 1e6)}"
            if idle
            else f"after {steps} a wait timed out"
        ]
        callers = defaultdict(list)
        for number, call in self._calls.items():
            callers[call].append(number)
        for call, numbers in sorted(callers.items(), key=lambda item: -len(item[1]))[:3]:
            missing = self._missing[call]
            lines.append(
                f"{name_ranks(numbers)} entered {call.name} (no. {call.seq} in group {call.group})"
                + (f", and {name_ranks(missing)} did not" if missing else "")
            )
        return lines if callers else [*lines, *self._lags(suspect)[:1]]

    def _lags(self, number: int) -> list[str]:
        return [
            f"in group {group}, rank {number} got to collective no. {own}, and others to no. {most}"
            for group, own in self._entered.get(number, {}).items()
            if own < (most := max(self._count(other, group) for other in self._ranks))
        ]


def _stuck_in(rank: Rank) -> Note | None:
    """Return the innermost open span, unless the rank froze while it was still moving on."""
    beat = rank.last("heartbeat")
    stood_still = beat is not None and beat.fields.get("idle_ns", 0) / 1e6 > _HEARTBEAT_MS
    return rank.unfinished[-1] if stood_still and rank.unfinished else None


def _in_collective(rank: Rank) -> bool:
    return any(span.fields["phase"] == "collective" for span in rank.unfinished)


def _call_of(note: Note) -> _Call:
    return _Call(note.name, str(note.fields.get("group")), note.fields.get("seq", 0))


def _open_call(rank: Rank) -> _Call | None:
    """Return the collective that the rank waits in, or waited in until it gave up."""
    numbered = (note for note in reversed(rank.unfinished) if "seq" in note.fields)
    note = next(numbered, rank.interrupted)
    return _call_of(note) if note else None


def _entered(rank: Rank) -> dict[str, int]:
    """Return by group the number of the last collective that the rank entered."""
    notes = [*rank.noted("entered"), *(note for note in rank.unfinished if "seq" in note.fields)]
    calls = sorted(map(_call_of, notes), key=lambda call: call.seq)
    return {call.group: call.seq for call in calls}


def _progress(rank: Rank) -> tuple[int, float]:
    """Return the steps that the rank has finished, and the time of its last progress."""
    beat = rank.last("heartbeat")
    last = beat.time - beat.fields.get("idle_ns", 0) / 1e6 if beat else -np.inf
    return rank.steps_done, last


def _least(keys: Mapping[int, tuple[float, ...]]) -> list[int]:
    least = min(keys.values())
    return [number for number, key in keys.items() if key == least]


def _workers(rank: Rank) -> dict[tuple[str, ...], list[str]]:
    """Return the stacks of the rank's child processes, each with the processes that have it."""
    pids = defaultdict(list)
    for thread in _stacks.threads(rank, "worker"):
        pids[tuple(_stacks.frames_of(thread))].append(str(thread.fields.get("pid")))
    return pids


def _listed(workers: Mapping[tuple[str, ...], list[str]]) -> list[str]:
    """Put each stack under a heading. Idle workers come first, as a terminal shows the end."""
    return [
        line
        for frames in sorted(workers, key=_stacks.in_users_code)
        for line in (f"worker process {', '.join(workers[frames])}:", *(f"  {f}" for f in frames))
    ]
