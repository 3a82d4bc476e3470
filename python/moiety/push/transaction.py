"""Runs one push from its first tensor to its commit, alone or as one rank of a trainer's group."""

import functools
import time
from dataclasses import dataclass

from moiety.errors import Error
from moiety.push import plan
from moiety.push.chunks import Part
from moiety.push.delta import Baseline, Delta, declare_delta
from moiety.push.engine import Engine, RemotePush, Specs
from moiety.push.group import Group
from moiety.push.sources import Source
from moiety.push.tensors import ITEM_SIZES, Shard
from moiety.push.upload import Uploader, UploadOptions
from moiety.v1 import weights_pb2


@dataclass(frozen=True)
class PushReport:
    version: int
    commit_id: int  # Identifies these weights in samples: no other commit to the engine has it.
    base_id: int  # The id of the engine's base weights after the commit.
    quantised_elements: int  # Elements that came as floats for a packed weight, so that the engine quantised them.
    changed_codes: int  # Those of them whose code changed. An update below the quantisation step changes none.
    sent_bytes: int  # Tensor bytes from this process, over all hosts.
    shared_bytes: int  # Those of them that went through shared memory.
    handed_bytes: int  # Those of them that were handed over by CUDA IPC.
    seconds: float
    plan_seconds: float  # From the start until the first batch was planned and read.
    begin_seconds: float  # From the start until the engine had accepted its names and shapes.
    upload_seconds: float  # From the start to the last byte's arrival.
    staging_seconds: float  # In the engine, checking and converting while generation went on.
    switch_seconds: float  # In the engine, between two steps.


class Transaction:
    """Every rank of the group makes the same collective calls, whatever fails where; see `Group`."""

    def __init__(
        self,
        engine: Engine,
        group: Group,
        request: weights_pb2.BeginPushRequest,
        options: UploadOptions,
        baseline: Baseline | None,
        started: float,
    ) -> None:
        self._group = group
        self._request = request
        self._options = options
        self._baseline = baseline
        self._remote = RemotePush(engine, request)
        self._uploader = Uploader(engine, options, group.rank)
        self._unflushed_bytes = 0
        self._started = started
        self._seconds: dict[str, float] = {}  # From the start until each phase first ended.

    def run(self, source: Source) -> PushReport:
        try:
            answer = self._send_and_commit(source)
        except Error as error:
            raise self._remote.explain(error) from error.__cause__
        finally:
            self._uploader.close()
            self._remote.release()
        sent = self._uploader.sent_bytes
        return PushReport(
            version=answer.version,
            commit_id=answer.commit_id,
            base_id=answer.base_id,
            quantised_elements=answer.quantised_elements,
            changed_codes=answer.changed_codes,
            sent_bytes=sent.total(),
            shared_bytes=sent["shared_memory"],
            handed_bytes=sent["cuda_ipc"],
            seconds=time.monotonic() - self._started,
            plan_seconds=self._seconds["plan"],
            begin_seconds=self._seconds["begin"],
            upload_seconds=self._seconds["upload"],
            staging_seconds=answer.staging_seconds,
            switch_seconds=answer.switch_seconds,
        )

    def _send_and_commit(self, source: Source) -> weights_pb2.CommitPushResponse:
        group = self._group
        planner = plan.Planner(group, source, self._request, copy_on_gpu=self._options.transport == "cuda_ipc")
        batches = planner.batches()
        if self._request.base.in_place and not planner.streamed:
            # A wrong name in a late batch must not cost the live weights.
            planned = list(batches)
            group.lead(lambda: self._remote.dry_run([entry.spec() for batch in planned for entry in batch.entries]))
            batches = iter(planned)
        for batch in batches:
            self._send(batch)
        group.attempt(self._uploader.wait_until_read)
        group.attempt(source.check_unchanged)
        group.gather(group.attempt(self._uploader.wait))
        self._note("upload")
        return weights_pb2.CommitPushResponse.FromString(group.lead(lambda: self._remote.commit().SerializeToString()))

    def _send(self, batch: plan.Batch) -> None:
        """Reads the batch while the one before is still uploading, and then starts its upload."""
        group, baseline = self._group, self._baseline
        shards = self._read(batch.entries)
        deltas = (baseline and group.attempt(lambda: baseline.advance(list(shards.values())))) or {}
        group.attempt(self._uploader.wait)
        specs, parts = self._lay_out(batch.entries, shards, deltas)
        self._note("plan")

        declared = group.lead(functools.partial(self._declare, specs, batch.is_last))
        state = weights_pb2.BeginPushResponse.FromString(declared)
        self._note("begin")
        self._unflushed_bytes += sum(entry.offer.whole_bytes for entry in batch.entries)
        first = state.declaration.first_tensor
        group.attempt(lambda: self._remote.join(state, group.rank))
        group.attempt(lambda: self._uploader.start(state, [p._replace(tensor=first + p.tensor) for p in parts]))
        if baseline:
            dtypes = dict(zip((spec["name"] for spec in specs), state.declaration.stored_dtypes, strict=True))
            fresh = [shard for name, shard in shards.items() if name not in deltas]
            group.attempt(lambda: baseline.remember(fresh, [dtypes[shard.name] for shard in fresh]))

    def _read(self, entries: list[plan.Entry]) -> dict[str, Shard]:
        """The shards that this rank sends, by name, with their bytes at hand."""
        shards = {}
        for _, senders, shard in entries:
            if shard and (shard.collective or self._group.rank in senders):
                data = self._group.insist(shard.read) if shard.collective else self._group.attempt(shard.read)
                if self._group.rank in senders:
                    shards[shard.name] = shard.holding(data)
        return shards

    def _lay_out(
        self, entries: list[plan.Entry], shards: dict[str, Shard], deltas: dict[str, Delta]
    ) -> tuple[Specs, list[Part]]:
        """Collective: what to declare, and this rank's parts, with the batch's tensors numbered from 0.

        A tensor goes as a delta only if each of its senders has one.
        """
        offered = self._group.gather({name: delta.change for name, delta in deltas.items()})
        specs, parts, tensor = [], [], 0
        for entry in entries:
            spec, name = entry.spec(), entry.offer.name
            changes = [offered[sender][name] for sender in entry.senders if name in offered[sender]]
            as_delta = 0 < len(changes) == len(entry.senders) and declare_delta(spec, changes)
            if (shard := shards.get(name)) and as_delta:
                parts += deltas[name].parts(tensor, shard.shape, changes, entry.senders.index(self._group.rank))
            elif shard:
                parts.append(Part(tensor, shard.runs(ITEM_SIZES[shard.dtype]), shard.read()))
            specs.append(spec)
            tensor += 1 + len(entry.offer.more_names)
        return specs, parts

    def _declare(self, specs: Specs, is_last: bool) -> bytes:
        """On the first rank, once every upload so far has ended."""
        if not self._remote.state.push_id:
            self._remote.begin(specs, is_last)
        else:
            due = self._request.base.in_place or self._unflushed_bytes >= plan.FLUSH_BYTES
            if due and specs and self._request.HasField("base"):
                self._remote.flush()
                self._unflushed_bytes = 0
            self._remote.declare(specs)
        serialised: bytes = self._remote.state.SerializeToString()
        return serialised

    def _note(self, phase: str) -> None:
        self._seconds.setdefault(phase, time.monotonic() - self._started)
