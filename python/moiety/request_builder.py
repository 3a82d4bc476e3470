"""Checks the prompts and keywords of a client's call, and turns them into a GenerateRequest."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from moiety.errors import Error, did_you_mean
from moiety.request_schema import FIELDS, PROMPT_FIELDS, RequestFields
from moiety.sample_text import TextRules
from moiety.text import ChatPrompt, Tokenizer
from moiety.v1 import engine_pb2

Prompt = str | Sequence[int]

_CALL_FIELDS = frozenset(field.name for field in FIELDS)


def checked_prompts(prompts: Any) -> list[Prompt]:
    """Refuses a text, a mapping or one flat list of tokens: each can be iterated over, but gives the wrong prompts."""
    if isinstance(prompts, Mapping):
        raise Error("prompts must be a list, not a mapping; of a tokenizer's output, pass its input_ids")
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        raise Error(f"prompts must be a list, not {type(prompts).__name__}; put a single prompt in one")
    checked = [_plain(prompt) for prompt in prompts]
    for i, prompt in enumerate(checked):
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            raise Error(
                f"prompt {i} has the type {type(prompt).__name__}; prompts is a list of texts or of lists of token ids"
            )
    return checked


def check_names(fields: Iterable[str], known: Iterable[str], what: str = "request field") -> None:
    known = list(known)
    if unknown := sorted(set(fields).difference(known)):
        hint = did_you_mean(unknown[0], known) or f"; known: {', '.join(known)}"
        raise Error(f"unknown {what} {unknown[0]!r}{hint}")


def switch(fields: Mapping[str, Any], name: str, default: bool) -> bool:
    """A keyword that is true or false. None is the default."""
    value = _plain(fields.get(name))
    if value not in (None, False, True):
        raise Error(f"{name} must be true or false, not {value!r}")
    return default if value is None else bool(value)


def wants_text(fields: RequestFields) -> bool:
    """Whether even the samples of token ids get text, as in the gateway."""
    return bool(_plain(fields.get("stop"))) or fields.get("include_stop_str_in_output") is not None


def text_rules(fields: RequestFields, *, continues: bool) -> TextRules:
    given = _plain(fields.get("stop"))
    stop = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(stop, Sequence | set | frozenset) or not all(isinstance(each, str) and each for each in stop):
        raise Error(f"stop must be a string or a list of strings, none empty, not {given!r}; ids go in stop_token_ids")
    include = switch(fields, "include_stop_str_in_output", False)
    return TextRules(
        stop=tuple(stop),
        include_stop_string=include,
        include_stop_token=include or not wants_text(fields),
        skip_special_tokens=switch(fields, "skip_special_tokens", True),
        continues=continues,
    )


def build_request(
    prompts: Sequence[Prompt], fields: RequestFields, tokenizer: Callable[[], Tokenizer]
) -> engine_pb2.GenerateRequest:
    """The prompts, and the fields that the engine knows. `tokenizer` is called only for text prompts."""
    request = engine_pb2.GenerateRequest()
    add_special_tokens = switch(fields, "add_special_tokens", True)
    for i, prompt in enumerate(prompts):
        ids = tokenizer().encode(prompt, add_special_tokens=add_special_tokens) if isinstance(prompt, str) else prompt
        _set(request.prompts.add(), "token_ids", ids, f"prompt {i}")
    for name, given in fields.items():
        value = _plain(given)
        if name in PROMPT_FIELDS and isinstance(value, Sequence) and not isinstance(value, str | bytes):
            if len(value) != len(prompts):
                raise Error(f"{name} has {len(value)} values for {len(prompts)} prompts")
            for i, (message, each) in enumerate(zip(request.prompts, value, strict=True)):
                _set(message, name, each, f"{name} of prompt {i}")
        elif name in _CALL_FIELDS:
            _set(request, name, value, name)
        elif name in PROMPT_FIELDS:
            for message in request.prompts:
                _set(message, name, value, name)
    return request


def end_tokens(prompts: Sequence[Prompt], tokenizer: Callable[[], Tokenizer]) -> set[int]:
    """Text and chats also stop at the tokenizer's end token, which the engine does not know."""
    ends = {token for prompt in prompts if isinstance(prompt, ChatPrompt) for token in prompt.stop_token_ids}
    return ends.union(tokenizer().stop_token_ids if any(isinstance(prompt, str) for prompt in prompts) else ())


def _plain(value: Any) -> Any:
    """Converts a NumPy or PyTorch value to a Python number or list, and leaves any other as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _set(message: Any, name: str, value: Any, what: str) -> None:
    try:
        message.MergeFrom(type(message)(**{name: _plain(value)}))
    except (TypeError, ValueError) as error:
        raise Error(f"{what} has the wrong type or is out of range: {error}") from None
