"""A GPU or TPU chip as its vendor's module reports it."""

from typing import NamedTuple

from paceline.devices._listing import Listing


class Accelerator(NamedTuple):
    """What is known of one device. Empty text and 0 stand for unknown."""

    type: str
    model: str
    bus_id: str = ""
    memory: int = 0
    uuid: str = ""
    capability: tuple[int, ...] = ()
    note: str = ""
    fault: str = ""
    hidden: str = ""
    """Why this process does not see it."""

    def __eq__(self, other: object) -> bool:
        """Two devices of which the same is known, as two lost GPUs, are still two."""
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __hash__(self) -> int:
        return id(self)

    def hide(self, reason: str) -> "Accelerator":
        return self._replace(hidden=self.hidden or reason)

    def listing(self, ordinal: int | None = None) -> Listing:
        """Describe it in TensorFlow's words, followed by ours. A hidden device has no ordinal."""
        facts = {
            "device": "" if ordinal is None else str(ordinal),
            "name": self.model,
            "pci bus id": self.bus_id,
            "compute capability": ".".join(map(str, self.capability)),
            "note": self.note,
            "fault": self.fault,
            "hidden": self.hidden,
        }
        description = ", ".join(f"{key}: {text}" for key, text in facts.items() if text)
        return Listing(
            name="" if ordinal is None else f"/device:{self.type}:{ordinal}",
            type=self.type,
            memory_limit=0 if self.fault else self.memory,
            # A variable's value need not be UTF-8, and a message's text must be.
            physical_description=description.encode(errors="replace").decode(),
        )
