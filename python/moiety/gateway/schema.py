"""The bodies of the requests of OpenAI's endpoints, and of /tokenize and /detokenize."""

from typing import TYPE_CHECKING, Annotated, Any

import pydantic
from pydantic import Field

from moiety.errors import Error
from moiety.gateway.body import Body
from moiety.gateway.conversation import Conversation
from moiety.gateway.errors import ApiError
from moiety.request_schema import FIELDS, MAX_ALTERNATIVES, by_token_id

MAX_CHOICES = 4096

_Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class StreamOptions(Body):
    include_usage: bool = False


if TYPE_CHECKING:

    class _EngineFields(Body): ...  # A type checker cannot follow create_model.

else:
    # Every field of engine.proto, unset by default. The adapter is chosen through `model`.
    _EngineFields = pydantic.create_model(
        "_EngineFields",
        __base__=Body,
        **{f.name: (f.json_type | None, None) for f in FIELDS if f.name != "adapter"},
    )


class ForModel(Body):
    model: str | None = Field(None, min_length=1, max_length=4096)  # None is the base model.


class Request(ForModel, _EngineFields):
    """What completions and chats share.

    An engine field is declared again here only if the gateway reads it too. The rest pass through to the engine, which
    checks their ranges.
    """

    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[_Stop] = Field([], max_length=64)
    include_stop_str_in_output: bool = False
    stop_token_ids: list[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    logit_bias: dict[int, float] | None = None
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: _Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_routed_experts: bool = False
    user: str = ""  # A label for the caller's own use.

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @pydantic.field_validator("logit_bias", mode="before")
    @classmethod
    def _by_token_id(cls, biases: Any) -> Any:
        try:
            return by_token_id("logit_bias", biases) if isinstance(biases, dict) else biases
        except Error as error:
            raise ApiError(error.message, param="logit_bias") from None


class CompletionRequest(Request):
    prompt: list[Any] = Field(max_length=MAX_CHOICES)  # Each is text or token ids.
    echo: bool = False
    logprobs: _Alternatives | None = None
    add_special_tokens: bool = True

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _prompts(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if several else [prompt]
        for each in prompts:
            if not (isinstance(each, str) or isinstance(each, list) and all(type(token) is int for token in each)):
                raise ApiError("prompt must be text, a list of token ids, or a list of either", param="prompt")
        return prompts

    @pydantic.field_validator("logprobs", mode="before")
    @classmethod
    def _counted(cls, logprobs: Any) -> Any:
        """Some trainers send true, which vLLM reads as 1."""
        return int(logprobs) if isinstance(logprobs, bool) else logprobs

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> "CompletionRequest":
        if self.max_tokens == 0 and not self.echo and self.prompt_logprobs is None:
            raise ApiError("max_tokens must be at least 1, except with echo or prompt_logprobs", param="max_tokens")
        return self

    @property
    def alternatives(self) -> int | None:
        """How many to report for each generated token, or None if the reply has no `logprobs`."""
        return self.logprobs


class ChatRequest(Request, Conversation):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> "ChatRequest":
        if self.max_tokens and self.max_completion_tokens and self.max_tokens != self.max_completion_tokens:
            raise ApiError("max_tokens and max_completion_tokens differ; send one of them", param="max_tokens")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        return self

    @property
    def alternatives(self) -> int | None:
        """How many to report for each generated token, or None if the reply has no `logprobs`."""
        return self.top_logprobs if self.logprobs else None


class TokenizeText(ForModel):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ForModel, Conversation):
    return_token_strs: bool = False


class Detokenize(ForModel):
    tokens: list[int]
