"""The HTTP endpoints."""

import asyncio
import contextlib
import logging
import time
from typing import Any

import pydantic_core
from aiohttp import web
from aiohttp.typedefs import Handler

from moiety.errors import Error
from moiety.gateway import schema
from moiety.gateway.engine import Caller, Engine
from moiety.gateway.errors import ApiError, from_engine
from moiety.gateway.job import Job
from moiety.gateway.replies import Json, Replies
from moiety.text import Tokenizer

_log = logging.getLogger("moiety.gateway")


class Routes:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, name: str, max_body_bytes: int) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._name = name
        self._max_body_bytes = max_body_bytes
        self._created = int(time.time())

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_errors_as_json])
        application.router.add_get("/health", self._health)
        application.router.add_get("/v1/models", self._models)
        application.router.add_get("/v1/models/{name:.+}", self._model)
        application.router.add_post("/v1/completions", self._completions)
        application.router.add_post("/v1/chat/completions", self._chat)
        return application

    def _caller(self, http: web.Request) -> Caller:
        return Caller(self._engine, http.headers.get("Authorization", ""))

    async def _health(self, http: web.Request) -> web.Response:
        """Needs no key, so it says only whether the engine is up. An engine that asks for a key is up."""
        try:
            await Caller(self._engine).status()
        except Error as error:
            if from_engine(error).status != 401:
                raise ApiError("the engine is unavailable", 503) from None
        return _json({})

    async def _models(self, http: web.Request) -> web.Response:
        return _json({"object": "list", "data": await self._cards(self._caller(http))})

    async def _model(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        for card in await self._cards(self._caller(http)):
            if card["id"] == name:
                return _json(card)
        raise ApiError(f"there is no model {name!r}; /v1/models lists them", 404, param="model", code="model_not_found")

    async def _cards(self, caller: Caller) -> list[Json]:
        status = await caller.status()
        card = {
            "object": "model",
            "created": self._created,
            "owned_by": "moiety",
            "max_model_len": status.max_model_len,
        }
        cards = [card | {"id": self._name, "parent": None, "version": status.base_version}]
        for name, version in (await caller.adapters()).items():
            cards.append(card | {"id": name, "parent": self._name, "version": version})
        return cards

    async def _completions(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, schema.CompletionRequest)

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, schema.ChatRequest)

    async def _generate(
        self, http: web.Request, kind: type[schema.CompletionRequest] | type[schema.ChatRequest]
    ) -> web.StreamResponse:
        caller = self._caller(http)
        await caller.status()  # Has the engine check the caller's key before the body is read.
        body = await self._body(http)

        def prepare() -> Job:
            request: Any = schema.parse(kind, body)
            adapter = None if request.model == self._name else request.model
            return Job(request, adapter, self._tokenizer, self._engine.facts)

        job = await asyncio.to_thread(prepare)
        if job.request.model == self._name and self._name in await caller.adapters():
            raise ApiError(
                f"{self._name!r} names both the base model and an adapter; push the adapter under another name and "
                "unload this one, or restart the gateway with another --served-model-name",
                param="model",
            )
        if job.request.stream:
            return await _stream(http, job, caller)
        async with contextlib.aclosing(job.run(caller)) as progress:
            async for _ in progress:
                pass
        return _json(await asyncio.to_thread(Replies(job).whole))

    async def _body(self, http: web.Request) -> bytes:
        if http.content_type != "application/json":  # Browsers let any web page post other types to this port.
            raise ApiError("send the header `Content-Type: application/json`", 415)
        body = bytearray()
        while max(http.content_length or 0, len(body)) <= self._max_body_bytes:
            if not (piece := await http.content.readany()):
                return bytes(body)
            body += piece
        raise ApiError(f"the body is longer than the gateway's --max-body-bytes, {self._max_body_bytes}", 413)


async def _stream(http: web.Request, job: Job, caller: Caller) -> web.StreamResponse:
    """Sends the headers only with the first token, so that a refusal before it gets its own HTTP status."""
    replies = Replies(job)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with contextlib.suppress(ConnectionError):  # The client has left.
        try:
            async with contextlib.aclosing(job.run(caller)) as progress:
                async for choices in progress:
                    await response.prepare(http)
                    await response.write(b"".join(_event(replies.chunk([choice.take()])) for choice in choices))
            usage = _event(replies.usage_chunk()) if job.request.stream_options.include_usage else b""
            await response.write(usage + b"data: [DONE]\n\n")
        except Exception as error:
            if isinstance(error, ConnectionError) or not response.prepared:
                raise
            await response.write(_event(_explained(error).body))
    return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        refusal = ApiError(f"{request.method} {request.raw_path.partition('?')[0]}: {error.reason}", error.status)
    except Exception as error:
        refusal = _explained(error)
    response = _json(refusal.body, refusal.status)
    if refusal.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _explained(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Error):
        return from_engine(error)
    if isinstance(error, web.RequestPayloadError | ConnectionError):
        return ApiError("the body could not be read")
    _log.error("a request failed", exc_info=error)
    return ApiError("the gateway failed; its log says why", 500)


def _json(value: Json, status: int = 200) -> web.Response:
    return web.Response(body=pydantic_core.to_json(value), status=status, content_type="application/json")


def _event(value: Json) -> bytes:
    text = pydantic_core.to_json(value)
    for mark in "\x85\u2028\u2029":  # Some clients split lines at these too.
        text = text.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return b"data: " + text + b"\n\n"
