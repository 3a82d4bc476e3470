"""One instance of an engine, as a pool knows it."""

import logging
from typing import NamedTuple

from moiety.client import Client
from moiety.sample import FIRST_COMMIT_ID
from moiety.v1 import engine_pb2

Target = str | None  # Of a push: an adapter's name, or None for the base weights.

log = logging.getLogger("moiety.pool")

CONTACT_SECONDS = 5.0


class Version(NamedTuple):
    """Base weights that were pushed are newer than those from disk, even as version 0."""

    pushed: bool
    number: int


class Member:
    """The constructor contacts the engine. Only the ledger changes `versions`, `missed` and `commit_ids`."""

    def __init__(self, client: Client) -> None:
        self.first_status = client.connection.instance(CONTACT_SECONDS)
        self.client = client
        self.engine = client._push_engine
        self.address = client.address
        self.instance_id = self.first_status.instance_id
        self.max_running = self.first_status.max_num_seqs * self.first_status.data_parallel_size
        self.absence = ""  # Why it cannot be used at all; empty while it answers.
        self.versions: dict[Target, Version] = {}  # As last read.
        self.missed: dict[Target, str] = {}  # The targets whose last push by this pool it lacks, and why.
        self.commit_ids: dict[tuple[bool, int], int] = {}  # (is of base weights, the engine's id) -> the pool's id.

    def read_versions(self) -> dict[Target, Version]:
        status = self.engine.status()
        base: dict[Target, Version] = {None: Version(status.base_commit_id != FIRST_COMMIT_ID, status.base_version)}
        return base | {adapter.name: Version(True, adapter.version) for adapter in self.client.list_adapters()}

    def difference(self, other: "Member") -> str:
        """The first way in which it would compute otherwise than `other` after the same pushes; "" if none."""
        mine, theirs = _model(self.first_status), _model(other.first_status)
        for key in sorted(mine.keys() | theirs.keys()):
            if mine.get(key) != theirs.get(key):
                return (
                    f"the engines at {other.address} and {self.address} were started with different models: "
                    f"{key} is {theirs.get(key, 'not set')} in one and {mine.get(key, 'not set')} in the other"
                )
        return ""


def named(target: Target) -> str:
    return "the base weights" if target is None else f"the adapter {target!r}"


def _model(status: engine_pb2.StatusResponse) -> dict[str, object]:
    # Each adapter has an entry of its own. "lora_modules" adds only their order, which changes no result.
    loaded = {key: value for key, value in status.started_with.items() if key != "lora_modules"}
    return {**loaded, "max_model_len": status.max_model_len, "weight_format": status.weight_format}
