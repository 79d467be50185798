"""A client's connections, each lent to one call at a time."""

import os
from typing import Generic, Protocol, TypeVar


class Reopenable(Protocol):
    @property
    def is_open(self) -> bool: ...

    def close(self) -> None: ...


_Link = TypeVar("_Link", bound=Reopenable)


class Pool(Generic[_Link]):
    """One process's links. It takes no lock, so a fork cannot leave one held."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.idle: list[_Link] = []
        self.busy: set[_Link] = set()


class Loan(Generic[_Link]):
    """A link for one `with` block, which may have to open it. An exception closes it."""

    def __init__(self, pool: Pool[_Link], link: _Link) -> None:
        self._pool, self._link = pool, link

    def __enter__(self) -> _Link:
        self._pool.busy.add(self._link)
        return self._link

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self._link.close()
        self._pool.busy.remove(self._link)
        self._pool.idle.append(self._link)
