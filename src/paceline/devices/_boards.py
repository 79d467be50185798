"""NVIDIA's physical GPUs, and what can be known of them without their driver."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from paceline.devices._accelerator import Accelerator
from paceline.devices._sysfs import pci_devices, read

UNKNOWN_GPU = Accelerator("GPU", "NVIDIA GPU")

_PCI_VENDOR = "0x10de"
_PCI_DISPLAY_CLASS = "0x03"  # The vendor's switches and sound devices have other classes.


class Slice(NamedTuple):
    """A MIG device."""

    device: Accelerator
    path: str
    """Its other name: MIG-<the GPU's UUID>/<GPU instance>/<compute instance>."""

    @property
    def gpu_instance(self) -> str:
        return self.path.rpartition("/")[0]


class Board(NamedTuple):
    """A physical GPU."""

    device: Accelerator
    is_split: bool = False
    slices: Sequence[Slice] = ()
    driver: int = 0
    """Of a split one, the driver's major version if it is known."""


def gpus_on_bus(root: Path) -> list[Accelerator]:
    return [
        UNKNOWN_GPU._replace(bus_id=folder.name)
        for folder in pci_devices(root, _PCI_VENDOR)
        if read(folder / "class").startswith(_PCI_DISPLAY_CLASS)
    ]
