"""Errors as HTTP statuses and JSON bodies in OpenAI's format."""

from typing import Any

import grpc

from moiety.errors import Error, Restarted

_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.OUT_OF_RANGE: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.FAILED_PRECONDITION: 503,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.status = message, status
        self._param, self._code = param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self._param, "code": self._code}}


def from_engine(error: Error) -> ApiError:
    if isinstance(error, Restarted):
        message = "the engine has restarted and lost what was pushed to it; push again and restart the gateway"
        return ApiError(message, 503, code="engine_restarted")
    status = _STATUSES.get(error.code, 500)
    return ApiError(error.message, status, param="model" if status == 404 else None, code=_CODES.get(status))


def no_such_model(name: str) -> ApiError:
    return ApiError(f"there is no model {name!r}; /v1/models lists them", 404, param="model", code="model_not_found")
