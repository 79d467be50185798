"""When each launch of each rank ends.

Ranks append their launches to one file, and each works out everybody's times from it. No thread
plays the device, so a busy machine delays the hosts and never a kernel.
"""

import json
import math
import os
import tempfile
import threading
import time
from collections import defaultdict, deque

import torch.distributed as dist

FOREVER = math.inf


class Timeline:
    """A launch is known by its place: the name of its stream, and its index there."""

    def __init__(self, file, rank):
        self._file, self._rank = file, rank
        self._read = 0
        self._lock = threading.RLock()
        self.advancing = False
        self._launched = defaultdict(int)
        self._waiting = defaultdict(deque)
        self._ends = defaultdict(list)
        self._arrivals = defaultdict(dict)

    @classmethod
    def shared(cls):
        with tempfile.NamedTemporaryFile() as own:
            paths = [own.name]
            dist.broadcast_object_list(paths)
            file = os.open(paths[0], os.O_RDWR | os.O_APPEND)
            dist.barrier()
        return cls(file, dist.get_rank())

    def launch(self, stream, seconds, after, meeting):
        """Queue work that starts after the launches `after`, and return its place.

        `meeting` is None, or a collective's key, size, signature and whether to wait for the rest.
        """
        with self._lock:
            line = json.dumps([self._rank, stream, time.monotonic(), seconds, after, meeting])
            os.write(self._file, f"{line}\n".encode())
            self._launched[stream] += 1
            return stream, self._launched[stream] - 1

    def last(self, stream, back=0):
        index = self._launched[stream] - 1 - back
        return (stream, index) if index >= 0 else None

    def streams(self):
        return list(self._launched)

    def end(self, place):
        """Return when a launch of this rank ends: `FOREVER` if that is not known yet."""
        with self._lock:
            if self._end(self._rank, place) is None and not self.advancing:
                self.advancing = True  # The garbage collector may bring us here again.
                self._advance()
                self.advancing = False
            return self._end(self._rank, place) or FOREVER

    def is_over(self, place):
        return place is None or self.end(place) <= time.monotonic()

    def wait(self, place):
        while not self.is_over(place):
            left = self.end(place) - time.monotonic()
            time.sleep(0.002 if left == FOREVER else max(left, 0))

    def _end(self, rank, place):
        ends = self._ends[rank, place[0]]
        return ends[place[1]] if place[1] < len(ends) else None

    def _advance(self):
        data = os.pread(self._file, os.fstat(self._file).st_size - self._read, self._read)
        data = data[: data.rfind(b"\n") + 1]
        self._read += len(data)
        for line in data.splitlines():
            rank, stream, *launch = json.loads(line)
            self._waiting[rank, stream].append(launch)
        self._moved = bool(data)
        while self._moved:
            self._moved = False
            for (rank, stream), queue in self._waiting.items():
                while queue and (end := self._run(rank, stream, *queue[0])):
                    self._ends[rank, stream].append(end)
                    queue.popleft()
                    self._moved = True

    def _run(self, rank, stream, launched, seconds, after, meeting):
        earlier = [self._end(rank, place) for place in after]
        if None in earlier:
            return None
        start = max([launched, *self._ends[rank, stream][-1:], *earlier])
        if meeting is None:
            return start + seconds
        key, size, signature, waits = meeting
        arrivals = self._arrivals[key]
        self._moved |= rank not in arrivals
        arrivals[rank] = start, seconds, signature
        if not waits:
            return start + seconds
        if len(arrivals) < size:
            return None
        starts, transfers, signatures = zip(*arrivals.values(), strict=True)
        return max(starts) + max(transfers) if len(set(signatures)) == 1 else FOREVER
