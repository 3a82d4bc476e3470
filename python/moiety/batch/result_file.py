"""The output of a batch job. It is only ever appended to, so that `--resume` can read it and add the rest."""

import contextlib
import fcntl
import json
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from moiety.batch.request_file import Json, Request, RequestFile, RequestId
from moiety.errors import Error

_LINE_START = b'{"id": '


@dataclass(slots=True)
class EarlierResults:
    """What earlier runs wrote for one id."""

    indices: set[int | None] = field(default_factory=set)  # Of its samples. None is an OpenAI reply, which holds all.
    request_hash: str | None = None  # Of the request that those answer.
    failed: bool = False

    def complete(self, request: Request) -> bool:
        return self.failed or None in self.indices or len(self.indices) >= request.samples


class ResultFile:
    """An existing file does not change before `begin`."""

    def __init__(self, path: Path, *, resume: bool, overwrite: bool) -> None:
        if path.exists() and not path.is_file() or str(path) == "-":
            raise Error(f"--output must be an ordinary file, and {path} is not")
        self.path = path
        self.earlier: dict[RequestId, EarlierResults] = {}
        self.computed_by: dict[str, int] = {}  # Each distinct earlier value, as JSON, and its first line.
        self._kept_bytes = 0
        with contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(path.open("a+b"))
            self._lock()
            if resume:
                self._read_earlier()
            elif path.stat().st_size and not overwrite:
                raise Error(f"{path} exists; pass --resume to complete it, or --overwrite to replace it")
            on_failure.pop_all()

    def __enter__(self) -> "ResultFile":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._file:
            os.fsync(self._file)  # Some file systems report a full disk only now.

    def check_same_requests(self, requests: RequestFile) -> None:
        unmatched = set(self.earlier)
        for request in requests if self.earlier else ():
            unmatched.discard(request.id)
            if (earlier := self.earlier.get(request.id)) and earlier.request_hash not in (None, request.hash):
                raise Error(
                    f"cannot resume: the output's results with the id {request.id!r} answer another request than line "
                    f"{request.line}; resume with the same input and request fields, or choose a new --output"
                )
        if unmatched:
            print(
                f"moiety: the output also holds results of {len(unmatched)} ids that the input lacks", file=sys.stderr
            )

    def begin(self) -> None:
        """Empties the file for --overwrite, or drops a half-written last line for --resume."""
        self._file.truncate(self._kept_bytes)

    def append(self, results: Iterable[Json]) -> None:
        self._file.write("".join(json.dumps(result) + "\n" for result in results).encode())
        self._file.flush()

    def _lock(self) -> None:
        with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(f"another job is writing {self.path}") from None

    def _read_earlier(self) -> None:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            try:
                result = json.loads(line) if line.strip() else None
            except ValueError:
                start = line.partition(b"\0")[0]  # After a crash of the machine, a line's rest may read as NUL bytes.
                if line.endswith(b"\n") or not _LINE_START.startswith(start[: len(_LINE_START)]):
                    raise self._not_a_result(number) from None
                return
            if result is not None and not _is_result(result):
                raise self._not_a_result(number)
            if line.endswith(b"\n"):
                self._kept_bytes += len(line)
                if result is not None:
                    self._record(result, number)

    def _record(self, result: Json, number: int) -> None:
        earlier = self.earlier.setdefault(result["custom_id" if "custom_id" in result else "id"], EarlierResults())
        if result.get("error") is not None:
            earlier.failed = True
            return
        earlier.indices.add(result.get("index"))
        earlier.request_hash = result["request_hash"]
        self.computed_by.setdefault(json.dumps(result["computed_by"], sort_keys=True), number)

    def _not_a_result(self, number: int) -> Error:
        return Error(f"cannot resume: line {number} of {self.path} is not a result of a batch job")


def _is_result(value: object) -> bool:
    if not (isinstance(value, dict) and "id" in value):
        return False
    if not all(isinstance(value.get(key, 0), str | int | float) for key in ("id", "custom_id", "index")):
        return False
    return value.get("error") is not None or "request_hash" in value and isinstance(value.get("computed_by"), dict)
