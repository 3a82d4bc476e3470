"""Channels to one engine instance, with its key, and the translation of gRPC's errors."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from moiety.errors import Error, Restarted
from moiety.plain_channel import Metadata, PlainChannel, is_plain
from moiety.v1 import engine_pb2, engine_pb2_grpc

_Response = TypeVar("_Response")

_INSTANCE = "moiety-instance"
_FIRST_CONTACT_SECONDS = 30.0
_SILENT_SECONDS = 60.0
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # Each channel gets a TCP connection of its own.
    ("grpc.enable_http_proxy", 0),  # A cluster's http_proxy is for the way out, not for its own nodes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)


class _Translating(contextlib.AbstractContextManager[None]):
    """From Python 3.12 on, a generator in its place would keep a traceback, and so its tensors, in a cycle."""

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
        self._credentials = credentials
        self._instance: engine_pb2.StatusResponse | None = None
        self._lock = threading.Lock()
        self._closed = False
        # A host that vanishes closes no socket; pings during a call find that out. Releases of gRPC differ in
        # which timeout they read.
        pause = int(_SILENT_SECONDS * 1000 / 3)
        self._options = (
            *_OPTIONS,
            ("grpc.keepalive_time_ms", pause),
            ("grpc.keepalive_timeout_ms", 2 * pause),
            ("grpc.http2.ping_timeout_ms", 2 * pause),
            ("grpc.http2.max_pings_without_data", 0),
        )
        self.channel = self.open_channel()

    @property
    def is_secure(self) -> bool:
        return self._credentials is not None

    def open_channel(self, address: str | None = None) -> grpc.Channel:
        """A new channel, to this address or to another of the same engine. The caller closes it."""
        if self._credentials is None:
            return grpc.insecure_channel(address or self.address, self._options)
        return grpc.secure_channel(address or self.address, self._credentials, self._options)

    def open_upload_channel(self, address: str | None = None) -> grpc.Channel | PlainChannel:
        """As `open_channel`, for streams of serialised messages alone. grpcio keeps TLS and its own address schemes."""
        if not self.is_secure and is_plain(address or self.address):
            return PlainChannel(address or self.address, _SILENT_SECONDS)
        return self.open_channel(address)

    def open_async_channel(self) -> grpc.aio.Channel:
        if self._credentials is None:
            return grpc.aio.insecure_channel(self.address, self._options)
        return grpc.aio.secure_channel(self.address, self._credentials, self._options)

    def instance(self, timeout: float = _FIRST_CONTACT_SECONDS) -> engine_pb2.StatusResponse:
        """The engine's status at first contact, which this makes if there has been none."""
        if self._closed:
            raise Error(f"the client of {self.address} is closed", grpc.StatusCode.FAILED_PRECONDITION)
        with self._lock:
            if self._instance is None:
                with self.errors():
                    self._instance = engine_pb2_grpc.EngineStub(self.channel).Status(
                        engine_pb2.StatusRequest(), metadata=self._authorization, timeout=timeout
                    )
            return self._instance

    def metadata(self) -> Metadata:
        """What every call must carry."""
        return (*self._authorization, (_INSTANCE, self.instance().instance_id))

    def call(self, method: Callable[..., _Response], request: Any, timeout: float | None = None) -> _Response:
        with self.errors():
            return method(request, metadata=self.metadata(), timeout=timeout)

    def errors(self) -> contextlib.AbstractContextManager[None]:
        """Raises gRPC's errors as `Error` or `Restarted`."""
        return _Translating(self._translate)

    def close(self) -> None:
        self._closed = True
        self.channel.close()

    def _translate(self, failure: Any) -> Error:
        code, message = failure.code(), failure.details() or failure.code().name
        answering = next((value for key, value in failure.trailing_metadata() or () if key == _INSTANCE), None)
        if answering and self._instance and answering != self._instance.instance_id:
            return Restarted(
                f"the engine at {self.address} has restarted and lost what was pushed to it; "
                "make a new client and push again"
            )
        if code == grpc.StatusCode.UNAVAILABLE:
            message = f"the engine at {self.address} is unavailable: {message}"
        return Error(message, code)
