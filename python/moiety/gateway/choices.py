"""A choice is OpenAI's word for one sample in a reply. This turns a sample's updates into what the reply shows."""

from dataclasses import dataclass, field
from typing import Any

from moiety.detokenizer import Detokenizer
from moiety.gateway.reply_parser import Parts, ReplyParser
from moiety.gateway.schema import ChatRequest, CompletionRequest
from moiety.sample import Sample
from moiety.text import Tokenizer

Alternatives = list[tuple[int, float]]  # Token ids with their log-probabilities, best first.


@dataclass(slots=True)
class Token:
    id: int
    text: str  # The characters that this token completes. Set only if the reply has `logprobs`.
    offset: int  # Where those characters start in the choice's text.
    logprob: float | None = None
    top: Alternatives = field(default_factory=list)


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
    parts: list[Parts] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(part.content for part in self.parts)

    @property
    def reasoning(self) -> str:
        return "".join(part.reasoning for part in self.parts)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return [call for part in self.parts for call in part.tool_calls]


class Choice:
    sample: Sample  # The sample's latest update.

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        request: CompletionRequest | ChatRequest,
        tokenizer: Tokenizer,
        parser: ReplyParser | None,
        *,
        continues: bool,
    ) -> None:
        """`continues` says that the text follows the prompt's, so that a leading space belongs to it."""
        self.index = index
        self.prompt = prompt
        self.length = 0  # In tokens.
        self.finish_reason: str | None = None
        self._request = request
        self._parser = parser
        self._token_text = None
        if request.alternatives is not None:
            after = prompt.token_ids if continues else ()
            self._token_text = Detokenizer(tokenizer, skip_special_tokens=request.skip_special_tokens, after=after)
        self._offset = len(prompt.echo_text)
        self._unsent: Delta | None = Delta(self, first=True)

    def advance(self, sample: Sample) -> None:
        self.sample, self.finish_reason = sample, sample.finish_reason
        delta = self._unsent = self._unsent or Delta(self, first=False)
        delta.tokens += self._tokens(sample)
        delta.parts.append(self._parts(sample))
        if delta.parts[-1].tool_calls:
            self.finish_reason = "tool_calls"

    def take(self) -> Delta:
        """What the choice has gained since the last call."""
        delta, self._unsent = self._unsent or Delta(self, first=False), None
        return delta

    def _tokens(self, sample: Sample) -> list[Token]:
        ids, top_ids, top_logprobs = sample.new_token_ids, sample.new_top_token_ids, sample.new_top_logprobs
        shown = len(ids) - (_ended_by_token(sample) and not self._request.include_stop_str_in_output)
        tokens = []
        for i, (token, logprob) in enumerate(zip(ids, sample.new_logprobs, strict=True)):
            piece = self._token_text.add(token) if self._token_text and i < shown else ""
            top = list(zip(top_ids[i], top_logprobs[i], strict=True)) if top_ids and top_logprobs else []
            tokens.append(Token(token, piece, self._offset, logprob, top))
            self._offset += len(piece)
        self.length += len(tokens)
        return tokens

    def _parts(self, sample: Sample) -> Parts:
        text = sample.new_text or ""
        if self._parser is None:
            return Parts(text)
        if sample.finish_reason is None:
            return self._parser.add(text)
        parts = self._parser.finish(text, complete=_ended_by_token(sample))
        if isinstance(self._request, ChatRequest) and not self._request.parallel_tool_calls:
            del parts.tool_calls[1:]
        return parts


def _ended_by_token(sample: Sample) -> bool:
    return sample.finish_reason == "stop" and not isinstance(sample.stop_reason, str)
