"""Tells a client's own pushes from another client's that carry the same name and version."""

import contextlib
from collections.abc import Iterable, Iterator

import grpc

from moiety.errors import Error
from moiety.request_schema import adapter_of
from moiety.v1 import engine_pb2


class OwnCommits:
    """A version number is only a label, which two runs may both choose. The engine's commit ids are unique.

    A target is an adapter's name, or None for the base weights.
    """

    def __init__(self) -> None:
        self._ids: dict[str | None, dict[int, set[int]]] = {}  # By target and version.
        self._newest: dict[str | None, int] = {}  # For the targets of which this client expects no later version.
        self._pushing: list[tuple[str | None, int | None]] = []

    @contextlib.contextmanager
    def pushing(self, target: str | None, version: int | None) -> Iterator[None]:
        """Suspends the check of a version, since a sample of the new commit may arrive before its id does.

        `version` is None if the engine will choose it.
        """
        self._newest.pop(target, None)
        self._pushing.append((target, version))
        try:
            yield
        finally:
            self._pushing.remove((target, version))

    def record(self, target: str | None, version: int, commit_id: int, *, sole_trainer: bool) -> None:
        """With `sole_trainer`, any later version is another run's until this client pushes again."""
        self._ids.setdefault(target, {}).setdefault(version, set()).add(commit_id)
        if sole_trainer:
            self._newest[target] = version

    def forget(self, adapter: str) -> None:
        """For a name that this client gives up, or gives to a copy."""
        self._ids.pop(adapter, None)
        self._newest.pop(adapter, None)

    def check(self, response: engine_pb2.GenerateResponse, request: engine_pb2.GenerateRequest) -> None:
        """Raises if a sample that should have come from this client's weights came from others."""
        for output in response.outputs:
            self._check_spans(output.versions, adapter_of(request, request.prompts[output.prompt]))

    def _check_spans(self, spans: Iterable[engine_pb2.VersionSpan], adapter: str) -> None:
        for span in spans:
            labels = (None, span.base, span.base_commit_id), (adapter, span.adapter, span.adapter_commit_id)
            for target, version, commit_id in labels:
                if (target, version) in self._pushing or (target, None) in self._pushing:
                    continue
                own = self._ids.get(target, {}).get(version)
                foreign = commit_id not in own if own else version > self._newest.get(target, version)
                if foreign:
                    what = "the base weights" if target is None else f"the adapter {target!r}"
                    raise Error(
                        f"a sample came from other weights than this client pushed: another client has also pushed "
                        f"version {version} of {what}; give each run its own adapter name or its own engine",
                        grpc.StatusCode.ABORTED,
                    )
