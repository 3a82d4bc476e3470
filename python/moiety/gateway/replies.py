"""Builds the JSON of replies and of their streamed chunks, in OpenAI's format with vLLM's fields for token ids."""

import dataclasses
import time

from moiety.gateway.body import Json
from moiety.gateway.choices import Alternatives, Choice, Delta, Token
from moiety.gateway.job import Job
from moiety.gateway.schema import ChatRequest, CompletionRequest

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Replies:
    """The JSON for one job: `whole` once it has ended, or a `chunk` for each step of a stream."""

    def __init__(self, job: Job, *, numeric_ranks: bool = False) -> None:
        """With `numeric_ranks`, a prompt token that is not among its k alternatives has the rank k + 1, not null."""
        self._numeric_ranks = numeric_ranks
        self._texts: dict[int, str] = {}  # Of single tokens, by id.
        self._job = job
        self._request = job.request
        kind = "text_completion"
        if isinstance(job.request, ChatRequest):
            kind = "chat.completion.chunk" if job.request.stream else "chat.completion"
        self._head = {"id": job.id, "object": kind, "created": int(time.time()), "model": job.request.model}

    def whole(self) -> Json:
        return self.chunk([choice.take() for choice in self._job.choices]) | {"usage": self.usage()}

    def chunk(self, deltas: list[Delta]) -> Json:
        request = self._request
        if isinstance(request, CompletionRequest):
            return self._head | {"choices": [self._completion(request, delta) for delta in deltas]}
        about_prompt = self.prompt_fields(deltas[0].choice) if deltas[0].first else {}
        return self._head | about_prompt | {"choices": [self._chat(request, delta) for delta in deltas]}

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self.usage()}

    def usage(self) -> Json:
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
            result |= self.prompt_fields(choice)
        if request.logprobs is None:
            return result
        tokens = []
        if delta.first:  # A sample that was aborted early has no scores.
            scored = zip(choice.prompt.echo_tokens, choice.sample.prompt_logprobs or (), strict=False)
            for i, (token, logprob) in enumerate(scored):
                tokens.append(dataclasses.replace(token, logprob=logprob, top=_best(choice, i)[: request.logprobs]))
        tokens += delta.tokens
        result["logprobs"] = {
            "tokens": [self._label(token.id, token.text) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }
        return result

    def _chat(self, request: ChatRequest, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text} if delta.first else {"content": delta.text}
        if reasoning := delta.reasoning:  # Clients read one name or the other.
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if (calls := delta.tool_calls) and request.stream:
            message["tool_calls"] = [{"index": i} | call for i, call in enumerate(calls)]
        elif calls:
            message |= {"content": delta.text or None, "tool_calls": calls}
        result = self._choice(delta) | {"delta" if request.stream else "message": message}
        if request.logprobs:
            result["logprobs"] = {"content": [self._chat_logprobs(token) for token in delta.tokens]}
        return result

    def _chat_logprobs(self, token: Token) -> Json:
        own = {
            "token": self._label(token.id, token.text),
            "logprob": finite(token.logprob),
            "bytes": list(token.text.encode()),
        }
        top = [own if other == token.id else self._alternative(other, logprob) for other, logprob in token.top]
        return own | {"top_logprobs": top}

    def _alternative(self, token: int, logprob: float) -> Json:
        """Its `bytes` are null if it is only part of a character."""
        text = self._text(token)
        encoded = None if "\ufffd" in text else list(text.encode())
        return {"token": self._label(token), "logprob": finite(logprob), "bytes": encoded}

    def _choice(self, delta: Delta) -> Json:
        choice = delta.choice
        result: Json = {"index": choice.index, "logprobs": None, "finish_reason": choice.finish_reason}
        if self._request.return_token_ids:
            result["token_ids"] = [token.id for token in delta.tokens]
        if choice.finish_reason is not None:
            result |= {"stop_reason": choice.sample.stop_reason, "versions": choice.sample.versions}
            if (routes := choice.sample.routed_experts) is not None:
                result["routed_experts"] = routes.tolist()
        return result

    def prompt_fields(self, choice: Choice) -> Json:
        result: Json = {"prompt_token_ids": choice.prompt.token_ids} if self._request.return_token_ids else {}
        if (count := self._request.prompt_logprobs) is not None:
            scored = zip(choice.prompt.token_ids, choice.sample.prompt_logprobs or (), strict=False)
            result["prompt_logprobs"] = [
                None if logprob is None else self._ranked(token, logprob, _best(choice, i)[:count])
                for i, (token, logprob) in enumerate(scored)
            ]
        return result

    def _ranked(self, token: int, logprob: float, best: Alternatives) -> Json:
        """One position of `prompt_logprobs`, with the prompt's token first."""
        ranks = {token: len(best) + 1 if self._numeric_ranks else None}
        ranks |= {other: rank for rank, (other, _) in enumerate(best, 1)}
        return {
            str(each): {"logprob": finite(value), "rank": ranks[each], "decoded_token": self._label(each)}
            for each, value in {token: logprob, **dict(best)}.items()
        }

    def _top(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None
        top: Json = {}
        for each, logprob in [*token.top, (token.id, token.logprob)]:  # Of tokens with one label, keep the likeliest.
            top.setdefault(self._label(each, token.text if each == token.id else ""), finite(logprob))
        return top

    def _label(self, token: int, text: str = "") -> str:
        if self._request.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return text or self._text(token)

    def _text(self, token: int) -> str:
        if token not in self._texts:
            self._texts[token] = self._job.tokenizer.decode([token], skip_special_tokens=False)
        return self._texts[token]


def _best(choice: Choice, position: int) -> Alternatives:
    """The likeliest tokens at a position of the prompt, best first."""
    ids, logprobs = choice.sample.prompt_top_token_ids, choice.sample.prompt_top_logprobs
    return list(zip(ids[position] or (), logprobs[position] or (), strict=True)) if ids and logprobs else []


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST_LOGPROB)
