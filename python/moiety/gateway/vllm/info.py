"""The endpoints from which trainers learn what a vLLM server can do, and how busy it is."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from moiety.gateway.body import Json
from moiety.gateway.http import Gateway, json_response
from moiety.v1.engine_pb2 import StatusResponse

_VLLM_RELEASE = "0.32.0"  # Whose formats these endpoints follow. Trainers choose their requests by it.
_PAGE_TOKENS = 16


class Info:
    def __init__(self, gateway: Gateway, *, sampling_mask: bool) -> None:
        self._gateway = gateway
        self._sampling_mask = sampling_mask

    def add_to(self, application: web.Application) -> None:
        answers: dict[str, Callable[[StatusResponse], Json]] = {
            "/server_info": self._server_info,
            "/version": lambda status: {"version": _VLLM_RELEASE, "moiety": status.engine_version},
            "/get_world_size": lambda status: {"world_size": status.ranks},
            "/is_paused": lambda status: {"is_paused": status.paused},
            "/is_sleeping": lambda status: {"is_sleeping": bool(status.asleep)},
            "/openapi.json": lambda status: _paths(application, status),
        }
        for path, answer in answers.items():
            application.router.add_get(path, self._from_status(answer))
        application.router.add_get("/metrics", self._metrics)

    def _from_status(self, answer: Callable[[StatusResponse], Json]) -> Handler:
        async def handle(http: web.Request) -> web.Response:
            return json_response(answer(await self._gateway.caller(http).status()))

        return handle

    def _server_info(self, status: StatusResponse) -> Json:
        adapters = {"max_loras": status.max_loras, "max_lora_rank": status.max_lora_rank}
        config = {
            "model_config": {
                "model": status.model,
                "served_model_name": self._gateway.name,
                "dtype": "torch.float32" if status.weight_format == "float32" else "torch.bfloat16",
                "max_model_len": status.max_model_len,
                "logprobs_mode": "processed_logprobs",
                "return_sampling_mask": self._sampling_mask,
            },
            "lora_config": adapters if status.max_loras else None,
            # Trainers read data_parallel_size as the number of engines that must each be sent an adapter.
            "parallel_config": {"world_size": status.ranks, "data_parallel_size": 1},
            "weight_transfer_config": None,
        }
        moiety = {"ranks": status.ranks, "data_parallel_size": status.data_parallel_size}
        return {"vllm_config": config, "moiety": moiety}

    async def _metrics(self, http: web.Request) -> web.Response:
        """The few of vLLM's metrics by which trainers choose how many requests to send at once."""
        status = await self._gateway.caller(http).status()
        values = {
            "num_requests_running": status.running,
            "num_requests_waiting": status.waiting,
            "kv_cache_usage_perc": status.used_pages / status.total_pages,
            "num_preemptions_total": status.preemptions,
        }
        lines = [f'vllm:{name}{{engine="0"}} {value}\n' for name, value in values.items()]
        tokens = status.total_pages * _PAGE_TOKENS
        lines.append(f'vllm:cache_config_info{{engine="0",kv_cache_size_tokens="{tokens}"}} 1\n')
        return web.Response(text="".join(lines))


def _paths(application: web.Application, status: StatusResponse) -> Json:
    """An OpenAPI document that lists the endpoints, without their bodies."""
    paths: dict[str, Json] = {}
    for route in application.router.routes():
        if route.resource is not None:
            paths.setdefault(route.resource.canonical, {})[route.method.lower()] = {}
    return {"openapi": "3.1.0", "info": {"title": "Moiety", "version": status.engine_version}, "paths": paths}
