"""Admits, holds or turns away a server's requests while verl pauses it or has it asleep."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable


class Gate:
    """Open unless there is a reason to keep it closed. For one event loop."""

    def __init__(self) -> None:
        self._reasons: dict[str, bool] = {}  # For each: whether it turns requests away, rather than holding them.
        self._inside = 0
        self._changed = asyncio.Event()

    def close(self, reason: str, *, reject: bool = False) -> None:
        self._reasons[reason] = reject
        self._notify()

    def open(self, reasons: Iterable[str]) -> None:
        for reason in reasons:
            self._reasons.pop(reason, None)
        self._notify()

    @contextlib.asynccontextmanager
    async def entered(self) -> AsyncIterator[bool]:
        """Waits while requests are held, and then gives True, or False if the request is turned away."""
        while self._reasons and not any(self._reasons.values()):
            await self._changed.wait()
        if self._reasons:
            yield False
            return
        self._inside += 1
        try:
            yield True
        finally:
            self._inside -= 1
            if not self._inside:
                self._notify()

    async def emptied(self) -> None:
        """Returns once every admitted request has left."""
        while self._inside:
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
