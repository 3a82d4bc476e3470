"""The samples that the clients' `generate` and `stream` return."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from moiety.errors import Error

FIRST_COMMIT_ID = 1  # Of the base weights that an engine starts with. Those of --lora-modules are 1, 2 and so on.
_LEAST_FLOAT = float(np.finfo(np.float32).min)  # Stands for -inf, as in a results file.


class VersionSpan(dict[str, Any]):
    """The weights that computed `token_ids[start:end]`. A dict as in a results file, with its keys as attributes.

    An empty span names weights that computed no token, but a part of the KV cache that later tokens read.
    """

    start: int
    end: int
    base: int
    adapter: int | None
    # The engine's ids of the commits behind `base` and `adapter`. Two pushes may share a version number, but never an
    # id. They mean nothing to another instance of the engine, so they are not among the dict's keys.
    base_commit_id: int = 0
    adapter_commit_id: int = 0

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@dataclass(eq=False)
class Sample:
    """One continuation of a prompt, with the fields of a line of `moiety generate`'s results."""

    id: str | int  # The request's, or else the prompt's position in the call.
    index: int  # Which of the prompt's `n` samples.
    prompt_token_ids: list[int] = field(repr=False)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[VersionSpan] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "length" or "abort"; None while it grows, and after an error.
    text: str | None = None  # If the prompt was text, or the call has stop strings.
    cached_tokens: int = 0
    prompt_logprobs: list[float | None] | None = None
    prompt_top_token_ids: list[list[int] | None] | None = None
    prompt_top_logprobs: list[list[float] | None] | None = None
    routed_experts: npt.NDArray[np.int32] | None = None  # [prompt + generated - 1, MoE layers, top-k]
    error: Error | None = None  # Only with `raise_errors=False`.
    # With `logprobs` above 0: [generated, logprobs], best first. A token that could not have been drawn has -inf.
    top_token_ids: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    stop_reason: str | int | None = None  # The member of `stop` or of `stop_token_ids` that ended it.

    # In a stream, these hold what is new since the sample's previous update, and cost the same at any length.

    @property
    def new_token_ids(self) -> list[int]:
        return self.token_ids

    @property
    def new_logprobs(self) -> list[float]:
        return self.logprobs

    @property
    def new_top_token_ids(self) -> list[list[int]] | None:
        return self.top_token_ids

    @property
    def new_top_logprobs(self) -> list[list[float]] | None:
        return self.top_logprobs

    @property
    def new_text(self) -> str | None:
        return self.text

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, ready for JSON."""
        if self.error is not None:
            return {"id": self.id, "error": self.error.message}
        values = {f.name: value for f in dataclasses.fields(self) if (value := getattr(self, f.name)) is not None}
        if self.routed_experts is not None:
            values["routed_experts"] = self.routed_experts.tolist()
        if self.top_logprobs is not None:  # JSON has no infinity.
            values["top_logprobs"] = [[max(x, _LEAST_FLOAT) for x in row] for row in self.top_logprobs]
        return values
