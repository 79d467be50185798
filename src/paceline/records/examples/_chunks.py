"""Blocks of records, cut into chunks that threads can decode."""

import bisect
import contextlib
import os
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeVar

from paceline._native.records import BadRecord, Payloads, UnreadPayloads
from paceline.errors import CorruptDataError, PacelineError
from paceline.records._damage import Loss, loss_of
from paceline.records.examples._decoder import bad_record_error
from paceline.records.framing import Block, Unread

MAX_CHUNK_SIZE = 32 << 20
"""A batch ends early, with the record that brings it to this many bytes."""

_CHUNK_SIZE = 4 << 20  # Enough to make Python's share of the work small.
_CHUNK_ROWS = 16384
_CHUNK_CELLS = 1 << 19

T = TypeVar("T")


@dataclass
class Chunk:
    blocks: list[Block | Unread] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    rows: int = 0
    size: int = 0

    def add(self, block: Block | Unread) -> None:
        self.rows += block.rows
        self.size += block.size
        last = self.blocks[-1] if self.blocks else None
        if isinstance(last, Unread) and isinstance(block, Unread) and (both := last.joined(block)):
            self.blocks[-1] = both
        else:
            self.blocks.append(block)

    def rows_to_reach(self, size: int) -> int:
        """Return how many records it takes to make `size` bytes, or all that there are."""
        rows = 0
        for block in self.blocks:
            if block.size >= size:
                counts = range(block.rows)
                return rows + bisect.bisect_left(counts, size, key=lambda n: block.split(n)[0].size)
            rows, size = rows + block.rows, size - block.size
        return rows

    def split_off(self, rows: int) -> "Chunk":
        """Remove the last `rows` records, and return them."""
        moved = []
        while rows:
            block = self.blocks.pop()
            if block.rows > rows:
                kept, block = block.split(block.rows - rows)
                self.blocks.append(kept)
            moved.append(block)
            rows -= block.rows
        rest = Chunk()
        for block in reversed(moved):
            rest.add(block)
        self.rows -= rest.rows
        self.size -= rest.size
        return rest

    def decode(
        self, decode: Callable[[Payloads | UnreadPayloads], T], *, skip: bool
    ) -> list[T | Loss | PacelineError]:
        """Like `read` and then `apply`, but decodes large records as it reads them."""
        unread = [block for block in self.blocks if isinstance(block, Unread)]
        if unread and len(unread) == len(self.blocks):
            payloads = UnreadPayloads()
            for block in unread:
                payloads.add(block.file.fd, os.fsencode(block.path), block.boundaries)
            with contextlib.suppress(BadRecord):  # The long way finds its place, and what follows.
                return [*self.losses, decode(payloads)]
        return self.read(skip=skip).apply(lambda payloads, _: decode(payloads), skip=skip)

    def read(self, *, skip: bool) -> "Records":
        """Read what is still unread, up to any damage that is not skipped."""
        records = Records([], [*self.losses])
        try:
            for block in self.blocks:
                for item in block.read(skip=skip) if isinstance(block, Unread) else [block]:
                    if isinstance(item, Loss):
                        records.losses.append(item)
                    else:
                        records.blocks.append(item)
        except CorruptDataError as error:
            records.error = error
        return records


@dataclass
class Records:
    """A chunk that has been read."""

    blocks: list[Block]
    losses: list[Loss]
    error: CorruptDataError | None = None
    """What ended it early."""

    def record(self, row: int) -> Block:
        """Return one record, with its place."""
        for block in self.blocks:
            if row < block.rows:
                return block.split(row)[1].split(1)[0]
            row -= block.rows
        raise IndexError(row)

    def apply(
        self, function: Callable[[Payloads, int], T], *, skip: bool
    ) -> list[T | Loss | PacelineError]:
        """Call `function(payloads, first_row)` on each run of records that it accepts.

        A record that it refuses with `BadRecord` becomes a loss, or an error that ends the list.
        """
        outcomes: list[T | Loss | PacelineError] = [*self.losses]
        payloads = Payloads.join([block.payloads for block in self.blocks])
        start, rows = 0, len(payloads)
        while start < rows:
            try:
                outcomes.append(function(payloads.slice(start, rows) if start else payloads, start))
                break
            except BadRecord as bad:
                row = start + bad.args[0]
                record = self.record(row)
                error = bad_record_error(bad, record.path, record.offset, record.number)
            if row > start:
                outcomes.append(function(payloads.slice(start, row), start))
            if not (skip and isinstance(error, CorruptDataError)):
                return [*outcomes, error]
            outcomes.append(loss_of(error, record.size, 1))
            start = row + 1
        return [*outcomes, self.error] if self.error else outcomes


def cut_chunks(
    items: Generator[Block | Unread | Loss, None, None], batch_size: int, cells: int = 0
) -> Generator[Chunk, None, None]:
    """Group records into whole batches. An error comes after the records before it.

    Args:
        cells: How many values each will be decoded to, at least. Even a null takes room.
    """
    chunk = Chunk()
    max_rows = max(min(_CHUNK_ROWS, _CHUNK_CELLS // max(cells, 1)) // batch_size, 1) * batch_size
    try:
        for item in items:
            if isinstance(item, Loss):
                if any(isinstance(block, Unread) for block in chunk.blocks):
                    yield chunk  # It may hold an earlier loss.
                    chunk = Chunk()
                chunk.losses.append(item)
                continue
            chunk.add(item)
            while chunk.rows >= max_rows or chunk.size >= (
                _CHUNK_SIZE if chunk.rows >= batch_size else MAX_CHUNK_SIZE
            ):
                rows = chunk.rows_to_reach(MAX_CHUNK_SIZE)
                rows = min(max_rows, rows - rows % batch_size or rows)
                rest = chunk.split_off(chunk.rows - rows)
                yield chunk
                chunk = rest
    except (OSError, PacelineError):
        yield chunk
        raise
    finally:
        items.close()
    yield chunk
