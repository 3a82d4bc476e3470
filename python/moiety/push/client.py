"""The calls of `moiety.Client` that change or inspect weights."""

import collections
import contextlib
import operator
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from moiety.connection import Connection
from moiety.errors import Error
from moiety.push import cuda_ipc, sources
from moiety.push.delta import Baseline
from moiety.push.engine import Engine
from moiety.push.group import Group
from moiety.push.own_commits import OwnCommits
from moiety.push.policy_check import PolicyCheck
from moiety.push.transaction import PushReport, Transaction
from moiety.push.upload import TRANSPORTS, UploadOptions
from moiety.v1 import weights_pb2

Running = Literal["finish", "keep", "recompute", "abort"]
TransportName = Literal["auto", "grpc", "shared_memory", "cuda_ipc"]

_POLICIES = {
    None: weights_pb2.RUNNING_POLICY_UNSPECIFIED,
    "finish": weights_pb2.RUNNING_POLICY_FINISH,
    "keep": weights_pb2.RUNNING_POLICY_KEEP,
    "recompute": weights_pb2.RUNNING_POLICY_RECOMPUTE,
    "abort": weights_pb2.RUNNING_POLICY_ABORT,
}
_MAX_CONNECTIONS = 64


@dataclass(frozen=True)
class AdapterInfo:
    name: str
    version: int
    pinned: bool
    resident: bool  # In an adapter slot, and not only in the host cache.


