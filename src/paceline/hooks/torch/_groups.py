"""Names process groups and numbers their collectives, alike on every member.

The numbers are our own. PyTorch's also count the calls of other threads, and on gloo sends and
receives, in which the members differ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from paceline._native import spans as native
from paceline.hooks.core import Watch
from paceline.hooks.torch._patches import TorchPatches
from paceline.journal import Group
from paceline.recorder import note

# A `DeviceMesh` describes each group that it makes with this and the name of the dimension.
_MESH_PREFIX = "mesh_"


class Reducing(IntEnum):
    """Whether DDP is averaging gradients in a group."""

    NO = 0
    BUCKETS = 1
    COMM_HOOK = 2
    """A hook may start collectives from whichever thread finishes the one before. Their order
    differs between ranks, so those that do not block get no number."""


@dataclass(eq=False, slots=True)
class Channel:
    """The collectives of one group, or the messages from one of its members to another."""

    name: str
    ranks: Sequence[int]
    note: Group
    counter: native.Counter = field(init=False)
    reducing: Reducing = Reducing.NO
    last_bucket: int | None = None
    """The number of the last bucket of the reduction in progress."""
    pairs: dict[tuple[int, int], "Channel"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.counter = native.Counter(self.name)

    def between(self, sender: int, receiver: int) -> "Channel | None":
        """Return the channel from one member to another, given their ranks within the group."""
        if (known := self.pairs.get((sender, receiver))) is not None:
            return known
        if not all(0 <= rank < len(self.ranks) for rank in (sender, receiver)):
            return None
        pair = self.ranks[sender], self.ranks[receiver]
        name = f"{self.name}: {pair[0]} to {pair[1]}"
        runs = Group.of(name, pair).runs
        described = replace(
            self.note, group=name, runs=runs, parent=self.name, sender=pair[0], receiver=pair[1]
        )
        note(described)
        return self.pairs.setdefault((sender, receiver), Channel(name, pair, described))

    def set_dimension(self, dimension: str) -> None:
        for channel in (self, *self.pairs.values()):
            if channel.note.dimension is None:
                channel.note = replace(channel.note, dimension=dimension)
                note(channel.note)


class Groups:
    def __init__(self, patches: TorchPatches) -> None:
        self._torch = patches.torch
        self._by_name: dict[str, Channel] = {}
        self._by_group: WeakKeyDictionary[object, Channel] = WeakKeyDictionary()
        self._watch_meshes(patches)

    def channel(self, group: Any) -> Channel | None:
        """Return the channel of a `ProcessGroup`, unless torch.distributed does not know it."""
        if (known := self._by_group.get(group)) is not None:
            return known
        dist = self._torch.distributed
        try:
            ranks = dist.get_process_group_ranks(group)
        except (KeyError, ValueError):
            return None
        # Disjoint groups can have one name, as when each member makes only its own.
        name = "world" if group is dist.group.WORLD else f"group {group.group_name[:8]}@{ranks[0]}"
        # PyTorch uses a name again after `destroy_process_group`.
        while name in self._by_name and self._by_name[name].ranks != ranks:
            name += "'"
        if name not in self._by_name:
            self._by_name[name] = Channel(name, ranks, _describe(name, ranks, group.group_desc))
            note(self._by_name[name].note)
        return self._by_group.setdefault(group, self._by_name[name])

    def _watch_meshes(self, patches: TorchPatches) -> None:
        """Learn the dimensions of the groups that a mesh uses but did not make, as the world."""

        def made(mesh: Any, /, *args: object, **kwargs: object) -> Watch:
            yield
            self._see_mesh(mesh)

        def returned(*args: object, **kwargs: object) -> Watch:
            self._see_mesh((yield))

        mesh, what = "distributed.device_mesh.DeviceMesh", "the dimensions of a mesh"
        patches.watch(self._torch, f"{mesh}.__init__", made, what=what)
        patches.watch(self._torch, f"{mesh}.from_group", returned, what=what)

    def _see_mesh(self, mesh: Any) -> None:
        if getattr(mesh, "_dim_group_names", None):  # A slice of a mesh gets its groups later.
            for dimension in mesh.mesh_dim_names or ():
                if channel := self.channel(mesh.get_group(dimension)):
                    channel.set_dimension(dimension)


def _describe(name: str, ranks: Sequence[int], description: str) -> Group:
    of_mesh = description.startswith(_MESH_PREFIX) and description != f"{_MESH_PREFIX}default"
    return replace(
        Group.of(name, ranks),
        description=None if description in ("", "undefined") else description,
        dimension=description.removeprefix(_MESH_PREFIX) if of_mesh else None,
    )
