"""Gathers every vendor's devices, and numbers those that this process sees.

This package uses named tuples, as importing `dataclasses` would take a sixth of a first listing.
"""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from paceline.devices._amd import amd_gpus
from paceline.devices._cpu import cpu_model, usable_cpus, usable_memory
from paceline.devices._listing import Listing
from paceline.devices._nvidia import nvidia_gpus
from paceline.devices._sysfs import ROOT
from paceline.devices._tpu import tpu_chips


class Survey(NamedTuple):
    cpus: float
    available: list[Listing]
    hidden: list[Listing]
    gpu_uuids: list[str]
    """Of the available GPUs."""


def survey(root: Path = ROOT, environ: Mapping[str, str] = os.environ) -> Survey:
    cpus = usable_cpus(root)
    cpu = Listing(
        name="/device:CPU:0",
        type="CPU",
        memory_limit=usable_memory(root),
        physical_description=f"name: {cpu_model(root)}, cpus: {cpus:g}",
    )
    found = Survey(cpus, available=[cpu], hidden=[], gpu_uuids=[])
    counts: Counter[str] = Counter()
    gpus = nvidia_gpus(root, environ) + amd_gpus(root, environ)
    for device in gpus + tpu_chips(root, environ):
        if device.hidden:
            found.hidden.append(device.listing())
            continue
        found.available.append(device.listing(counts[device.type]))
        counts[device.type] += 1
        if device.uuid:
            found.gpu_uuids.append(device.uuid)
    return found
