"""Turns one HTTP request into one Generate call of the engine, and the call's samples into choices."""

import contextlib
import uuid
from collections.abc import AsyncGenerator

from moiety.detokenizer import Detokenizer
from moiety.gateway.chat_format import chat_format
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
_MAX_ALTERNATIVES_IN_ALL = 2**26  # To all the tokens that a request may generate.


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
        if request.max_tokens == 0:
            self._scored = self._scored or 0  # The engine generates nothing only if it scores the prompt.
        # Every request stops at the tokenizer's end token, since a completion's prompt may be a rendered chat.
        ends = tokenizer.stop_token_ids
        decoder, new_parser, continues = tokenizer, None, True
        if isinstance(request, ChatRequest):
            self.id = f"chatcmpl-{uuid.uuid4().hex}"
            chat = chat_format(tokenizer)
            self.prompts = [self._checked(chat.encode(request), "messages")]
            skip = request.skip_special_tokens
            decoder, new_parser = chat.reader(request, self.prompts[0].token_ids, skip_special_tokens=skip)
            ends, continues = [*ends, *chat.end_tokens], bool(request.variables().get("continue_final_message"))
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
        self.choices = [
            Choice(
                i, self.prompts[i // request.n], request, tokenizer, new_parser and new_parser(), continues=continues
            )
            for i in range(len(self.prompts) * request.n)
        ]
        self._positions = {f"{self.id}-{i}": i for i in range(len(self.prompts))}  # Of prompts, by request id.
        ends = [token for token in ends if token not in facts.eos_token_ids]
        self.generation = Generation(
            [ChatPrompt(prompt.token_ids, ends) for prompt in self.prompts],
            self._fields(adapter),
            lambda: decoder,
            stream=request.stream,
            continues=continues,
        )

    async def run(self, caller: Caller) -> AsyncGenerator[list[Choice], None]:
        """Yields the choices that have grown."""
        n = self.request.n
        copies = n if self.request.max_tokens == 0 else 1  # The engine scores a prompt once for all its choices.
        async with contextlib.aclosing(caller.generate(self.generation)) as batches:
            async for samples in batches:
                grown = []
                for sample in samples:
                    first = self._positions[str(sample.id)] * n + sample.index
                    for choice in self.choices[first : first + copies]:
                        choice.advance(sample)
                        grown.append(choice)
                yield grown

    async def finish(self, caller: Caller) -> None:
        """Runs until every choice has ended."""
        async with contextlib.aclosing(self.run(caller)) as progress:
            async for _ in progress:
                pass

    def _encode(self, request: CompletionRequest, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        return self.tokenizer.encode(prompt, add_special_tokens=request.add_special_tokens)

    def _checked(self, token_ids: list[int], param: str) -> Prompt:
        limit, vocabulary, wanted = self._facts.max_model_len, self._facts.vocab_size, self.request.max_tokens
        wanted = 1 if wanted is None else wanted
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
        total = len(self.prompts) * self.request.n * self._max_tokens() * (self.request.alternatives or 0)
        if total > _MAX_ALTERNATIVES_IN_ALL:
            raise ApiError(
                f"the choices may come to {total} alternatives, over the limit of {_MAX_ALTERNATIVES_IN_ALL}; "
                "lower max_tokens or split the request"
            )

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

    def _max_tokens(self) -> int:
        if self.request.max_tokens is not None:
            return self.request.max_tokens
        room = self._facts.max_model_len - max(len(prompt.token_ids) for prompt in self.prompts)
        return min(_DEFAULT_COMPLETION_TOKENS, room) if isinstance(self.request, CompletionRequest) else room

    def _fields(self, adapter: str | None) -> RequestFields:
        request = self.request
        fields = fields_set_on(request)
        fields["id"] = list(self._positions)
        fields["adapter"] = adapter
        fields["max_tokens"] = self._max_tokens()
        fields["n"] = 1 if request.max_tokens == 0 else request.n
        fields["seed"] = None if request.seed is None else request.seed % 2**64
        fields["logprobs"] = request.alternatives or 0
        fields["prompt_logprobs"] = self._scored
        fields["stop"] = request.stop
        fields["include_stop_str_in_output"] = request.include_stop_str_in_output
        fields["skip_special_tokens"] = request.skip_special_tokens
        return fields
