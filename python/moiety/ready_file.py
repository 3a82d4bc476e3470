"""Finds an engine through the file that `moiety serve --ready-file` writes."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from moiety.errors import Error

if TYPE_CHECKING:
    from moiety.client import Client

_NOT_UP_YET = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


def wait_for_engine(path: str | os.PathLike[str], timeout: float, make_client: Callable[[str], "Client"]) -> "Client":
    """Returns `make_client(address)` once the file names an engine that answers."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            address = Path(path).read_text().strip()
        except FileNotFoundError:
            address = ""
        problem = "it does not exist or is empty"
        if address:
            client = make_client(address)
            try:
                client.connection.instance(timeout=min(max(deadline - time.monotonic(), 1), 5))
                return client
            except Error as error:
                client.close()
                if error.code not in _NOT_UP_YET:
                    raise
                problem = error.message
        if time.monotonic() >= deadline:
            message = f"no engine through {os.fspath(path)} after {timeout:g} s: {problem}"
            raise Error(message, grpc.StatusCode.DEADLINE_EXCEEDED)
        time.sleep(0.1)
