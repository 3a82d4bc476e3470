"""The exceptions that the package raises."""

import difflib
from collections.abc import Iterable

import grpc


class Error(Exception):
    """A refusal or a failure, with the engine's message.

    `code` is a `grpc.StatusCode`. Where one code has several causes that a program must tell apart, `reason` names the
    cause; otherwise it is empty.
    """

    def __init__(
        self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT, reason: str = ""
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.reason = reason


class Restarted(Error):
    """Another engine instance answers at the address, so earlier pushes are gone. Make a new client and push again."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.FAILED_PRECONDITION) -> None:
        super().__init__(message, code)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns "; did you mean X?" for the known word nearest to `word`, or "" if none is near."""
    return "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(word, known, 1))
