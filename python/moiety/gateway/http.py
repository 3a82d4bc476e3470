"""What all endpoints share: the caller, the body, the `model` field, and JSON for replies and errors."""

import logging
from dataclasses import dataclass

import pydantic_core
from aiohttp import web
from aiohttp.typedefs import Handler

from moiety.errors import Error
from moiety.gateway.body import Json
from moiety.gateway.engine import Caller, Engine
from moiety.gateway.errors import ApiError, from_engine
from moiety.text import Tokenizer

_log = logging.getLogger("moiety.gateway")


@dataclass(frozen=True)
class Gateway:
    engine: Engine
    tokenizer: Tokenizer
    name: str  # The `model` by which requests ask for the base model.
    max_body_bytes: int

    def caller(self, http: web.Request) -> Caller:
        return Caller(self.engine, http.headers.get("Authorization", ""))

    async def checked_caller(self, http: web.Request) -> Caller:
        """A caller whose key the engine has accepted."""
        caller = self.caller(http)
        await caller.status()
        return caller

    async def adapter_for(self, caller: Caller, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the base model."""
        if model != self.name:
            return model
        if self.name in await caller.adapters():
            raise ApiError(
                f"{self.name!r} names both the base model and an adapter; push the adapter under another name and "
                "unload this one, or restart the gateway with another --served-model-name",
                param="model",
            )
        return None

    async def body(self, http: web.Request) -> bytes:
        """Call it only after the engine has accepted the caller's key."""
        if http.content_type != "application/json":  # Browsers let any web page post other types to this port.
            raise ApiError("send the header `Content-Type: application/json`", 415)
        body = bytearray()
        while max(http.content_length or 0, len(body)) <= self.max_body_bytes:
            if not (piece := await http.content.readany()):
                return bytes(body)
            body += piece
        raise ApiError(f"the body is longer than the gateway's --max-body-bytes, {self.max_body_bytes}", 413)


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        refusal = ApiError(f"{request.method} {request.raw_path.partition('?')[0]}: {error.reason}", error.status)
    except Exception as error:
        refusal = explained(error)
    response = json_response(refusal.body, refusal.status)
    if refusal.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def explained(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Error):
        return from_engine(error)
    if isinstance(error, web.RequestPayloadError | ConnectionError):
        return ApiError("the body could not be read")
    _log.error("a request failed", exc_info=error)
    return ApiError("the gateway failed; its log says why", 500)


def json_response(value: Json, status: int = 200) -> web.Response:
    return web.Response(body=pydantic_core.to_json(value), status=status, content_type="application/json")


def event(value: Json) -> bytes:
    text = pydantic_core.to_json(value)
    for mark in "\x85\u2028\u2029":  # Some clients split lines at these too.
        text = text.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return b"data: " + text + b"\n\n"
