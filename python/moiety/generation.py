"""One Generate call: its request, and its samples as the responses build them up. Shared by clients and gateway."""

import contextlib
import logging
import secrets
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence

import grpc

from moiety import request_builder
from moiety.errors import Error
from moiety.request_builder import Prompt as Prompt
from moiety.request_schema import RequestFields
from moiety.sample import Sample
from moiety.sample_builder import SampleBuilder
from moiety.text import Tokenizer
from moiety.v1 import engine_pb2, engine_pb2_grpc

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_log = logging.getLogger("moiety")


class Generation:
    """`run` and `run_async` send `request`, and pass each response to `absorb`.

    Stop strings are found here, so the engine must be told of them. After each response they send what `take_abort`
    returns, or simply cancel the call if no other sample is left.

    Args:
        tokenizer: Called only if there is text to encode or to decode.
        max_model_len: Gives the engine's context, for the keyword `fit_context`.
        continues: A sample's text follows its prompt's, so a leading space belongs to it.
    """

    def __init__(
        self,
        prompts: Iterable[Prompt],
        fields: RequestFields,
        tokenizer: Callable[[], Tokenizer],
        *,
        stream: bool,
        max_model_len: Callable[[], int] | None = None,
        continues: bool = True,
    ) -> None:
        request_builder.check_names(fields, RequestFields.__annotations__)
        prompts = request_builder.checked_prompts(prompts)
        self._stream = stream
        self._max_model_len = max_model_len
        self._raise_errors = request_builder.switch(fields, "raise_errors", True)
        self._fit_context = request_builder.switch(fields, "fit_context", False)
        self._rules = request_builder.text_rules(fields, continues=continues)
        decodes = request_builder.wants_text(fields)
        self._tokenizers = [tokenizer() if decodes or isinstance(prompt, str) else None for prompt in prompts]

        self.request = request = request_builder.build_request(prompts, fields, tokenizer)
        request.stream = stream or bool(self._rules.stop)
        self._stop_token_ids = frozenset(request.stop_token_ids)  # The caller's own.
        if not request.ignore_eos:
            request.stop_token_ids.extend(request_builder.end_tokens(prompts, tokenizer) - self._stop_token_ids)
        if self._rules.stop:
            for prompt in request.prompts:
                prompt.abort_key = secrets.randbits(64) | 1
        if self._fit_context:
            self._lift_limits_beyond_context()

        self._builders: dict[tuple[int, int], SampleBuilder] = {}  # By prompt and sample index.
        self._unfinished = len(request.prompts) * max(request.n, 1)
        self._abort = engine_pb2.AbortRequest()
        self._route_shape = (0, 0)

    @property
    def done(self) -> bool:
        """Whether every sample has ended, though the engine may not know that yet."""
        return self._unfinished == 0

    def run(
        self,
        generate: Callable[[engine_pb2.GenerateRequest], Generator[engine_pb2.GenerateResponse, None, None]],
        abort: Callable[[engine_pb2.AbortRequest], None],
    ) -> Generator[Sample, None, None]:
        """Yields what `absorb` returns. Closing the generator that `generate` returns must cancel the call."""
        if self.done:
            return
        with contextlib.closing(generate(self.request)) as responses:
            for response in responses:
                updates, stopped = self.absorb(response), self.take_abort()
                if stopped and self.done:
                    responses.close()
                elif stopped:
                    abort(stopped)
                yield from updates
        self._check_complete()

    async def run_async(
        self,
        engine: engine_pb2_grpc.EngineStub,
        metadata: Sequence[tuple[str, str]],
        check: Callable[[engine_pb2.GenerateResponse, engine_pb2.GenerateRequest], None] = lambda *_: None,
    ) -> AsyncGenerator[list[Sample], None]:
        """As `run`, on an asyncio channel, with one list for each response. `check` may refuse a response."""
        if self.done:
            return
        call = engine.Generate(self.request, metadata=metadata)
        try:
            async for response in call:
                check(response, self.request)
                updates, stopped = self.absorb(response), self.take_abort()
                if stopped and self.done:
                    call.cancel()
                elif stopped:
                    await engine.Abort(stopped, metadata=metadata)
                if updates:
                    yield updates
                if call.cancelled():
                    break
        finally:
            call.cancel()
        self._check_complete()

    def absorb(self, response: engine_pb2.GenerateResponse) -> list[Sample]:
        """Adds a response. When streaming, returns an update of each sample that it changed."""
        self._route_shape = (response.moe_layers, response.top_k)
        changed: dict[tuple[int, int], None] = {}
        for output in response.outputs:
            changed |= dict.fromkeys(self._fail(output) if output.HasField("error") else self._extend(output))
        return [self._builders[key].update(self._route_shape) for key in changed] if self._stream else []

    def take_abort(self) -> engine_pb2.AbortRequest | None:
        """The request that ends the samples which have reached a stop string since the last call, if any have."""
        if not self._abort.samples:
            return None
        abort, self._abort = self._abort, engine_pb2.AbortRequest()
        return abort

    def samples(self) -> list[Sample]:
        """All the samples, ordered by prompt and then by index. Call it once the call has ended."""
        self._check_complete()
        return [self._builders[key].result(self._route_shape) for key in sorted(self._builders)]

    def _check_complete(self) -> None:
        if not self.done:
            raise Error(f"the call ended with {self._unfinished} samples unfinished", grpc.StatusCode.DATA_LOSS)

    def _wanted_tokens(self, prompt: engine_pb2.Prompt) -> int:
        """Its `max_tokens`, or without that the one token that any sample needs."""
        return next((each.max_tokens for each in (prompt, self.request) if each.HasField("max_tokens")), 1)

    def _lacks_room(self, prompt: engine_pb2.Prompt) -> bool:
        needed = len(prompt.token_ids) + self._wanted_tokens(prompt)
        return self._max_model_len is not None and needed > self._max_model_len()

    def _lift_limits_beyond_context(self) -> None:
        """A prompt without `max_tokens` runs to the end of the context."""
        for prompt in self.request.prompts:
            if self._lacks_room(prompt):
                prompt.ClearField("max_tokens")
            elif self.request.HasField("max_tokens"):
                prompt.max_tokens = self.request.max_tokens
        self.request.ClearField("max_tokens")

    def _builder(self, key: tuple[int, int]) -> SampleBuilder:
        if key not in self._builders:
            self._builders[key] = SampleBuilder(
                self.request, *key, self._tokenizers[key[0]], self._rules, self._stop_token_ids
            )
        return self._builders[key]

    def _extend(self, output: engine_pb2.Output) -> list[tuple[int, int]]:
        key = (output.prompt, output.index)
        builder = self._builder(key)
        if builder.ended:  # At a stop string, of which the engine had not heard yet.
            return []
        builder.add(output)
        self._unfinished -= builder.ended
        if builder.ended and not output.finish_reason:
            self._abort.samples.add(abort_key=self.request.prompts[output.prompt].abort_key, index=output.index)
        return [key]

    def _fail(self, output: engine_pb2.Output) -> list[tuple[int, int]]:
        where = f"prompt {output.prompt}: " if len(self.request.prompts) > 1 else ""
        message, code = where + output.error.message, _CODES.get(output.error.code, grpc.StatusCode.UNKNOWN)
        if self.request.n > 2**16:  # No engine accepts such an n; do not allocate for it.
            raise Error(message, code)
        keys = [(output.prompt, index) for index in range(max(self.request.n, 1))]
        keys = [key for key in keys if key not in self._builders or not self._builders[key].ended]
        prompt = self.request.prompts[output.prompt]
        # Under fit_context, only a prompt that leaves no room for even one token still lacks room.
        too_long = code == grpc.StatusCode.INVALID_ARGUMENT and self._lacks_room(prompt)
        if too_long and self._fit_context:
            _log.warning("%s. Its samples have no tokens, and the finish_reason 'length'", message)
            for _, index in keys:
                self._extend(engine_pb2.Output(prompt=output.prompt, index=index, finish_reason="length"))
            return keys
        if too_long and self._wanted_tokens(prompt) > 0:
            message += ". With fit_context, the end of the context ends a sample instead"
        error = Error(message, code)
        if self._raise_errors and keys:
            raise error
        for key in keys:
            self._builder(key).fail(error)
        self._unfinished -= len(keys)
        return keys
