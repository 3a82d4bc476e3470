"""What the package raises."""

import difflib
from collections.abc import Iterable

import grpc


class Error(Exception):
    """A refusal or a failure, with the engine's message. `code` is a `grpc.StatusCode`."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.message = message
        self.code = code


class Restarted(Error):
    """Another engine instance answers at the address, so earlier pushes are gone. Make a new client and push again."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.FAILED_PRECONDITION) -> None:
        super().__init__(message, code)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of a message, with the nearest known word; empty if none is near."""
    return "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(word, known, 1))
