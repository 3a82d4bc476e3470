"""What computed a batch job's results. Each records it as `computed_by`, so that no output mixes two models."""

import functools
import json
from collections.abc import Sequence

import grpc
import xxhash

from moiety.batch.request_file import Json
from moiety.client import Client
from moiety.errors import Error
from moiety.sample import FIRST_COMMIT_ID, VersionSpan


class Provenance:
    """The engine has hashes of what it loaded from disk. Pushed weights are known only by instance and commit."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._status = status = client.status()
        self._shared: Json = {
            key: json.loads(value)
            for key, value in sorted(status.started_with.items())
            if not key.startswith("adapter ")
        }
        # By commit id, not by name: `copy_adapter` can give a name the weights of another.
        self._adapter_hashes = dict(enumerate(self._shared.pop("lora_modules", ()), FIRST_COMMIT_ID))
        if status.base_commit_id != FIRST_COMMIT_ID:
            self._shared["weights"] = self._pushed(status.base_commit_id)
        self._adapter_commits: dict[str | None, int] = {}  # For each adapter, the commit id of its first sample.

    def of(self, adapter: str | None, spans: Sequence[VersionSpan], *, fills_context: bool, has_text: bool) -> Json:
        """The `computed_by` of a request's samples. Raises if a push has changed their weights since the job began.

        A request without `max_tokens` runs to the end of the context, so that length is part of what computed it.
        """
        computed_by = dict(self._shared)
        if fills_context:
            computed_by["max_model_len"] = self._status.max_model_len
        if has_text:
            computed_by["tokenizer"] = self._tokenizer_hash
        for span in spans:
            commit = self._adapter_commits.setdefault(adapter, span.adapter_commit_id)
            if (span.base_commit_id, span.adapter_commit_id) != (self._status.base_commit_id, commit):
                message = "a push has changed the weights during the job; the output holds only earlier results"
                raise Error(message, grpc.StatusCode.ABORTED)
            if adapter:
                computed_by["adapter"] = adapter
                computed_by["adapter_hash"] = self._adapter_hashes.get(commit) or self._pushed(commit)
        return computed_by

    def difference(self, earlier: Json) -> str | None:
        """Describes how an earlier result's `computed_by` differs from this job's; None if it does not."""
        adapter, spans = earlier.get("adapter"), []
        adapters = [each.name for each in self._client.list_adapters()]
        if earlier.get("base_name") in adapters:
            return f"the base model as {earlier['base_name']!r}, which is now an adapter's name"
        if adapter is not None:
            if adapter not in adapters:
                return f"an adapter called {adapter!r}, which the engine lacks"
            spans = self._client.generate([[0]], adapter=adapter, max_tokens=1)[0].versions  # They name its commit.
        now = self.of(adapter, spans, fills_context="max_model_len" in earlier, has_text="tokenizer" in earlier)
        for key in sorted((earlier.keys() | now.keys()) - {"base_name"}):
            if earlier.get(key) != now.get(key):
                return f"{key} {json.dumps(earlier.get(key))}, and this job has {json.dumps(now.get(key))}"
        return None

    def _pushed(self, commit_id: int) -> str:
        return f"push {commit_id} to the instance {self._status.instance_id}"

    @functools.cached_property
    def _tokenizer_hash(self) -> str:
        """Of its vocabulary and chat template, and of the special tokens that it adds or stops at."""
        tokenizer = self._client.tokenizer
        parts = tokenizer.backend.get_vocab(), tokenizer.backend.chat_template, tokenizer.encode("a")
        return xxhash.xxh3_64_hexdigest(json.dumps([*parts, tokenizer.stop_token_ids], sort_keys=True).encode())
