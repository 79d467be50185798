"""The verdict on a job that was sampled from outside, with all that samples cannot show."""

from collections.abc import Iterator
from dataclasses import replace

from paceline._common import redact
from paceline.analysis import (
    Analysis,
    Cause,
    Excess,
    Hang,
    Kind,
    SampledJob,
    Sighting,
    Status,
    judge_samples,
)
from paceline.report._report import Report
from paceline.report._verdict import Finding, Verdict
from paceline.report._wording import verdict_of
from paceline.report._words import name_ranks, sentence

_RECORD_IT = "start the job with `paceline run` or `record` to know"
_ADVICE = {
    Cause.INPUT: "Add loader workers, so that batches load during the step. If only some ranks "
    "are slow, compare their shards and storage with the others'.",
    Cause.CHECKPOINT: "Save less often, or in the background "
    "(torch.distributed.checkpoint.async_save).",
}
_COMPARE = "Look at what that line does there. If all ranks do the same, check cores and devices."


def of_samples(sampled: SampledJob) -> Report:
    seen = judge_samples(sampled)
    found, during = seen.found, f"the sampled {sampled.seconds} s"
    verdict = Verdict(status=Status.UNKNOWN, reason="", world_size=sampled.world_size, steps=0)
    if isinstance(found, Hang):
        verdict = verdict_of(Analysis(seen.job, Status.HUNG, ending=found))
        (finding,) = verdict.findings
        evidence = _joined(*_hang_evidence(seen, found, during), finding.evidence.rstrip("."))
        advice = finding.advice if found.ranks else _look_further(sampled, finding.advice)
        verdict = replace(verdict, findings=[replace(finding, evidence=evidence, advice=advice)])
    elif found and not (found.hidden_by_device or found.hidden_by_others):
        finding = _slow_finding(found, during)
        verdict = replace(verdict, status=Status.SLOW, reason=finding.summary, findings=[finding])
    else:
        verdict = replace(verdict, reason=_joined(_why_unknown(sampled, seen, during)))
    verdict = replace(verdict, warnings=list(map(_joined, _warnings(sampled, seen))))
    return Report(verdict, Analysis(seen.job, verdict.status))


def _joined(*texts: str) -> str:
    return " ".join(sentence(redact(text)) for text in texts if text)


def _hang_evidence(seen: Sighting, hang: Hang, during: str) -> Iterator[str]:
    if waiting := set(seen.waiting).difference(hang.ranks):
        yield f"{name_ranks(waiting)} waited at one place for all of {during}"
    if still := set(seen.still) - waiting:
        yield f"{name_ranks(still)} did not move in {during}"
    if moving := seen.wait_shares.keys() - set(seen.still):
        yield f"{name_ranks(moving)} kept running, in a loop or a long task, but in no collective"


def _look_further(sampled: SampledJob, advice: str) -> str:
    if not sampled.all_here:
        return "Run `paceline attach` on the job's other hosts: the rank at fault may be there."
    if any(rank.queues for rank in sampled.ranks):
        return "Compare the ranks' lines, and look for Xid errors in the kernel log (dmesg)."
    return advice


def _slow_finding(found: Excess, during: str) -> Finding:
    if found.kind == Kind.BOTTLENECK:
        headline = f"{'every rank' if found.ranks[1:] else 'the job'} loses time waiting for input"
    else:
        verb = "hold" if found.ranks[1:] else "holds"
        headline = f"{name_ranks(found.ranks)} {verb} the others up"
    summary = f"{headline} at {found.source}; a fix would save about {found.cost:.0%} of the time"
    return Finding(
        kind=found.kind,
        ranks=found.ranks,
        cause=found.cause,
        cost=round(found.cost, 3),
        summary=_joined(summary),
        evidence=_joined(_comparison(found, during)),
        advice=_ADVICE.get(found.cause or Cause.COMPUTE, _COMPARE),
        source=found.source and redact(found.source),
        stack=[redact(str(frame)) for frame in found.frames],
        measurements={
            "line_share": round(found.share, 3),
            "peers_share": round(found.peers_share, 3),
        },
    )


def _comparison(found: Excess, during: str) -> str:
    text = f"{name_ranks(found.ranks)} spent {found.share:.0%} of {during} at {found.source}"
    return (
        text if found.kind == Kind.BOTTLENECK else f"{text}, and the others {found.peers_share:.0%}"
    )


def _why_unknown(sampled: SampledJob, seen: Sighting, during: str) -> str:
    if isinstance(found := seen.found, Excess):
        but = "work that was queued on a GPU, or by JAX, may have run meanwhile"
        if not found.hidden_by_device:
            but = "it waited too, perhaps for a rank on another host"
        return f"{_comparison(found, during)}, but {but}; {_RECORD_IT}"
    if not sampled.trains:
        where = f"; it was most often at {seen.source} in {during}" if seen.source else ""
        return f"this may be no training job, as it has no launcher, PyTorch or JAX{where}"
    if len(seen.still) == len(sampled.ranks):
        what = "a device" if any(rank.queues for rank in sampled.ranks) else "native code"
        return (
            f"no rank moved in {during}, but from outside {what} that works looks like one that "
            f"hangs; attach for longer than a step, or {_RECORD_IT}"
        )
    shares = [f"{pick(seen.wait_shares.values()):.0%}" for pick in (min, max)]
    waits = " to ".join(dict.fromkeys(shares))
    return (
        f"no rank stands out in {during}: each spent {waits} of it where it may wait for others. "
        f"Samples cannot show that a job is healthy; {_RECORD_IT}"
    )


def _warnings(sampled: SampledJob, seen: Sighting) -> Iterator[str]:
    if sampled.world_size == 1:
        yield "no other rank was found; if this process only starts the job, give the PID of a rank"
    if sampled.local_numbers:
        yield "the job may span several hosts, and these ranks are numbered within this one"
    elif seen.job.absent:
        where = "no longer run" if sampled.all_here else "were not found on this host"
        yield f"of {sampled.world_size:,} ranks, these {where}: {name_ranks(seen.job.absent)}"
    if any(rank.queues for rank in sampled.ranks):
        yield "how far a GPU has got cannot be seen from outside, so no GPU is judged"
    if isinstance(seen.found, Hang):
        yield "a long checkpoint, evaluation or compilation looks like a hang; attach again to tell"
    pids = ", ".join(f"{rank.number}: {rank.pid}" for rank in sampled.ranks)
    yield f"steps are not seen from outside. The PIDs by rank are {pids}"
