"""The client for asyncio."""

import asyncio
import contextlib
import functools
import os
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import grpc

from moiety.client import DEFAULT_ADDRESS, Client
from moiety.generating import scoring
from moiety.generation import Generation, Prompt
from moiety.push.transaction import PushReport
from moiety.request_builder import checked_prompts, wants_text
from moiety.request_schema import RequestFields, ScoreFields
from moiety.sample import Sample
from moiety.text import Tokenizer, TokenizerSource
from moiety.v1 import engine_pb2_grpc

if TYPE_CHECKING:
    from typing_extensions import Unpack

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _in_thread(
    method: Callable[Concatenate[Client, _P], _R],
) -> Callable[Concatenate["AsyncClient", _P], Coroutine[Any, Any, _R]]:
    """Makes a coroutine that runs a method of `Client` in a thread."""

    async def call(self: "AsyncClient", /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return await asyncio.to_thread(method, self._client, *args, **kwargs)

    functools.update_wrapper(call, method)
    return call


def _push_in_thread(
    method: Callable[Concatenate[Client, _P], _R],
) -> Callable[Concatenate["AsyncClient", _P], Coroutine[Any, Any, _R]]:
    """As `_in_thread`, for a push: it runs on the caller's CUDA stream, and a cancellation waits for its end."""

    async def call(self: "AsyncClient", /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        torch = sys.modules.get("torch")
        stream = torch.cuda.current_stream() if torch and torch.cuda.is_initialized() else None

        def push() -> _R:
            if torch is None or stream is None:
                return method(self._client, *args, **kwargs)
            with torch.cuda.device(stream.device), torch.cuda.stream(stream):  # Both are per thread in PyTorch.
                return method(self._client, *args, **kwargs)

        pushing = asyncio.get_running_loop().run_in_executor(None, push)
        try:
            return await asyncio.shield(pushing)
        finally:
            # The caller may change its tensors as soon as this returns, so a cancellation has to wait.
            while not pushing.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([pushing])
            del pushing  # Breaks the cycle of future, exception and traceback, which would keep the tensors alive.

    functools.update_wrapper(call, method)
    return call


class AsyncClient:
    """`Client` with coroutines, for one event loop.

    `generate`, `stream` and `score` use no thread, so thousands can wait at once, and cancelling one ends its requests.
    The other calls run in a thread, and run to their end even if the task is cancelled. A cancelled push also waits
    for that end, since it reads the caller's tensors until then.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        tokenizer: TokenizerSource | None = None,
    ) -> None:
        self.address = address
        self._client = Client(
            address, api_key=api_key, admin_key=admin_key, credentials=credentials, tokenizer=tokenizer
        )
        self._channel: grpc.aio.Channel | None = None  # Opened within the event loop.
        self._has_tokenizer = False

    @staticmethod
    async def from_ready_file(path: str | os.PathLike[str], timeout: float = 600, **options: Any) -> "AsyncClient":
        """As `Client.from_ready_file`, with the same options."""
        ready = await asyncio.to_thread(Client.from_ready_file, path, timeout, **options)
        client = AsyncClient(ready.address)
        client._client.close()
        client._client = ready  # Already bound to the instance that answered.
        return client

    @property
    def tokenizer(self) -> Tokenizer:
        return self._client.tokenizer

    @property
    def last_push(self) -> PushReport | None:
        return self._client.last_push

    async def generate(self, prompts: Iterable[Prompt], **fields: "Unpack[RequestFields]") -> list[Sample]:
        """The `n` samples of each prompt (token ids or text), prompt by prompt."""
        generation = await self._prepare(prompts, fields, stream=False)
        async for _ in self._run(generation):
            pass
        return generation.samples()

    async def stream(
        self, prompts: Iterable[Prompt], **fields: "Unpack[RequestFields]"
    ) -> AsyncGenerator[Sample, None]:
        """Yields a sample with all its tokens so far each time it grows. `aclose` cancels the rest."""
        samples = self._run(await self._prepare(prompts, fields, stream=True))
        try:
            async for sample in samples:
                yield sample
        finally:
            await samples.aclose()

    async def score(self, prompts: Iterable[Prompt], **fields: "Unpack[ScoreFields]") -> list[Sample]:
        """A sample for each prompt, with `prompt_logprobs` and no tokens. A prompt may fill the whole context."""
        return await self.generate(prompts, **scoring(fields))

    async def _prepare(self, prompts: Iterable[Prompt], fields: RequestFields, *, stream: bool) -> Generation:
        """Does in a thread what would block the event loop: the first contact, and loading the tokenizer."""
        if self._channel is None:
            await asyncio.to_thread(self._client.connection.instance)
            self._channel = self._channel or self._client.connection.open_async_channel()
        prompts = checked_prompts(prompts)
        if not self._has_tokenizer and (wants_text(fields) or any(isinstance(prompt, str) for prompt in prompts)):
            await asyncio.to_thread(lambda: self.tokenizer)
            self._has_tokenizer = True
        return self._client._generation(prompts, fields, stream=stream)

    async def _run(self, generation: Generation) -> AsyncGenerator[Sample, None]:
        connection, engine = self._client.connection, engine_pb2_grpc.EngineStub(self._channel)
        running = generation.run_async(engine, connection.metadata(), self._client._own_commits.check)
        async with contextlib.aclosing(running):
            with connection.errors():
                async for updates in running:
                    for sample in updates:
                        yield sample

    status = _in_thread(Client.status)
    abort = _in_thread(Client.abort)
    pause = _in_thread(Client.pause)
    resume = _in_thread(Client.resume)
    sleep = _in_thread(Client.sleep)
    wake_up = _in_thread(Client.wake_up)
    rebalance = _in_thread(Client.rebalance)
    expert_loads = _in_thread(Client.expert_loads)
    expert_map = _in_thread(Client.expert_map)
    push_adapter = _push_in_thread(Client.push_adapter)
    push_weights = _push_in_thread(Client.push_weights)
    abort_push = _in_thread(Client.abort_push)
    load_adapter = _in_thread(Client.load_adapter)
    copy_adapter = _in_thread(Client.copy_adapter)
    unload_adapter = _in_thread(Client.unload_adapter)
    pin_adapter = _in_thread(Client.pin_adapter)
    list_adapters = _in_thread(Client.list_adapters)
    checksums = _in_thread(Client.checksums)

    async def close(self) -> None:
        if self._channel is not None:
            await self._channel.close()
        self._client.close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
