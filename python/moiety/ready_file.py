"""Finds an engine through the file that `moiety serve --ready-file FILE` writes.

FILE holds the engine's address, and FILE.instance its instance id. A crash leaves both behind, and another engine may
take the address, so only an engine with that id is accepted.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from moiety.errors import Error, Restarted

if TYPE_CHECKING:
    from moiety.client import Client

# UNIMPLEMENTED is the answer of another gRPC program that has taken the port.
_NOT_UP_YET = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNIMPLEMENTED)


def wait_for_engine(path: str | os.PathLike[str], timeout: float, make_client: Callable[[str], "Client"]) -> "Client":
    """Returns `make_client(address)` once the engine that wrote the file answers."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return _connect(os.path.realpath(path), make_client, min(max(deadline - time.monotonic(), 1), 5))
        except Error as error:
            if error.code not in _NOT_UP_YET:
                raise
            if time.monotonic() >= deadline:
                message = f"no engine through {os.fspath(path)} after {timeout:g} s: {error.message}"
                raise Error(message, grpc.StatusCode.DEADLINE_EXCEEDED) from None
        time.sleep(0.1)


def _connect(path: str, make_client: Callable[[str], "Client"], timeout: float) -> "Client":
    address, instance_id = _read(path), _read(f"{path}.instance")
    if not address:
        raise Error("it does not exist or is empty", grpc.StatusCode.UNAVAILABLE)
    if not instance_id:
        message = f"{path}.instance, which says whose file it is, is missing; copy it too, or use Client({address!r})"
        raise Error(message, grpc.StatusCode.UNAVAILABLE)
    client = make_client(address)
    try:
        client.connection.bind(instance_id, timeout)
    except Error as error:
        client.close()
        if isinstance(error, Restarted):
            raise Error(f"it is stale, and {error.message}", grpc.StatusCode.UNAVAILABLE) from None
        raise
    return client


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8").strip()
    except FileNotFoundError:
        return ""
