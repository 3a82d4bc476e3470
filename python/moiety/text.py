"""Text to token ids and back, through transformers' `AutoTokenizer`, so that the ids are the trainer's."""

import inspect
import logging
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import grpc

from moiety.errors import Error
from moiety.hub import check_hub_id

# The parameters of `apply_chat_template` that shape the prompt. Its others pad, truncate or change the return type.
_CHAT_OPTIONS = {"add_generation_prompt", "chat_template", "continue_final_message", "documents", "tools"}
_CONTEXT_TOKENS = 8  # Enough earlier tokens to decide whether a token's leading space is kept.
_LOADING = threading.Lock()  # transformers imports its classes lazily, which is not safe from several threads.


@runtime_checkable
class LoadedTokenizer(Protocol):
    """A tokenizer that transformers has already loaded, such as the trainer's."""

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any: ...


TokenizerSource: TypeAlias = str | os.PathLike[str] | LoadedTokenizer


class ChatPrompt(list[int]):
    """The token ids of a chat. A sample of it also ends at `stop_token_ids`, which hold the tokenizer's end token."""

    def __init__(self, token_ids: Iterable[int] = (), stop_token_ids: Sequence[int] = ()) -> None:
        super().__init__(token_ids)
        self.stop_token_ids = stop_token_ids

    def __add__(self, more: list[int]) -> "ChatPrompt":  # type: ignore[override]
        return ChatPrompt([*self, *more], self.stop_token_ids)


class Tokenizer:
    """The tokenizer and chat template of a folder or hub id, or a transformers tokenizer that is already loaded.

    Python code in a folder is never run. To use a tokenizer that needs its own code, load it with transformers and
    pass the object.
    """

    def __init__(self, model: TokenizerSource) -> None:
        self._tokenizer = _load(model)
        # A base model that was tuned for chat often names its end of turn here, and not in its config files.
        end = self._tokenizer.eos_token_id
        self.stop_token_ids: list[int] = [] if end is None else [end]
        # What the tokenizer puts before any text: usually nothing, or the BOS token.
        plain, marked = (self._tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
        self._prefix = marked[: marked.index(plain[0])] if plain and plain[0] in marked else []
        self._reserved = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - _CHAT_OPTIONS

    @property
    def backend(self) -> Any:
        """The transformers tokenizer."""
        return self._tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Text that already starts with its BOS token, as a rendered chat does, gets no second one."""
        _check_unicode(text)
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        count = len(self._prefix)
        doubled = add_special_tokens and text and ids[count : 2 * count] == self._prefix
        return ids[count:] if doubled else ids

    def decode(self, token_ids: Sequence[int], *, after: Sequence[int] = (), skip_special_tokens: bool = True) -> str:
        """The text of `token_ids`. `after` is the tokens before them, on which a leading space can depend."""
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        if context := list(after[-_CONTEXT_TOKENS:]):
            before: str = self._tokenizer.decode(context, **options)
            whole: str = self._tokenizer.decode([*context, *token_ids], **options)
            if whole.startswith(before):
                return whole[len(before) :]
        return str(self._tokenizer.decode(list(token_ids), **options))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> ChatPrompt:
        """The prompt for the reply to `messages`, as `apply_chat_template` makes it.

        `variables`, such as `enable_thinking` or `tools`, go to the template. With `continue_final_message=True` the
        last message is left open; otherwise `add_generation_prompt` defaults to true.
        """
        if reserved := self._reserved & variables.keys():
            raise Error(f"{min(reserved)} cannot be set: a chat is always encoded whole, as a list of token ids")
        if not (isinstance(messages, Sequence) and all(isinstance(message, Mapping) for message in messages)):
            raise Error("messages must be one conversation: a list of mappings, each with a role and content")
        for message in messages:
            if isinstance(content := message.get("content"), str):
                _check_unicode(content)
        if not (getattr(self._tokenizer, "chat_template", True) or variables.get("chat_template")):
            problem = f"{self._tokenizer.name_or_path} has no chat template; send plain text"
            raise Error(problem, grpc.StatusCode.NOT_FOUND)
        variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
        try:
            ids = self._tokenizer.apply_chat_template(list(messages), return_dict=False, **variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise Error(f"the chat template failed: {error}") from None
        return ChatPrompt(ids, self.stop_token_ids)


def _load(model: TokenizerSource) -> Any:
    if isinstance(model, LoadedTokenizer):
        return model
    if not isinstance(model, str | os.PathLike):
        raise Error(f"a tokenizer is a folder, a hub id or a transformers tokenizer, not a {type(model).__name__}")
    name = os.fspath(model)
    if not os.path.isdir(name):
        check_hub_id(model)
    cure = "pass token ids, or name another folder as the tokenizer"
    with _LOADING:
        logging.getLogger("transformers").addFilter(_is_not_about_missing_torch)
        from transformers import AutoTokenizer  # Takes seconds, which a client that sends token ids never spends.

        try:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # Its loaders raise many kinds, plain Exception among them.
            if "trust_remote_code" in str(error):
                message = (
                    f"the tokenizer of {name} needs Python code from that folder, which Moiety never runs; if you "
                    "trust it, load it with AutoTokenizer.from_pretrained(..., trust_remote_code=True) and pass that "
                    "object as the tokenizer"
                )
                raise Error(message, grpc.StatusCode.FAILED_PRECONDITION) from None
            raise Error(f"cannot load the tokenizer of {name} ({error}); {cure}", grpc.StatusCode.NOT_FOUND) from None
    # Given a config.json and no vocabulary, transformers builds a tokenizer that drops all text.
    if set(tokenizer.encode("a 1")) <= set(tokenizer.all_special_ids):
        raise Error(f"{name} has no tokenizer.json or other vocabulary; {cure}", grpc.StatusCode.NOT_FOUND)
    return tokenizer


def _is_not_about_missing_torch(record: logging.LogRecord) -> bool:
    """Tokenizers need no PyTorch, but transformers warns of its absence when it is imported."""
    return not record.getMessage().startswith("PyTorch was not found")


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"the text is not valid Unicode at character {error.start}") from None
