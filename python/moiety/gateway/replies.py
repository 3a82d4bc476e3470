"""Builds the JSON of replies and of their streamed chunks, in OpenAI's format with vLLM's fields for token ids."""

import dataclasses
import time

from moiety.gateway.choices import Choice, Delta, Token
from moiety.gateway.http import Json
from moiety.gateway.job import Job
from moiety.gateway.schema import ChatRequest, CompletionRequest

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Replies:
    """The JSON for one job: `whole` once it has ended, or a `chunk` for each step of a stream."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._request = job.request
        kind = "text_completion"
        if isinstance(job.request, ChatRequest):
            kind = "chat.completion.chunk" if job.request.stream else "chat.completion"
        self._head = {"id": job.id, "object": kind, "created": int(time.time()), "model": job.request.model}

    def whole(self) -> Json:
        return self.chunk([choice.take() for choice in self._job.choices]) | {"usage": self._usage()}

    def chunk(self, deltas: list[Delta]) -> Json:
        request = self._request
        if isinstance(request, CompletionRequest):
            return self._head | {"choices": [self._completion(request, delta) for delta in deltas]}
        about_prompt = self._prompt_fields(deltas[0].choice) if deltas[0].first else {}
        return self._head | about_prompt | {"choices": [self._chat(request, delta) for delta in deltas]}

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        prompt = sum(len(prompt.token_ids) for prompt in self._job.prompts)
        completion = sum(choice.length for choice in self._job.choices)
        cached = sum(choice.sample.cached_tokens for choice in self._job.choices[:: self._request.n])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _completion(self, request: CompletionRequest, delta: Delta) -> Json:
        choice = delta.choice
        result = self._choice(delta) | {"text": (choice.prompt.echo_text if delta.first else "") + delta.text}
        if delta.first:
            result |= self._prompt_fields(choice)
        if request.logprobs is None:
            return result
        rows: list[tuple[Token, list[tuple[int, float]]]] = []
        if delta.first:  # A sample that was aborted early has no scores.
            scored = zip(choice.prompt.echo_tokens, choice.sample.prompt_logprobs or (), strict=False)
            for i, (token, logprob) in enumerate(scored):
                rows.append((dataclasses.replace(token, logprob=logprob), _best(choice, i)[: request.logprobs]))
        rows += [(token, []) for token in delta.tokens]
        result["logprobs"] = {
            "tokens": [self._label(token.id, token.text) for token, _ in rows],
            "token_logprobs": [_finite(token.logprob) for token, _ in rows],
            "top_logprobs": [self._top(token, best) for token, best in rows],
            "text_offset": [token.offset for token, _ in rows],
        }
        return result

    def _chat(self, request: ChatRequest, delta: Delta) -> Json:
        message = {"role": "assistant", "content": delta.text} if delta.first else {"content": delta.text}
        result = self._choice(delta) | {"delta" if request.stream else "message": message}
        if request.logprobs:
            entries = [
                {"token": self._label(t.id, t.text), "logprob": _finite(t.logprob), "bytes": list(t.text.encode())}
                for t in delta.tokens
            ]
            result["logprobs"] = {"content": [e | {"top_logprobs": [e][: request.top_logprobs]} for e in entries]}
        return result

    def _choice(self, delta: Delta) -> Json:
        choice = delta.choice
        result: Json = {"index": choice.index, "logprobs": None, "finish_reason": choice.finish_reason}
        if self._request.return_token_ids:
            result["token_ids"] = [token.id for token in delta.tokens]
        if choice.finish_reason is not None:
            result |= {"stop_reason": choice.stop_reason, "versions": choice.versions()}
            if (routes := choice.sample.routed_experts) is not None:
                result["routed_experts"] = routes[: len(choice.prompt.token_ids) + choice.length - 1].tolist()
        return result

    def _prompt_fields(self, choice: Choice) -> Json:
        result: Json = {"prompt_token_ids": choice.prompt.token_ids} if self._request.return_token_ids else {}
        if (count := self._request.prompt_logprobs) is not None:
            scored = zip(choice.prompt.token_ids, choice.sample.prompt_logprobs or (), strict=False)
            result["prompt_logprobs"] = [
                None if logprob is None else self._ranked(token, logprob, _best(choice, i)[:count])
                for i, (token, logprob) in enumerate(scored)
            ]
        return result

    def _ranked(self, token: int, logprob: float, best: list[tuple[int, float]]) -> Json:
        """One position of `prompt_logprobs`. The prompt's token is first, with a null "rank" if not in `best`."""
        ranks = {other: rank for rank, (other, _) in enumerate(best, 1)}
        return {
            str(each): {"logprob": _finite(value), "rank": ranks.get(each), "decoded_token": self._label(each)}
            for each, value in {token: logprob, **dict(best)}.items()
        }

    def _top(self, token: Token, best: list[tuple[int, float]]) -> Json | None:
        if token.logprob is None:
            return None
        top: Json = {}
        for each, logprob in [*best, (token.id, token.logprob)]:  # Of tokens with one label, keep the likeliest.
            top.setdefault(self._label(each, token.text if each == token.id else ""), _finite(logprob))
        return top

    def _label(self, token: int, text: str = "") -> str:
        if self._request.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return text or self._job.tokenizer.decode([token], skip_special_tokens=False)


def _best(choice: Choice, position: int) -> list[tuple[int, float]]:
    """The likeliest tokens at a position of the prompt, best first."""
    ids, logprobs = choice.sample.prompt_top_token_ids, choice.sample.prompt_top_logprobs
    return list(zip(ids[position] or (), logprobs[position] or (), strict=True)) if ids and logprobs else []


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST_LOGPROB)
