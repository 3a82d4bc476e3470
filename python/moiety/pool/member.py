"""One instance of an engine, as a pool knows it."""

import logging
from typing import NamedTuple

import grpc

from moiety.client import Client
from moiety.errors import Error
from moiety.v1 import engine_pb2

Target = str | None  # Of a push: an adapter's name, or None for the base weights.

log = logging.getLogger("moiety.pool")

CONTACT_SECONDS = 5.0
LOADED_COMMIT_ID = 1  # Of the base weights that an engine starts with.


class Version(NamedTuple):
    """Base weights that were pushed are newer than those from disk, even as version 0."""

    pushed: bool
    number: int


class Member:
    """Making one is the first contact. The ledger keeps `versions`, `missed` and `commit_ids`."""

    def __init__(self, client: Client) -> None:
        self.first_status = client.connection.instance(CONTACT_SECONDS)
        if not self.first_status.started_with:
            message = f"the engine at {client.address} is too old to say which model it has; upgrade it"
            raise Error(message, grpc.StatusCode.FAILED_PRECONDITION)
        self.client = client
        self.engine = client._push_engine
        self.address = client.address
        self.instance_id = self.first_status.instance_id
        self.max_running = self.first_status.max_num_seqs * self.first_status.data_parallel_size
        self.absence = ""  # Why it cannot be used at all.
        self.versions: dict[Target, Version] = {}  # As last read.
        self.missed: dict[Target, str] = {}  # The targets whose last push by this pool it lacks, and why.
        self.commit_ids: dict[tuple[bool, int], int] = {}  # The pool's, by whether it is of the base and the engine's.

    def read_versions(self) -> dict[Target, Version]:
        status = self.engine.status()
        base: dict[Target, Version] = {None: Version(status.base_commit_id != LOADED_COMMIT_ID, status.base_version)}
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
    return {**status.started_with, "max_model_len": status.max_model_len, "weight_format": status.weight_format}
