"""One Generate call: its request, and its samples as the responses build them up. Shared by both clients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import grpc

from moiety.errors import Error, did_you_mean
from moiety.request_schema import RequestFields
from moiety.sample import Sample
from moiety.sample_builder import SampleBuilder
from moiety.text import ChatPrompt, Tokenizer
from moiety.v1 import engine_pb2

Prompt = str | Sequence[int]

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Generation:
    """The caller sends `request`, and passes each response to `absorb`. `tokenizer` is called only for text prompts."""

    def __init__(
        self, prompts: Iterable[Prompt], fields: RequestFields, tokenizer: Callable[[], Tokenizer], *, stream: bool
    ) -> None:
        if unknown := sorted(fields.keys() - RequestFields.__optional_keys__):
            known = RequestFields.__annotations__
            hint = did_you_mean(unknown[0], known) or f"; known: {', '.join(known)}"
            raise Error(f"unknown request field {unknown[0]!r}{hint}")
        prompts = _checked_prompts(prompts)
        values: dict[str, Any] = dict(fields)
        self._raise_errors = values.pop("raise_errors", True)
        self._tokenizers = [tokenizer() if isinstance(prompt, str) else None for prompt in prompts]
        self.request = engine_pb2.GenerateRequest(stream=stream)
        ids, seeds = (_per_prompt(name, values.pop(name, None), len(prompts)) for name in ("id", "seed"))
        for name, value in values.items():
            self.request.MergeFrom(_message(engine_pb2.GenerateRequest, name, **{name: value}))
        for i, prompt in enumerate(prompts):
            tokens = tokenizer().encode(prompt) if isinstance(prompt, str) else prompt
            self.request.prompts.add().MergeFrom(_message(engine_pb2.Prompt, f"prompt {i}", token_ids=tokens))
            self.request.prompts[i].MergeFrom(_message(engine_pb2.Prompt, "id or seed", id=ids[i], seed=seeds[i]))
        if not self.request.ignore_eos:
            self.request.stop_token_ids.extend(_end_tokens(prompts, tokenizer) - set(self.request.stop_token_ids))
        self._builders: dict[tuple[int, int], SampleBuilder] = {}  # By prompt and sample index.
        self._route_shape = (0, 0)

    def absorb(self, response: engine_pb2.GenerateResponse) -> list[Sample]:
        """Adds a response. When streaming, returns an update of each sample that it changed."""
        self._route_shape = (response.moe_layers, response.top_k)
        changed: dict[tuple[int, int], None] = {}
        for output in response.outputs:
            changed |= dict.fromkeys(self._fail(output) if output.HasField("error") else [self._extend(output)])
        return [self._builders[key].update(self._route_shape) for key in changed] if self.request.stream else []

    def samples(self) -> list[Sample]:
        """All the samples, ordered by prompt and then by index. Call it once the call has ended."""
        self.check_complete()
        return [self._builders[key].result(self._route_shape) for key in sorted(self._builders)]

    def check_complete(self) -> None:
        samples = (builder.sample for builder in self._builders.values())
        ended = sum(sample.finish_reason is not None or sample.error is not None for sample in samples)
        expected = len(self.request.prompts) * max(self.request.n, 1)
        if ended != expected:
            raise Error(f"the call ended after {ended} of {expected} samples", grpc.StatusCode.DATA_LOSS)

    def _builder(self, key: tuple[int, int]) -> SampleBuilder:
        if key not in self._builders:
            self._builders[key] = SampleBuilder(self.request, *key, self._tokenizers[key[0]])
        return self._builders[key]

    def _fail(self, output: engine_pb2.Output) -> list[tuple[int, int]]:
        where = f"prompt {output.prompt}: " if len(self.request.prompts) > 1 else ""
        error = Error(where + output.error.message, _CODES.get(output.error.code, grpc.StatusCode.UNKNOWN))
        if self._raise_errors or self.request.n > 2**16:  # No engine accepts such an n; do not allocate for it.
            raise error
        keys = [(output.prompt, index) for index in range(max(self.request.n, 1))]
        keys = [key for key in keys if self._builder(key).sample.finish_reason is None]
        for key in keys:
            self._builders[key].sample.error = error
        return keys

    def _extend(self, output: engine_pb2.Output) -> tuple[int, int]:
        key = (output.prompt, output.index)
        self._builder(key).add(output)
        return key


def _end_tokens(prompts: Sequence[Prompt], tokenizer: Callable[[], Tokenizer]) -> set[int]:
    """Text and chats also stop at the tokenizer's end token, which the engine does not know."""
    ends = {token for prompt in prompts if isinstance(prompt, ChatPrompt) for token in prompt.stop_token_ids}
    return ends.union(tokenizer().stop_token_ids if any(isinstance(prompt, str) for prompt in prompts) else ())


def _checked_prompts(prompts: Any) -> list[Prompt]:
    """Refuses a text, a mapping or one flat list of tokens: each can be iterated over, but gives the wrong prompts."""
    if isinstance(prompts, Mapping):
        raise Error("prompts must be a list, not a mapping; of a tokenizer's output, pass its input_ids")
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        raise Error(f"prompts must be a list, not {type(prompts).__name__}; put a single prompt in one")
    checked = [_plain(prompt) for prompt in prompts]
    for i, prompt in enumerate(checked):
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            raise Error(
                f"prompt {i} has the type {type(prompt).__name__}; prompts is a list of texts or of lists of token ids"
            )
    return checked


def _plain(value: Any) -> Any:
    """Converts a NumPy or PyTorch value to a Python number or list, and leaves any other as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _message(kind: Callable[..., Any], what: str, **values: Any) -> Any:
    try:
        return kind(**{name: _plain(value) for name, value in values.items()})
    except (TypeError, ValueError) as error:
        raise Error(f"{what} has the wrong type or is out of range: {error}") from None


def _per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    value = _plain(value)
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise Error(f"{name} has {len(value)} values for {count} prompts")
    return value
