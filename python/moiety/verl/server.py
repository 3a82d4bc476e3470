"""The Ray actor that owns one engine, and answers verl's calls to a rollout server."""

import asyncio
import collections
import json
import os
import secrets
from collections.abc import Sequence
from typing import Any

import grpc
import ray
import xxhash
from verl.utils import normalize_token_ids
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig
from verl.workers.rollout.replica import RolloutMode, TokenOutput
from verl.workers.rollout.utils import get_max_position_embeddings

from moiety.async_client import AsyncClient
from moiety.errors import Error
from moiety.launcher import launch
from moiety.policy.config import config_fields
from moiety.sample import Sample
from moiety.v1 import policy_pb2, policy_pb2_grpc
from moiety.verl import settings
from moiety.verl.gate import Gate
from moiety.verl.requests import request_fields, token_output

_MEMORY_TAGS = ("weights", "kv_cache")
_PAUSED = "paused"
_ABORT_AGAIN_SECONDS = 0.05


def server_name(replica_rank: int) -> str:
    """The name by which a replica's workers find its server."""
    return f"moiety_server_{replica_rank}"


class Server:
    """The engine listens on loopback, behind keys that only the replica's workers get, and ends with the actor."""

    def __init__(self, rollout: Any, mode: RolloutMode, replica_rank: int) -> None:
        self._rollout = rollout
        self._mode = mode
        self._replica_rank = replica_rank
        self._admin_key = secrets.token_hex()
        self._gate = Gate()
        self._version = 0
        self._requests_seen: collections.Counter[int] = collections.Counter()  # Since the last push; see `_seed`.

    async def launch(self, model: Any, gpus: Sequence[str], is_policy: bool) -> str:
        """Starts the engine, and returns an address that tells it from the other replicas."""
        model = omega_conf_to_dataclass(model, dataclass_type=HFModelConfig)
        self._adapter = settings.ADAPTER if settings.live_lora_rank(model) else ""
        self._end_token = model.tokenizer.eos_token_id
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        self._launched = await asyncio.to_thread(
            launch,
            model.local_path,
            ranks=len(gpus),
            args=settings.engine_flags(self._rollout, model, is_policy=is_policy),
            api_key=secrets.token_hex(),
            admin_key=self._admin_key,
        )
        status = self._launched.status()
        self._context, self._dummy = status.max_model_len, status.dummy_weights
        try:
            self._check_config(model.hf_config)
            self._check_context(model.hf_config)
        except Error:
            self._launched.close()  # The actor lives on for as long as the driver holds the error.
            raise
        self._engine = AsyncClient(self._launched.address, admin_key=self._admin_key, tokenizer=model.tokenizer)
        return f"{ray.util.get_node_ip_address()}:{self._launched.address.rpartition(':')[2]}"

    def _check_config(self, config: Any) -> None:
        """Pushed tensors bring no config, so the trainer's is compared once, here."""
        connection = self._launched.connection
        request = policy_pb2.CheckConfigRequest(config_json=json.dumps(config_fields(config)))
        try:
            connection.call(policy_pb2_grpc.PolicyStub(connection.channel).CheckConfig, request)
        except Error as error:
            raise Error(
                f"the engine's config is not the trainer's: {error.message}; make the change in the config.json of "
                "model.path, or in model.override_config",
                error.code,
            ) from None

    def _check_context(self, config: Any) -> None:
        """Unless it is given a limit, the engine shortens its context to what the KV cache holds."""
        needed = self._rollout.prompt_length + self._rollout.response_length
        if self._rollout.max_model_len is None and self._context < min(needed, get_max_position_embeddings(config)):
            raise Error(
                f"the KV cache holds {self._context} tokens, but a prompt and its response may take {needed}; raise "
                "rollout.gpu_memory_utilization, or accept shorter responses by setting rollout.max_model_len"
            )

    async def admin_access(self) -> tuple[str, str]:
        """The address and key with which the replica's workers push."""
        return self._launched.address, self._admin_key

    async def note_push(self, version: int) -> None:
        self._version, self._dummy = version, False
        self._requests_seen.clear()

    async def generate(
        self, request_id: str, prompt_ids: Any, sampling_params: dict[str, Any], **other_inputs: Any
    ) -> TokenOutput:
        if given := [name for name, value in other_inputs.items() if value]:
            raise Error(f"the engine takes only token ids, but the request has {given[0]}")
        prompt = normalize_token_ids(prompt_ids)
        fields = request_fields(self._rollout, sampling_params, len(prompt), self._context)
        if not fields["ignore_eos"] and self._end_token is not None:  # The engine knows only the configs' end tokens.
            fields["stop_token_ids"] = [*fields.get("stop_token_ids", ()), self._end_token]
        async with self._gate.entered() as admitted:
            if admitted:
                sample = await self._sample(request_id, prompt, fields)
            else:
                sample = Sample(request_id, 0, prompt, finish_reason="abort")
        return token_output(sample, self._version, with_logprobs=bool(sampling_params.get("logprobs")))

    async def _sample(self, request_id: str, prompt: list[int], fields: dict[str, Any]) -> Sample:
        if self._dummy:
            raise Error(
                "rollout.load_format=dummy left the engine with random weights, and verl has not updated them yet",
                grpc.StatusCode.FAILED_PRECONDITION,
            )
        if self._rollout.full_determinism:
            fields.setdefault("seed", self._seed(request_id, prompt))
        [sample] = await self._engine.generate([prompt], adapter=self._adapter, **fields)
        return sample

    def _seed(self, request_id: str, prompt: list[int]) -> int:
        """verl may give all of a prompt's samples one id, so each repetition gets its own seed by being counted."""
        request = _hash(request_id, prompt)
        self._requests_seen[request] += 1
        return _hash(self._rollout.seed, self._replica_rank, self._version, request, self._requests_seen[request])

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Returns once every running request has answered. New ones wait, or are aborted, until generation resumes."""
        self._gate.close(_PAUSED, reject=reject_request)
        emptied = asyncio.ensure_future(self._gate.emptied())
        while not emptied.done():  # A request that was on its way to the engine escapes the first abort.
            await self._engine.abort()
            await asyncio.wait([emptied], timeout=_ABORT_AGAIN_SECONDS)

    async def resume_generation(self) -> None:
        self._gate.open([_PAUSED])

    async def sleep(self) -> None:
        """A standalone replica has its GPUs to itself, and stays awake."""
        if self._mode != RolloutMode.STANDALONE:
            await self._free_memory()

    async def wake_up(self, tags: Sequence[str] = _MEMORY_TAGS) -> None:
        await self._engine.wake_up(tags)
        self._gate.open(tags)

    async def release_kv_cache(self) -> None:
        """Makes room for the push that follows."""
        await self._free_memory()
        await self.wake_up(["weights"])

    async def resume_kv_cache(self) -> None:
        await self.wake_up(["kv_cache"])

    async def _free_memory(self) -> None:
        """Lets running requests finish, and sleeps. The weights are discarded if the next push brings them all."""
        if not (self._rollout.free_cache_engine and self._rollout.enable_sleep_mode):
            return
        for tag in _MEMORY_TAGS:
            self._gate.close(tag)
        await self._gate.emptied()
        await self._engine.sleep(1 if self._adapter or self._mode == RolloutMode.COLOCATED else 2)

    async def clear_kv_cache(self) -> None:
        """Nothing to do: the prefix cache never serves pages of earlier weights."""

    async def start_profile(self, **_: Any) -> None:
        """Nothing to do: verl calls this whenever it profiles, but `rollout.profiler.enable` is refused."""

    async def stop_profile(self) -> None:
        """As `start_profile`."""


def _hash(*values: Any) -> int:
    return xxhash.xxh3_64_intdigest(repr(values).encode())
