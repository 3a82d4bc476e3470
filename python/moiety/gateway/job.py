"""Turns one HTTP request into one Generate call of the engine, and the call's samples into choices."""

import contextlib
import uuid
from collections.abc import AsyncGenerator

from moiety.detokenizer import Detokenizer
from moiety.errors import Error
from moiety.gateway.choices import Choice, Prompt, Token
from moiety.gateway.engine import Caller
from moiety.gateway.errors import ApiError
from moiety.gateway.schema import MAX_CHOICES, ChatRequest, CompletionRequest
from moiety.generation import Generation
from moiety.request_schema import RequestFields, fields_set_on
from moiety.text import ChatPrompt, Tokenizer
from moiety.v1 import engine_pb2

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default.
# These limits count a prompt once for each of its choices, since each choice holds a copy.
_MAX_PROMPT_TOKENS = 2**24
_MAX_PROMPT_SCORES = 2**21


class Job:
    """One request in progress. The constructor renders and tokenises the prompts, so call it off the event loop."""

    def __init__(
        self,
        request: CompletionRequest | ChatRequest,
        adapter: str | None,
        tokenizer: Tokenizer,
        facts: engine_pb2.StatusResponse,
    ) -> None:
        self.request = request
        self.tokenizer = tokenizer
        self._facts = facts
        self._scored = request.prompt_logprobs  # Alternatives for each prompt token; None if it is not scored.
        if isinstance(request, ChatRequest):
            self.id = f"chatcmpl-{uuid.uuid4().hex}"
            self.prompts = [self._checked(self._render(request), "messages")]
        else:
            self.id = f"cmpl-{uuid.uuid4().hex}"
            if len(request.prompt) * request.n > MAX_CHOICES:
                raise ApiError(f"prompts times n must be at most {MAX_CHOICES}", param="n")
            if request.echo and request.logprobs is not None:
                self._scored = max(self._scored or 0, request.logprobs)
            self.prompts = [self._checked(self._encode(request, each), "prompt") for each in request.prompt]
        self._check_total()
        if isinstance(request, CompletionRequest) and request.echo:
            for prompt, given in zip(self.prompts, request.prompt, strict=True):
                self._echo(prompt, given, with_tokens=request.logprobs is not None)
        continues = isinstance(request, CompletionRequest)
        self.choices = [
            Choice(i, self.prompts[i // request.n], request, tokenizer, continues=continues)
            for i in range(len(self.prompts) * request.n)
        ]
        self._positions = {f"{self.id}-{i}": i for i in range(len(self.prompts))}  # Of prompts, by request id.
        # Every request stops at the tokenizer's end token, since a completion's prompt may be a rendered chat.
        ends = [token for token in tokenizer.stop_token_ids if token not in facts.eos_token_ids]
        token_ids = [ChatPrompt(prompt.token_ids, ends) for prompt in self.prompts]
        stream = request.stream or bool(request.stop)  # Stop strings are found here, as the tokens arrive.
        self.generation = Generation(token_ids, self._fields(adapter), lambda: tokenizer, stream=stream)

    async def run(self, caller: Caller) -> AsyncGenerator[list[Choice], None]:
        """Yields the choices that have grown. A prompt is aborted once stop strings have ended all its samples."""
        n = self.request.n
        unfinished = dict.fromkeys(self._positions, n)
        async with contextlib.aclosing(caller.generate(self.generation)) as batches:
            async for samples in batches:
                grown, ended = [], []
                for sample in samples:
                    name = str(sample.id)
                    choice = self.choices[self._positions[name] * n + sample.index]
                    if choice.finish_reason is not None:
                        continue
                    choice.advance(sample)
                    grown.append(choice)
                    unfinished[name] -= choice.finish_reason is not None
                    if not unfinished[name]:
                        del unfinished[name]
                        ended.append(name)
                if ended and unfinished and self.request.stop:
                    await caller.abort(ended)
                if not unfinished:
                    await batches.aclose()
                yield grown

    def _render(self, request: ChatRequest) -> list[int]:
        messages = [message.for_template() for message in request.messages]
        if "chat_template" in request.chat_template_kwargs:  # A template is a program, which no caller may supply.
            raise ApiError("chat_template_kwargs cannot set chat_template", param="chat_template_kwargs")
        variables = {**request.chat_template_kwargs, "add_generation_prompt": request.add_generation_prompt}
        try:
            return self.tokenizer.encode_chat(messages, **variables)
        except Error as error:
            raise ApiError(error.message, param="messages") from None

    def _encode(self, request: CompletionRequest, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        return self.tokenizer.encode(prompt, add_special_tokens=request.add_special_tokens)

    def _checked(self, token_ids: list[int], param: str) -> Prompt:
        limit, vocabulary, wanted = self._facts.max_model_len, self._facts.vocab_size, self.request.max_tokens or 1
        if not token_ids:
            raise ApiError("the prompt has no tokens", param=param)
        if len(token_ids) + wanted > limit:
            message = (
                f"this model's maximum context length is {limit} tokens, too few for a prompt of {len(token_ids)} "
                f"and {wanted} more; shorten the prompt or lower max_tokens"
            )
            raise ApiError(message, param=param, code="context_length_exceeded")
        if min(token_ids) < 0 or max(token_ids) >= vocabulary:
            raise ApiError(f"the prompt's token ids must be from 0 to {vocabulary - 1}", param=param)
        return Prompt(token_ids)

    def _check_total(self) -> None:
        total = sum(len(prompt.token_ids) for prompt in self.prompts) * self.request.n
        limit = _MAX_PROMPT_TOKENS if self._scored is None else _MAX_PROMPT_SCORES // (1 + self._scored)
        if total > limit:
            raise ApiError(f"prompt tokens times n come to {total}, over the limit of {limit}; split the request")

    def _echo(self, prompt: Prompt, given: str | list[int], *, with_tokens: bool) -> None:
        skip = self.request.skip_special_tokens
        text = given if isinstance(given, str) else self.tokenizer.decode(given, skip_special_tokens=skip)
        prompt.echo_text, offset = text, 0
        detokenizer = Detokenizer(self.tokenizer, skip_special_tokens=False)
        for token in prompt.token_ids if with_tokens else ():
            piece = detokenizer.add(token)
            prompt.echo_tokens.append(Token(token, piece, offset))
            # Do not count what the tokenizer added and the echoed text lacks: a special token, or a first space.
            offset += next((len(form) for form in (piece, piece.removeprefix(" ")) if text.startswith(form, offset)), 0)

    def _fields(self, adapter: str | None) -> RequestFields:
        request, max_tokens = self.request, self.request.max_tokens
        if max_tokens is None and isinstance(request, CompletionRequest):
            room = self._facts.max_model_len - max(len(prompt.token_ids) for prompt in self.prompts)
            max_tokens = min(_DEFAULT_COMPLETION_TOKENS, room)
        fields = fields_set_on(request)
        fields.pop("logprobs", None)
        fields["logit_bias"] = {int(token): bias for token, bias in (fields.get("logit_bias") or {}).items()}
        fields["id"] = list(self._positions)
        fields["adapter"] = adapter
        fields["max_tokens"] = 1 if max_tokens == 0 else max_tokens
        fields["seed"] = None if request.seed is None else request.seed % 2**64
        fields["prompt_logprobs"] = self._scored
        return fields
