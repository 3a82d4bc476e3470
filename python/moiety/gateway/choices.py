"""A choice is OpenAI's word for one sample in a reply. This turns a sample's tokens into its text and end."""

from dataclasses import dataclass, field

from moiety.detokenizer import Detokenizer
from moiety.gateway.schema import Request
from moiety.sample import Sample
from moiety.stop_strings import StopStrings
from moiety.text import Tokenizer


@dataclass(slots=True)
class Token:
    id: int
    text: str  # The characters that this token completes.
    offset: int  # Where those characters start in the choice's text.
    logprob: float | None = None


@dataclass
class Prompt:
    token_ids: list[int]
    echo_text: str = ""
    echo_tokens: list[Token] = field(default_factory=list)


@dataclass
class Delta:
    """What a choice has gained since its previous chunk was sent."""

    choice: "Choice"
    first: bool
    text_pieces: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.text_pieces)


class Choice:
    sample: Sample  # The sample's latest update, which may go on past the stop string that ended the choice.

    def __init__(self, index: int, prompt: Prompt, request: Request, tokenizer: Tokenizer, *, continues: bool) -> None:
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
        end = self.length + len(sample.new_token_ids)
        for token, logprob in zip(sample.new_token_ids, sample.new_logprobs, strict=True):
            if self._stops.found is not None:
                break
            self.length += 1
            is_stop_token = sample.finish_reason == "stop" and self.length == end
            if is_stop_token and token in self._request.stop_token_ids:
                self.stop_reason = token
            piece = "" if is_stop_token and not self._request.include_stop_str_in_output else self._text.add(token)
            delta.tokens.append(Token(token, piece, self._offset, logprob))
            delta.text_pieces.append(self._stops.add(piece))
            self._offset += len(piece)
        if self._stops.found is not None:
            self.finish_reason, self.stop_reason = "stop", self._stops.found
        elif sample.finish_reason:
            self.finish_reason = sample.finish_reason
            delta.text_pieces.append(self._stops.held + self._text.finish())

    def take(self) -> Delta:
        """What the choice has gained since the last call."""
        delta, self._unsent = self._unsent or Delta(self, first=False), None
        return delta

    def versions(self) -> list[dict[str, int | None]]:
        """The sample's version spans, cut off where the choice ended."""
        spans = (span for span in self.sample.versions if span.start < self.length)
        return [{**span, "end": min(span.end, self.length)} for span in spans]