class WeightsClient:
    def __init__(self, connection: Connection) -> None:
        self.last_push: PushReport | None = None
        self.__connection = connection
        self.__engine = Engine(connection)
        self.__stub = self.__engine.stub
        self.__baseline: Baseline | None = None
        self.__policy = PolicyCheck(connection)
        self._own_commits = OwnCommits()

    def push_adapter(
        self,
        name: str,
        source: Any,
        config: Any = None,
        peft_adapter: str = "default",
        *,
        allow_mismatch: bool = False,
        version: int | None = None,
        if_version: int | None = None,
        running: Running | None = None,
        group: Any = None,
        transport: TransportName = "auto",
        connections: int = 8,
        idle_timeout: float | None = None,
        progress: bool | None = None,
    ) -> int:
        """Adds or replaces an adapter, and returns its version once new requests use it.

        `source` is a PEFT model or folder (`peft_adapter` picks one of its adapters), or (name, tensor) pairs with a
        `config`. A model is refused unless its base weights and config are the engine's and it applies this adapter
        alone, or `allow_mismatch` is set. By default running requests finish on the old version.
        See `push_weights` for the rest.
        """
        ranks, request = Group(group), weights_pb2.BeginPushRequest()

        def prepare() -> sources.Source:
            _configure(request, version, if_version, running, idle_timeout)
            request.adapter.name = _text(name)
            tensors, request.adapter.config_json = sources.adapter_source(source, config, peft_adapter)
            return tensors

        def check() -> None:
            if base_id := self.__policy.check_adapter(source, peft_adapter, ranks):
                request.if_base_id = base_id

        with _drained(source) as source:
            options = UploadOptions(transport, connections, progress)
            return self.__push(ranks, request, prepare, None if allow_mismatch else check, options, source)

    def push_weights(
        self,
        source: Any,
        *,
        partial: bool = False,
        allow_mismatch: bool = False,
        version: int | None = None,
        if_version: int | None = None,
        running: Running | None = None,
        group: Any = None,
        delta: bool = False,
        in_place: bool = False,
        transport: TransportName = "auto",
        connections: int = 8,
        idle_timeout: float | None = None,
        progress: bool | None = None,
    ) -> int:
        """Replaces the base weights on every rank between the same two steps, and returns their version.

        Args:
            source: (name, tensor) pairs, a state dict, a model or a checkpoint folder.
            partial: Weights that are not given keep their values.
            allow_mismatch: Push a model or folder even if its config would compute otherwise than the engine's.
            version: The new version; by default one more than before.
            if_version: Refuse unless this is the version being replaced.
            running: What happens to running requests; by default they keep going with their cache.
            group: A `torch.distributed` group whose ranks all make this call, each with its own shards.
            delta: Keep a host copy of the weights, and from the second such push on send only what has changed.
            in_place: Pause and overwrite the live weights, where staging cannot fit. After a failure the engine
                refuses to generate until a whole push succeeds.
            transport: "auto" takes "cuda_ipc" for GPU tensors that an engine on this host can reach, through up to
                2 GiB of that GPU's free memory; else "shared_memory" on this host; else "grpc".
            connections: The most threads that send to each engine host; over gRPC, each has a connection.
            idle_timeout: The engine gives the push up after this many silent seconds; by default 120.
            progress: Whether to show a bar; by default on a terminal, after a second.
        """
        ranks, request = Group(group), weights_pb2.BeginPushRequest()
        baseline = (self.__baseline or Baseline()) if delta else None
        self.__baseline = None

        def prepare() -> sources.Source:
            if delta and in_place:
                raise Error("a delta is verified before anything changes, so it cannot be pushed in place")
            builds_on = baseline.version if baseline and if_version is None else if_version
            _configure(request, version, builds_on, running, idle_timeout)
            request.base.CopyFrom(weights_pb2.BaseTarget(partial=partial, in_place=in_place))
            return sources.weight_source(source)

        def check() -> None:
            ranks.gather(ranks.attempt(lambda: self.__policy.check_config(source)))

        with _drained(source) as source:
            options = UploadOptions(transport, connections, progress)
            pushed = self.__push(ranks, request, prepare, None if allow_mismatch else check, options, source, baseline)
        if baseline:
            baseline.version, self.__baseline = pushed, baseline
        return pushed

    def abort_push(self, push_id: str) -> None:
        """Ends one of `status().open_pushes`, whoever is sending it. The old version keeps serving."""
        self.__connection.call(self.__stub.AbortPush, weights_pb2.AbortPushRequest(push_id=_text(push_id)))

    def load_adapter(self, name: str, folder: str | os.PathLike[str], *, pinned: bool = False) -> int:
        """Pushes a PEFT folder of this machine, pins it if asked, and returns its version."""
        version = self.push_adapter(name, folder)
        if pinned:
            self.pin_adapter(name)
        return version

    def copy_adapter(self, source: str, destination: str) -> int:
        """Freezes the current version of `source` under a new name until `unload_adapter`, and returns it."""
        request = weights_pb2.CopyAdapterRequest(source=_text(source), destination=_text(destination))
        self._own_commits.forget(request.destination)
        return int(self.__connection.call(self.__stub.CopyAdapter, request).version)

    def unload_adapter(self, name: str) -> None:
        """Requests that have started on it finish."""
        self.__connection.call(self.__stub.UnloadAdapter, weights_pb2.UnloadAdapterRequest(name=_text(name)))
        self._own_commits.forget(name)

    def pin_adapter(self, name: str, pinned: bool = True) -> None:
        """A pinned adapter keeps its adapter slot, across pushes too."""
        self.__connection.call(self.__stub.PinAdapter, weights_pb2.PinAdapterRequest(name=_text(name), pinned=pinned))

    def list_adapters(self) -> list[AdapterInfo]:
        answer = self.__connection.call(self.__stub.ListAdapters, weights_pb2.ListAdaptersRequest())
        return [AdapterInfo(each.name, each.version, each.pinned, each.resident) for each in answer.adapters]

    def checksums(self, names: Iterable[str] | None = None) -> dict[str, int]:
        """A checksum of each live base weight (default: all) by its released name, whatever the layout.

        `moiety.push.checksum` gives the same number for a trainer's tensor.
        """
        wanted = [_text(name) for name in ([names] if isinstance(names, str) else names or ())]
        if names is not None and not wanted:
            return {}
        answer = self.__connection.call(self.__stub.Checksums, weights_pb2.ChecksumsRequest(names=wanted))
        return {tensor.name: tensor.checksum for tensor in answer.tensors}

    def _forget_pushed_weights(self) -> None:
        """The engine has lost them, so no delta can build on them and no trainer's base can be compared with them."""
        self.__policy = PolicyCheck(self.__connection)
        self.__baseline = None

    def __push(
        self,
        ranks: Group,
        request: weights_pb2.BeginPushRequest,
        prepare: Callable[[], sources.Source],
        check_policy: Callable[[], None] | None,
        options: UploadOptions,
        given: Any,
        baseline: Baseline | None = None,
    ) -> int:
        """`prepare` fills in `request`, and makes a source of what the caller has `given`.

        It runs here so that an error on one trainer rank is raised on all.
        """
        started = time.monotonic()
        ranks.attempt(lambda: _check_upload_options(options))
        source = ranks.attempt(prepare)
        self.__require_agreement(ranks, request, (baseline is None, check_policy is None))
        assert source is not None
        if check_policy is not None:
            check_policy()
        target = request.adapter.name if request.HasField("adapter") else None
        version = request.version if request.HasField("version") else None
        # A trainer that gives no version has no step of its own by which to recognise another run's samples.
        sole_trainer = version is None and hasattr(given, "state_dict")
        with self._own_commits.pushing(target, version):
            report = Transaction(self.__engine, ranks, request, options, baseline, started).run(source)
            self._own_commits.record(target, report.version, report.commit_id, sole_trainer=sole_trainer)
        self.last_push = report
        return report.version

    def __require_agreement(self, ranks: Group, request: weights_pb2.BeginPushRequest, flags: tuple[bool, ...]) -> None:
        options = weights_pb2.BeginPushRequest()
        options.CopyFrom(request)
        if options.HasField("adapter"):
            options.adapter.ClearField("config_json")  # It may hold a path that differs from host to host.
        engine = ranks.attempt(lambda: self.__connection.instance().instance_id)
        mine = engine, self.__connection.address, (options.SerializeToString(), flags)
        engines, addresses, choices = zip(*ranks.gather(mine), strict=True)
        for rank, other in enumerate(engines):
            if other != engines[0]:
                raise Error(
                    f"the ranks of a group must push to one engine, but rank 0 has reached one at {addresses[0]} and "
                    f"rank {rank} another at {addresses[rank]}; to update several, push to each in turn"
                )
        if len(set(choices)) > 1:
            raise Error("the ranks of a group must push to the same target with the same options")


