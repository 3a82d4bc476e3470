"""vLLM's endpoints for clients that have no tokenizer of their own."""

import asyncio

from aiohttp import web

from moiety.gateway import body, schema
from moiety.gateway.body import Json
from moiety.gateway.chat_format import chat_format
from moiety.gateway.engine import Caller
from moiety.gateway.errors import ApiError, no_such_model
from moiety.gateway.http import Gateway, json_response


class TokenizerRoutes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._tokenizer = gateway.tokenizer

    def add_to(self, application: web.Application) -> None:
        application.router.add_post("/tokenize", self._tokenize)
        application.router.add_post("/detokenize", self._detokenize)
        application.router.add_get("/tokenizer_info", self._info)

    async def _tokenize(self, http: web.Request) -> web.Response:
        caller = await self._gateway.checked_caller(http)
        request = await asyncio.to_thread(_tokenize_request, await self._gateway.body(http))
        await self._check_model(caller, request.model)
        return json_response(await asyncio.to_thread(self._tokens, request))

    async def _detokenize(self, http: web.Request) -> web.Response:
        caller = await self._gateway.checked_caller(http)
        request = await asyncio.to_thread(body.parse, schema.Detokenize, await self._gateway.body(http))
        await self._check_model(caller, request.model)
        vocabulary = max(self._gateway.engine.facts.vocab_size, len(self._tokenizer.backend))
        if request.tokens and (min(request.tokens) < 0 or max(request.tokens) >= vocabulary):
            raise ApiError(f"tokens must be from 0 to {vocabulary - 1}", param="tokens")
        text = await asyncio.to_thread(self._tokenizer.decode, request.tokens, skip_special_tokens=False)
        return json_response({"prompt": text})

    async def _info(self, http: web.Request) -> web.Response:
        await self._gateway.checked_caller(http)
        names = ("bos_token", "eos_token", "pad_token", "chat_template")
        return json_response({name: getattr(self._tokenizer.backend, name) for name in names})

    async def _check_model(self, caller: Caller, model: str | None) -> None:
        """All adapters share the base model's tokenizer, but a model that is not served here may have another."""
        if model and model != self._gateway.name and model not in await caller.adapters():
            raise no_such_model(model)

    def _tokens(self, request: schema.TokenizeText | schema.TokenizeChat) -> Json:
        if isinstance(request, schema.TokenizeChat):
            tokens = chat_format(self._tokenizer).encode(request)
        else:
            tokens = self._tokenizer.encode(request.prompt, add_special_tokens=request.add_special_tokens)
        return {
            "tokens": tokens,
            "count": len(tokens),
            "max_model_len": self._gateway.engine.facts.max_model_len,
            "token_strs": self._tokenizer.backend.convert_ids_to_tokens(tokens) if request.return_token_strs else None,
        }


def _tokenize_request(text: bytes) -> schema.TokenizeText | schema.TokenizeChat:
    given = body.json_object(text)
    if given.get("messages") is None:
        return body.validate(schema.TokenizeText, given)
    return body.validate(schema.TokenizeChat, given)
