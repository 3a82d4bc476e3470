"""One Generate call: its request, and its samples as the responses build them up. Shared by both clients."""

import array
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import grpc
import numpy as np

from moiety.errors import Error, did_you_mean
from moiety.sample import Sample, VersionSpan
from moiety.v1 import engine_pb2

if TYPE_CHECKING:
    from moiety.text import Tokenizer

Prompt = str | Sequence[int]

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class RequestFields(TypedDict, total=False):
    """The keywords of `generate` and `stream`. `id` and `seed` take one value, or a list with one for each prompt."""

    id: str | Sequence[str] | None
    adapter: str | None
    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    seed: int | Sequence[int] | None
    n: int
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    prompt_logprobs: int | None
    logprobs_mode: Literal["processed_logprobs", "temperature_logprobs", "raw_logprobs"]
    return_routed_experts: bool
    raise_errors: bool  # False: a refused prompt's samples carry `error`, and the other prompts go on.


class Generation:
    def __init__(
        self, prompts: Iterable[Prompt], fields: RequestFields, tokenizer: Callable[[], "Tokenizer"], *, stream: bool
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
        self._samples: dict[tuple[int, int], Sample] = {}
        self._routes: dict[tuple[int, int], array.array[int]] = {}
        self._route_shape = (0, 0)

    def absorb(self, response: engine_pb2.GenerateResponse) -> list[Sample]:
        """Adds a response. When streaming, returns a snapshot of each sample that it changed."""
        self._route_shape = (response.moe_layers, response.top_k)
        changed: dict[tuple[int, int], None] = {}
        for output in response.outputs:
            changed |= dict.fromkeys(self._fail(output) if output.HasField("error") else [self._extend(output)])
        return [self._snapshot(key) for key in changed] if self.request.stream else []

    def samples(self) -> list[Sample]:
        """Prompt by prompt, once the call has ended."""
        self.check_complete()
        return [self._snapshot(key) for key in sorted(self._samples)]

    def check_complete(self) -> None:
        ended = sum(sample.finish_reason is not None or sample.error is not None for sample in self._samples.values())
        expected = len(self.request.prompts) * max(self.request.n, 1)
        if ended != expected:
            raise Error(f"the call ended after {ended} of {expected} samples", grpc.StatusCode.DATA_LOSS)

    def _sample(self, key: tuple[int, int]) -> Sample:
        if key not in self._samples:
            prompt = self.request.prompts[key[0]]
            self._samples[key] = Sample(prompt.id or key[0], key[1], list(prompt.token_ids))
            self._routes[key] = array.array("i")
        return self._samples[key]

    def _fail(self, output: engine_pb2.Output) -> list[tuple[int, int]]:
        where = f"prompt {output.prompt}: " if len(self.request.prompts) > 1 else ""
        error = Error(where + output.error.message, _CODES.get(output.error.code, grpc.StatusCode.UNKNOWN))
        if self._raise_errors or self.request.n > 2**16:  # No engine accepts such an n; do not allocate for it.
            raise error
        keys = [(output.prompt, index) for index in range(max(self.request.n, 1))]
        keys = [key for key in keys if self._sample(key).finish_reason is None]
        for key in keys:
            self._samples[key].error = error
        return keys

    def _extend(self, output: engine_pb2.Output) -> tuple[int, int]:
        key = (output.prompt, output.index)
        sample = self._sample(key)
        sample.token_ids += output.token_ids
        sample.logprobs += output.logprobs
        sample.finish_reason = output.finish_reason or None
        sample.cached_tokens += output.cached_tokens
        self._routes[key].extend(output.routed_experts)
        for span in output.versions:
            _append_span(sample.versions, span)
        scored = len(output.prompt_logprobs) == len(sample.prompt_token_ids) - 1  # Not if it was aborted first.
        if self.request.HasField("prompt_logprobs") and sample.prompt_logprobs is None and scored:
            sample.prompt_logprobs = [None, *output.prompt_logprobs]
            if width := self.request.prompt_logprobs:
                sample.prompt_top_token_ids = [None, *_rows(output.prompt_top_token_ids, width)]
                sample.prompt_top_logprobs = [None, *_rows(output.prompt_top_logprobs, width)]
        return key

    def _snapshot(self, key: tuple[int, int]) -> Sample:
        live = self._samples[key]
        sample = dataclasses.replace(
            live, token_ids=live.token_ids[:], logprobs=live.logprobs[:], versions=live.versions[:]
        )
        if tokenizer := self._tokenizers[key[0]]:
            text = tokenizer.decode(sample.token_ids, after=sample.prompt_token_ids)
            sample.text = text if sample.finish_reason else text.rstrip("\ufffd")  # Its last character is incomplete.
        if self.request.return_routed_experts:
            layers, top_k = self._route_shape
            rows = len(self._routes[key]) // max(layers * top_k, 1)
            sample.routed_experts = np.array(self._routes[key], np.int32).reshape(rows, layers, top_k)
        return sample


def _checked_prompts(prompts: Any) -> list[Prompt]:
    """Much that is not a list of prompts can be iterated over, and would run as the wrong ones."""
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
    """NumPy's and PyTorch's values as Python's."""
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


def _append_span(spans: list[VersionSpan], span: engine_pb2.VersionSpan) -> None:
    start, adapter = span.start, span.adapter if span.HasField("adapter") else None
    if spans and (spans[-1].base, spans[-1].adapter) == (span.base, adapter):
        start = spans.pop().start  # Replaced, not changed: earlier snapshots hold the old one.
    spans.append(VersionSpan(start=start, end=span.end, base=span.base, adapter=adapter))


def _rows(values: Sequence[Any], width: int) -> list[list[Any]]:
    return [list(values[i : i + width]) for i in range(0, len(values), width)]
