"""Splits a chat's reply into reasoning, content and tool calls as its text arrives, with transformers' parser."""

import json
import re
import uuid
from dataclasses import dataclass, field
from typing import Any

from moiety.gateway.response_templates import Template
from moiety.text import Tokenizer

_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # Models' own templates use any of these names.


@dataclass
class Parts:
    """What some of a reply's text came to."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # In OpenAI's format.


class ReplyParser:
    """Reasoning and content come out at once. The text from the first call on is kept, and is parsed when it ends.

    If that text is cut short or malformed, it becomes content. So no call is half made, and no text is lost.

    Args:
        prompt: The prompt's text, whose end may open a part of the reply.
        tools: Those that the model may call. Without any, calls stay in the content as the model wrote them.
    """

    def __init__(self, tokenizer: Tokenizer, template: Template, prompt: str, tools: list[dict[str, Any]]) -> None:
        self._new_parser = tokenizer.backend.get_response_parser
        self._template = template
        self._tools = tools
        fields = dict(template["fields"])
        if (call := fields.pop("tool_calls", None)) and tools:
            fields["tool_calls"] = _rest_of_reply(call)
        self._parser, unfed = (self._new_parser(template | {"fields": fields}, prefix=prompt) for _ in range(2))
        # The parser holds back the prompt's end if that may be the start of a tag. It is no part of the reply.
        _, events = unfed.finalize()
        self._held = "".join(text for _, text in _texts(events)) + _calls_text(events)

    def add(self, text: str) -> Parts:
        return self._parts(self._parser.feed(text))

    def finish(self, text: str, *, complete: bool) -> Parts:
        """Takes the last of the text. `complete` says that the model ended the reply itself."""
        events = self._parser.feed(text) + self._parser.finalize()[1]
        calls: list[dict[str, Any]] = []
        if rest := _calls_text(events):
            calls, around = self._calls(rest) if complete else ([], [])
            events += around if calls else [{"type": "region_chunk", "field": "content", "text": rest}]
        parts = self._parts(events)
        parts.tool_calls = calls
        return parts

    def _parts(self, events: list[dict[str, Any]]) -> Parts:
        parts = Parts()
        for name, text in _texts(events):
            text, self._held = text.removeprefix(self._held), ""
            if name in _REASONING_FIELDS:
                parts.reasoning += text
            else:
                parts.content += text
        return parts

    def _calls(self, text: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The calls in `text`, or none if any is malformed, and the events of the text around them."""
        # Only a tool's schema can say whether <n>7</n> is a number. JSON has its own types, which are left alone.
        is_json = self._template["fields"]["tool_calls"].get("content") == "json"
        try:
            parser = self._new_parser(self._template, prefix="", tools=None if is_json else _typed(self._tools))
            events = parser.feed(text)
            message, last_events = parser.finalize()
            calls = message.get("tool_calls", [])
            return [_in_openai_format(call) for call in _flattened(calls)], events + last_events
        except (ValueError, RecursionError):
            return [], []


def _rest_of_reply(call: Template) -> Template:
    """A field that opens where `call` does and never closes. Its value is all its text, the opening tag too."""
    literals = [call["open"]] if isinstance(call.get("open"), str) else call.get("open", ())
    opening = call.get("open_pattern") or "|".join(map(re.escape, literals))
    return {
        "open_pattern": f"(?P<opening>{opening})",
        "content_args": {"strip": False},
        "transform": ["{opening}", "{content}"],
    }


def _texts(events: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """The text outside calls, with the name of its field."""
    chunks = (event for event in events if event["type"] == "region_chunk")
    return [(chunk["field"], chunk["text"]) for chunk in chunks if chunk["field"] != "tool_calls"]


def _calls_text(events: list[dict[str, Any]]) -> str:
    ends = (event for event in events if event["type"] == "region_close" and event["field"] == "tool_calls")
    return "".join(text for end in ends for text in end["value"])


def _flattened(calls: Any) -> list[Any]:
    """A template may give one call, a list of calls, or a list for each block of calls."""
    return [call for each in calls for call in _flattened(each)] if isinstance(calls, list) else [calls]


def _in_openai_format(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **rest}} if name and rest.keys() <= {"arguments", "id", "type"}:
            arguments = rest.get("arguments", {})
        case _:
            raise ValueError("a call has a name and arguments, and nothing else")
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are an object")
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
    "".join(function.values()).encode()  # Fails if the model escaped half of a surrogate pair.
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def _typed(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tools with each parameter's types spelt out, since the parser follows no `$ref`, `oneOf` or `allOf`."""
    typed = []
    for function in (tool["function"] for tool in tools):
        schema = function.get("parameters") or {}
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        types = {name: {"type": _types(each, schema)} for name, each in properties.items()}
        typed.append({"name": function["name"], "parameters": {"properties": types}})
    return typed


def _types(schema: Any, root: dict[str, Any]) -> list[Any]:
    """The JSON types that a part of the schema `root` allows."""
    types, pending, followed = [], [schema], set()
    while pending:
        match pending.pop():
            case [*several]:
                pending += reversed(several)
            case {"$ref": str(path)} if path not in followed:
                followed.add(path)
                target: Any = root
                for key in path.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                pending.append(target)
            case dict(part):
                types += _flattened(part.get("type", [])) + ["null"] * bool(part.get("nullable"))
                pending += [part.get(key) for key in ("anyOf", "oneOf", "allOf")]
    return types