@contextlib.contextmanager
def _drained(source: Any) -> Iterator[Any]:
    """After a refusal, runs a lazy source to its end: other ranks may be waiting in its collectives."""
    if sources.is_lazy(source):
        source = iter(source)
    try:
        yield source
    except Exception:
        if isinstance(source, Iterator):
            collections.deque(source, maxlen=0)
        raise


def _text(name: Any) -> str:
    if not isinstance(name, str):
        raise Error(f"a name must be a string, not {type(name).__name__}")
    return name.encode(errors="backslashreplace").decode()


def _configure(
    request: weights_pb2.BeginPushRequest, version: Any, if_version: Any, running: Any, idle_timeout: float | None
) -> None:
    if running not in _POLICIES:
        raise Error(f'running must be "finish", "keep", "recompute" or "abort", not {running!r}')
    request.running = _POLICIES[running]
    request.unshared = True  # No transport writes to the staging memory itself.
    request.idle_timeout_seconds = idle_timeout or 0
    for field, value in (("version", version), ("if_version", if_version)):
        try:
            if value is not None:
                setattr(request, field, operator.index(value))
        except (TypeError, ValueError):
            raise Error(f"{field} must be a 64-bit integer, not {value!r}") from None


def _check_upload_options(options: UploadOptions) -> None:
    if options.transport not in ("auto", *TRANSPORTS):
        raise Error(f'transport must be "auto" or one of {list(TRANSPORTS)}, not {options.transport!r}')
    if not isinstance(options.connections, int) or not 1 <= options.connections <= _MAX_CONNECTIONS:
        raise Error(f"connections must be from 1 to {_MAX_CONNECTIONS}, not {options.connections!r}")
    if options.transport == "cuda_ipc":
        cuda_ipc.require_cuda()
