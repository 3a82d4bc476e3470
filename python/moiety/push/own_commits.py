"""Tells a client's own pushes from another client's that carry the same name and version."""

import contextlib
from collections.abc import Iterator

import grpc

from moiety.errors import Error
from moiety.v1 import engine_pb2


class OwnCommits:
    """A version number is only a label, which two runs may both choose. The engine's commit ids are unique.

    A target is an adapter's name, or None for the base weights.
    """

    def __init__(self) -> None:
        self._ids: dict[str | None, dict[int, set[int]]] = {}  # By target and version.
        self._pushing: list[str | None] = []

    @contextlib.contextmanager
    def pushing(self, target: str | None) -> Iterator[None]:
        """Suspends the check of a target, since a sample of the new commit may arrive before its id does."""
        self._pushing.append(target)
        try:
            yield
        finally:
            self._pushing.remove(target)

    def record(self, target: str | None, version: int, commit_id: int) -> None:
        self._ids.setdefault(target, {}).setdefault(version, set()).add(commit_id)

    def forget(self, adapter: str) -> None:
        """For a name that this client gives up, or gives to a copy."""
        self._ids.pop(adapter, None)

    def check(self, response: engine_pb2.GenerateResponse, adapter: str) -> None:
        """Raises if a sample has a version that this client pushed, but came from other weights."""
        for span in (span for output in response.outputs for span in output.versions):
            labels = (None, span.base, span.base_commit_id), (adapter, span.adapter, span.adapter_commit_id)
            for target, version, commit_id in labels:
                own = None if target in self._pushing else self._ids.get(target, {}).get(version)
                if own and commit_id not in own:
                    what = "the base weights" if target is None else f"the adapter {target!r}"
                    raise Error(
                        f"a sample came from other weights than this client pushed: another client has also pushed "
                        f"version {version} of {what}; give each run its own adapter name or its own engine",
                        grpc.StatusCode.ABORTED,
                    )
