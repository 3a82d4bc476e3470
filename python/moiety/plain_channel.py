"""Client-streaming gRPC calls without TLS, whose messages go from their own memory straight to the socket.

grpcio copies each message while it holds the interpreter's lock, so a process sends no faster than one core copies,
over however many connections. Here h2 keeps HTTP/2's state, and the only copy is the kernel's, in each thread.
"""

import contextlib
import functools
import logging
import re
import select
import socket
import struct
import sys
import threading
import urllib.parse
from collections.abc import Callable, Iterable
from typing import Any

import grpc
import h2.config
import h2.connection
import h2.events
import h2.exceptions

Metadata = tuple[tuple[str, str], ...]

# Any other target is in one of gRPC's own schemes.
_HOST_AND_PORT = re.compile(r"(?!(?:unix|unix-abstract|dns|xds):)(?:([\w.-]+)|\[([\da-fA-F:.]+)\]):(\d+)", re.ASCII)
_CODES = {str(code.value[0]): code for code in grpc.StatusCode}
_STREAM = 1
_DATA_HEADER = struct.pack(">BBI", 0, 0, _STREAM)  # After the length: the type, the flags and the stream.
_MOST_BUFFERS = 512  # Within what one system call takes.


# hpack logs every header at the level DEBUG, and one of ours holds the key.
_own_thread = threading.local()
for _logger in ("hpack.hpack", "hpack.table"):
    logging.getLogger(_logger).addFilter(lambda _: not getattr(_own_thread, "calling", False))


def is_plain(address: str) -> bool:
    return sys.platform == "linux" and _HOST_AND_PORT.fullmatch(address) is not None


class CallFailure(grpc.RpcError):
    """Answers as grpcio's errors do."""

    def __init__(self, code: grpc.StatusCode, details: str, trailers: Metadata = ()) -> None:
        super().__init__(details)
        self._code, self._details, self._trailers = code, details, trailers

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details

    def trailing_metadata(self) -> Any:
        return self._trailers


class PlainChannel:
    """Stands in for a `grpc.Channel`. Each call has a connection of its own, and any thread may `close`."""

    def __init__(self, address: str, silent_seconds: float) -> None:
        self._address = address
        self._silent_seconds = silent_seconds
        self._sockets: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._closed = False

    def stream_unary(self, method: str) -> Callable[..., None]:
        """The call takes serialised messages, has no deadline, and drops the response."""
        return functools.partial(self._call, method)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for open_socket in self._sockets:
                _hang_up(open_socket)

    def _call(self, method: str, messages: Iterable[bytes], metadata: Metadata, timeout: None = None) -> None:
        headers = [(":method", "POST"), (":scheme", "http"), (":path", method), (":authority", self._address)]
        headers += [("content-type", "application/grpc"), ("te", "trailers"), *metadata]
        try:
            with contextlib.ExitStack() as cleanup:
                _own_thread.calling = True
                cleanup.callback(setattr, _own_thread, "calling", False)
                trailers = _Call(self._connect(cleanup), self._silent_seconds).run(headers, messages)
        except (OSError, UnicodeError, h2.exceptions.H2Error) as error:
            if self._closed:
                raise CallFailure(grpc.StatusCode.CANCELLED, "the channel was closed") from None
            raise CallFailure(grpc.StatusCode.UNAVAILABLE, str(error) or repr(error)) from None
        if "grpc-status" not in trailers:
            problem = f"the answer has the HTTP status {trailers.get(':status')} and no gRPC status"
            raise CallFailure(grpc.StatusCode.UNAVAILABLE, problem)
        code = _CODES.get(trailers["grpc-status"], grpc.StatusCode.UNKNOWN)
        if code != grpc.StatusCode.OK:
            raise CallFailure(code, urllib.parse.unquote(trailers.get("grpc-message", "")), tuple(trailers.items()))

    def _connect(self, cleanup: contextlib.ExitStack) -> socket.socket:
        parts = _HOST_AND_PORT.fullmatch(self._address)
        assert parts, self._address
        opened = socket.create_connection((parts[1] or parts[2], int(parts[3])), self._silent_seconds / 3)
        cleanup.callback(self._forget, opened)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        opened.settimeout(self._silent_seconds)
        with self._lock:
            if self._closed:
                raise ConnectionAbortedError
            self._sockets.add(opened)
        return opened

    def _forget(self, opened: socket.socket) -> None:
        with self._lock:
            self._sockets.discard(opened)
        _hang_up(opened)
        opened.close()


