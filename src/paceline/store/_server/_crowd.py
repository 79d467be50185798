"""All of a server's connections together."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sized
from typing import TYPE_CHECKING

from paceline.store._server._broadcast import Broadcast

if TYPE_CHECKING:
    from paceline.store._server._connection import Connection

_logger = logging.getLogger("paceline.store")

SMALL = 1 << 16
"""Anything smaller is part of what a connection costs anyway."""

_MAX_HELD = 512 << 20
_GREETING_TIMEOUT = 30.0
_GATHERING_TIME = 0.002


class Crowd:
    """Bounds what the idle and the stalled may cost, in open files and in memory."""

    def __init__(self, capacity: int) -> None:
        self.members: set[Connection] = set()
        self.strangers: dict[Connection, float] = {}
        """Those not yet admitted, oldest first, with when they came."""
        self.sessions: dict[bytes, Connection] = {}
        self.broadcast = Broadcast()
        self._capacity = capacity
        self._holdings: dict[Connection, Sized] = {}
        # Both are by the `id` of what is held.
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
        if (size := len(data)) < SMALL:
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
