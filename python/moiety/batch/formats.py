"""Answers one request of a batch job, in the format of its file: Moiety's own lines, or OpenAI's."""

import abc
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import grpc

from moiety.batch.provenance import Provenance
from moiety.batch.request_file import Json, Request
from moiety.client import Client
from moiety.errors import Error
from moiety.gateway.engine import Caller
from moiety.gateway.errors import ApiError, from_engine
from moiety.generation import Generation, Prompt
from moiety.request_builder import check_names
from moiety.request_schema import RequestFields, by_token_id
from moiety.sample import Sample
from moiety.text import ChatPrompt

_PROMPT_KEYS = ("prompt", "messages", "prompt_token_ids")
_CHAT_KEYS = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message", "reasoning_effort")
_FIELD_KEYS = tuple(name for name in RequestFields.__annotations__ if name != "raise_errors")


@dataclass(frozen=True)
class Format(abc.ABC):
    client: Client
    caller: Caller
    provenance: Provenance

    @abc.abstractmethod
    async def answer(self, request: Request) -> list[Json]:
        """The request's lines in the output."""

    @abc.abstractmethod
    def refusal(self, request: Request, error: Error | ApiError) -> Json:
        """The line of a request for which `answer` raised this error."""

    def _labels(self, request: Request, generation: Generation, samples: Sequence[Sample], *, has_text: bool) -> Json:
        """What `--resume` needs of a result."""
        if any(sample.finish_reason == "abort" for sample in samples):
            raise Error(f"the engine aborted the request of line {request.line}", grpc.StatusCode.ABORTED)
        sent = generation.request
        computed_by = self.provenance.of(
            sent.prompts[0].adapter or sent.adapter or None,
            [span for sample in samples for span in sample.versions],
            fills_context=not sent.HasField("max_tokens"),
            has_text=has_text,
        )
        return {"request_hash": request.hash, "computed_by": computed_by}


class MoietyFormat(Format):
    """A request has the keywords of the client's `generate`, and a result is a sample."""

    async def answer(self, request: Request) -> list[Json]:
        if request.problem:
            raise Error(request.problem)
        fields = dict(request.fields)
        prompt, continues = self._take_prompt(fields)
        generation = Generation(
            [prompt],
            _as_keywords(fields),
            lambda: self.client.tokenizer,
            stream=False,
            max_model_len=lambda: self.client.connection.instance().max_model_len,
            continues=continues,
        )
        samples = [sample async for batch in self.caller.generate(generation) for sample in batch]
        labels = self._labels(request, generation, samples, has_text=samples[0].text is not None)
        return [sample.to_dict() | {"id": request.id} | labels for sample in samples]

    def refusal(self, request: Request, error: Error | ApiError) -> Json:
        return {"id": request.id, "error": str(error)}

    def _take_prompt(self, fields: Json) -> tuple[Prompt, bool]:
        """Removes the prompt's entries from `fields`. Returns it, and whether a sample's text continues it."""
        check_names(fields, (*_PROMPT_KEYS, *_CHAT_KEYS, *_FIELD_KEYS), "field")
        given = [key for key in _PROMPT_KEYS if key in fields]
        if len(given) != 1:
            raise Error(f"a request needs exactly one of {', '.join(_PROMPT_KEYS)}")
        chat = {key: fields.pop(key) for key in _CHAT_KEYS if key in fields}
        prompt = fields.pop(given[0])
        if given == ["messages"]:
            fields.setdefault("include_stop_str_in_output", False)  # So that its samples get text.
            return self._chat_prompt(chat | {"messages": prompt})
        if chat:
            raise Error(f"{min(chat)} is only for a request with messages")
        if not (isinstance(prompt, list) or given == ["prompt"] and isinstance(prompt, str)):
            raise Error(f"{given[0]} must be {'text' if given == ['prompt'] else 'a list'}, not {str(prompt)[:100]}")
        return prompt, True

    def _chat_prompt(self, fields: Json) -> tuple[Prompt, bool]:
        from moiety.gateway import body, chat_format, conversation  # They need the `gateway` extra.

        tokenizer, chat = self.client.tokenizer, body.validate(conversation.Conversation, fields)
        template = chat_format.chat_format(tokenizer)
        prompt = ChatPrompt(template.encode(chat), [*tokenizer.stop_token_ids, *template.end_tokens])
        return prompt, bool(chat.variables().get("continue_final_message"))


@dataclass(frozen=True)
class OpenAiFormat(Format):
    """A request holds a body for the gateway, and its one result holds the gateway's reply."""

    base_name: str  # The `model` by which a body asks for the base model.
    adapters: frozenset[str]

    async def answer(self, request: Request) -> list[Json]:
        from moiety.gateway import body, job, replies, schema  # They need the `gateway` extra.

        check_names(request.fields, ("method", "url", "body"), "field")
        kinds: Json = {"/v1/chat/completions": schema.ChatRequest, "/v1/completions": schema.CompletionRequest}
        method, url, given = request.fields.get("method", "POST"), request.fields.get("url"), request.fields.get("body")
        if method != "POST" or url not in list(kinds) or not isinstance(given, dict):
            raise Error(f"a request needs the method POST, the url {' or '.join(kinds)}, and an object as its body")
        parsed = body.validate(kinds[url], given)
        if parsed.stream:
            raise ApiError("a batch job cannot stream; leave stream out", param="stream")
        parsed.model = parsed.model or self.base_name
        work = job.Job(parsed, self._adapter(parsed.model), self.client.tokenizer, self.client.connection.instance())
        await work.finish(self.caller)
        labels = self._labels(request, work.generation, [choice.sample for choice in work.choices], has_text=True)
        if parsed.model == self.base_name:
            labels["computed_by"]["base_name"] = self.base_name
        return [_openai_result(request, 200, replies.Replies(work).whole(), None) | labels]

    def refusal(self, request: Request, error: Error | ApiError) -> Json:
        refused = from_engine(error) if isinstance(error, Error) else error
        summary = {"code": refused.body["error"]["code"], "message": str(refused)}
        return _openai_result(request, refused.status, refused.body, summary)

    def _adapter(self, model: str) -> str | None:
        if (model == self.base_name) == (model in self.adapters):
            raise ApiError(
                f"the model {model!r} must be either the base model, {self.base_name!r}, or one of the engine's "
                "adapters; --served-model-name gives the base model another name",
                404,
                param="model",
                code="model_not_found",
            )
        return model if model in self.adapters else None


def _openai_result(request: Request, status: int, body: Json, error: Json | None) -> Json:
    name = uuid.uuid4().hex
    response = {"status_code": status, "request_id": name, "body": body}
    return {"id": f"batch_req_{name}", "custom_id": request.id, "response": response, "error": error}


def _as_keywords(fields: Json) -> RequestFields:
    """JSON's keys are strings, and a negative seed is taken modulo 2^64, as in `moiety generate`."""
    converted: dict[str, Any] = {}
    if isinstance(seed := fields.get("seed"), int) and -(2**63) <= seed < 0:
        converted["seed"] = seed % 2**64
    if isinstance(bias := fields.get("logit_bias"), dict):
        converted["logit_bias"] = by_token_id("logit_bias", bias)
    return cast(RequestFields, fields | converted)
