"""Reads JSON bodies strictly.

An unknown field is refused by name. So is a field of OpenAI's that the engine lacks, unless its value turns it off.
"""

from typing import Any, TypeVar

import pydantic
import pydantic_core

from moiety.errors import did_you_mean
from moiety.gateway.errors import ApiError

Json = dict[str, Any]

# Fields of OpenAI and vLLM that the engine or an endpoint lacks, with the values that leave them off.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (False,),
    "allowed_token_ids": (),
    "annotations": ([],),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "continuous_usage_stats": (False,),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),  # Without tools it means nothing.
    "prediction": (),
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


_Kind = TypeVar("_Kind", bound=Body)


def parse(kind: type[_Kind], body: bytes) -> _Kind:
    return validate(kind, json_object(body))


def json_object(body: bytes) -> Json:
    try:
        given = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"the body is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError("the body must be a JSON object")
    return given


def validate(kind: type[_Kind], given: Json) -> _Kind:
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))
        raise ApiError(f"{param}: {first['msg']}", param=param) from None
