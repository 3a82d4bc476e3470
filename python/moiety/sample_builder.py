"""Builds one sample from the engine's outputs, at a cost for each output that does not grow with the sample."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from moiety.detokenizer import Detokenizer
from moiety.sample import Sample, VersionSpan
from moiety.text import Tokenizer
from moiety.v1 import engine_pb2

_LISTS_BY_TOKEN = frozenset({"token_ids", "logprobs", "top_token_ids", "top_logprobs"})


class SampleBuilder:
    """`sample` holds what has arrived, except its text and routes. Its token lists are only ever appended to."""

    def __init__(
        self, request: engine_pb2.GenerateRequest, prompt: int, index: int, tokenizer: Tokenizer | None
    ) -> None:
        """The sample gets text only if there is a `tokenizer`."""
        given = request.prompts[prompt]
        self.sample = Sample(given.id or prompt, index, list(given.token_ids))
        if request.logprobs > 0:
            self.sample.top_token_ids, self.sample.top_logprobs = [], []
        self._request = request
        self._tokenizer = tokenizer
        self._detokenizer = None
        if tokenizer and request.stream:
            self._detokenizer = Detokenizer(tokenizer, after=self.sample.prompt_token_ids)
        self._text_pieces: list[str] = []  # One for each update.
        self._streamed_tokens = 0  # How many tokens earlier updates held.
        self._routes = np.empty(0, np.int32)  # Flat, with spare room after the first `_route_count` entries.
        self._route_count = 0

    def add(self, output: engine_pb2.Output) -> None:
        sample = self.sample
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
        if self._detokenizer:
            piece = "".join(map(self._detokenizer.add, sample.token_ids[start:]))
            self._text_pieces.append(piece + (self._detokenizer.finish() if sample.finish_reason else ""))
        if sample.finish_reason or sample.error:
            return StreamedSample.of(self.result(route_shape), start, self._text_pieces)
        routes = self._routes_so_far(route_shape)
        return StreamedSample.of(dataclasses.replace(sample, routed_experts=routes), start, self._text_pieces)

    def _whole_text(self) -> str | None:
        if self._tokenizer is None:
            return None
        return self._tokenizer.decode(self.sample.token_ids, after=self.sample.prompt_token_ids)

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
        return view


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
