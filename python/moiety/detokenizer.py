"""Turns a stream of token ids into text, one token at a time and in constant time for each."""

from collections.abc import Sequence

from moiety.text import Tokenizer

# The bytes of an incomplete UTF-8 character decode to this mark: once, or once for each of up to three bytes.
_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 8
_MAX_PENDING_TOKENS = 64  # Bounds the work for a token in a long run of bytes that never form a character.


class Detokenizer:
    """Returns only whole characters, though a character's bytes may span several tokens.

    A token's text can depend on the one before it: SentencePiece drops the space at the start of a text. So each token
    is decoded together with a few earlier ones, the context, whose own text is then cut off. `after` is the tokens
    before the first one, usually the prompt.
    """

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool = True, after: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._pending: list[int] = []  # The tokens since the last one that ended on a whole character.
        self._returned = 0  # How many characters of the pending tokens' text have been returned.
        self._set_context([])
        for count in range(1, min(len(after), _CONTEXT_TOKENS) + 1):
            text = self._decode(after[-count:])
            if text and _REPLACEMENT not in text:
                self._set_context(after[-count:])
                break

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        self._pending.append(token)
        text = self._pending_text()
        held = min(len(text) - len(text.rstrip(_REPLACEMENT)), 3)
        piece = text[self._returned : len(text) - held]
        self._returned += len(piece)
        if not held:
            # A token without text is either a skipped special token, which is no context for the next one, or a
            # space that was dropped at the start, which is. Only the space has text when it is repeated.
            if text or self._decode(self._pending * 2):
                self._set_context(self._pending)
            self._pending, self._returned = [], 0
        elif len(self._pending) > _MAX_PENDING_TOKENS:
            self._set_context([])
            self._pending = self._pending[-_CONTEXT_TOKENS:]
            self._returned = max(len(self._pending_text()) - held, 0)
        return piece

    def finish(self) -> str:
        """The replacement marks for a last character that stayed incomplete, if there is one."""
        return self._pending_text()[self._returned :]

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special_tokens)

    def _set_context(self, tokens: Sequence[int]) -> None:
        self._context, self._context_text = list(tokens), self._decode(tokens)

    def _pending_text(self) -> str:
        whole = self._decode(self._context + self._pending)
        return whole[len(self._context_text) :] if whole.startswith(self._context_text) else self._decode(self._pending)