def _hang_up(opened: socket.socket) -> None:
    """Unlike closing, it wakes other threads, and works though a forked process has the socket too."""
    with contextlib.suppress(OSError):
        opened.shutdown(socket.SHUT_RDWR)


class _Call:
    def __init__(self, connected: socket.socket, silent_seconds: float) -> None:
        self._socket = connected
        self._silent_seconds = silent_seconds
        self._incoming = select.poll()
        self._incoming.register(connected, select.POLLIN)
        self._http = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="latin-1"))
        self._unsent: list[bytes | memoryview] = []
        self._answer: dict[str, str] = {}  # Headers and trailers.
        self._ended = False

    def run(self, headers: list[tuple[str, str]], messages: Iterable[bytes]) -> dict[str, str]:
        """Stops early if the server does."""
        self._http.initiate_connection()
        self._http.send_headers(_STREAM, headers)
        self._flush()
        for message in messages:
            self._send(memoryview(struct.pack(">?I", False, len(message))))
            self._send(memoryview(message))
            self._flush()
            if self._incoming.poll(0):
                self._receive()
            if self._ended:
                return self._answer
        self._http.end_stream(_STREAM)
        while not self._ended:
            self._receive()
        return self._answer

    def _send(self, data: memoryview) -> None:
        while data and not self._ended:
            size = min(len(data), self._http.local_flow_control_window(_STREAM), self._http.max_outbound_frame_size)
            if size <= 0:
                self._receive()
                continue
            # h2's send_data would copy the bytes.
            self._unsent += [self._http.data_to_send(), size.to_bytes(3, "big") + _DATA_HEADER, data[:size]]
            self._http.outbound_flow_control_window -= size
            self._http.streams[_STREAM].outbound_flow_control_window -= size
            data = data[size:]
            if len(self._unsent) >= _MOST_BUFFERS:
                self._flush()

    def _flush(self) -> None:
        buffers = [memoryview(buffer) for buffer in (*self._unsent, self._http.data_to_send()) if buffer]
        self._unsent = []
        # If the server has hung up, its last words are still to be read.
        with contextlib.suppress(ConnectionError):
            while buffers:
                sent = self._socket.sendmsg(buffers, (), socket.MSG_NOSIGNAL)
                while buffers and sent >= len(buffers[0]):
                    sent -= len(buffers.pop(0))
                if sent:
                    buffers[0] = buffers[0][sent:]

    def _receive(self) -> None:
        self._flush()
        # A host that vanishes closes no socket; a ping finds that out.
        if not self._incoming.poll(1000 * self._silent_seconds / 3):
            self._http.ping(bytes(8))
            self._flush()
            if not self._incoming.poll(2000 * self._silent_seconds / 3):
                raise TimeoutError(f"it has been silent for {self._silent_seconds:g} seconds")
        received = self._socket.recv(1 << 16)
        if not received:
            raise ConnectionError("it closed the connection")
        for event in self._http.receive_data(received):
            if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                self._answer.update((str(name), str(value)) for name, value in event.headers or ())
            elif isinstance(event, h2.events.StreamEnded):
                self._ended = True
            elif isinstance(event, h2.events.StreamReset | h2.events.ConnectionTerminated) and not self._ended:
                raise ConnectionError(f"it broke off the call, with HTTP/2's error code {event.error_code}")
