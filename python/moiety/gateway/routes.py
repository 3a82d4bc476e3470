"""OpenAI's endpoints."""

import asyncio
import contextlib
import time
from typing import Any

from aiohttp import web

from moiety.errors import Error
from moiety.gateway import schema
from moiety.gateway.body import Json, parse
from moiety.gateway.chat_format import chat_format
from moiety.gateway.engine import Caller, Engine
from moiety.gateway.errors import ApiError, from_engine, no_such_model
from moiety.gateway.http import Gateway, errors_as_json, event, explained, json_response
from moiety.gateway.job import Job
from moiety.gateway.replies import Replies
from moiety.gateway.tokenizer_routes import TokenizerRoutes
from moiety.text import Tokenizer


class Routes:
    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, name: str, max_body_bytes: int, *, numeric_ranks: bool
    ) -> None:
        chat_format(tokenizer)  # So that a broken response template stops the gateway at its start.
        self._numeric_ranks = numeric_ranks
        self.gateway = Gateway(engine, tokenizer, name, max_body_bytes)
        self._created = int(time.time())

    def application(self) -> web.Application:
        application = web.Application(middlewares=[errors_as_json])
        application.router.add_get("/health", self._health)
        application.router.add_get("/v1/models", self._models)
        application.router.add_get("/v1/models/{name:.+}", self._model)
        application.router.add_post("/v1/completions", self._completions)
        application.router.add_post("/v1/chat/completions", self._chat)
        TokenizerRoutes(self.gateway).add_to(application)
        return application

    async def _health(self, http: web.Request) -> web.Response:
        """Needs no key, so it says only whether the engine is up. An engine that asks for a key is up."""
        try:
            await Caller(self.gateway.engine).status()
        except Error as error:
            if from_engine(error).status != 401:
                raise ApiError("the engine is unavailable", 503) from None
        return json_response({})

    async def _models(self, http: web.Request) -> web.Response:
        return json_response({"object": "list", "data": await self._cards(self.gateway.caller(http))})

    async def _model(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        for card in await self._cards(self.gateway.caller(http)):
            if card["id"] == name:
                return json_response(card)
        raise no_such_model(name)

    async def _cards(self, caller: Caller) -> list[Json]:
        status = await caller.status()
        card = {
            "object": "model",
            "created": self._created,
            "owned_by": "moiety",
            "max_model_len": status.max_model_len,
        }
        cards = [card | {"id": self.gateway.name, "parent": None, "version": status.base_version}]
        for name, version in (await caller.adapters()).items():
            cards.append(card | {"id": name, "parent": self.gateway.name, "version": version})
        return cards

    async def _completions(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, schema.CompletionRequest)

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, schema.ChatRequest)

    async def _generate(
        self, http: web.Request, kind: type[schema.CompletionRequest] | type[schema.ChatRequest]
    ) -> web.StreamResponse:
        caller = await self.gateway.checked_caller(http)
        request: Any = await asyncio.to_thread(parse, kind, await self.gateway.body(http))
        adapter = await self.gateway.adapter_for(caller, request.model)
        request.model = request.model or self.gateway.name
        job = await asyncio.to_thread(Job, request, adapter, self.gateway.tokenizer, self.gateway.engine.facts)
        replies = Replies(job, numeric_ranks=self._numeric_ranks)
        if job.request.stream:
            return await _stream(http, job, replies, caller)
        await job.finish(caller)
        return json_response(await asyncio.to_thread(replies.whole))


async def _stream(http: web.Request, job: Job, replies: Replies, caller: Caller) -> web.StreamResponse:
    """Sends the headers only with the first token, so that a refusal before it gets its own HTTP status."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with contextlib.suppress(ConnectionError):  # The client has left.
        try:
            async with contextlib.aclosing(job.run(caller)) as progress:
                async for choices in progress:
                    await response.prepare(http)
                    await response.write(b"".join(event(replies.chunk([choice.take()])) for choice in choices))
            usage = event(replies.usage_chunk()) if job.request.stream_options.include_usage else b""
            await response.write(usage + b"data: [DONE]\n\n")
        except Exception as error:
            if isinstance(error, ConnectionError) or not response.prepared:
                raise
            await response.write(event(explained(error).body))
    return response
