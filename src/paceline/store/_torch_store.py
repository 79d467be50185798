"""A store that is also a `torch.distributed.Store`."""

import sys
from collections.abc import Callable
from datetime import timedelta

# Not from torch.distributed, which another thread may be in the middle of importing.
from torch._C import _DistStoreError
from torch._C._distributed_c10d import Store as C10dStore

from paceline import errors
from paceline.store._backend import Backend
from paceline.store._deadline import FOREVER, Deadline, Timeout
from paceline.store._rules import USER
from paceline.store._store import Store

_in_use: list["TorchStore"] = []


class StoreTimeoutError(errors.StoreTimeoutError, _DistStoreError):  # type: ignore[misc]
    """Also torch's kind, which its barriers catch to wait on, or to find who is missing."""


class TorchStore(Store, C10dStore):  # type: ignore[misc]
    """torch calls `Store`'s methods, whose names and meanings are its own."""

    _wait_error = StoreTimeoutError

    # torch's C++ code looks these two up by other names.
    deleteKey = Store.delete_key
    getNumKeys = Store.num_keys

    def __init__(self, backend: Backend, timeout: float, prefix: bytes = USER) -> None:
        Store.__init__(self, backend, timeout, prefix)
        C10dStore.__init__(self)
        self.set_timeout(timedelta(seconds=min(timeout, FOREVER)))

    def __del__(self, _finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if _finalizing():
            return
        # torch keeps only the C++ half of a store alive. Without this half it cannot make groups.
        distributed = sys.modules.get("torch.distributed")
        if distributed and hasattr(distributed, "is_initialized") and distributed.is_initialized():
            store = distributed.group.WORLD.get_group_store()
            while isinstance(store, distributed.PrefixStore):
                store = store.underlying_store
            if store is self:
                _in_use.append(self)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "TorchStore":
        return self

    def _deadline(self, timeout: Timeout | None = None) -> Deadline:
        return super()._deadline(self.timeout if timeout is None else timeout)
