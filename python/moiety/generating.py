"""The blocking `generate`, `stream` and `score`, over whatever answers a GenerateRequest: one engine or several."""

import abc
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, cast

from moiety.generation import Generation, Prompt
from moiety.request_builder import check_names
from moiety.request_schema import RequestFields, ScoreFields
from moiety.sample import Sample
from moiety.text import Tokenizer
from moiety.v1 import engine_pb2

if TYPE_CHECKING:
    from typing_extensions import Unpack


def scoring(fields: ScoreFields) -> RequestFields:
    """The fields of a request that scores its prompts and generates nothing."""
    check_names(fields, ScoreFields.__annotations__, "keyword of score")
    return cast(RequestFields, {**fields, "max_tokens": 0, "prompt_logprobs": fields.get("prompt_logprobs") or 0})


class Generating(abc.ABC):
    @property
    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abc.abstractmethod
    def _max_model_len(self) -> int: ...

    @abc.abstractmethod
    def _responses(self, request: engine_pb2.GenerateRequest) -> Generator[engine_pb2.GenerateResponse, None, None]:
        """The responses of a Generate call, which closing the generator cancels. It raises `moiety.Error`."""

    @abc.abstractmethod
    def _abort_samples(self, request: engine_pb2.AbortRequest) -> None:
        """Ends single samples of a call that `_responses` is running."""

    def generate(self, prompts: Iterable[Prompt], **fields: "Unpack[RequestFields]") -> list[Sample]:
        """The `n` samples of each prompt (token ids or text), prompt by prompt."""
        generation = self._generation(prompts, fields, stream=False)
        for _ in self._run(generation):
            pass
        return generation.samples()

    def stream(self, prompts: Iterable[Prompt], **fields: "Unpack[RequestFields]") -> Generator[Sample, None, None]:
        """Yields a sample with all its tokens so far each time it grows. Closing the generator cancels the rest."""
        return self._run(self._generation(prompts, fields, stream=True))

    def score(self, prompts: Iterable[Prompt], **fields: "Unpack[ScoreFields]") -> list[Sample]:
        """A sample for each prompt, with `prompt_logprobs` and no tokens. A prompt may fill the whole context."""
        return self.generate(prompts, **scoring(fields))

    def _generation(self, prompts: Iterable[Prompt], fields: RequestFields, *, stream: bool) -> Generation:
        return Generation(prompts, fields, lambda: self.tokenizer, stream=stream, max_model_len=self._max_model_len)

    def _run(self, generation: Generation) -> Generator[Sample, None, None]:
        return generation.run(self._responses, self._abort_samples)
