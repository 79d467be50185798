"""Writes verdict.json and report.html."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

from paceline import profile
from paceline.diagnosis._judgement import Judgement, judge
from paceline.diagnosis._reading import job_of
from paceline.diagnosis._report import render
from paceline.diagnosis._verdict import Verdict
from paceline.errors import PacelineError

REPORT = "report.html"


def conclude(loaded: profile.Profile, *folders: Path, run: Path | None = None) -> Verdict:
    """Diagnose a profile, and write its verdict and report into each of `folders`."""
    judgement = judge_run(loaded, run)
    if folders:
        write(judgement, *folders)
    return judgement.verdict


def judge_run(loaded: profile.Profile, run: Path | None) -> Judgement:
    """If the profile is the last attempt in the directory `run`, judge the earlier ones too."""
    judgement = judge(job_of(loaded))
    earlier = [_verdict_of(number, path) for number, path in _attempts(run)[:-1]] if run else []
    return replace(judgement, verdict=replace(judgement.verdict, earlier_attempts=earlier))


def _attempts(run: Path) -> list[tuple[int, Path]]:
    named = ((re.fullmatch(r"attempt(\d+)", path.name), path) for path in run.glob("journals/*"))
    return sorted((int(found[1]), path) for found, path in named if found)


def _verdict_of(attempt: int, journals: Path) -> Verdict:
    try:
        return judge(job_of(profile.load(journals))).verdict
    except (PacelineError, OSError) as error:
        reason = f"Its journals cannot be read: {error}"
        return Verdict(status="unknown", reason=reason, world_size=0, steps=0, attempt=attempt)


def write(judgement: Judgement, *folders: Path) -> None:
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        _replace(folder / "verdict.json", json.dumps(judgement.verdict.to_dict(), indent=2) + "\n")
    page = render(judgement)
    for folder in folders:
        _replace(folder / REPORT, page)


def _replace(path: Path, text: str) -> None:
    """Write so that a reader sees the old file or the new one, whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
