"""The gRPC connection under a client: channels, the metadata of every call, and gRPC's errors as `moiety.Error`."""

import collections
import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from moiety.errors import Error, Restarted
from moiety.v1 import balance_pb2, engine_pb2, engine_pb2_grpc, policy_pb2, weights_pb2

Metadata = tuple[tuple[str, str], ...]
_Response = TypeVar("_Response")

API_FIELDS = sum(
    len(message.fields)
    for module in (balance_pb2, engine_pb2, policy_pb2, weights_pb2)
    for message in module.DESCRIPTOR.message_types_by_name.values()
)

_INSTANCE = "moiety-instance"
_REASON = "moiety-reason"
_FIRST_CONTACT_SECONDS = 30.0
_SILENT_SECONDS = 60.0
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # Each channel gets a TCP connection of its own.
    ("grpc.enable_http_proxy", 0),  # A cluster's http_proxy leads to the internet, not to its own nodes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)


class _Translating(contextlib.AbstractContextManager[None]):
    """Re-raises a gRPC error as `translate` returns it.

    This is a class because, from Python 3.12 on, a `contextlib.contextmanager` generator would keep the traceback in a
    reference cycle, and with it the tensors of a failed push.
    """

    def __init__(self, translate: Callable[[Any], Error]) -> None:
        self._translate = translate

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        if isinstance(failure, grpc.RpcError):
            raise self._translate(failure) from None


class Connection:
    """Bound to the first engine instance that answers: calls to any later one raise `Restarted`. Thread-safe."""

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        key = (admin_key or api_key or "").removeprefix("\ufeff").strip()  # As the engine reads a key file.
        if not (key.isascii() and key.isprintable()):
            raise Error("a key must be printable ASCII on one line")
        self.address = address
        self._authorization: Metadata = (("authorization", f"Bearer {key}"),) if key else ()
        self.credentials = credentials
        self._instance: engine_pb2.StatusResponse | None = None
        self._lock = threading.Lock()
        self._closed = False
        # A host that vanishes closes no socket, so keepalive pings during a call have to detect it. Both timeouts are
        # set because releases of gRPC differ in which one they read.
        pause = int(_SILENT_SECONDS * 1000 / 3)
        self._options = (
            *_OPTIONS,
            ("grpc.keepalive_time_ms", pause),
            ("grpc.keepalive_timeout_ms", 2 * pause),
            ("grpc.http2.ping_timeout_ms", 2 * pause),
            ("grpc.http2.max_pings_without_data", 0),
        )
        self.channel = self.open_channel()
        # By address, as in `take_channel`: those that pushes have left. A new TCP connection takes a while to get fast.
        self.spare_channels: dict[str, list[grpc.Channel]] = collections.defaultdict(list)

    def open_channel(self, address: str | None = None) -> grpc.Channel:
        """Opens a channel to the engine, or to `address` on another of its hosts. The caller closes it."""
        if self.credentials is None:
            return grpc.insecure_channel(address or self.address, self._options)
        return grpc.secure_channel(address or self.address, self.credentials, self._options)

    def take_channel(self, address: str) -> grpc.Channel:
        """A spare channel, or else a new one. An empty address is the engine's own."""
        try:
            return self.spare_channels[address].pop()
        except IndexError:
            return self.open_channel(address or None)

    def open_async_channel(self) -> grpc.aio.Channel:
        if self.credentials is None:
            return grpc.aio.insecure_channel(self.address, self._options)
        return grpc.aio.secure_channel(self.address, self.credentials, self._options)

    def instance(self, timeout: float = _FIRST_CONTACT_SECONDS) -> engine_pb2.StatusResponse:
        """The status that the engine gave at first contact. The first call of this method makes that contact."""
        if self._closed:
            raise Error(f"the client of {self.address} is closed", grpc.StatusCode.FAILED_PRECONDITION)
        with self._lock:
            if self._instance is None:
                with self.errors():
                    status = engine_pb2_grpc.EngineStub(self.channel).Status(
                        engine_pb2.StatusRequest(), metadata=self._authorization, timeout=timeout
                    )
                if status.api_fields < API_FIELDS:  # It would silently ignore the others.
                    message = f"the engine at {self.address} is older than this Python package; upgrade it"
                    raise Error(message, grpc.StatusCode.FAILED_PRECONDITION)
                self._instance = status
            return self._instance

    def bind(self, instance_id: str, timeout: float) -> None:
        """Makes first contact with this instance alone, and raises `Restarted` if another one answers.

        The first call carries no key, so that the key never reaches another engine that has taken the address.
        """
        status = engine_pb2_grpc.EngineStub(self.channel).Status
        try:
            with self.errors():
                status(engine_pb2.StatusRequest(), metadata=((_INSTANCE, instance_id),), timeout=timeout)
        except Error as error:
            if error.code == grpc.StatusCode.FAILED_PRECONDITION:
                raise Restarted(f"another engine now answers at {self.address}") from None
            if error.code != grpc.StatusCode.UNAUTHENTICATED:  # The engine checks the instance before the key.
                raise
        if self.instance(timeout).instance_id != instance_id:
            raise Restarted(f"another engine now answers at {self.address}")

    def metadata(self) -> Metadata:
        """The metadata that every call must carry: the key, and the id of the instance that the client is bound to."""
        return (*self._authorization, (_INSTANCE, self.instance().instance_id))

    def call(self, method: Callable[..., _Response], request: Any, timeout: float | None = None) -> _Response:
        with self.errors():
            return method(request, metadata=self.metadata(), timeout=timeout)

    def errors(self) -> contextlib.AbstractContextManager[None]:
        """A context in which gRPC's errors are raised as `Error` or `Restarted`."""
        return _Translating(self.translate)

    def close(self) -> None:
        self._closed = True
        for channel in sum(self.spare_channels.values(), [self.channel]):
            channel.close()

    def translate(self, failure: Any) -> Error:
        """The `Error` for a failed gRPC call."""
        code, message = failure.code(), failure.details() or failure.code().name
        trailers = {key: value for key, value in failure.trailing_metadata() or ()}
        answering = trailers.get(_INSTANCE)
        if answering and self._instance and answering != self._instance.instance_id:
            return Restarted(
                f"the engine at {self.address} has restarted and lost what was pushed to it; "
                "make a new client and push again"
            )
        if code == grpc.StatusCode.UNAVAILABLE:
            message = f"the engine at {self.address} is unavailable: {message}"
        return Error(message, code, trailers.get(_REASON, ""))
