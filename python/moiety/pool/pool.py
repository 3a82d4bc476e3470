"""`moiety.Pool`: generation and control calls, on top of the weight calls of `PoolWeights`."""

import copy
import functools
import os
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass

import grpc
import numpy as np

from moiety.client import Client
from moiety.errors import Error
from moiety.generating import Generating
from moiety.pool.dispatch import Dispatch
from moiety.pool.routing import Router
from moiety.pool.weights import PoolWeights
from moiety.text import Tokenizer, TokenizerSource
from moiety.v1 import engine_pb2

# The fields of a status that add up over engines.
_TOTALS = (
    *("ranks", "data_parallel_size", "max_queued_requests", "running", "waiting", "total_pages", "used_pages"),
    *("steps", "prompt_tokens", "cached_tokens", "generated_tokens", "preemptions", "finished_samples"),
    *("device_seconds", "draft_tokens", "accepted_draft_tokens", "step_commands"),
)


@dataclass(frozen=True)
class EngineInfo:
    address: str
    left_out: str  # Why some or all requests do not go to it; empty if all may.
    client: Client  # For calls that concern one engine, such as `expert_map`. The pool closes it.


class Pool(PoolWeights, Generating):
    """Engines of one model, used as one from any number of threads. docs/pool.md has the rules.

    `engines` are addresses or clients, and must all answer now. The keys and `credentials` are for the addresses.
    The pool makes connections of its own, so it leaves the clients open, and keeps their launched engines running.
    """

    def __init__(
        self,
        engines: Iterable[str | Client],
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        tokenizer: TokenizerSource | None = None,
    ) -> None:
        if isinstance(engines, str) or not isinstance(engines, Iterable):
            raise Error(f"engines must be a list of addresses or clients, not {type(engines).__name__}")
        super().__init__()
        self._connect = functools.partial(Client, api_key=api_key, admin_key=admin_key, credentials=credentials)
        self._tokenizer_source = tokenizer
        self._given: list[str | Client] = []  # A launched engine ends once nothing refers to its client.
        self._router = Router()
        self._dispatches: set[Dispatch] = set()
        try:
            for engine in engines:
                self.add(engine)
            if not self._given:
                raise Error("a pool needs at least one engine")
        except BaseException:
            self.close()
            raise

    def add(self, engine: str | Client) -> None:
        """Adds an engine, which serves once it has the pool's weights."""
        if not isinstance(engine, str | Client):
            raise Error(f"an engine is an address or a moiety.Client, not {type(engine).__name__}")
        self._roster.add(self._connect(engine) if isinstance(engine, str) else engine._reconnect())
        self._given.append(engine)

    def engines(self) -> list[EngineInfo]:
        """Contacts every engine, and says of each whether it serves."""
        self._roster.survey()
        return [
            EngineInfo(m.address, m.absence or self._roster.ledger.lacks(m), m.client) for m in self._roster.members
        ]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The one that was named, or else the first engine's client's."""
        source = self._tokenizer_source
        return self._roster.members[0].client.tokenizer if source is None else Tokenizer(source)

    def status(self) -> engine_pb2.StatusResponse:
        """The status of the first engine that serves, with the counters, capacities and open pushes of all that do."""
        statuses = self._roster.call_holders(lambda member: member.engine.status())
        member, (first, *others) = next(iter(statuses)), statuses.values()
        total = copy.deepcopy(first)
        for name in _TOTALS:
            setattr(total, name, sum(getattr(status, name) for status in statuses.values()))
        total.open_pushes.extend(push for status in others for push in status.open_pushes)
        total.base_commit_id = self._roster.ledger.commit_id(member, None, first.base_version, first.base_commit_id)
        return total

    def abort(self, ids: str | Sequence[str] | None = None) -> int:
        """Ends the requests with these ids, or all of them, and returns how many. Their samples keep their tokens."""
        wanted = None if ids is None else [ids] if isinstance(ids, str) else list(ids)
        for dispatch in self._dispatches.copy():
            dispatch.note_abort(wanted)
        return sum(self._roster.call(self._roster.present(), lambda member: member.client.abort(wanted)).values())

    def pause(self) -> None:
        """Returns once no engine runs a step. One that comes back meanwhile is paused too."""
        self._roster.call_now_and_later("pause", Client.pause)

    def resume(self) -> None:
        self._roster.call_now_and_later("pause", Client.resume)

    def sleep(self, level: int = 1) -> None:
        """As `Client.sleep`, on every engine."""
        standing = self._roster.standing_calls
        self._roster.standing_calls = {key: call for key, call in standing.items() if not key.startswith("wake_up")}
        if level == 2:
            self._baseline = None
        self._roster.call_all(lambda member: member.client.sleep(level))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """As `Client.wake_up`, on every engine. One that is out of reach is woken when it comes back."""
        self._roster.call_now_and_later(f"wake_up {tags}", lambda client: client.wake_up(tags))

    def rebalance(self) -> int:
        """Each engine moves experts on the load that it has seen. Returns how many moved in all."""
        return sum(self._roster.call_all(lambda member: member.client.rebalance()).values())

    def expert_loads(self, path: str | os.PathLike[str] | None = None) -> list[list[int]]:
        """Tokens by MoE layer and logical expert, over all engines. `path` gets a file for `moiety plan --loads`."""
        loads = np.sum(list(self._roster.call_all(lambda member: member.client.expert_loads()).values()), axis=0)
        if path is not None:
            np.savetxt(path, loads, "%d", ",")
        return list(loads.tolist())

    def close(self) -> None:
        self._roster.close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _responses(self, request: engine_pb2.GenerateRequest) -> Generator[engine_pb2.GenerateResponse, None, None]:
        dispatch = Dispatch(request, self._roster, self._router)
        self._dispatches.add(dispatch)
        try:
            yield from dispatch.responses()
        finally:
            self._dispatches.remove(dispatch)

    def _abort_samples(self, request: engine_pb2.AbortRequest) -> None:
        members = {member for dispatch in self._dispatches.copy() for member in dispatch.note_stops(request.samples)}
        self._roster.ask(members, lambda member: member.client._abort_samples(request))

    def _max_model_len(self) -> int:
        return self._roster.members[0].first_status.max_model_len
