"""Turns a priced fault into a finding: where it lies, and the numbers behind it."""

from dataclasses import dataclass, replace

import numpy as np

from paceline.analysis import machines, thresholds
from paceline.analysis.detect._batches import compare_batches
from paceline.analysis.detect._fault import Fault, some_of
from paceline.analysis.detect._imbalance import expert_loads
from paceline.analysis.detect._lines import find_line
from paceline.analysis.detect._script import sees_model
from paceline.analysis.detect._stacks import SCRIPT, Steps
from paceline.analysis.detect._transfers import Transfers
from paceline.analysis.findings import (
    Cause,
    IdleGpu,
    Kind,
    Line,
    Pattern,
    SlowMeasurements,
    Slowness,
)
from paceline.analysis.frames import runs_model
from paceline.analysis.graph import Matched, Replay, StepMatrix, may_differ_in_work
from paceline.analysis.model import NONE, Bools, Floats, Ints, RecordedJob
from paceline.journal import WAIT_FOR
from paceline.profile import COLLECTIVE, COMPUTE, PHASES

_SAMPLED_RANKS = 16


@dataclass(frozen=True)
class Measurer:
    _job: RecordedJob
    _matrix: StepMatrix
    _matched: Matched | None
    _stages: Ints
    _transfers: Transfers
    _replay: Replay

    def finding(self, fault: Fault, cost: float, cost_alone: float) -> Slowness:
        ranks = [self._job.ranks[row].number for row in fault.rows]
        span, is_extra = self._span(fault)
        details = {Kind.STRAGGLER: self._of_straggler, Kind.IMBALANCE: self._of_imbalance}.get(
            fault.kind, self._of_transfers if fault.phase == COLLECTIVE else self._of_bottleneck
        )
        anomalies = machines.peculiar_to(self._job, ranks) if fault.kind != Kind.BOTTLENECK else []
        computes = fault.kind == Kind.STRAGGLER and fault.phase == COMPUTE
        is_extra &= computes
        host_is_slow = is_extra or any(isinstance(each, IdleGpu) for each in anomalies)
        line = fault.line or self._line(fault, span, host_is_slow)
        # Without a stack, nothing shows that a span of the user's own lies outside the model.
        outside = not runs_model(line.frames) if line else span is None
        script = fault.line or (is_extra and outside and sees_model(self._job))
        grew = fault.kind == Kind.SLOWDOWN and fault.phase == COMPUTE
        batches = compare_batches(self._job, *self._sides(fault)) if computes or grew else None
        measured = replace(
            details(fault, self._measurements(fault, cost_alone)),
            line_ms=line.ms if line else None,
            worker=line.worker if line else None,
            batch_ratio=batches.ratio if batches else None,
        )
        return Slowness(
            kind=fault.kind,
            ranks=ranks,
            cause=Cause.SCRIPT if script else Cause(PHASES[fault.phase]),
            pattern=fault.pattern,
            cost=round(cost, 3),
            span=span,
            source=line.frame.place if line else self._job.sources.get(span or ""),
            host=self._job.common_host(ranks),
            measurements=measured,
            anomalies=anomalies,
            extra_work=is_extra and (outside or span is not None),
            line=line,
            batches=batches,
        )

    def has_own_line(self, fault: Fault) -> bool:
        """Whether the time goes to a line that the other ranks and steps hardly run."""
        span, is_extra = self._span(fault)
        line = fault.line or self._line(fault, span, is_extra)
        return line is not None and line.is_new

    def _line(self, fault: Fault, span: str | None, host_is_slow: bool) -> Line | None:
        if fault.kind == Kind.IMBALANCE or fault.phase == COLLECTIVE:
            return None
        phase = fault.phase
        if phase == COMPUTE and host_is_slow and span is None:
            phase = SCRIPT
        elif phase == COMPUTE and not host_is_slow and self._job.ranks[0].idle_by_step:
            return None  # The host's stacks show only where it waits for its slow GPU.
        return find_line(self._job, *self._sides(fault), phase)

    def _sides(self, fault: Fault) -> tuple[Steps, Steps]:
        """Return the slow steps, and those to compare them with."""
        usual = self._usual_cells(fault)
        if fault.kind == Kind.BOTTLENECK:
            usual = usual & (fault.pattern != Pattern.STEADY)
        return self._steps(fault.affected), self._steps(usual)

    def _steps(self, cells: Bools) -> Steps:
        rows = some_of(np.flatnonzero(cells.any(axis=1)), _SAMPLED_RANKS)
        return {self._job.ranks[row].number: self._matrix.numbers[cells[row]] for row in rows}

    def bubble(self, cost: float, left: float) -> Slowness:
        measured = replace(self._lost(cost), cost_with_twice_the_microbatches=min(left, cost))
        return self._of_all_ranks(Kind.BUBBLE, Cause.COLLECTIVE, Pattern.STEADY, measured)

    def uneven_work(self, cost: float, variation: float) -> Slowness:
        times = self._matrix.spent[COMPUTE]
        slow = times > np.median(times)
        batches = compare_batches(self._job, self._steps(slow), self._steps(~slow))
        measured = replace(
            self._lost(cost), variation=variation, batch_ratio=batches.ratio if batches else None
        )
        found = self._of_all_ranks(Kind.STRAGGLER, Cause.COMPUTE, Pattern.ROTATING, measured)
        return replace(found, batches=batches)

    def _lost(self, cost: float) -> SlowMeasurements:
        steps = len(self._matrix.numbers)
        return SlowMeasurements(
            slow_steps=steps,
            judged_steps=steps,
            phase_ms=cost * float(self._matrix.step_times.mean()),
            step_ms=self._matrix.typical_step,
            cost_alone=round(cost, 3),
        )

    def _of_all_ranks(
        self, kind: Kind, cause: Cause, pattern: Pattern, measured: SlowMeasurements
    ) -> Slowness:
        return Slowness(
            kind=kind,
            ranks=[rank.number for rank in self._job.ranks],
            cause=cause,
            pattern=pattern,
            cost=measured.cost_alone,
            measurements=measured,
            anomalies=[],
        )

    def _measurements(self, fault: Fault, cost_alone: float) -> SlowMeasurements:
        slow = fault.slow_steps
        onset = int(np.argmax(slow))
        began_late = onset > thresholds.MAX_WARM_UP_SHARE * len(slow)
        steady = fault.pattern == Pattern.STEADY
        stages = np.unique(self._stages[fault.rows])
        return SlowMeasurements(
            slow_steps=int(slow.sum()),
            judged_steps=len(slow),
            since_step=int(self._matrix.numbers[onset]) if steady and began_late else None,
            phase_ms=float(np.median(self._matrix.spent[fault.phase][fault.affected])),
            step_ms=float(np.median(self._matrix.step_times[slow])),
            stage=int(stages[0]) if len(stages) == 1 and self._stages.any() else None,
            cpu_wait_ms=self._cpu_wait(fault),
            cost_alone=max(cost_alone, 0),
            period_steps=None if steady else _period(self._matrix.numbers[slow]),
        )

    def _of_bottleneck(self, fault: Fault, measured: SlowMeasurements) -> SlowMeasurements:
        # The fastest rank's time, as a straggler may add more.
        spent = fault.excess if fault.line else self._matrix.spent[fault.phase]
        fastest = spent[fault.rows].min(axis=0)
        peers = len(fault.rows) - 1 if len(fault.rows) < len(self._stages) else None
        return replace(measured, phase_ms=float(np.median(fastest[fault.slow_steps])), peers=peers)

    def _of_transfers(self, fault: Fault, measured: SlowMeasurements) -> SlowMeasurements:
        if fault.compared:
            return replace(measured, phase_ms=fault.compared[0], peers_ms=fault.compared[1])
        took = float(np.median(self._transfers.by_step[fault.slow_steps]))
        sent = self._transfers.bytes_by_step()
        if sent is None or not np.any(known := fault.slow_steps & ~np.isnan(sent)):
            return replace(measured, phase_ms=took)
        size = float(np.median(sent[known]))
        return replace(measured, phase_ms=took, bytes_per_step=size, gb_per_s=size / took / 1e6)

    def _of_imbalance(self, fault: Fault, measured: SlowMeasurements) -> SlowMeasurements:
        others = self._matrix.spent[COMPUTE][self._usual_cells(fault)]
        measured = replace(measured, peers_ms=float(np.median(others)))
        if fault.by_load and (loads := expert_loads(self._matched, self._stages)) is not None:
            return replace(measured, load=float(np.median(loads[fault.affected])))
        # A stage on one device or one host may be slow for want of speed, not for its work.
        stage = np.flatnonzero(self._stages == self._stages[fault.rows[0]]).tolist()
        return replace(measured, peers=0 if self._job.common_host(stage) else len(stage) - 1)

    def _of_straggler(self, fault: Fault, measured: SlowMeasurements) -> SlowMeasurements:
        usual = self._matrix.spent[fault.phase][self._usual_cells(fault)]
        peers = self._peers(fault).sum(axis=0)[fault.slow_steps]
        measured = replace(measured, peers_ms=float(np.median(usual)), peers=int(np.median(peers)))
        always = fault.phase == COMPUTE and fault.slow_steps.all()
        if always and may_differ_in_work(self._job, self._stages):
            measured = replace(measured, peers=0)
        matched, path = self._matched, self._replay.critical_path
        if matched is None or path is None:
            return measured
        last = matched.last_arrival
        theirs = np.unique(matched.operation[fault.affected[matched.rank, matched.step]])
        last = last[theirs[theirs != NONE]]
        work = path.work * fault.slow_steps[path.step]
        if not len(last) or not work.any():
            return measured
        return replace(
            measured,
            arrived_last=int(fault.affected[matched.rank[last], matched.step[last]].sum()),
            collectives=len(last),
            critical_path_share=float(
                work[fault.affected[path.rank, path.step]].sum() / work.sum()
            ),
        )

    def _peers(self, fault: Fault) -> Bools:
        """By [rank, step]: where a rank of a slow one's stage was not slow."""
        return np.asarray(self._in_its_stages(fault) & ~fault.affected & fault.slow_steps)

    def _in_its_stages(self, fault: Fault) -> Bools:
        return np.isin(self._stages, self._stages[fault.rows])[:, None]

    def _usual_cells(self, fault: Fault) -> Bools:
        """Return what to compare with: its peers, or else its own other steps, or else the rest."""
        own_past = self._in_its_stages(fault) & ~fault.affected
        choices = [self._peers(fault), own_past] if fault.kind == Kind.STRAGGLER else []
        return next((cells for cells in choices if cells.any()), ~fault.affected)

    def _cpu_wait(self, fault: Fault) -> float | None:
        """Return the median wait for a core in the affected steps, if that is the main cause."""
        if self._matrix.cpu_wait is None:
            return None
        waited = float(np.median(self._matrix.cpu_wait[fault.affected]))
        usual = 0.0
        if fault.kind != Kind.BOTTLENECK:  # What the others wait too explains no difference.
            usual = float(np.median(self._matrix.cpu_wait[self._usual_cells(fault)]))
        lost = np.median(fault.excess[fault.affected])
        return waited if waited - usual > thresholds.CPU_WAIT_EXPLAINS * lost else None

    def _span(self, fault: Fault) -> tuple[str | None, bool]:
        """Return the span whose own time grows most, and whether that is work which others lack."""
        if fault.line:
            return None, False
        took = self._time_by_name(fault.phase, fault.affected)
        usual = np.zeros_like(took)
        if fault.kind != Kind.BOTTLENECK:
            usual = self._time_by_name(fault.phase, self._usual_cells(fault))
        most = int(np.argmax(took - usual))
        if took[most] <= usual[most]:  # As when the affected steps have only totals.
            return None, False
        if most == 0:
            sees_waits = self._matched is not None or WAIT_FOR in self._job.names
            return None, sees_waits and sees_model(self._job)
        return self._job.names[most - 1], bool(usual.any() and not usual[most])

    def _time_by_name(self, phase: int, cells: Bools) -> Floats:
        """Return the mean own time of each name in these cells. First comes the time in no span."""
        total = np.zeros(len(self._job.names) + 1)
        count = 0
        for row in some_of(np.flatnonzero(cells.any(axis=1)), _SAMPLED_RANKS):
            segments = self._job.ranks[row].spans.segments()
            start, end = self._matrix.start[row], self._matrix.end[row]
            left = segments.edges[:-1]
            step = np.searchsorted(start, left, side="right") - 1
            inside = (step >= 0) & (left < end[step]) & cells[row, step]
            named = inside & (segments.phase == phase) & (segments.name != NONE)
            lengths = np.diff(segments.edges)[named]
            total[1:] += np.bincount(segments.name[named], lengths, minlength=len(total) - 1)
            steps = np.unique(step[inside])
            total[0] += self._matrix.spent[phase, row, steps].sum() - lengths.sum()
            count += len(steps)
        return total / max(count, 1)


def _period(steps: Ints) -> int | None:
    """Return n, if these are every nth step."""
    gaps = np.diff(steps)
    if len(gaps) < thresholds.MIN_RECURRENCES - 1 or (usual := int(np.median(gaps))) < 2:
        return None
    return usual if np.mean(gaps == usual) >= thresholds.STEADY_SHARE else None
