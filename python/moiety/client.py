"""The blocking client: control calls, on top of `Generating` and the weight calls of `WeightsClient`."""

import functools
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TypeVar

import grpc

from moiety.connection import Connection
from moiety.errors import Error
from moiety.generating import Generating
from moiety.push import WeightsClient
from moiety.ready_file import wait_for_engine
from moiety.text import Tokenizer, TokenizerSource
from moiety.v1 import balance_pb2, balance_pb2_grpc, engine_pb2, engine_pb2_grpc

DEFAULT_ADDRESS = "127.0.0.1:50051"
_Self = TypeVar("_Self", bound="Client")


class Client(WeightsClient, Generating):
    """Talks to `moiety serve` at `host:port`, from any number of threads.

    It connects at its first call. `credentials` are gRPC's, for TLS. `tokenizer` encodes text prompts, and is a
    folder, a hub id or a transformers tokenizer; the default is the engine's model folder, which this host must then
    be able to read.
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
        self.connection = Connection(address, api_key=api_key, admin_key=admin_key, credentials=credentials)
        super().__init__(self.connection)
        self._tokenizer_source = tokenizer
        # For a pool: a new client like this one, which is not yet bound to an instance.
        self._reconnect = functools.partial(
            Client, address, api_key=api_key, admin_key=admin_key, credentials=credentials, tokenizer=tokenizer
        )
        self._engine = engine_pb2_grpc.EngineStub(self.connection.channel)
        self._balance = balance_pb2_grpc.BalanceStub(self.connection.channel)

    @staticmethod
    def from_ready_file(
        path: str | os.PathLike[str],
        timeout: float = 600,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        tokenizer: TokenizerSource | None = None,
    ) -> "Client":
        """Waits until the engine that wrote the file answers. A stale file is read again until it is replaced."""
        make_client = functools.partial(
            Client, api_key=api_key, admin_key=admin_key, credentials=credentials, tokenizer=tokenizer
        )
        return wait_for_engine(path, timeout, make_client)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer_source is not None:
            return Tokenizer(self._tokenizer_source)
        folder = Path(self.connection.instance().model)
        if not folder.is_dir():
            message = f"the engine's model folder {folder} is not on this host; name a tokenizer, or pass token ids"
            raise Error(message, grpc.StatusCode.NOT_FOUND)
        return Tokenizer(folder)

    def _max_model_len(self) -> int:
        return self.connection.instance().max_model_len

    def _responses(self, request: engine_pb2.GenerateRequest) -> Generator[engine_pb2.GenerateResponse, None, None]:
        call = self._engine.Generate(request, metadata=self.connection.metadata())
        try:
            with self.connection.errors():
                for response in call:
                    self._own_commits.check(response, request)
                    yield response
        finally:
            call.cancel()

    def _abort_samples(self, request: engine_pb2.AbortRequest) -> None:
        self.connection.call(self._engine.Abort, request)

    def status(self) -> engine_pb2.StatusResponse:
        """Limits, versions and counters; `proto/moiety/v1/engine.proto` describes the fields."""
        status: engine_pb2.StatusResponse = self.connection.call(self._engine.Status, engine_pb2.StatusRequest())
        return status

    def abort(self, ids: str | Sequence[str] | None = None) -> int:
        """Ends the requests with these ids, or all of them, and returns how many. Their samples keep their tokens."""
        request = engine_pb2.AbortRequest(ids=[ids] if isinstance(ids, str) else ids, all=ids is None)
        return int(self.connection.call(self._engine.Abort, request).aborted)

    def pause(self) -> None:
        """Returns once no step is running. Requests keep their caches, and new ones queue."""
        self.connection.call(self._engine.Pause, engine_pb2.PauseRequest())

    def resume(self) -> None:
        self.connection.call(self._engine.Resume, engine_pb2.ResumeRequest())

    def sleep(self, level: int = 1) -> None:
        """Frees device memory. Level 1 keeps the weights on the host; level 2 drops them, so push all after waking."""
        self.connection.call(self._engine.Sleep, engine_pb2.SleepRequest(level=level))
        if level == 2:
            self._forget_pushed_weights()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes back the memory of "weights", "kv_cache" or, by default, both."""
        request = engine_pb2.WakeUpRequest(tags=[tags] if isinstance(tags, str) else tags)
        self.connection.call(self._engine.WakeUp, request)

    def rebalance(self) -> int:
        """Moves experts now, on the load seen so far, and returns how many moved. Needs `--enable-eplb`."""
        return int(self.connection.call(self._balance.Rebalance, balance_pb2.RebalanceRequest()).experts_moved)

    def expert_loads(self, path: str | os.PathLike[str] | None = None) -> list[list[int]]:
        """Tokens by MoE layer and logical expert. `path` gets them as a file for `moiety plan --loads`."""
        response = self.connection.call(self._balance.ExpertLoads, balance_pb2.ExpertLoadsRequest())
        if path is not None:
            Path(path).write_text(response.csv)
        return [list(layer.tokens) for layer in response.layers]

    def expert_map(self, path: str | os.PathLike[str] | None = None) -> list[list[int]]:
        """Logical experts by MoE layer and expert slot. `path` gets them as a file for `--expert-map`."""
        response = self.connection.call(self._balance.ExpertMap, balance_pb2.ExpertMapRequest())
        if path is not None:
            Path(path).write_text(response.json)
        return [list(layer.experts) for layer in response.layers]

    def close(self) -> None:
        self.connection.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
