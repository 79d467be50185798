"""Keeps the release check's probe of the core in working order, without an emulator."""

import json
import os
import subprocess
import sys

from paceline import profile
from support import ROOT


def test_the_portable_core_gives_what_the_accelerated_one_does(tmp_path):
    profile.load(ROOT / "tests/fixtures/journal/v1").save(space := tmp_path / "a.xplane.pb")
    command = [sys.executable, ROOT / "tools/probe_core.py", space]
    usual, portable = (
        json.loads(subprocess.check_output(command, env={**os.environ, "PACELINE_PORTABLE": flag}))
        for flag in "01"
    )
    assert portable == {"hardware_crc": False, "digests": usual["digests"]}
