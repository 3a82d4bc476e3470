"""The fields of a request, read from GenerateRequest in engine.proto.

The client's keywords, the flags of `python -m moiety` and the gateway's body all follow from this, so none of them
lists the sampling fields. None gives them defaults either: a field that is left out takes the engine's.
"""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, cast

from google.protobuf.descriptor import FieldDescriptor

from moiety.errors import Error
from moiety.v1 import engine_pb2
from moiety.v1.request_keywords import MessageKeywords

MAX_ALTERNATIVES = 128  # The engine's limit on `logprobs` and `prompt_logprobs`.

_PYTHON_TYPES: dict[int, type] = {
    FieldDescriptor.CPPTYPE_INT32: int,
    FieldDescriptor.CPPTYPE_INT64: int,
    FieldDescriptor.CPPTYPE_UINT32: int,
    FieldDescriptor.CPPTYPE_UINT64: int,
    FieldDescriptor.CPPTYPE_FLOAT: float,
    FieldDescriptor.CPPTYPE_DOUBLE: float,
    FieldDescriptor.CPPTYPE_BOOL: bool,
    FieldDescriptor.CPPTYPE_STRING: str,
}


@dataclass(frozen=True)
class RequestField:
    """A field that holds for all the prompts of a call."""

    name: str
    kind: type  # Of its value, or of each of its values.
    repeated: bool = False
    by_token: bool = False  # It maps token ids to values.

    @property
    def json_type(self) -> Any:
        """Its type in a JSON body, where the keys of an object are strings."""
        kind: Any = self.kind
        return dict[str, kind] if self.by_token else list[kind] if self.repeated else kind


def _field_of(field: Any) -> RequestField:
    if field.message_type is not None:
        value = field.message_type.fields_by_name["value"]
        return RequestField(field.name, _PYTHON_TYPES[value.cpp_type], by_token=True)
    return RequestField(field.name, _PYTHON_TYPES[field.cpp_type], repeated=isinstance(field.default_value, list))


FIELDS = tuple(
    _field_of(field)
    for field in engine_pb2.GenerateRequest.DESCRIPTOR.fields
    if field.name not in ("prompts", "stream")
)


# The fields that each prompt of a call may have a value of its own for.
PROMPT_FIELDS = tuple(
    field.name for field in engine_pb2.Prompt.DESCRIPTOR.fields if field.name not in ("token_ids", "abort_key")
)


class RequestFields(MessageKeywords, total=False):
    """The keywords of `generate` and `stream`. PROMPT_FIELDS take one value, or a list with one for each prompt."""

    id: str | Sequence[str] | None
    seed: int | Sequence[int] | None
    max_tokens: int | Sequence[int | None] | None
    adapter: str | Sequence[str | None] | None
    resumed_tokens: int | Sequence[int] | None
    raise_errors: bool  # False: a refused prompt's samples carry `error`, and the other prompts go on.
    fit_context: bool  # True: the end of the context ends a sample as `max_tokens` does, even before its first token.
    stop: str | Sequence[str] | None
    include_stop_str_in_output: bool | None
    add_special_tokens: bool | None
    skip_special_tokens: bool | None


class ScoreFields(TypedDict, total=False):
    """The keywords of `score`, with the meaning that they have in RequestFields."""

    adapter: str | Sequence[str | None] | None
    prompt_logprobs: int
    id: str | Sequence[str] | None
    cache_salt: str | None
    priority: int | None
    return_routed_experts: bool
    raise_errors: bool
    add_special_tokens: bool | None


def adapter_of(request: engine_pb2.GenerateRequest, prompt: engine_pb2.Prompt) -> str:
    """The prompt's own adapter, or else the request's. Empty for the base model."""
    return prompt.adapter if prompt.HasField("adapter") else request.adapter


def by_token_id(name: str, values: Mapping[str, Any]) -> dict[int, Any]:
    """Converts the keys of the JSON object `name`. A token has one spelling, so that no key can replace another."""
    for token in values:
        if not re.fullmatch("0|[1-9][0-9]{0,8}", token):
            raise Error(f"the keys of {name} must be token ids, not {token[:100]!r}")
    return {int(token): value for token, value in values.items()}


def _by_token_flag(text: str) -> dict[int, float]:
    try:
        return {token: float(value) for token, value in by_token_id("the flag", json.loads(text)).items()}
    except (Error, AttributeError, TypeError, ValueError):
        raise argparse.ArgumentTypeError('must be a JSON object of token ids, such as {"42": -1.5}') from None


def add_flags(command: argparse.ArgumentParser) -> None:
    """Adds a flag for each field except `n`, which only some commands can use."""
    group = command.add_argument_group(
        "request fields",
        "As in docs/api.md, with the engine's defaults: temperature 1 (0 is greedy), no truncation, and as many tokens "
        "as the context has room for.",
    )
    for field in FIELDS:
        flag = "--" + field.name.replace("_", "-")
        if field.kind is bool:
            group.add_argument(flag, action="store_true", default=None)
        elif field.by_token:
            group.add_argument(flag, type=_by_token_flag, metavar='{"TOKEN_ID": X}')
        elif field.name != "n":
            metavar = {int: "N", float: "X", str: "NAME"}[field.kind]
            group.add_argument(flag, type=field.kind, nargs="+" if field.repeated else None, metavar=metavar)


def fields_set_on(source: Any) -> RequestFields:
    """The request fields among the attributes of `source`, such as parsed flags, leaving out those that are None."""
    values = {field.name: getattr(source, field.name, None) for field in FIELDS}
    return cast(RequestFields, {name: value for name, value in values.items() if value is not None})
