"""The trainer processes that push together, and their agreement on every outcome."""

import copy
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

import grpc

from moiety.errors import Error

_T = TypeVar("_T")
_PATIENCE_SECONDS = 1.0


class Group:
    """A `torch.distributed` process group, or with None this process alone.

    A rank that raised on its own would leave the others waiting in their next collective. So an error is held back
    until the next `gather`, where every rank raises it.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._failure: Exception | None = None
        self.rank, self.size = 0, 1
        if group is not None:
            import torch.distributed as distributed

            self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)
            if self.rank < 0:
                raise Error("this process is not a member of the group")

    def attempt(self, work: Callable[[], _T]) -> _T | None:
        """Does local work and holds back its error. After an error it does nothing."""
        return self.insist(work) if self._failure is None else None

    def insist(self, work: Callable[[], _T]) -> _T | None:
        """As `attempt`, but for work that may be collective, and so must be done even after an error."""
        try:
            return work()
        except Exception as error:
            self.fail(error)
        return None

    def fail(self, error: Exception) -> None:
        self._failure = self._failure or error

    def gather(self, value: _T) -> list[_T]:
        """Collective: every rank's value. If any rank has failed, all raise."""
        failure, self._failure = self._failure, None
        reports: list[Any] = [(value, failure and self._portable(failure))] * self.size
        if self.size > 1:
            import torch.distributed as distributed

            distributed.all_gather_object(reports, reports[0], group=self._group)
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # Otherwise it and its traceback, which holds the tensors, would keep each other alive.
        for _, report in reports:
            if report is not None:
                raise copy.copy(report)  # Raising the one in `reports` would make a reference cycle.
        return [value for value, _ in reports]

    def lead(self, work: Callable[[], _T]) -> _T:
        """Collective: the first rank does the work, and all get its result or its error."""
        result: Any = self.attempt(work) if self.rank == 0 else None
        first: _T = self.gather(result)[0]
        return first

    def lead_patiently(self, work: Callable[[], _T]) -> _T:
        """As `lead`, for work that may outlast the group's timeout: the ranks meet every second until it is done."""
        if self.size == 1:
            return self.lead(work)
        thread = futures.ThreadPoolExecutor(1)
        started = [thread.submit(work)] if self.rank == 0 else []
        thread.shutdown(wait=False)
        while True:
            result: Any = [self.attempt(done.result) for done in futures.wait(started, _PATIENCE_SECONDS).done]
            if first := self.gather(result)[0]:
                answer: _T = first[0]
                return answer

    def _portable(self, failure: Exception) -> Error:
        """An error that can be pickled, and has no traceback."""
        if isinstance(failure, Error):
            return copy.copy(failure)
        return Error(f"trainer rank {self.rank} failed: {failure!r}", grpc.StatusCode.ABORTED)
