"""Text to token ids and back, through a model's own tokenizer and chat template."""

import datetime
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import grpc
import jinja2
import jinja2.sandbox
import tokenizers

from moiety.errors import Error
from moiety.hub import model_folder


class Tokenizer:
    """Reads `tokenizer.json` and the chat template of a model's folder or hub id."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self._folder = model_folder(model, weights=False)
        path = self._folder / "tokenizer.json"
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing more specific.
            message = f"cannot read {path} ({error}); pass token ids, or name another folder as the tokenizer"
            raise Error(message, grpc.StatusCode.NOT_FOUND) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Error(f"the text is not valid Unicode at character {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: Sequence[int], *, after: Sequence[int] = ()) -> str:
        """The text without special tokens. `after` is what came before, on which a leading space can depend."""
        context = list(after[-8:])
        before: str = self._tokenizer.decode(context)
        whole: str = self._tokenizer.decode([*context, *token_ids])
        return whole[len(before) :] if whole.startswith(before) else str(self._tokenizer.decode(list(token_ids)))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The prompt for the reply to `messages`. `variables`, such as `enable_thinking`, go to the template."""
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **self._special_tokens()}
        try:
            text = self._template.render(defaults | variables, messages=messages)
        except jinja2.TemplateError as error:
            raise Error(f"the chat template of {self._folder} failed: {error}") from None
        return self.encode(text, add_special_tokens=False)

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        path = self._folder / "tokenizer_config.json"
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise Error(f"{path} is not a JSON object: {error}") from None

    def _special_tokens(self) -> dict[str, str]:
        tokens = {key: value for key, value in self._config.items() if key.endswith("_token") and value}
        return {key: value["content"] if isinstance(value, dict) else value for key, value in tokens.items()}

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        path = self._folder / "chat_template.jinja"
        source = path.read_text(encoding="utf-8") if path.exists() else self._config.get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        if not source:
            raise Error(f"{self._folder} has no chat template; send plain text", grpc.StatusCode.NOT_FOUND)
        # A generation block only marks the assistant's tokens for training.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
        return _environment().from_string(source)


def _environment() -> jinja2.Environment:
    """What templates on the hub expect to find. They are other people's code, so they run in Jinja's sandbox."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment
