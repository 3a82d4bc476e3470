"""The engine's calls, each with the key of the HTTP caller that it is made for."""

import contextlib
from collections.abc import AsyncGenerator

from moiety.connection import Connection
from moiety.gateway.errors import ApiError
from moiety.generation import Generation
from moiety.sample import Sample
from moiety.v1 import engine_pb2, engine_pb2_grpc, weights_pb2, weights_pb2_grpc

_LONGEST_KEY = 1024
_TIMEOUT_SECONDS = 60.0


def bearer_key(authorization: str) -> str:
    """The key in an `Authorization` header, or "" if the header is empty."""
    scheme, _, key = authorization.partition(" ")
    key = key.strip()
    if authorization and not (
        scheme.lower() == "bearer" and key.isascii() and key.isprintable() and len(key) <= _LONGEST_KEY
    ):
        raise ApiError("send the key as `Authorization: Bearer KEY`", 401, code="invalid_api_key")
    return key


class Engine:
    """The channel that all callers share, bound to the engine instance that `connection` reached.

    The gateway's own key is left out of `metadata`, so that no caller can act with it.
    """

    def __init__(self, connection: Connection) -> None:
        self.facts = connection.instance()
        self.errors = connection.errors
        self.metadata = tuple(entry for entry in connection.metadata() if entry[0] != "authorization")
        self.metadata += (("moiety-forwarded", "1"),)  # Nor with the rights of the user who runs the gateway.
        self.channel = connection.open_async_channel()
        self.stub = engine_pb2_grpc.EngineStub(self.channel)
        self.weights = weights_pb2_grpc.WeightsStub(self.channel)


class Caller:
    """Calls the engine with the key in one HTTP request's `Authorization` header. Its calls raise `moiety.Error`."""

    def __init__(self, engine: Engine, authorization: str = "") -> None:
        self._engine = engine
        self._metadata = engine.metadata
        if key := bearer_key(authorization):
            self._metadata += (("authorization", f"Bearer {key}"),)

    async def status(self) -> engine_pb2.StatusResponse:
        with self._engine.errors():
            call = self._engine.stub.Status(
                engine_pb2.StatusRequest(), metadata=self._metadata, timeout=_TIMEOUT_SECONDS
            )
            status: engine_pb2.StatusResponse = await call
        return status

    async def adapters(self) -> dict[str, int]:
        """The version of each loaded adapter, by its name."""
        with self._engine.errors():
            request = weights_pb2.ListAdaptersRequest()
            answer = await self._engine.weights.ListAdapters(request, metadata=self._metadata, timeout=_TIMEOUT_SECONDS)
        return {adapter.name: adapter.version for adapter in answer.adapters}

    async def generate(self, generation: Generation) -> AsyncGenerator[list[Sample], None]:
        """Yields the samples that each response changed. Closing the generator cancels the unfinished ones."""
        streamed = False
        async with contextlib.aclosing(generation.run_async(self._engine.stub, self._metadata)) as running:
            with self._engine.errors():
                async for samples in running:
                    streamed = True
                    yield samples
        if not streamed:
            yield generation.samples()
