"""The wait-for graph of a stalled job: ranks wait in operations, and operations wait for ranks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from paceline.analysis.findings import Call, PendingCall
from paceline.analysis.model import NONE, Position, RecordedJob

_Key = tuple[str, int]
_Node = int | _Key

# A member may leave these before the others have arrived.
_ONE_WAY = {"broadcast", "DDP broadcast", "reduce", "gather", "scatter", "send", "recv"}


class WaitGraph:
    """`dead` are the ranks that cannot act, whatever their last heartbeats showed.

    Attributes:
        waits: By rank, the operations that it waits for.
        pending: By group and number, each of those operations.
    """

    def __init__(self, job: RecordedJob, dead: Collection[int] = ()) -> None:
        self._job = job
        self._positions = {r.number: r.position for r in job.ranks if r.number not in dead}
        self._lowest: dict[str, int] = {}
        self.waits: dict[int, list[Call]] = {}
        self._guessed: set[int] = set()
        callers: dict[_Key, dict[int, Call]] = defaultdict(dict)
        for number, position in self._positions.items():
            if job.by_number[number].finished or job.misnumbered:
                continue
            if calls := list(position.waits) or self._unanswered(position):
                self.waits[number] = calls
                if not position.waits and not position.queues:
                    self._guessed.add(number)
            for call in calls:
                callers[_key(call)][number] = call
        self.pending = {key: self._pending(its) for key, its in callers.items()}
        self._edges: dict[_Node, list[_Node]] = {
            **{number: list(map(_key, calls)) for number, calls in self.waits.items()},
            **{key: [*each.missing, *each.queued] for key, each in self.pending.items()},
        }

    def idle_roots(self) -> list[int]:
        """Return the ranks that are waited for, and that wait for nothing.

        A rank that only issued an operation may be waiting for it. If that would close a cycle
        with a rank that is seen to wait, it is not.
        """
        awaited = {n for each in self.pending.values() for n in (*each.missing, *each.queued)}
        cycle = self.cycle()
        guessed = self._guessed.intersection(cycle)
        return sorted((awaited - self.waits.keys()) | (guessed if guessed != set(cycle) else set()))

    def ready(self) -> list[PendingCall]:
        """Return the operations that lack no member, unless their ranks also wait for others."""
        return [
            each
            for key, each in self.pending.items()
            if not any(self._edges[_key(c)] for n in each.entered for c in self.waits[n])
            and not self._edges[key]
        ]

    def left_behind(self) -> list[int]:
        """Return the few ranks that stand in a collective which their peers have finished."""
        return sorted(
            number
            for each in self.ready()
            if len(each.entered) <= len(each.finished) and each.call.name not in _ONE_WAY
            for number in each.entered
        )

    def cycle(self) -> list[int]:
        """Return the ranks that wait for each other, and for nobody else."""
        ends = {target for targets in self._edges.values() for target in targets}
        ends = {node for node in ends if not self._edges.get(node)}
        rest = self._edges.keys() - self._distances(ends).keys()
        waiters = Counter(target for node in rest for target in self._edges[node])
        bystanders = [node for node in rest if not waiters[node]]
        for node in bystanders:
            for target in self._edges[node]:
                waiters[target] -= 1
                if not waiters[target]:
                    bystanders.append(target)
        return sorted(node for node in rest.difference(bystanders) if isinstance(node, int))

    def nearest(self, ranks: Iterable[int]) -> list[PendingCall]:
        """Return all operations, those first that these ranks hold up most directly."""
        distances = self._distances(ranks)

        def order(key: _Key) -> tuple[int, int]:
            return distances.get(key, len(self._edges) + 1), -len(self.pending[key].entered)

        callers: dict[_Key, dict[Call, list[int]]] = defaultdict(lambda: defaultdict(list))
        for number, calls in sorted(self.waits.items()):
            for call in dict.fromkeys(calls):
                callers[_key(call)][call].append(number)
        return [
            replace(self.pending[key], call=call, entered=numbers)
            for key in sorted(self.pending, key=order)
            for call, numbers in callers[key].items()
        ]

    def _distances(self, ends: Iterable[_Node]) -> dict[_Node, int]:
        """Return each node that leads to one of `ends`, with the length of the way."""
        waiters = defaultdict(list)
        for node, targets in self._edges.items():
            for target in targets:
                waiters[target].append(node)
        found = dict.fromkeys(ends, 0)
        queue = list(found)
        for node in queue:
            for waiter in waiters[node]:
                if waiter not in found:
                    found[waiter] = found[node] + 1
                    queue.append(waiter)
        return found

    def _unanswered(self, position: Position) -> list[Call]:
        """Return the first operation that the rank issued and some member did not.

        NCCL only queues a call, so its caller blocks somewhere later, as in `loss.item()`.
        """
        if position.sees_starts:
            return []
        calls = [each.call for each in position.history]
        calls = [call for call in calls if call.seq <= position.entered.get(call.group, NONE)]
        calls += (Call("a collective", group, seq) for group, seq in position.entered.items())
        done = position.completed or {}
        for call in calls:
            if call.seq > max(self._lowest_entered(call.group), done.get(call.group, NONE)):
                return [call]
        return []

    def _lowest_entered(self, group: str) -> int:
        if group not in self._lowest:
            ranks = (self._job.by_number.get(number) for number in self._members(group))
            counts = (rank.position.entered.get(group, NONE) for rank in ranks if rank)
            self._lowest[group] = min(counts, default=NONE)
        return self._lowest[group]

    def _pending(self, callers: Mapping[int, Call]) -> PendingCall:
        call = next(iter(callers.values()))
        found = PendingCall(call, sorted(callers), [], [], [])
        for number in self._members(call.group):
            if number in callers:
                continue
            position = self._positions.get(number)
            if position is None or position.entered.get(call.group, NONE) < call.seq:
                found.missing.append(number)
            elif _is_queued(call, position):
                found.queued.append(number)
            else:
                found.finished.append(number)
        if found.missing or found.queued:  # Then the others can only have issued it.
            return replace(found, finished=[])
        return found

    def _members(self, group: str) -> Iterable[int]:
        return self._job.members.get(group, range(self._job.world_size))


def _is_queued(call: Call, position: Position) -> bool:
    if position.completed is None:
        return position.queues
    return position.queues and position.completed.get(call.group, call.seq) < call.seq


def _key(call: Call) -> _Key:
    return call.group, call.seq
