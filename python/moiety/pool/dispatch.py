"""Runs one Generate request on a pool's engines, and answers it as a single engine would."""

import collections
import copy
import queue
import secrets
import threading
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from moiety.errors import Error
from moiety.pool.member import Member, Target
from moiety.pool.roster import Roster
from moiety.pool.routing import Router, Work
from moiety.request_schema import adapter_of
from moiety.v1 import engine_pb2, engine_pb2_grpc


@dataclass
class _Progress:
    """The part of an unfinished sample that the caller has received."""

    token_ids: list[int] = field(default_factory=list)
    routes: int = 0  # Entries of `routed_experts`.


@dataclass(eq=False)
class _Task:
    """A prompt as one engine gets it: whole at first, and after a failure only for what is missing."""

    prompt: int  # Its position in the caller's request.
    indices: set[int] | None = None  # The samples that are wanted; None for all.
    resumes: _Progress | None = None  # If it continues one sample: what the caller had of it at the failure.
    unfinished: int = 0


class _Call:
    """One Generate call to one member. A thread passes on its responses, and then None or its error."""

    def __init__(
        self, member: Member, request: engine_pb2.GenerateRequest, tasks: list[_Task], events: "queue.SimpleQueue[Any]"
    ) -> None:
        self.member, self.tasks = member, tasks
        self.prompts = {task.prompt for task in tasks}
        self.unfinished = sum(task.unfinished for task in tasks)
        self._rpc: Any = None
        connection = member.client.connection

        def read() -> None:
            try:
                with connection.errors():
                    for response in self._rpc:
                        member.engine.own_commits.check(response, request)
                        events.put((self, response))
                events.put((self, None))
            except Exception as error:
                events.put((self, error))

        try:
            self._rpc = engine_pb2_grpc.EngineStub(connection.channel).Generate(request, metadata=connection.metadata())
        except (Error, ValueError) as error:  # Another thread has closed the channel.
            events.put((self, Error(str(error), grpc.StatusCode.UNAVAILABLE)))
        else:
            threading.Thread(target=read, daemon=True).start()

    def cancel(self) -> None:
        if self._rpc is not None:
            self._rpc.cancel()


