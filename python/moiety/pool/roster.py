"""The members of a pool: calling them, leaving out those that are lost, and finding those that come back."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import grpc

from moiety.client import Client
from moiety.errors import Error, Restarted
from moiety.pool.ledger import Ledger
from moiety.pool.member import CONTACT_SECONDS, Member, Target, log, named

_T = TypeVar("_T")
_RECALL_SECONDS = 5.0
_THREADS = 256
_NO_ANSWER = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class Roster:
    """Thread-safe."""

    def __init__(self) -> None:
        self.members: list[Member] = []  # A restarted engine is a new member, in the place of the old one.
        self.ledger = Ledger()
        self.standing_calls: dict[str, Callable[[Client], None]] = {}  # Made on each member that joins or comes back.
        self._reading_versions, self._recalling = threading.Lock(), threading.Lock()
        self._read_at = self._recalled_at = 0.0  # When the last round of each began.
        self._threads = ThreadPoolExecutor(_THREADS, "moiety-pool")
        self._closed = False

    def add(self, client: Client) -> None:
        """Takes the client over, and closes it if its engine is refused."""
        with self._recalling, contextlib.ExitStack() as cleanup:
            self._admit(Member(cleanup.enter_context(client)), replaces=None)
            cleanup.pop_all()

    def close(self) -> None:
        with self.ledger.lock:
            self._closed = True
        for member in self.members:
            member.client.close()
        self._threads.shutdown(wait=False)

    def present(self) -> list[Member]:
        """The members that answered when they were last called."""
        self._require_open()
        return [member for member in self.members if not member.absence]

    def holders(self, target: Target = None) -> list[Member]:
        """Those of them that have the newest base weights, and the newest version of an adapter if one is named."""
        with self.ledger.lock:
            return [member for member in self.present() if not self.ledger.lacks(member, [target])]

    def nobody_serves(self, target: Target = None) -> Error:
        reasons = "".join(
            f"\n  {member.address}: {member.absence or self.ledger.lacks(member, [target]) or 'it failed in this call'}"
            for member in self.members
        )
        return Error(f"no engine of the pool can serve {named(target)}:{reasons}", grpc.StatusCode.UNAVAILABLE)

    def note_failure(self, member: Member, error: Error) -> bool:
        """Leaves the member out, and returns True, unless the error was its refusal."""
        self._require_open()
        if not member.absence and member.engine.is_lost(error):
            member.absence = "it has restarted" if isinstance(error, Restarted) else error.message
            log.warning("The pool leaves out %s: %s", member.address, member.absence)
        return bool(member.absence)

    def ask(
        self, members: Iterable[Member], call: Callable[[Member], _T]
    ) -> tuple[dict[Member, _T], dict[Member, Error]]:
        """Calls them all at once, and returns the answers and the refusals. A member that is lost gives neither."""
        answers, refusals = {}, {}
        for member, future in {member: self._threads.submit(call, member) for member in members}.items():
            try:
                answers[member] = future.result()
            except Error as error:
                if not self.note_failure(member, error):
                    refusals[member] = member.engine.named(error)
        return answers, refusals

    def call(self, members: Iterable[Member], call: Callable[[Member], _T], target: Target = None) -> dict[Member, _T]:
        """As `ask`, but it raises a refusal, and needs an answer."""
        answers, refusals = self.ask(members, call)
        if refusals or not answers:
            raise next(iter(refusals.values()), self.nobody_serves(target))
        return answers

    def call_all(self, call: Callable[[Member], _T]) -> dict[Member, _T]:
        """On every engine that answers, whatever weights it has."""
        self.survey()
        return self.call(self.present(), call)

    def call_holders(self, call: Callable[[Member], _T], target: Target = None) -> dict[Member, _T]:
        self.refresh({target})
        return self.call(self.holders(target), call, target)

    def call_now_and_later(self, key: str, call: Callable[[Client], None]) -> None:
        """On every engine that answers, and on each that joins or comes back until another call has this key."""
        self.survey()
        with self._recalling:  # Otherwise an engine that came back in between would miss the call.
            self.call(self.present(), lambda member: call(member.client))
            self.standing_calls[key] = call

    def survey(self) -> None:
        """Finds out which engines have been lost, which have come back, and what versions they have."""
        self._read_versions()
        self._recall_all()

    def refresh(self, targets: set[Target]) -> None:
        """Before a request: reads versions if another process may push its targets, and looks for absent engines."""
        if not self.ledger.has_pushed(targets):
            self._read_versions()
        if not all(map(self.holders, targets)):
            self._recall_all()
        elif len(self.present()) < len(self.members) and time.monotonic() > self._recalled_at + _RECALL_SECONDS:
            if not self._recalling.locked():
                self._threads.submit(self._recall_all)

    def _require_open(self) -> None:
        if self._closed:
            raise Error("the pool is closed", grpc.StatusCode.FAILED_PRECONDITION)

    def _read_versions(self) -> None:
        """Callers that wait here together share one round of calls."""
        asked_at = time.monotonic()
        with self._reading_versions:
            if self._read_at <= asked_at:
                started = time.monotonic()
                read, refusals = self.ask(self.present(), Member.read_versions)
                if refusals:
                    raise next(iter(refusals.values()))
                self.ledger.observe(read)
                self._read_at = started

    def _recall_all(self) -> None:
        asked_at = time.monotonic()
        with self._recalling:
            if self._recalled_at <= asked_at:
                self._recalled_at = time.monotonic()
                list(self._threads.map(self._recall, [member for member in self.members if member.absence]))

    def _recall(self, absent: Member) -> None:
        """Looks for an absent engine through a new connection, since the old one accepts no other instance."""
        try:
            with contextlib.ExitStack() as cleanup:
                found = Member(cleanup.enter_context(absent.client._reconnect()))
                if found.instance_id == absent.instance_id:  # Its old channel may still be waiting to reconnect.
                    grpc.channel_ready_future(absent.client.connection.channel).result(CONTACT_SECONDS)
                    return self._admit(absent, replaces=absent)
                self._admit(found, replaces=absent)
                cleanup.pop_all()
            absent.client.close()
        except grpc.FutureTimeoutError:
            pass
        except Error as error:
            if error.code not in _NO_ANSWER and error.message != absent.absence and not self._closed:
                log.warning("The pool leaves out %s: %s", absent.address, error.message)
            absent.absence = error.message

    def _admit(self, member: Member, replaces: Member | None) -> None:
        for other in self.members:
            if other is not replaces and other.instance_id == member.instance_id:
                raise Error(f"{other.address} and {member.address} are the same engine; list each once")
            if difference := member.difference(other):
                raise Error(difference, grpc.StatusCode.FAILED_PRECONDITION)
        for call in list(self.standing_calls.values()):
            call(member.client)
        with self._reading_versions:
            versions = member.read_versions()
            with self.ledger.lock:
                self._require_open()
                self.ledger.enter(member, versions, is_new=member is not replaces)
                member.absence = ""
                kept = [member if other is replaces else other for other in self.members]
                self.members = kept if replaces else [*kept, member]
