"""The calls of `moiety.Client` that change or inspect weights."""

import collections
import contextlib
import functools
import operator
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from moiety.connection import Connection
from moiety.errors import Error
from moiety.push import handover, sources
from moiety.push.bundles import Unlike
from moiety.push.delta import Baseline
from moiety.push.group import Group
from moiety.push.manifest import Bundler
from moiety.push.transaction import PushReport, Transaction
from moiety.push.upload import TRANSPORTS, UNSHARED, Uploader
from moiety.v1 import weights_pb2, weights_pb2_grpc

Running = Literal["finish", "keep", "recompute", "abort"]
Transport = Literal["auto", "grpc", "shared_memory", "cuda_ipc"]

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
    resident: bool  # In a device slot, and not only in the host cache.


class WeightsClient:
    def __init__(self, connection: Connection) -> None:
        self.last_push: PushReport | None = None
        self.__connection = connection
        self.__stub = weights_pb2_grpc.WeightsStub(connection.channel)
        self.__baseline: Baseline | None = None
        self.__bundler = Bundler()

    def push_adapter(
        self,
        name: str,
        source: Any,
        config: Any = None,
        peft_adapter: str = "default",
        *,
        version: int | None = None,
        if_version: int | None = None,
        running: Running | None = None,
        group: Any = None,
        transport: Transport = "auto",
        connections: int = 8,
        idle_timeout: float | None = None,
        progress: bool | None = None,
    ) -> int:
        """Adds or replaces an adapter, and returns its version once new requests use it.

        `source` is a PEFT model or folder (`peft_adapter` picks one of its adapters), or (name, tensor) pairs with a
        `config`. By default running requests finish on the old version. See `push_weights` for the rest.
        """
        ranks, request, transport = Group(group), weights_pb2.BeginPushRequest(), self.__choose(transport)

        def prepare() -> sources.Pairs:
            _configure(request, version, if_version, running, idle_timeout)
            _set_transport(request, transport, connections)
            request.adapter.name = _text(name)
            request.adapter.config_json = sources.adapter_config(source, config, peft_adapter)
            return sources.adapter_pairs(source, peft_adapter)

        with _drained(source) as source:
            pairs = ranks.attempt(prepare)
            uploader = functools.partial(Uploader, self.__connection, transport, connections, progress)
            with contextlib.suppress(Unlike):  # Only a collection that one process pushes can raise it.
                return self.__push(ranks, request, pairs, uploader(), self.__bundler)
            fresh = Bundler()  # Not shared yet, or another thread could give it something to presume.
            pushed = self.__push(ranks, request, pairs, uploader(), fresh)
            self.__bundler = fresh
            return pushed

    def push_weights(
        self,
        source: Any,
        *,
        partial: bool = False,
        version: int | None = None,
        if_version: int | None = None,
        running: Running | None = None,
        group: Any = None,
        delta: bool = False,
        in_place: bool = False,
        transport: Transport = "auto",
        connections: int = 8,
        idle_timeout: float | None = None,
        progress: bool | None = None,
    ) -> int:
        """Replaces the base weights on every rank between the same two steps, and returns their version.

        Args:
            source: (name, tensor) pairs, a state dict, a model or a checkpoint folder.
            partial: Weights that are not given keep their values.
            version: The new version; by default one more than before.
            if_version: Refuse unless this is the version being replaced.
            running: What happens to running requests; by default they keep going with their cache.
            group: A `torch.distributed` group whose ranks all make this call, each with its own shards.
            delta: Keep a host copy of the weights, and from the second such push on send only what has changed.
            in_place: Pause and overwrite the live weights, where staging cannot fit. After a failure the engine
                refuses to generate until a whole push succeeds.
            transport: "auto" is "grpc", or under TLS "shared_memory" for an engine on this host. "cuda_ipc"
                hands tensors on a GPU to an engine on this host, through up to 2 GiB of that GPU's free memory.
            connections: The most per engine host.
            idle_timeout: The engine gives the push up after this many silent seconds; by default 120.
            progress: Whether to show a bar; by default on a terminal, after a second.
        """
        ranks, request, transport = Group(group), weights_pb2.BeginPushRequest(), self.__choose(transport)
        baseline = (self.__baseline or Baseline()) if delta else None
        self.__baseline = None

        def prepare() -> sources.Pairs:
            if delta and in_place:
                raise Error("a delta is verified before anything changes, so it cannot be pushed in place")
            builds_on = baseline.version if baseline and if_version is None else if_version
            _configure(request, version, builds_on, running, idle_timeout)
            _set_transport(request, transport, connections)
            request.base.CopyFrom(weights_pb2.BaseTarget(partial=partial, in_place=in_place))
            return sources.weight_pairs(source)

        with _drained(source) as source:
            pairs = ranks.attempt(prepare)
            uploader = Uploader(self.__connection, transport, connections, progress)
            pushed = self.__push(ranks, request, pairs, uploader, self.__bundler, baseline)
        if baseline:
            baseline.version, self.__baseline = pushed, baseline
        return pushed

    def load_adapter(self, name: str, folder: str | os.PathLike[str], *, pinned: bool = False) -> int:
        """Pushes a PEFT folder of this machine, pins it if asked, and returns its version."""
        version = self.push_adapter(name, folder)
        if pinned:
            self.pin_adapter(name)
        return version

    def copy_adapter(self, source: str, destination: str) -> int:
        """Freezes the current version of `source` under a new name until `unload_adapter`, and returns it."""
        request = weights_pb2.CopyAdapterRequest(source=_text(source), destination=_text(destination))
        return int(self.__connection.call(self.__stub.CopyAdapter, request).version)

    def unload_adapter(self, name: str) -> None:
        """Requests that have started on it finish."""
        self.__connection.call(self.__stub.UnloadAdapter, weights_pb2.UnloadAdapterRequest(name=_text(name)))

    def pin_adapter(self, name: str, pinned: bool = True) -> None:
        """A pinned adapter keeps its device slot, across pushes too."""
        self.__connection.call(self.__stub.PinAdapter, weights_pb2.PinAdapterRequest(name=_text(name), pinned=pinned))

    def list_adapters(self) -> list[AdapterInfo]:
        answer = self.__connection.call(self.__stub.ListAdapters, weights_pb2.ListAdaptersRequest())
        return [AdapterInfo(each.name, each.version, each.pinned, each.resident) for each in answer.adapters]

    def checksums(self, names: Iterable[str] | None = None) -> dict[str, int]:
        """Of the live base weights (default: all) by released name, the same under every layout and placement.

        `moiety.push.checksum` gives the same number for a trainer's tensor.
        """
        wanted = [_text(name) for name in ([names] if isinstance(names, str) else names or ())]
        if names is not None and not wanted:
            return {}
        answer = self.__connection.call(self.__stub.Checksums, weights_pb2.ChecksumsRequest(names=wanted))
        return {tensor.name: tensor.checksum for tensor in answer.tensors}

    def _forget_pushed_weights(self) -> None:
        """The engine has lost them, so no delta can build on them."""
        self.__baseline = None

    def __choose(self, transport: Transport) -> Transport:
        """Writers to shared memory take turns, so it is the faster way only where gRPC would encrypt."""
        return "grpc" if transport == "auto" and not self.__connection.is_secure else transport

    def __push(
        self,
        ranks: Group,
        request: weights_pb2.BeginPushRequest,
        pairs: sources.Pairs | None,
        uploader: Uploader,
        bundler: Bundler,
        baseline: Baseline | None = None,
    ) -> int:
        options = weights_pb2.BeginPushRequest()
        options.CopyFrom(request)
        if options.HasField("adapter"):
            options.adapter.ClearField("config_json")  # It may hold a path that differs from host to host.
        engine = ranks.attempt(lambda: self.__connection.instance().instance_id)
        mine = engine, self.__connection.address, (options.SerializeToString(), baseline is None)
        engines, addresses, choices = zip(*ranks.gather(mine), strict=True)
        for rank, other in enumerate(engines):
            if other != engines[0]:
                raise Error(
                    f"the ranks of a group must push to one engine, but rank 0 has reached one at {addresses[0]} and "
                    f"rank {rank} another at {addresses[rank]}; to update several, push to each in turn"
                )
        if len(set(choices)) > 1:
            raise Error("the ranks of a group must push to the same target with the same options")
        transaction = Transaction(self.__connection, ranks, uploader, request, baseline, bundler)
        report = transaction.run(() if pairs is None else pairs)
        self.last_push = report
        return report.version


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
    request.idle_timeout_seconds = idle_timeout or 0
    for field, value in (("version", version), ("if_version", if_version)):
        try:
            if value is not None:
                setattr(request, field, operator.index(value))
        except (TypeError, ValueError):
            raise Error(f"{field} must be a 64-bit integer, not {value!r}") from None


def _set_transport(request: weights_pb2.BeginPushRequest, transport: Any, connections: Any) -> None:
    if transport not in TRANSPORTS:
        raise Error(f"transport must be one of {TRANSPORTS}, not {transport!r}")
    if not isinstance(connections, int) or not 1 <= connections <= _MAX_CONNECTIONS:
        raise Error(f"connections must be from 1 to {_MAX_CONNECTIONS}, not {connections!r}")
    if transport == "cuda_ipc":
        handover.require_cuda()
    request.unshared = transport in UNSHARED
