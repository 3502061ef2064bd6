"""Temporary changes to other people's objects."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)


class SharedPatches:
    """Process-wide patches that stay while any block, in any thread, needs them."""

    def __init__(self, install: Callable[[Patches], None]) -> None:
        self._install = install
        self._users = 0
        self._lock = threading.RLock()
        self.patches = Patches()

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                if self._users == 1:
                    self._install(self.patches)
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self.patches.close()
