"""One client's socket: buffering, fairness and back-pressure, whatever it speaks."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sized
from typing import Protocol, cast

from paceline.errors import StoreError
from paceline.store._server._broadcast import Broadcast

_logger = logging.getLogger("paceline.store")

# A client that streams requests gives way to the others after this many.
_TURN = 64
_GATHERING_TIME = 0.002
# Anything smaller is part of what a connection costs anyway.
_SMALL = 1 << 16
_MAX_HELD = 512 << 20
_MAX_GREETING = 4096
_GREETING_TIMEOUT = 30.0


class Incomplete(Exception):
    """A request cannot be read until the data reaches `end`."""

    def __init__(self, end: int) -> None:
        self.end = end


class Dialect(Protocol):
    def handle(self, data: bytes, position: int) -> int:
        """Consume a request or a part of one, and return the position after it.

        Raises `Incomplete` having changed nothing, or `StoreError` to be rid of the client.
        """

    def held(self) -> Sized:
        """Return what is kept for an unfinished request."""

    def disconnected(self) -> None: ...


class Crowd:
    """All of a server's connections, and bounds on what the idle and the stalled may cost."""

    def __init__(self, capacity: int) -> None:
        self.members: set[Connection] = set()
        self.strangers: dict[Connection, float] = {}
        """Those not yet admitted, oldest first, with when they came."""
        self.sessions: dict[bytes, Connection] = {}
        self.broadcast = Broadcast()
        self._capacity = capacity
        self._holdings: dict[Connection, Sized] = {}
        self._holders: Counter[int] = Counter()
        self._sizes: dict[int, int] = {}
        self._held = 0
        self._resting: list[Connection] = []
        self._quiet_until = 0.0

    def add(self, connection: Connection) -> None:
        self.members.add(connection)
        self.strangers[connection] = time.monotonic()
        if len(self.members) > self._capacity:
            next(iter(self.strangers)).drop("the limit on open files is reached (ulimit -n)")

    def remove(self, connection: Connection) -> None:
        self.members.discard(connection)
        self.strangers.pop(connection, None)
        self.hold(connection, b"")

    def hold(self, connection: Connection, data: Sized) -> None:
        """Note what is now kept for a connection. What several share is counted once."""
        if connection in self._holdings:
            key = id(self._holdings.pop(connection))
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._held -= self._sizes.pop(key)
        if (size := len(data)) < _SMALL:
            return
        self._holdings[connection] = data
        self._holders[id(data)] += 1
        self._held += size - self._sizes.get(id(data), 0)
        self._sizes[id(data)] = size
        if self._held > _MAX_HELD:
            largest = max(self._holdings, key=lambda holder: len(self._holdings[holder]))
            largest.drop("unfinished requests and unread answers take too much memory")

    def wake_shortly(self, connection: Connection) -> None:
        """Let a connection read again in a moment, on a timer that all who rest share."""
        if not self._resting:
            asyncio.get_running_loop().call_later(_GATHERING_TIME, self._wake)
        self._resting.append(connection)

    def _wake(self) -> None:
        resting, self._resting = self._resting, []
        for connection in resting:
            connection.go_on()

    def drop_silent_strangers(self) -> None:
        limit = time.monotonic() - _GREETING_TIMEOUT
        for connection in [c for c, since in self.strangers.items() if since < limit]:
            connection.drop("it did not greet in time")

    def complain(self, peer: str, reason: str) -> None:
        """Log why a client was dropped, but at most ten times a second."""
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + 0.1
            _logger.warning("dropped the client at %s: %s", peer, reason)


class Connection(asyncio.Protocol):
    dialect: Dialect
    _transport: asyncio.Transport

    def __init__(self, crowd: Crowd, port: int, dialect: Callable[[Connection], Dialect]) -> None:
        self.address = ""
        self.peer = ""
        self.port = port
        """The server's, which tells the key space."""
        self._crowd = crowd
        self._first_dialect = dialect
        self._buffer = bytearray()
        self._needed = 0
        self._blocked = False
        """Whether requests must wait, because the client is behind with reading or is gone."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.address, port, *_ = transport.get_extra_info("peername") or ("0.0.0.0", 0)
        self.peer = f"{self.address}:{port}"
        self.dialect = self._first_dialect(self)
        self._crowd.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()

    def admit(self) -> None:
        self._crowd.strangers.pop(self, None)

    def send(self, answer: bytes) -> None:
        transport = self._transport
        if transport.is_closing():
            return
        if len(answer) < _SMALL or self.unsent():
            transport.write(answer)
        else:
            sent = self._crowd.broadcast.send(transport.get_extra_info("socket").fileno(), answer)
            transport.write(memoryview(answer)[sent:])
        if self._blocked:
            self._crowd.hold(self, answer)

    def send_value(self, head: bytes, value: bytes) -> None:
        """Send a large value uncopied, so that all who fetch it at once share its memory."""
        if len(value) < _SMALL:
            self.send(head + value)
        else:
            self.send(head)
            self.send(value)

    def let_pieces_gather(self) -> None:
        """Stop reading for a moment, since waking for a small piece costs more than parsing it."""
        self._transport.pause_reading()
        self._crowd.wake_shortly(self)

    def unsent(self) -> int:
        return self._transport.get_write_buffer_size()

    def close(self) -> None:
        """Hang up once the answers have been sent."""
        self._transport.close()
        self._forget()

    def abort(self) -> None:
        self._transport.abort()
        self._forget()

    def drop(self, reason: str) -> None:
        self._crowd.complain(self.peer, reason)
        self.abort()

    def _forget(self) -> None:
        if self in self._crowd.members:
            self._blocked = True
            self._buffer = bytearray()
            self._crowd.remove(self)
            self.dialect.disconnected()
            # The two refer to each other, and would keep their memory until a garbage collection.
            del self.dialect

    def data_received(self, data: bytes) -> None:
        if self._buffer:
            self._buffer += data
            if len(self._buffer) < self._needed:
                self._crowd.hold(self, self._buffer)
                return
            data, self._buffer = bytes(self._buffer), bytearray()
        position, end, turn = 0, len(data), _TURN
        self._needed = 0
        try:
            while position < end and turn and not self._blocked:
                position = self.dialect.handle(data, position)
                turn -= 1
        except Incomplete as incomplete:
            self._needed = incomplete.end - position
            if self._needed > _MAX_GREETING and self in self._crowd.strangers:
                self.drop("its greeting is too long")
        except StoreError as error:
            self.drop(str(error))
        if position < end and self in self._crowd.members:
            self._buffer = bytearray(memoryview(data)[position:])
            if not self._needed and not self._blocked:
                self._transport.pause_reading()
                asyncio.get_running_loop().call_soon(self.go_on)
        if not self._blocked:
            self._crowd.hold(self, self._buffer or self.dialect.held())

    def pause_writing(self) -> None:
        self._blocked = True
        if not self._transport.is_closing():
            self._transport.pause_reading()

    def resume_writing(self) -> None:
        if self in self._crowd.members:
            self._blocked = False
            asyncio.get_running_loop().call_soon(self.go_on)

    def go_on(self) -> None:
        if not self._blocked and not self._transport.is_closing():
            self._transport.resume_reading()
            self.data_received(b"")
