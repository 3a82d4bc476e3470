"""One sample on its way from the engine's tokens to a choice of the reply."""

from dataclasses import dataclass, field

from moiety.gateway.schema import Request
from moiety.gateway.text import Detokenizer, GatewayTokenizer, StopStrings
from moiety.sample import Sample


@dataclass(slots=True)
class Token:
    id: int
    text: str  # The characters that it completes.
    offset: int  # Of those, in the choice's text.
    logprob: float | None = None


@dataclass
class Prompt:
    token_ids: list[int]
    echo_text: str = ""
    echo_tokens: list[Token] = field(default_factory=list)


@dataclass
class Delta:
    """What a choice has gained."""

    choice: "Choice"
    first: bool
    text: str = ""
    tokens: list[Token] = field(default_factory=list)


class Choice:
    sample: Sample  # The latest, which may run on past a stop string.

    def __init__(
        self, index: int, prompt: Prompt, request: Request, tokenizer: GatewayTokenizer, *, continues: bool
    ) -> None:
        """`continues` says that the text follows the prompt's, so that a leading space belongs to it."""
        self.index = index
        self.prompt = prompt
        self.length = 0  # In tokens.
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._request = request
        self._stops = StopStrings(request.stop, include=request.include_stop_str_in_output)
        after = prompt.token_ids if continues else ()
        self._text = Detokenizer(tokenizer, skip_special_tokens=request.skip_special_tokens, after=after)
        self._offset = len(prompt.echo_text)
        self._unsent: Delta | None = Delta(self, first=True)

    def advance(self, sample: Sample) -> None:
        """Reads the sample's new tokens, up to the one that completes a stop string."""
        self.sample = sample
        delta = self._unsent = self._unsent or Delta(self, first=False)
        if self._request.max_tokens == 0:  # The engine had to generate a token to score the prompt.
            self.finish_reason = "abort" if sample.finish_reason == "abort" else "length"
            return
        while self.length < len(sample.token_ids) and self._stops.found is None:
            token, logprob = sample.token_ids[self.length], sample.logprobs[self.length]
            self.length += 1
            stops = sample.finish_reason == "stop" and self.length == len(sample.token_ids)
            if stops and token in self._request.stop_token_ids:
                self.stop_reason = token
            piece = "" if stops and not self._request.include_stop_str_in_output else self._text.add(token)
            delta.tokens.append(Token(token, piece, self._offset, logprob))
            delta.text += self._stops.add(piece)
            self._offset += len(piece)
        if self._stops.found is not None:
            self.finish_reason, self.stop_reason = "stop", self._stops.found
        elif sample.finish_reason:
            self.finish_reason = sample.finish_reason
            delta.text += self._stops.held + self._text.finish()

    def take(self) -> Delta:
        """Everything since the last call."""
        delta, self._unsent = self._unsent or Delta(self, first=False), None
        return delta

    def versions(self) -> list[dict[str, int | None]]:
        spans = (span for span in self.sample.versions if span.start < self.length)
        return [{**span, "end": min(span.end, self.length)} for span in spans]
