"""Works out which of NVML's GPUs and MIG slices CUDA would show, and in what order."""

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path

from paceline.devices._accelerator import Accelerator
from paceline.devices._boards import Board, Slice, gpus_on_bus
from paceline.devices._visibility import select

_LIBRARY = "libnvidia-ml.so.1"
_VARIABLE = "CUDA_VISIBLE_DEVICES"
_SEVERAL_SLICES_FROM = 570  # The driver that first shows a process more than one.
_SHARED = "CUDA shows a process one compute instance of each GPU instance"
_GUESSED = "CUDA may number unlike GPUs otherwise unless CUDA_DEVICE_ORDER=PCI_BUS_ID"


def nvidia_gpus(root: Path, environ: Mapping[str, str]) -> list[Accelerator]:
    """Return the devices in CUDA's order."""
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        absent = f"the NVIDIA driver's {_LIBRARY} is not installed"
        return [gpu.hide(absent) for gpu in gpus_on_bus(root)]
    # Only now: importing the bindings would be a quarter of a listing's time.
    from paceline.devices._nvml import boards

    return _as_cuda_shows(boards(root), environ)


def _as_cuda_shows(boards: Sequence[Board], environ: Mapping[str, str]) -> list[Accelerator]:
    """`boards` are in NVML's order, which is that of the bus."""
    value = environ.get(_VARIABLE, "")
    names: dict[Accelerator, list[str]] = {}
    others: list[Accelerator] = []
    several = any(board.driver >= _SEVERAL_SLICES_FROM for board in boards)
    for board in _in_cuda_order(boards, environ):
        if value.startswith("MIG-") and board.slices:
            names |= {part.device: [part.device.uuid, part.path] for part in board.slices}
        elif board.slices and several:
            firsts = _first_of_each_instance(board.slices)
            names |= {first: [] for first in firsts} | {firsts[0]: [board.device.uuid]}
            others += [p.device.hide(_SHARED) for p in board.slices if p.device not in firsts]
        elif board.slices:
            # The index or UUID of a split GPU stands for its first slice.
            first, *rest = (part.device for part in board.slices)
            names[first] = [board.device.uuid]
            others += [part.hide(f"only its own UUID in {_VARIABLE} selects it") for part in rest]
        elif board.is_split:
            others.append(board.device.hide("it is in MIG mode with no slice for this process"))
        else:
            names[board.device] = [board.device.uuid]
    devices = select(list(names), _VARIABLE, environ, names.__getitem__) + others

    slices = {part.device: part for board in boards for part in board.slices}
    shown = [slices[device] for device in devices if device in slices]
    if several:
        firsts = _first_of_each_instance(shown)
        devices = [d.hide(_SHARED) if d in slices and d not in firsts else d for d in devices]
    elif shown:
        alone = "this driver's CUDA shows a process one MIG slice, and nothing beside it"
        return [device if device == shown[0].device else device.hide(alone) for device in devices]
    if _order_is_guessed(boards, environ) and not value.startswith("GPU-"):
        return [device._replace(note=device.note or _GUESSED) for device in devices]
    return devices


def _first_of_each_instance(slices: Sequence[Slice]) -> list[Accelerator]:
    firsts: dict[str, Accelerator] = {}
    for part in slices:
        firsts.setdefault(part.gpu_instance, part.device)
    return list(firsts.values())


def _in_cuda_order(boards: Sequence[Board], environ: Mapping[str, str]) -> Sequence[Board]:
    if not _order_is_guessed(boards, environ):
        return boards
    # CUDA puts first what it takes to be fastest, by a rule that it does not publish.
    return sorted(boards, key=lambda b: (b.device.capability, b.device.memory), reverse=True)


def _order_is_guessed(boards: Sequence[Board], environ: Mapping[str, str]) -> bool:
    models = {board.device.model for board in boards if board.device.capability}
    return len(models) > 1 and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
