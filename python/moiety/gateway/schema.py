"""The bodies of the gateway's completion and chat requests.

An unknown field is refused by name. So is a field of OpenAI's that the engine lacks, unless its value turns it off.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import Field

from moiety.errors import did_you_mean
from moiety.gateway.errors import ApiError
from moiety.request_schema import FIELDS, fields_set_on

MAX_CHOICES = 4096

# Fields of OpenAI and vLLM that the engine lacks, with the values that leave them off.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "cache_salt": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none",),
    "functions": ([],),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),  # Without tools it means nothing.
    "prediction": (),
    "presence_penalty": (0,),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}

_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Body(pydantic.BaseModel):
    """A JSON object of a request. `null` leaves a field at its default."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if name in cls.model_fields or value in _UNSUPPORTED.get(name, ()):
                continue
            if name in _UNSUPPORTED:
                raise ApiError(f"{name} is not supported; leave it out", param=name, code="unsupported_parameter")
            name = name[:100]
            hint = did_you_mean(name, cls.model_fields)
            raise ApiError(f"unknown field {name!r}{hint}", param=name, code="unknown_parameter")
        return given


class StreamOptions(Body):
    include_usage: bool = False


if TYPE_CHECKING:
    _EngineFields = Body  # A type checker cannot follow create_model.
else:
    # Every field of engine.proto, unset by default. The adapter is chosen through `model`.
    _EngineFields = pydantic.create_model(
        "_EngineFields",
        __base__=Body,
        **{f.name: (f.json_type | None, None) for f in FIELDS if f.name != "adapter"},
    )


class Request(_EngineFields):
    """What completions and chats share.

    An engine field is declared again here only if the gateway reads it too. The rest pass through to the engine, which
    checks their ranges.
    """

    model: str = Field(min_length=1, max_length=4096)
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[_Stop] = Field([], max_length=64)
    include_stop_str_in_output: bool = False
    stop_token_ids: list[int] = Field([], max_length=1024)
    ignore_eos: bool = False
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

    def _check_alternatives(self, name: str, count: int) -> None:
        """The engine reports only the token that it chose. That is the top alternative under plain greedy decoding."""
        fields = fields_set_on(self)
        greedy = fields.get("temperature") == 0 and fields.get("repetition_penalty", 1) == 1
        if count > (1 if greedy else 0):
            message = (
                f"{name}={count} asks for alternatives to generated tokens, which the engine does not report; "
                f"{name}=0 gives the log-probability of each generated token"
            )
            raise ApiError(message, param=name, code="unsupported_value")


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

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> "CompletionRequest":
        if self.max_tokens != 0:
            self._check_alternatives("logprobs", self.logprobs or 0)
        elif not self.echo:
            raise ApiError("max_tokens must be at least 1, except with echo", param="max_tokens")
        return self


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                message = 'each part of a message\'s content must be {"type": "text", "text": ...}'
                raise ApiError(message, param="messages", code="unsupported_value")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, str]:
        """Most templates would drop a message from "developer", which is OpenAI's newer word for "system"."""
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1, max_length=16384)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> "ChatRequest":
        if self.max_tokens and self.max_completion_tokens and self.max_tokens != self.max_completion_tokens:
            raise ApiError("max_tokens and max_completion_tokens differ; send one of them", param="max_tokens")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        self._check_alternatives("top_logprobs", self.top_logprobs)
        if taken := self.chat_template_kwargs.keys() & {"self", "messages", "add_generation_prompt"}:
            raise ApiError(f"chat_template_kwargs cannot set {min(taken)}", param="chat_template_kwargs")
        return self


_Kind = TypeVar("_Kind", bound=Body)


def parse(kind: type[_Kind], body: bytes) -> _Kind:
    try:
        given = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"the body is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError("the body must be a JSON object")
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))
        raise ApiError(f"{param}: {first['msg']}", param=param) from None
