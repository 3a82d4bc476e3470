"""The fields of a request that go into a chat's prompt: messages, tools and the chat template's variables."""

import itertools
from typing import Any, Literal

import pydantic
import pydantic_core
from pydantic import Field

from moiety.gateway.body import Body
from moiety.gateway.errors import ApiError


class FunctionCall(Body):
    name: str = Field(min_length=1)
    arguments: dict[str, Any] = {}

    @pydantic.field_validator("arguments", mode="before")
    @classmethod
    def _decoded(cls, arguments: Any) -> Any:
        """OpenAI's clients send the object's JSON as a string, and TRL sends the object."""
        return pydantic_core.from_json(arguments or "{}") if isinstance(arguments, str) else arguments


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int | None = Field(None, exclude=True)  # Stays in a call that a client put together from a stream.


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, exclude=True)  # vLLM's newer name for it.
    tool_calls: list[ToolCall] = []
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

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> "Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        if self.reasoning and self.reasoning_content and self.reasoning != self.reasoning_content:
            raise ValueError("reasoning and reasoning_content differ; send one of them")
        self.reasoning_content = self.reasoning or self.reasoning_content
        return self

    def for_template(self) -> dict[str, Any]:
        """Most templates would drop a message from "developer", which is OpenAI's newer word for "system"."""
        fields = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        return fields | {"role": "system" if self.role == "developer" else self.role}


class Conversation(Body):
    messages: list[Message] = Field(min_length=1, max_length=16384)
    # Each stays as it was sent, since a template writes its keys into the prompt in their order.
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @pydantic.field_validator("tools")
    @classmethod
    def _functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for i, tool in enumerate(tools):
            function = tool.get("function")
            if not (
                tool.get("type") == "function"
                and isinstance(function, dict)
                and isinstance(function.get("name"), str)
                and isinstance(function.get("parameters") or {}, dict)
            ):
                form = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
                raise ApiError(f"tools.{i} must be {form}", param="tools")
            if function.get("strict"):
                message = f"tools.{i}: strict is not supported, since the engine cannot hold a model to a schema"
                raise ApiError(message, param="tools", code="unsupported_value")
        return tools

    @pydantic.field_validator("tool_choice", mode="before")
    @classmethod
    def _unforced(cls, choice: Any) -> Any:
        if choice == "required" or isinstance(choice, dict):
            message = 'tool_choice must be "auto" or "none", since the engine cannot force a model to call a tool'
            raise ApiError(message, param="tool_choice", code="unsupported_value")
        return choice

    def variables(self) -> dict[str, Any]:
        """The chat template's variables, other than the messages."""
        own = {
            "tools": self.tools,
            "continue_final_message": self.continue_final_message,
            "reasoning_effort": self.reasoning_effort,
        }
        variables = {name: value for name, value in own.items() if value}
        # A template is a program, which no caller may supply.
        taken = {"self", "messages", "chat_template", "add_generation_prompt", *variables}
        if clash := self.chat_template_kwargs.keys() & taken:
            raise ApiError(f"chat_template_kwargs cannot set {min(clash)}", param="chat_template_kwargs")
        variables |= self.chat_template_kwargs
        continues = bool(variables.get("continue_final_message"))
        if continues and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise ApiError(message, param="add_generation_prompt")
        return variables | {"add_generation_prompt": not continues and self.add_generation_prompt is not False}

    def ordered_messages(self) -> list[Message]:
        """With tools' results in the order of the calls, since most templates match the two by position, not by id."""
        ordered: list[Message] = []
        for are_results, run in itertools.groupby(self.messages, lambda message: message.role == "tool"):
            messages = list(run)
            if are_results and ordered:
                positions = {call.id: i for i, call in enumerate(ordered[-1].tool_calls)}
                if all(message.tool_call_id in positions for message in messages):
                    messages.sort(key=lambda message: positions[message.tool_call_id])
            ordered += messages
        return ordered
