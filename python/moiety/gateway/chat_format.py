"""What a model's chat template can put into a prompt, and how the model writes its replies.

Templates drop silently what they have no place for, and few models say how their replies are to be parsed. Both are
learnt by having the template write an example conversation.
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from moiety.errors import Error
from moiety.gateway import response_templates
from moiety.gateway.conversation import Conversation, Message
from moiety.gateway.errors import ApiError
from moiety.gateway.reply_parser import ReplyParser
from moiety.gateway.response_templates import HARMONY, Template
from moiety.text import Tokenizer

_QUESTION = {"role": "user", "content": "Go on."}
_RESULT = {"role": "tool", "tool_call_id": "call00000", "content": "Done."}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "example_tool", "description": "A tool.", "parameters": _PARAMETERS}}
_ARGUMENTS = [{"key": "first example"}, {"key": "second example"}]


class ChatFormat:
    """Get one from `chat_format`, which makes it once for each tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._source = str(tokenizer.backend.chat_template)
        self._shows_tools = "example_tool" in self._written([_QUESTION], tools=[_TOOL])
        self._arguments_as_text = not self._writes_calls(1, as_text=False)
        self._shows_calls = self._writes_calls(1, as_text=self._arguments_as_text)
        self._shows_parallel_calls = self._writes_calls(2, as_text=self._arguments_as_text)
        self._template = self._own_template() or self._matching_template()
        self._reply_tokenizer = _KeepsTags(tokenizer, self._template) if self._template else tokenizer
        # The first generation_config.json of gpt-oss did not list the token that ends a call.
        self.end_tokens = tokenizer.encode("<|call|>", add_special_tokens=False) if self._template is HARMONY else []

    def encode(self, chat: Conversation) -> list[int]:
        """The prompt. Refuses what the template would leave out of it."""
        variables = chat.variables()
        if chat.tools and not self._shows_tools:
            raise _unsupported("tools", "the model's chat template has no place for tools")
        if chat.reasoning_effort and "reasoning_effort" not in self._source:
            raise _unsupported("reasoning_effort", "the model's chat template does not read reasoning_effort")
        if chat.tools and self._template is HARMONY:  # Its template fails on a tool without a description.
            variables["tools"] = [{"function": {"description": ""} | tool["function"]} for tool in chat.tools]
        try:
            return self._tokenizer.encode_chat([self._message(each) for each in chat.ordered_messages()], **variables)
        except Error as error:
            raise ApiError(error.message, param="messages") from None

    def reader(
        self, chat: Conversation, prompt: list[int], *, skip_special_tokens: bool
    ) -> tuple[Tokenizer, Callable[[], ReplyParser] | None]:
        """The tokenizer that decodes the replies to `prompt`, and what makes a parser for each, if they need one."""
        tools = chat.tools if chat.tool_choice == "auto" else []
        if tools and "tool_calls" not in (self._template or {}).get("fields", ()):
            raise _unsupported(
                "tools",
                "the gateway does not know how this model writes tool calls; put a response_template in its "
                'tokenizer_config.json, or send tool_choice "none" and parse the content yourself',
            )
        if self._template is None or not (tools or skip_special_tokens):
            return self._tokenizer, None
        variables = chat.variables()
        continues_reply = variables.get("continue_final_message") and chat.messages[-1].role == "assistant"
        in_reply = variables["add_generation_prompt"] or continues_reply
        text = self._tokenizer.decode(prompt, skip_special_tokens=False) if in_reply else ""
        return self._reply_tokenizer, functools.partial(ReplyParser, self._tokenizer, self._template, text, tools)

    def _message(self, message: Message) -> dict[str, Any]:
        fields = message.for_template()
        if message.tool_calls and not self._shows_calls:
            raise _unsupported("messages", "the model's chat template has no place for tool_calls")
        if len(message.tool_calls) > 1 and not self._shows_parallel_calls:
            raise _unsupported("messages", "the model's chat template has room for only one of a message's tool_calls")
        for call in fields.get("tool_calls", ()) if self._arguments_as_text else ():
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if self._template is HARMONY and message.reasoning_content:
            fields["thinking"] = message.reasoning_content
            if message.tool_calls and message.content:  # The template writes either as reasoning, but refuses both.
                fields |= {"thinking": f"{message.reasoning_content}\n\n{message.content}", "content": ""}
        return fields

    def _written(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """The text of a conversation, or nothing if the template fails on it."""
        try:
            return self._tokenizer.decode(self._tokenizer.encode_chat(messages, **variables), skip_special_tokens=False)
        except Error:
            return ""

    def _writes_calls(self, count: int, *, as_text: bool) -> bool:
        text = self._written(_example(count, as_text=as_text), tools=[_TOOL], add_generation_prompt=False)
        # A template that prints the arguments as they are writes a dict in Python's syntax, not in JSON's.
        return all(each["key"] in text and repr(each) not in text for each in _ARGUMENTS[:count])

    def _own_template(self) -> Template | None:
        template: Template | None = getattr(self._tokenizer.backend, "response_template", None)
        if template is None:
            return None
        try:
            self._tokenizer.backend.get_response_parser(prefix="")
        except ValueError as error:
            raise Error(f"the response_template in tokenizer_config.json is not valid: {error}") from None
        # A reply is returned even if it lacks a field that the template requires.
        return template | {"fields": {name: each | {"optional": True} for name, each in template["fields"].items()}}

    def _matching_template(self) -> Template | None:
        """The response template that finds the example call, but not in the next turn; else one for reasoning."""
        example = _example(1, as_text=self._arguments_as_text)
        in_turn = self._written(example, tools=[_TOOL], add_generation_prompt=False)
        next_turn = self._written([*example, _RESULT], tools=[_TOOL])
        expected = [[{"function": {"name": "example_tool", "arguments": _ARGUMENTS[0]}}], None]
        thinks = "</think>" in self._source or "<think>" in self._source
        tagged = [response_templates.with_tags(call, thinks=thinks) for call in response_templates.CALL_FIELDS]
        parse = self._tokenizer.backend.parse_response
        for template in [HARMONY, *tagged] if self._shows_calls else ():
            with contextlib.suppress(ValueError):
                if [parse("", template, prefix=text).get("tool_calls") for text in (in_turn, next_turn)] == expected:
                    return template
        finds_reply = re.search(response_templates.TURN_START, self._written([_QUESTION]))
        return response_templates.with_tags(None, thinks=True) if thinks and finds_reply else None


def _example(count: int, *, as_text: bool) -> list[dict[str, Any]]:
    """A question, and a reply with `count` calls."""
    functions = [{"name": "example_tool", "arguments": json.dumps(each) if as_text else each} for each in _ARGUMENTS]
    calls = [{"id": f"call0000{i}", "type": "function", "function": functions[i]} for i in range(count)]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]


@functools.lru_cache(maxsize=8)
def chat_format(tokenizer: Tokenizer) -> ChatFormat:
    return ChatFormat(tokenizer)


class _KeepsTags(Tokenizer):
    """Skips only the special tokens that a response template does not name, since its parser must see the others."""

    def __init__(self, tokenizer: Tokenizer, template: Template) -> None:
        super().__init__(tokenizer.backend)
        patterns = json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
        added = tokenizer.backend.added_tokens_decoder.items()
        self._skipped = {number for number, token in added if token.special and token.content not in patterns}

    def decode(self, token_ids: Sequence[int], *, after: Sequence[int] = (), skip_special_tokens: bool = True) -> str:
        kept = [token for token in token_ids if not (skip_special_tokens and token in self._skipped)]
        return super().decode(kept, after=after, skip_special_tokens=False)


def _unsupported(param: str, message: str) -> ApiError:
    return ApiError(message, param=param, code="unsupported_parameter")
