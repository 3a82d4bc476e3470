"""Tokens to text as they arrive: whole characters only, and nothing of a stop string."""

from collections.abc import Sequence

from moiety.text import Tokenizer

_BROKEN = "\ufffd"  # What the bytes of an incomplete character decode to: one mark, or one for each of up to three.
_CONTEXT = 8
_LONGEST_PENDING = 64


class GatewayTokenizer(Tokenizer):
    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Only the batch call releases the GIL, and without that a long prompt would stall every stream.
        return list(self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def spell(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens))


class Detokenizer:
    """Takes constant time for a token. `after` is what came before, on which a leading space can depend."""

    def __init__(self, tokenizer: GatewayTokenizer, *, skip_special_tokens: bool, after: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._pending: list[int] = []  # Since the last token that ended on a whole character.
        self._given = 0  # Characters of the pending tokens that have been returned.
        self._set_context([])
        for count in range(1, min(len(after), _CONTEXT) + 1):
            text = self._decode(after[-count:])
            if text and _BROKEN not in text:
                self._set_context(after[-count:])
                break

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        self._pending.append(token)
        text = self._pending_text()
        held = min(len(text) - len(text.rstrip(_BROKEN)), 3)
        piece = text[self._given : len(text) - held]
        self._given += len(piece)
        if not held:
            if text or self._decode(self._pending * 2):  # A space dropped at the start is context; a skipped token not.
                self._set_context(self._pending)
            self._pending, self._given = [], 0
        elif len(self._pending) > _LONGEST_PENDING:
            self._set_context([])
            self._pending = self._pending[-_CONTEXT:]
            self._given = max(len(self._pending_text()) - held, 0)
        return piece

    def finish(self) -> str:
        """Marks for a last character that stayed incomplete."""
        return self._pending_text()[self._given :]

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.spell(tokens, skip_special_tokens=self._skip)

    def _set_context(self, tokens: Sequence[int]) -> None:
        self._context, self._context_text = list(tokens), self._decode(tokens)

    def _pending_text(self) -> str:
        whole = self._decode(self._context + self._pending)
        return whole[len(self._context_text) :] if whole.startswith(self._context_text) else self._decode(self._pending)


class StopStrings:
    """Passes text on until the first stop string is complete, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        self._stops = stops
        self._include = include
        self.held = ""
        self.found: str | None = None

    def add(self, piece: str) -> str:
        text = self.held + piece
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start, self.found = min(matches)
            self.held = ""
            return text[: end if self._include else start]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        free = next(starts, len(text)) if self._stops else len(text)
        self.held = text[free:]
        return text[:free]
