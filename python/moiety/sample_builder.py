"""Builds one sample from the engine's outputs, at a cost for each output that does not grow with the sample."""

import copy
import dataclasses
import functools
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from moiety.errors import Error
from moiety.sample import Sample, VersionSpan
from moiety.sample_text import SampleText, TextRules
from moiety.text import Tokenizer
from moiety.v1 import engine_pb2

_LISTS_BY_TOKEN = frozenset({"token_ids", "logprobs", "top_token_ids", "top_logprobs"})


class SampleBuilder:
    """`sample` holds what has arrived, except its text and routes. Tokens that an update held never change."""

    def __init__(
        self,
        request: engine_pb2.GenerateRequest,
        prompt: int,
        index: int,
        tokenizer: Tokenizer | None,
        rules: TextRules,
        stop_token_ids: Container[int],
    ) -> None:
        """The sample gets text only if there is a `tokenizer`. `stop_token_ids` are those that the user named."""
        given = request.prompts[prompt]
        self.sample = Sample(given.id or prompt, index, list(given.token_ids))
        if request.logprobs > 0:
            self.sample.top_token_ids, self.sample.top_logprobs = [], []
        self._request = request
        self._tokenizer = tokenizer
        self._rules = rules
        self._stop_token_ids = stop_token_ids
        self._text = None  # A sample that arrives whole is decoded in one go instead, which is faster.
        if tokenizer and request.stream:
            prompt_ids, resumed = self.sample.prompt_token_ids, given.resumed_tokens
            self._text = SampleText(tokenizer, rules, prompt_ids, resumed=resumed, min_tokens=request.min_tokens)
        self._text_pieces: list[str] = []  # One for each update.
        self._streamed_tokens = 0  # How many tokens earlier updates held.
        self._routes = np.empty(0, np.int32)  # Flat, with spare room after the first `_route_count` entries.
        self._route_count = 0

    @property
    def ended(self) -> bool:
        return self.sample.finish_reason is not None or self.sample.error is not None

    def fail(self, error: Error) -> None:
        self.sample.error = error
        if self._text:
            self._text.finish()

    def add(self, output: engine_pb2.Output) -> None:
        """If the output completes a stop string, the sample ends with the token that does so."""
        sample, start = self.sample, len(self.sample.token_ids)
        sample.token_ids += output.token_ids
        sample.logprobs += output.logprobs
        if sample.top_token_ids is not None and sample.top_logprobs is not None:
            sample.top_token_ids += _rows(output.top_token_ids, self._request.logprobs)
            sample.top_logprobs += _rows(output.top_logprobs, self._request.logprobs)
        sample.finish_reason = output.finish_reason or None
        sample.cached_tokens += output.cached_tokens
        if output.routed_experts:
            self._add_routes(output.routed_experts)
        for span in output.versions:
            _append_span(sample.versions, span)
        # A sample that was aborted before its prefill ended has no prompt scores.
        scored = len(output.prompt_logprobs) == len(sample.prompt_token_ids) - 1
        if self._request.HasField("prompt_logprobs") and sample.prompt_logprobs is None and scored:
            sample.prompt_logprobs = [None, *output.prompt_logprobs]
            if width := self._request.prompt_logprobs:
                sample.prompt_top_token_ids = [None, *_rows(output.prompt_top_token_ids, width)]
                sample.prompt_top_logprobs = [None, *_rows(output.prompt_top_logprobs, width)]
        if sample.finish_reason == "stop" and sample.token_ids[-1] in self._stop_token_ids:
            sample.stop_reason = sample.token_ids[-1]
        if self._text:
            self._read_text(self._text, start)

    def result(self, route_shape: tuple[int, int]) -> Sample:
        """The sample, once it has ended. `route_shape` is the number of MoE layers and the top-k."""
        routes = self._routes_so_far(route_shape)
        return dataclasses.replace(
            self.sample, text=self._whole_text(), routed_experts=None if routes is None else routes.copy()
        )

    def update(self, route_shape: tuple[int, int]) -> Sample:
        """The sample as it stands, for a stream. Later outputs do not change what this returns."""
        sample, start = self.sample, self._streamed_tokens
        self._streamed_tokens = len(sample.token_ids)
        if self._text:
            self._text_pieces.append(self._text.take())
        if self.ended:
            return StreamedSample.of(self.result(route_shape), start, self._text_pieces)
        routes = self._routes_so_far(route_shape)
        return StreamedSample.of(dataclasses.replace(sample, routed_experts=routes), start, self._text_pieces)

    def _tokens_in_text(self) -> int:
        hides_last = self.sample.finish_reason == "stop" and not self._rules.include_stop_token
        return len(self.sample.token_ids) - hides_last

    def _read_text(self, text: SampleText, start: int) -> None:
        for position in range(start, self._tokens_in_text()):
            text.add(self.sample.token_ids[position])
            if text.stop_string is not None:
                self.sample.finish_reason, self.sample.stop_reason = "stop", text.stop_string
                self._cut(position + 1)
                return
        if self.ended:
            text.finish()

    def _cut(self, length: int) -> None:
        """Drops all that belongs to the tokens after the first `length`. `_routes_so_far` does so for the routes."""
        for name in _LISTS_BY_TOKEN:
            if (values := getattr(self.sample, name)) is not None:
                del values[length:]
        spans = self.sample.versions
        while spans[-1].start >= length:
            spans.pop()
        spans[-1] = copy.copy(spans[-1])  # Earlier updates hold the span.
        spans[-1]["end"] = length

    def _whole_text(self) -> str | None:
        if self._tokenizer is None:
            return None
        if self._text:
            return "".join(self._text_pieces) + self._text.take()
        return self._tokenizer.decode(
            self.sample.token_ids[: self._tokens_in_text()],
            after=self.sample.prompt_token_ids if self._rules.continues else (),
            skip_special_tokens=self._rules.skip_special_tokens,
        )

    def _add_routes(self, routes: Sequence[int]) -> None:
        start, end = self._route_count, self._route_count + len(routes)
        if end > len(self._routes):
            earlier, self._routes = self._routes, np.empty(2 * end if self._request.stream else end, np.int32)
            self._routes[:start] = earlier[:start]
        self._routes[start:end] = np.fromiter(routes, np.int32, len(routes))
        self._route_count = end

    def _routes_so_far(self, route_shape: tuple[int, int]) -> Any:
        """A view, which is read-only because every update of the sample shares its memory."""
        if not self._request.return_routed_experts:
            return None
        layers, top_k = route_shape
        view = self._routes[: self._route_count].reshape(self._route_count // max(layers * top_k, 1), layers, top_k)
        view.flags.writeable = False
        return view[: len(self.sample.prompt_token_ids) + len(self.sample.token_ids) - 1]


class StreamedSample(Sample):
    """A streamed sample. It shares the builder's lists, and copies its part of one only when that is first read."""

    _source: Sample
    _new: slice  # Of the source's tokens: those since the previous update.
    _text_pieces: list[str]
    _piece_count: int

    @classmethod
    def of(cls, source: Sample, start: int, text_pieces: list[str]) -> "StreamedSample":
        update = cls.__new__(cls)
        lazy = _LISTS_BY_TOKEN | {"text"} if source.text is None else _LISTS_BY_TOKEN
        vars(update).update({name: value for name, value in vars(source).items() if name not in lazy})
        update.versions = source.versions[:]
        update._source, update._new = source, slice(start, len(source.token_ids))
        update._text_pieces, update._piece_count = text_pieces, len(text_pieces)
        return update

    @functools.cached_property
    def token_ids(self) -> list[int]:  # type: ignore[override]
        return self._source.token_ids[: self._new.stop]

    @functools.cached_property
    def logprobs(self) -> list[float]:  # type: ignore[override]
        return self._source.logprobs[: self._new.stop]

    @functools.cached_property
    def top_token_ids(self) -> list[list[int]] | None:  # type: ignore[override]
        return _part(self._source.top_token_ids, slice(self._new.stop))

    @functools.cached_property
    def top_logprobs(self) -> list[list[float]] | None:  # type: ignore[override]
        return _part(self._source.top_logprobs, slice(self._new.stop))

    @functools.cached_property
    def text(self) -> str | None:  # type: ignore[override]
        return "".join(self._text_pieces[: self._piece_count]) if self._piece_count else None

    @property
    def new_token_ids(self) -> list[int]:
        return self._source.token_ids[self._new]

    @property
    def new_logprobs(self) -> list[float]:
        return self._source.logprobs[self._new]

    @property
    def new_top_token_ids(self) -> list[list[int]] | None:
        return _part(self._source.top_token_ids, self._new)

    @property
    def new_top_logprobs(self) -> list[list[float]] | None:
        return _part(self._source.top_logprobs, self._new)

    @property
    def new_text(self) -> str | None:
        return self._text_pieces[self._piece_count - 1] if self._piece_count else None


def _part(rows: list[Any] | None, part: slice) -> list[Any] | None:
    return None if rows is None else rows[part]


def _append_span(spans: list[VersionSpan], span: engine_pb2.VersionSpan) -> None:
    adapter = span.adapter if span.HasField("adapter") else None
    added = VersionSpan(start=span.start, end=span.end, base=span.base, adapter=adapter)
    added.base_commit_id, added.adapter_commit_id = span.base_commit_id, span.adapter_commit_id
    if spans and _weights(spans[-1]) == _weights(added):
        added["start"] = spans.pop().start  # The span is replaced, not changed, since earlier updates hold it.
    spans.append(added)


def _weights(span: VersionSpan) -> tuple[int | None, ...]:
    return span.base, span.adapter, span.base_commit_id, span.adapter_commit_id


def _rows(values: Sequence[Any], width: int) -> list[list[Any]]:
    return [list(values[i : i + width]) for i in range(0, len(values), width)]
