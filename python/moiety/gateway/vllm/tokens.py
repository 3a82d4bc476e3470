"""`POST /inference/v1/generate`: token ids in, token ids out. It is a completion with another body and reply."""

import asyncio
import base64
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
from aiohttp import web
from pydantic import Field

from moiety.gateway.body import Body, Json, parse, validate
from moiety.gateway.choices import Choice
from moiety.gateway.errors import ApiError
from moiety.gateway.http import Gateway, json_response
from moiety.gateway.job import Job
from moiety.gateway.replies import Replies, finite
from moiety.gateway.schema import CompletionRequest
from moiety.sample import Sample
from moiety.sampling_mask import MAX_TOP_K, drawable, mask_width, sampling_mask, truncates

_NOT_SAMPLING_PARAMS = {"model", "prompt", "echo", "stream"}  # Among a completion's fields.


class _Body(Body):
    token_ids: list[int] = Field(min_length=1)
    sampling_params: dict[str, Any] = {}
    model: str | None = None
    request_id: str | None = Field(None, max_length=4096)
    cache_salt: str | None = None
    priority: int | None = None
    return_token_ids: bool = False
    output_mode: Literal["tokens"] = "tokens"
    stream: bool = False


class _Extras(Body):
    """The sampling parameters that a completion lacks."""

    detokenize: bool = True  # The reply has no text either way.
    routed_experts_prompt_start: int = Field(0, ge=0)


class Tokens:
    def __init__(self, gateway: Gateway, *, sampling_mask: bool, routed_experts: bool, numeric_ranks: bool) -> None:
        self._gateway = gateway
        self._sampling_mask = sampling_mask
        self._routed_experts = routed_experts
        self._numeric_ranks = numeric_ranks

    def add_to(self, application: web.Application) -> None:
        application.router.add_post("/inference/v1/generate", self._generate)

    async def _generate(self, http: web.Request) -> web.Response:
        gateway = self._gateway
        caller = await gateway.checked_caller(http)
        body = await asyncio.to_thread(parse, _Body, await gateway.body(http))
        request, extras = await asyncio.to_thread(self._as_completion, body)
        alternatives, masked = request.logprobs, self._sampling_mask and _truncates(request)
        if masked:
            request.logprobs = max(alternatives or 0, _mask_width(request, gateway.engine.facts.vocab_size))
        adapter = await gateway.adapter_for(caller, request.model)
        job = await asyncio.to_thread(Job, request, adapter, gateway.tokenizer, gateway.engine.facts)
        await job.finish(caller)

        def choice_json(choice: Choice) -> Json:
            sample, routes = choice.sample, choice.sample.routed_experts
            return {
                "index": choice.index,
                "finish_reason": choice.finish_reason,
                "token_ids": sample.token_ids,
                "logprobs": None if alternatives is None else {"content": _logprobs(sample, alternatives)},
                "sampling_mask": _mask(sample, gateway.engine.facts.vocab_size) if masked else None,
                "routed_experts": None if routes is None else _packed(routes, extras.routed_experts_prompt_start),
                "versions": sample.versions,
            }

        def reply() -> web.Response:
            replies = Replies(job, numeric_ranks=self._numeric_ranks)
            head = {"request_id": body.request_id or job.id, "model": request.model, "usage": replies.usage()}
            choices = {"choices": [choice_json(choice) for choice in job.choices]}
            return json_response(head | replies.prompt_fields(job.choices[0]) | choices)

        return await asyncio.to_thread(reply)

    def _as_completion(self, body: _Body) -> tuple[CompletionRequest, _Extras]:
        if body.stream:
            raise ApiError("this endpoint does not stream; /v1/completions does, with return_token_ids", param="stream")
        given = {name: value for name, value in body.sampling_params.items() if value is not None}
        if misplaced := given.keys() & _NOT_SAMPLING_PARAMS:
            raise ApiError(f"sampling_params cannot set {min(misplaced)}", param="sampling_params")
        extras = validate(_Extras, {name: given.pop(name) for name in given.keys() & _Extras.model_fields})
        if extras.routed_experts_prompt_start >= len(body.token_ids):
            raise ApiError("routed_experts_prompt_start must be a position in token_ids", param="sampling_params")
        fields = {
            "max_tokens": max(self._gateway.engine.facts.max_model_len - len(body.token_ids), 1),
            "return_routed_experts": self._routed_experts,
            **body.model_dump(include={"cache_salt", "priority", "return_token_ids"}),
            **given,
            "model": body.model or self._gateway.name,
            "prompt": body.token_ids,
        }
        return validate(CompletionRequest, fields), extras


def _truncates(request: Any) -> bool:
    return truncates(request.temperature, request.top_k, request.top_p, request.min_p)


def _mask_width(request: Any, vocabulary: int) -> int:
    if not (width := mask_width(request.top_k, vocabulary)):
        message = f"with --return-sampling-mask, a truncated distribution needs top_k from 1 to {MAX_TOP_K}"
        raise ApiError(message, param="top_k")
    if request.logprobs_mode not in (None, "", "processed_logprobs"):
        raise ApiError("with --return-sampling-mask, logprobs_mode must be processed_logprobs", param="logprobs_mode")
    return width


def _mask(sample: Sample, vocabulary: int) -> list[list[int]]:
    mask = sampling_mask(sample)
    width = len(sample.top_token_ids[0]) if sample.top_token_ids else 0
    if width < vocabulary and any(len(row) >= width for row in mask):
        raise ApiError(f"top-k kept {width} tokens or more, since their logits tie, so the sampling mask is not known")
    return mask


def _logprobs(sample: Sample, count: int) -> list[Json]:
    """Names each token both as vLLM did before 0.32 and as it does since: clients insist on one or the other."""

    def entry(token: int, logprob: float, rank: int | None) -> Json:
        return {"token": f"token_id:{token}", "token_id": token, "logprob": finite(logprob), "rank": rank}

    content = []
    for token, logprob, row in zip(sample.token_ids, sample.logprobs, drawable(sample), strict=True):
        best = {other: entry(other, value, rank) for rank, (other, value) in enumerate([*row.items()][:count], 1)}
        sampled = best.pop(token, None) or entry(token, logprob, None)
        content.append(sampled | {"top_logprobs": [sampled, *best.values()]})
    return content


def _packed(routes: npt.NDArray[np.int32], start: int) -> Json:
    """As verifiers and prime-rl read routes: the rows from `start` on, as base64."""
    rows = routes[start:].astype(np.uint8 if routes.max(initial=0) < 2**8 else np.uint16)
    return {
        "data": base64.b64encode(rows.tobytes()).decode(),
        "shape": rows.shape,
        "start": start,
        "dtype": rows.dtype.name,
    }
