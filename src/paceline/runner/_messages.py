"""What a supervisor and the collector say to each other. It does no I/O.

The supervisor sends `Hello` and gets `Welcome`. Then it sends a `Report` about twice a second, and
waits for the `Orders` that answer it. With one message in flight, a slow link cannot queue
journal bytes ahead of a heartbeat.
"""

import json
import struct
from dataclasses import dataclass, field
from typing import Any, TypeVar

from paceline.errors import PacelineError

_SIZES = struct.Struct("<II")
_MAX_FIELDS_BYTES = 1 << 16
MAX_BODY_BYTES = 1 << 20

REPORTS_PER_S = 2048
"""Of all ranks together, so that the collector's load does not grow with the job."""


class ProtocolError(PacelineError):
    """The other side sent something that is not a message, or refused ours."""


@dataclass
class Hello:
    token: str
    """From the store, so only those who may use the store get in."""
    version: dict[str, int]
    rank: int
    host: str
    supervisor: str
    """Tells one who reconnects from another who claims the same rank."""


@dataclass
class Welcome:
    refusal: str | None = None
    run: str = ""
    attempt: int = 0
    marker: str = ""
    """A file in the attempt's folder. Who can see it shares the collector's disk."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the journal's files, as far as the collector has them."""
    period_s: float = 0.5
    bytes_per_s: int = 0


@dataclass
class Report:
    idle_s: float | None = None
    """Since the last progress, or None before the first."""
    steps: int = 0
    graced: bool = False
    stopping: bool = False
    status: int | None = None
    stall_noted: int = 0
    """The number of the last stall whose stacks are in the journal."""
    pieces: list[tuple[str, int, int]] = field(default_factory=list)
    """File name, offset and size of each piece of the journal in the message's body."""
    deleted: list[str] = field(default_factory=list)
    caught_up: bool = True
    """Whether the collector now has the whole journal."""


@dataclass
class Orders:
    stall: int = 0
    """Counts the job's stalls. When it grows, note the rank's stacks."""
    idle_s: float = 0.0
    """How long that stall had lasted when it was found, or 0 if it is over."""
    fatal: bool = False
    stop: bool = False
    concluded: bool = False
    """Whether the job's failure has a verdict on disk."""
    leaving: bool = False
    """Rank 0 has failed and the hub is about to end, so keep the hang timeout yourself."""
    kept: dict[str, int] | None = None
    """If the collector could not write the report's pieces: the sizes to resume from."""


Message = TypeVar("Message", Hello, Welcome, Report, Orders)


def encode(message: Hello | Welcome | Report | Orders, body: bytes = b"") -> bytes:
    fields = json.dumps(vars(message)).encode()
    return _SIZES.pack(len(fields), len(body)) + fields + body


def take(buffer: bytearray, kind: type[Message]) -> tuple[Message, bytes] | None:
    """Remove one message and its body from `buffer`, or return None if it is not yet whole."""
    if len(buffer) < _SIZES.size:
        return None
    fields_size, body_size = _SIZES.unpack_from(buffer)
    if fields_size > _MAX_FIELDS_BYTES or body_size > (MAX_BODY_BYTES if kind is Report else 0):
        raise ProtocolError(f"not a {kind.__name__}: it claims {fields_size + body_size} bytes")
    body_at = _SIZES.size + fields_size
    if len(buffer) < body_at + body_size:
        return None
    try:
        fields: dict[str, Any] = json.loads(buffer[_SIZES.size : body_at])
        message = kind(**{name: fields[name] for name in kind.__match_args__ if name in fields})
    except (ValueError, TypeError, RecursionError) as error:
        raise ProtocolError(f"not a {kind.__name__}: {error}") from None
    body = bytes(buffer[body_at : body_at + body_size])
    del buffer[: body_at + body_size]
    return message, body
