"""The endpoints that change the engine: pausing, sleep, and pushes of adapters and weights from folders."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import Field

from moiety.client import Client
from moiety.errors import Error
from moiety.gateway.body import Body, Json, json_object, parse
from moiety.gateway.errors import ApiError
from moiety.gateway.http import Gateway, json_response
from moiety.gateway.vllm.admins import Admins
from moiety.gateway.vllm.load_root import LoadRoot

_Text = Annotated[str, Field(min_length=1, max_length=4096)]
_Body = TypeVar("_Body", bound=Body)

_NO_TRANSFER = (
    "Moiety does not join vLLM's NCCL weight transfer; load a folder with /v1/load_lora_adapter or /update_weights, "
    "or push from the trainer with the Python client, as moiety.trl does"
)
_OFF = (
    "is off; restart the gateway with --admin-endpoints, or with --load-root DIR to allow loading from folders too "
    "(docs/from-vllm.md)"
)
_ABSENT = {
    "/init_weight_transfer_engine": _NO_TRANSFER,
    "/start_weight_update": _NO_TRANSFER,
    "/finish_weight_update": _NO_TRANSFER,
    "/areal_init_weights_update_group": f"{_NO_TRANSFER}; in AReaL, set weight_update_mode=disk",
    "/collective_rpc": "Moiety's ranks run no Python; use the Python client's calls",
    "/reset_prefix_cache": "no request reads pages of earlier weights, so leave this call out; cache_salt keeps "
    "requests from sharing pages",
}


class _Adapter(Body):
    lora_name: _Text


class _AdapterFolder(_Adapter):
    lora_path: _Text
    load_inplace: bool = False


class _Weights(Body):
    weight_dir: _Text | None = None
    update_info: Any = None


class _ArealWeights(Body):
    model_path: _Text
    load_format: Literal["auto"] = "auto"
    abort_all_requests: bool = False  # AReaL's own server aborts them whatever this says.


class _Abort(Body):
    request_ids: list[str] = []


class Control:
    """Without `admins`, every call is refused."""

    def __init__(self, gateway: Gateway, admins: Admins | None, root: LoadRoot | None) -> None:
        self._gateway = gateway
        self._admins = admins
        self._root = root
        self._recompute = False  # Whether the pause in force asked for running requests' caches to be cleared.
        self._loading = asyncio.Lock()  # Keeps two callers from both finding that a name is free.

    def add_to(self, application: web.Application) -> None:
        calls: dict[str, Callable[[web.Request, Client], Awaitable[Json]]] = {
            "/pause": self._pause,
            "/resume": self._resume,
            "/abort_requests": self._abort,
            "/sleep": self._sleep,
            "/wake_up": self._wake_up,
            "/v1/load_lora_adapter": functools.partial(self._load_adapter, replace=False),
            "/v1/unload_lora_adapter": self._unload_adapter,
            "/load_lora_adapter": functools.partial(self._load_adapter, replace=True),  # prime-rl's.
            "/update_weights": self._update_weights,  # prime-rl's.
            "/areal_pause_generation": self._pause,
            "/areal_continue_generation": self._resume,
            "/areal_update_weights": self._update_areal_weights,
        }
        for path, call in calls.items():
            application.router.add_post(path, self._for_admins(call))
        for path in _ABSENT:
            application.router.add_post(path, _refuse)

    def _for_admins(self, call: Callable[[web.Request, Client], Awaitable[Json]]) -> Handler:
        async def handle(http: web.Request) -> web.Response:
            if self._admins is None:
                raise ApiError(f"{http.path} {_OFF}", 403)
            async with self._admins.client_for(http) as client:
                return json_response(await call(http, client))

        return handle

    async def _parse(self, kind: type[_Body], http: web.Request) -> _Body:
        """For a call that takes all its arguments in the body."""
        _check_query(http)
        return parse(kind, await self._gateway.body(http) if http.can_read_body else b"{}")

    async def _check_query_only(self, http: web.Request, *known: str) -> None:
        """For a call that takes all its arguments in the query. Some clients send it an empty object."""
        _check_query(http, *known)
        if http.can_read_body and json_object(await self._gateway.body(http)):
            way = f"send {', '.join(known)} in the query string" if known else "leave it out"
            raise ApiError(f"{http.path} reads no body; {way}")

    async def _pause(self, http: web.Request, client: Client) -> Json:
        await self._check_query_only(http, "mode", "clear_cache", "wait_for_inflight_requests")
        abort, clear_cache = _aborts(http), _flag(http, "clear_cache", default=True)
        await asyncio.to_thread(client.pause)
        self._recompute = clear_cache
        if abort:
            await asyncio.to_thread(client.abort)
        return {"status": "paused"}

    async def _resume(self, http: web.Request, client: Client) -> Json:
        await self._check_query_only(http)
        await asyncio.to_thread(client.resume)
        self._recompute = False
        return {"status": "resumed"}

    async def _abort(self, http: web.Request, client: Client) -> Json:
        if (await self._parse(_Abort, http)).request_ids:
            message = "request_ids is not supported; leave it out to abort all, or close a request's connection"
            raise ApiError(message, param="request_ids", code="unsupported_parameter")
        return {"status": "aborted", "aborted": await asyncio.to_thread(client.abort)}

    async def _sleep(self, http: web.Request, client: Client) -> Json:
        await self._check_query_only(http, "level", "mode")
        abort, level = _aborts(http), _choice(http, "level", "1", "2")
        await asyncio.to_thread(client.sleep, int(level))
        if abort:
            await asyncio.to_thread(client.abort)
        return {"status": "asleep"}

    async def _wake_up(self, http: web.Request, client: Client) -> Json:
        await self._check_query_only(http, "tags")
        await asyncio.to_thread(client.wake_up, http.query.getall("tags", None))
        return {"status": "awake"}

    async def _load_adapter(self, http: web.Request, client: Client, *, replace: bool) -> Json:
        body = await self._parse(_AdapterFolder, http)
        name = body.lora_name
        if name == self._gateway.name:
            raise ApiError(f"{name!r} is the base model's name; choose another", param="lora_name")

        def push(folder: Path) -> int:
            if not (replace or body.load_inplace) and any(each.name == name for each in client.list_adapters()):
                message = f"the adapter {name!r} is already loaded; unload it, or set load_inplace to replace it"
                raise ApiError(message, param="lora_name")
            return client.push_adapter(name, folder, progress=False)

        async with self._loading:
            return await self._push(client, body.lora_path, push)

    async def _unload_adapter(self, http: web.Request, client: Client) -> Json:
        await asyncio.to_thread(client.unload_adapter, (await self._parse(_Adapter, http)).lora_name)
        return {"status": "unloaded"}

    async def _update_weights(self, http: web.Request, client: Client) -> Json:
        body = await self._parse(_Weights, http)
        if body.update_info is not None:
            raise ApiError(_NO_TRANSFER, param="update_info", code="unsupported_parameter")
        if body.weight_dir is None:
            raise ApiError("weight_dir must name the checkpoint's folder", param="weight_dir")
        running: Literal["recompute", "keep"] = "recompute" if self._recompute else "keep"
        return await self._push(
            client, body.weight_dir, functools.partial(client.push_weights, running=running, progress=False)
        )

    async def _update_areal_weights(self, http: web.Request, client: Client) -> Json:
        body = await self._parse(_ArealWeights, http)
        return await self._push(
            client, body.model_path, functools.partial(client.push_weights, running="abort", progress=False)
        )

    async def _push(self, client: Client, path: str, push: Callable[[Path], int]) -> Json:
        """A refusal leaves a pause in force, since the requests that wait may be meant for the refused weights."""

        def run() -> int:
            if self._root is None:
                raise ApiError("loading from folders is off; restart with --load-root DIR to allow those in DIR", 403)
            with self._root.opened(path) as folder:
                return push(folder)

        try:
            return {"status": "loaded", "version": await asyncio.to_thread(run)}
        except (ApiError, Error) as error:
            error.message = error.message.removesuffix(", or pass allow_mismatch=True")  # A keyword of Python's.
            if (await asyncio.to_thread(client.status)).paused:
                error.message += ". The engine stays paused until POST /resume"
            raise


async def _refuse(http: web.Request) -> web.Response:
    raise ApiError(f"{http.path} is not supported: {_ABSENT[http.path]}", code="unsupported_endpoint")


def _check_query(http: web.Request, *known: str) -> None:
    if unknown := http.query.keys() - set(known):
        name = min(unknown)[:100]
        raise ApiError(f"unknown query parameter {name!r}; known: {', '.join(known) or 'none'}", param=name)


def _choice(http: web.Request, name: str, default: str, *others: str) -> str:
    value = http.query.get(name, default).lower()
    if value not in (default, *others):
        raise ApiError(f"{name} must be {' or '.join((default, *others))}, not {value[:100]!r}", param=name)
    return value


def _flag(http: web.Request, name: str, *, default: bool) -> bool:
    return _choice(http, name, str(default).lower(), str(not default).lower()) == "true"


def _aborts(http: web.Request) -> bool:
    """Whether the call's `mode` ends unfinished requests, as it does by default in vLLM."""
    if http.query.get("mode") == "wait" or _flag(http, "wait_for_inflight_requests", default=False):
        message = "the engine cannot wait for running requests; use mode=keep or mode=abort, or await their replies"
        raise ApiError(message, param="mode", code="unsupported_value")
    return _choice(http, "mode", "abort", "keep") == "abort"