class Dispatch:
    """Only `note_abort` and `note_stops` may be called from another thread."""

    def __init__(self, request: engine_pb2.GenerateRequest, roster: Roster, router: Router) -> None:
        self._roster, self._router = roster, router
        self._shared = copy.deepcopy(request)
        self._shared.ClearField("prompts")
        self._prompts = request.prompts
        self._targets = [adapter_of(request, prompt) or None for prompt in request.prompts]
        # With fresh seeds, running again only the samples that had not finished would favour short ones.
        self._seeds = [request.seed if request.HasField("seed") else secrets.randbits(64) for _ in request.prompts]
        self._n = max(request.n, 1)
        self._progress: dict[tuple[int, int], _Progress] = {}  # By prompt and index.
        self._finished: dict[int, set[int]] = collections.defaultdict(set)  # Indices, by prompt.
        self._refused: set[int] = set()
        self._aborted: set[int] = set()
        self._by_abort_key = {prompt.abort_key: number for number, prompt in enumerate(request.prompts)}
        self._calls: set[_Call] = set()
        self._lost: set[Member] = set()
        self._events: queue.SimpleQueue[tuple[_Call, Any]] = queue.SimpleQueue()

    def responses(self) -> Generator[engine_pb2.GenerateResponse, None, None]:
        try:
            self._start([_Task(prompt) for prompt in range(len(self._prompts))])
            while self._calls:
                call, event = self._events.get()
                if call not in self._calls:
                    continue
                if self._has_failed(call, event):
                    self._end(call)
                    yield from self._start_again(call)
                    continue
                response = self._translate(call, event)
                if not call.unfinished:
                    self._end(call)
                yield response
        finally:
            for call in list(self._calls):
                self._end(call)

    def note_abort(self, ids: Sequence[str] | None) -> None:
        """Keeps aborted requests from running again elsewhere, should their engine die before it has ended them."""
        self._aborted.update(number for number, prompt in enumerate(self._prompts) if ids is None or prompt.id in ids)

    def note_stops(self, samples: Iterable[engine_pb2.SampleKey]) -> set[Member]:
        """Counts those of the samples that are this request's as finished, and returns the members that run them."""
        prompts = set()
        for sample in samples:
            if (prompt := self._by_abort_key.get(sample.abort_key)) is not None:
                self._finished[prompt].add(sample.index)
                prompts.add(prompt)
        return {call.member for call in self._calls.copy() if prompts & call.prompts}

    def _has_failed(self, call: _Call, event: Any) -> bool:
        """Whether the call's work must go to another engine. Raises any error that another engine would give too."""
        missed = call.member.missed
        if missed and (None in missed or any(self._targets[prompt] in missed for prompt in call.prompts)):
            return True
        if event is None:
            raise Error(f"the engine at {call.member.address} left samples unfinished", grpc.StatusCode.DATA_LOSS)
        if isinstance(event, engine_pb2.GenerateResponse):
            stopping = [out.error for out in event.outputs if out.error.code == grpc.StatusCode.UNAVAILABLE.value[0]]
            if not stopping:
                return False
            event = Error(stopping[0].message, grpc.StatusCode.UNAVAILABLE)
        if not isinstance(event, Error) or not self._roster.note_failure(call.member, event):
            raise event
        self._lost.add(call.member)
        return True

    def _start(self, tasks: list[_Task]) -> None:
        targets = {self._targets[task.prompt] for task in tasks}
        self._roster.refresh(targets)
        candidates = {target: self._candidates(target) for target in targets}
        salt, ledger = self._shared.cache_salt, self._roster.ledger
        keys = {target: repr((target, salt, ledger.weights_key(target))) for target in targets}
        prompts, works = [self._prompt_of(task) for task in tasks], []
        for task, prompt in zip(tasks, prompts, strict=True):
            task.unfinished, target = len(task.indices) if task.indices else self._n, self._targets[task.prompt]
            works.append(Work(prompt.token_ids, keys[target], task.unfinished, candidates[target]))
        # A sample's noise depends on its index, so getting one again takes an `n` that reaches that index.
        shares: dict[tuple[Member, int | None, bool], list[int]] = collections.defaultdict(list)
        for number, (task, member) in enumerate(zip(tasks, self._router.assign(works), strict=True)):
            shares[member, max(task.indices) + 1 if task.indices else None, task.resumes is not None].append(number)
        for (member, n, resumed), numbers in shares.items():
            request = engine_pb2.GenerateRequest(prompts=[prompts[number] for number in numbers])
            request.MergeFrom(self._shared)
            if n:
                request.n = n
            if resumed:
                request.ClearField("prompt_logprobs")
            self._calls.add(_Call(member, request, [tasks[number] for number in numbers], self._events))

    def _candidates(self, target: Target) -> list[Member]:
        if members := [member for member in self._roster.holders(target) if member not in self._lost]:
            return members
        raise self._roster.nobody_serves(target)

    def _prompt_of(self, task: _Task) -> engine_pb2.Prompt:
        prompt = copy.deepcopy(self._prompts[task.prompt])
        if not prompt.HasField("seed"):
            prompt.seed = self._seeds[task.prompt]
        if task.resumes:
            prompt.token_ids.extend(task.resumes.token_ids)
            prompt.resumed_tokens += len(task.resumes.token_ids)
            limited = prompt if prompt.HasField("max_tokens") else self._shared
            if limited.HasField("max_tokens"):
                prompt.max_tokens = limited.max_tokens - len(task.resumes.token_ids)
        return prompt

    def _start_again(self, call: _Call) -> Generator[engine_pb2.GenerateResponse, None, None]:
        """A sample of which the caller has had a part goes on from there. The others start afresh."""
        tasks, aborted = [], []
        for task in call.tasks:
            prompt = task.prompt
            if prompt in self._refused:
                continue
            missing = (task.indices or set(range(self._n))) - self._finished[prompt]
            if prompt in self._aborted:
                aborted += [engine_pb2.Output(prompt=prompt, index=index, finish_reason="abort") for index in missing]
                continue
            begun = {index for index in missing if (prompt, index) in self._progress}
            tasks += [_Task(prompt, {index}, copy.deepcopy(self._progress[prompt, index])) for index in begun]
            tasks += [_Task(prompt, missing - begun)] if missing - begun else []
        if aborted:
            facts = call.member.first_status
            yield engine_pb2.GenerateResponse(outputs=aborted, moe_layers=facts.moe_layers, top_k=facts.top_k)
        if tasks:
            self._start(tasks)

    def _translate(self, call: _Call, response: engine_pb2.GenerateResponse) -> engine_pb2.GenerateResponse:
        """Changes the response in place, so that it answers the caller's request."""
        unwanted, ended = [], 0
        for position, output in enumerate(response.outputs):
            task, failed = call.tasks[output.prompt], output.HasField("error")
            wanted = task.unfinished and (failed or task.indices is None or output.index in task.indices)
            if not wanted or task.prompt in self._refused:
                unwanted.append(position)
            elif failed:
                self._refused.add(task.prompt)
            else:
                self._absorb(call.member, task, output)
            if wanted and (failed or output.finish_reason):
                count = task.unfinished if failed else 1
                task.unfinished, ended = task.unfinished - count, ended + count
            output.prompt = task.prompt
        for position in reversed(unwanted):
            del response.outputs[position]
        call.unfinished -= ended
        self._router.release(call.member, ended)
        return response

    def _absorb(self, member: Member, task: _Task, output: engine_pb2.Output) -> None:
        target, offset = self._targets[task.prompt], len(task.resumes.token_ids) if task.resumes else 0
        ledger = self._roster.ledger
        for span in output.versions:
            span.start, span.end = span.start + offset, span.end + offset
            span.base_commit_id = ledger.commit_id(member, None, span.base, span.base_commit_id)
            if target is not None:
                span.adapter_commit_id = ledger.commit_id(member, target, span.adapter, span.adapter_commit_id)
        if task.resumes:  # The engine takes the earlier tokens for a prompt, and so sends their routes again.
            output.ClearField("cached_tokens")
            repeated = min(task.resumes.routes, len(output.routed_experts))
            del output.routed_experts[:repeated]
            task.resumes.routes -= repeated
        if output.finish_reason:
            self._finished[task.prompt].add(output.index)
            self._progress.pop((task.prompt, output.index), None)
        else:
            progress = self._progress.setdefault((task.prompt, output.index), _Progress())
            progress.token_ids += output.token_ids
            progress.routes += len(output.routed_experts)

    def _end(self, call: _Call) -> None:
        call.cancel()
        self._calls.remove(call)
        self._router.release(call.member, call.unfinished)
