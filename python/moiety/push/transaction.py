"""One push, from the first tensor to the commit, alone or as one rank of a group."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from moiety.connection import Connection
from moiety.errors import Error
from moiety.push import batches, manifest
from moiety.push.bundles import Unlike
from moiety.push.delta import Baseline, Delta
from moiety.push.group import Group
from moiety.push.sources import Pairs, is_lazy
from moiety.push.tensors import Shard, describe_pair, is_pair, whole_bytes
from moiety.push.upload import Uploader, missed_staging
from moiety.v1 import weights_pb2, weights_pb2_grpc

BATCH_BYTES = 512 << 20  # What an iterator may run ahead, and what the engine holds at once of a push in place.
FLUSH_BYTES = 8 << 30  # What the engine holds at once of any other base push, before converting it.
_COMMIT_ATTEMPTS = 4
_ABORT_SECONDS = 30.0
_ABORTED = "the push was aborted"  # The outcome of one that was open until AbortPush.

_Batch = list[tuple[Shard, Delta | None]]


@dataclass(frozen=True)
class PushReport:
    version: int
    sent_bytes: int  # Tensor bytes from this process, over all hosts.
    shared_bytes: int  # Those of them that went through shared memory.
    handed_bytes: int  # Those of them that were handed over by CUDA IPC.
    seconds: float
    begin_seconds: float  # From the start until the engine had accepted the first names and shapes.
    upload_seconds: float  # From the start to the last byte's arrival.
    staging_seconds: float  # In the engine, checking and converting while generation went on.
    switch_seconds: float  # In the engine, between two steps.


class Transaction:
    """Every rank of the group makes the same collective calls whatever fails where; see `Group.attempt`."""

    def __init__(
        self,
        connection: Connection,
        group: Group,
        uploader: Uploader,
        request: weights_pb2.BeginPushRequest,
        baseline: Baseline | None,
        bundler: manifest.Bundler,
    ) -> None:
        self._connection = connection
        self._stub = weights_pb2_grpc.WeightsStub(connection.channel)
        self._group = group
        self._uploader = uploader
        self._request = request
        self._baseline = baseline
        self._bundler = bundler
        self._bundled: manifest.Bundled | None = None  # For later pushes to refer to.
        self._push = weights_pb2.BeginPushResponse()
        self._offered: manifest.Offered = {}
        self._unflushed_bytes = 0
        self._begun = 0.0

    def run(self, pairs: Pairs) -> PushReport:
        started = time.monotonic()
        try:
            self._send_all(pairs)
            self._group.gather(self._group.attempt(self._uploader.wait))
            uploading = time.monotonic() - started
            version, staging, switch = self._group.lead(self._commit)
        except BaseException as error:
            if self._push.push_id and isinstance(error, Error) and missed_staging(error):
                self._raise_outcome(error)
            elif self._group.rank == 0:
                self._abort()
            raise
        finally:
            self._uploader.close()
        if self._bundled:
            self._bundler.remember(self._bundled, self._push.push_id)
        sizes = self._uploader.sent_bytes, self._uploader.shared_bytes, self._uploader.handed_bytes
        return PushReport(
            version, *sizes, time.monotonic() - started, self._begun - started, uploading, staging, switch
        )

    def _send_all(self, pairs: Pairs) -> None:
        lazy, in_place = is_lazy(pairs), self._request.base.in_place
        if self._group.size == 1 and not lazy and self._request.HasField("adapter"):
            self._send_bundled(self._bundler.bundle(pairs))
            return
        streamed = any(self._group.gather(lazy))
        limit = BATCH_BYTES if streamed or in_place else FLUSH_BYTES
        if self._group.size > 1 and not streamed:
            planned = batches.plan(self._group, pairs, limit)
            if in_place:  # In the planned order, since describing a DTensor may be collective.
                self._dry_run([item for batch in planned for item in batch.items])
            self._send_planned(planned)
            return
        if in_place and not streamed:
            self._dry_run(pairs)
        items, more = iter(pairs), True
        while more:
            shards, size, exhausted = self._take(items, limit, lazy)
            if self._group.size == 1 and self._baseline is None:
                self._group.gather(self._group.attempt(self._uploader.wait))
                more = not exhausted
                self._send(manifest.alone(shards), more)
            else:
                size, more = self._send_merged(shards, size, exhausted)
            self._unflushed_bytes += size

    def _send_bundled(self, bundled: manifest.Bundled) -> None:
        self._bundled, self._request.same_tensors_as = bundled, bundled.same_as
        try:
            self._send(manifest.Manifest([] if bundled.same_as else bundled.specs(), bundled.parts, []), more=False)
        except Error as error:
            # The engine has forgotten the earlier list, or objects to shapes that these tensors may not have.
            doubtful = error.code in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT)
            if bundled.same_as and doubtful and not self._push.push_id:
                raise Unlike from None
            raise

    def _send_planned(self, planned: list[batches.Batch]) -> None:
        for number, (items, size) in enumerate(planned, 1):
            shards = [shard for item in items for shard in self._describe(item)]
            self._send_merged(shards, size, exhausted=number == len(planned))
            self._unflushed_bytes += size

    def _send_merged(self, shards: list[Shard], size: int, exhausted: bool) -> tuple[int, bool]:
        """Returns the size of the largest rank's batch, and whether any rank has more."""
        batch = self._group.attempt(partial(self._compare, shards)) or []
        self._group.attempt(self._uploader.wait)
        reports = self._group.gather(([manifest.offer(*entry) for entry in batch], size, exhausted))
        offers, sizes, ends = zip(*reports, strict=True)
        merged = manifest.merge(list(offers), self._group.rank, batch, self._offered)
        self._send(merged, more=not all(ends))
        if self._baseline:
            advanced = {shard.name for shard, delta in batch if delta}
            fresh = {at: shard for at, shard in merged.owned if shard.name not in advanced}
            dtypes = [self._push.declaration.stored_dtypes[at] for at in fresh]
            self._group.attempt(partial(self._baseline.remember, list(fresh.values()), dtypes))
        return max(sizes), not all(ends)

    def _take(self, items: Iterator[Any], limit: int, lazy: bool) -> tuple[list[Shard], int, bool]:
        """Stops at the same item on every rank, even after an error, since the iterator may run collectives."""
        shards: list[Shard] = []
        size = 0
        try:
            while size < limit:
                item = next(items)
                size += whole_bytes(item[1]) if is_pair(item) else 0
                # An iterator may free or overwrite the tensor as soon as it goes on.
                shards += self._describe(item, snapshot=lazy)
        except StopIteration:
            return shards, size, True
        except Exception as error:
            self._group.fail(error)
        return shards, size, False

    def _describe(self, item: Any, snapshot: bool = False) -> list[Shard]:
        """Its shard, or none after a failure. It goes on after earlier ones, since a DTensor may need a collective."""
        try:
            shard = describe_pair(item)
            return [shard.snapshot(to_host=self._uploader.transport != "cuda_ipc") if snapshot else shard]
        except Exception as error:
            self._group.fail(error)
            return []

    def _compare(self, shards: list[Shard]) -> _Batch:
        deltas = self._baseline.advance(shards) if self._baseline else [None] * len(shards)
        return list(zip(shards, deltas, strict=True))

    def _dry_run(self, pairs: Pairs) -> None:
        """A wrong name in a late batch must not cost the live weights."""
        batch: _Batch = [(shard, None) for item in pairs for shard in self._describe(item)]
        offers = self._group.gather([manifest.offer(*entry) for entry in batch])
        request = weights_pb2.BeginPushRequest(tensors=manifest.merge(offers, self._group.rank, batch, {}).specs)
        request.MergeFrom(self._request)
        request.dry_run = True
        self._group.lead(lambda: self._connection.call(self._stub.BeginPush, request).SerializeToString())

    def _send(self, merged: manifest.Manifest, more: bool) -> None:
        self._push = weights_pb2.BeginPushResponse.FromString(self._group.lead(lambda: self._declare(merged, more)))
        self._begun = self._begun or time.monotonic()
        self._group.attempt(lambda: self._uploader.start(self._push, merged.parts))

    def _declare(self, merged: manifest.Manifest, more: bool) -> bytes:
        """On the first rank, once every upload so far has ended."""
        call, push_id = self._connection.call, self._push.push_id
        if not push_id:
            request = weights_pb2.BeginPushRequest(tensors=merged.specs, more_tensors=more)
            request.MergeFrom(self._request)
            call(self._begin, request)
        else:
            due = self._request.base.in_place or self._unflushed_bytes >= FLUSH_BYTES
            if due and self._request.HasField("base") and merged.specs:
                call(self._stub.FlushPush, weights_pb2.FlushPushRequest(push_id=push_id))
                self._unflushed_bytes = 0
            addition = weights_pb2.DeclareTensorsRequest(push_id=push_id, tensors=merged.specs)
            self._push.declaration.CopyFrom(call(self._stub.DeclareTensors, addition))
        serialised: bytes = self._push.SerializeToString()
        return serialised

    def _begin(self, request: weights_pb2.BeginPushRequest, **options: Any) -> None:
        """Even after Ctrl-C it waits for the answer, without which the push cannot be aborted."""
        answer = self._stub.BeginPush.future(request, **options)
        try:
            if answer.exception() is not None:
                raise answer
        finally:
            with contextlib.suppress(grpc.FutureTimeoutError):
                if answer.exception(_ABORT_SECONDS) is None:
                    self._push = answer.result()
            del answer  # Or it and its traceback would keep each other alive.

    def _commit(self) -> tuple[int, float, float]:
        request, attempt = weights_pb2.CommitPushRequest(push_id=self._push.push_id), 1
        while True:
            try:
                answer = self._connection.call(self._stub.CommitPush, request)
                return answer.version, answer.staging_seconds, answer.switch_seconds
            except Error as error:
                if error.code != grpc.StatusCode.UNAVAILABLE or attempt == _COMMIT_ATTEMPTS:
                    raise
            time.sleep(0.1 * 2**attempt)
            attempt += 1

    def _abort(self) -> None:
        if self._push.push_id:
            with contextlib.suppress(Error):  # Then the push expires, and the first error is the one that matters.
                request = weights_pb2.AbortPushRequest(push_id=self._push.push_id)
                self._connection.call(self._stub.AbortPush, request, _ABORT_SECONDS)

    def _raise_outcome(self, symptom: Error) -> None:
        """Ends the push, and raises the engine's reason if it had ended already. Each rank asks for itself."""
        self._abort()
        request = weights_pb2.DeclareTensorsRequest(push_id=self._push.push_id)
        try:
            # Like CommitPush it repeats the outcome, but it cannot commit.
            self._connection.call(self._stub.DeclareTensors, request, _ABORT_SECONDS)
        except Error as outcome:
            if symptom.code == grpc.StatusCode.NOT_FOUND or not outcome.message.startswith(_ABORTED):
                raise
