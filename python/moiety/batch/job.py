"""Runs a file of requests through an engine, with a bounded number of samples in flight."""

import asyncio
import json
import signal
import sys

import grpc
from tqdm import tqdm

from moiety.batch.formats import Format, MoietyFormat, OpenAiFormat
from moiety.batch.provenance import Provenance
from moiety.batch.request_file import Request, RequestFile
from moiety.batch.result_file import EarlierResults, ResultFile
from moiety.client import Client
from moiety.errors import Error
from moiety.gateway.engine import Caller, Engine
from moiety.gateway.errors import ApiError

_LEAST_CAPACITY = 1024  # Samples that a job may have in flight, however small the engine's batch is.
# These get an error line. Any other failure is the engine's, and stops the job, so that --resume runs the request.
_FAULTS_OF_A_REQUEST = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,  # Its adapter.
    grpc.StatusCode.INTERNAL,  # Its logits turned to NaN.
)


class Stopped(Exception):
    """A signal has stopped the job. The message is its name."""


class BatchJob:
    def __init__(self, client: Client, requests: RequestFile, results: ResultFile, base_name: str | None) -> None:
        """Refuses an output that other weights began. `base_name` is the `model` that means the base model."""
        self.resumed = 0  # Requests that earlier runs had completed.
        self.failures: list[tuple[int, str]] = []  # The line and the cause of each.
        self._client = client
        self._requests = requests
        self._results = results
        self._base_name = base_name or client.connection.instance().model
        self._provenance = Provenance(client)
        if requests.has_text:
            _ = client.tokenizer  # A tokenizer that cannot be loaded is no single request's fault.
        for computed_by, line in results.computed_by.items():
            if difference := self._provenance.difference(json.loads(computed_by)):
                raise Error(
                    f"cannot resume: line {line} of {results.path} was computed with {difference}; resume with the "
                    "model, adapters and flags that began it, or choose a new --output"
                )

    async def run(self) -> None:
        engine = Engine(self._client.connection)
        work = asyncio.create_task(self._run_all(self._format(engine)))
        signals: list[str] = []

        def stop(name: str) -> None:
            signals.append(name)
            work.cancel()

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            asyncio.get_running_loop().add_signal_handler(number, stop, number.name)
        try:
            await work
        except asyncio.CancelledError:
            raise Stopped(*signals[:1]) from None
        except Error as error:
            raise Error(f"{error.message}; {self._results.path} keeps the results so far", error.code) from None
        finally:
            await engine.channel.close()

    def _format(self, engine: Engine) -> Format:
        caller = Caller(engine, dict(self._client.connection.metadata()).get("authorization", ""))
        if not self._requests.is_openai:
            return MoietyFormat(self._client, caller, self._provenance)
        adapters = frozenset(adapter.name for adapter in self._client.list_adapters())
        return OpenAiFormat(self._client, caller, self._provenance, self._base_name, adapters)

    async def _run_all(self, form: Format) -> None:
        facts = self._client.connection.instance()
        capacity = max(_LEAST_CAPACITY, 4 * facts.max_num_seqs * facts.data_parallel_size)
        capacity = min(capacity, facts.max_queued_requests // 2)  # The engine may have other clients.
        running: dict[asyncio.Task[None], int] = {}  # Each request's task, and its number of samples.
        ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
        open_samples = 0
        seconds = 0.1 if sys.stderr.isatty() else 60.0
        progress = tqdm(total=self._requests.count, unit="request", mininterval=seconds, delay=seconds, leave=False)

        async def settle_one() -> None:
            nonlocal open_samples
            task = await ended.get()
            open_samples -= running.pop(task)
            task.result()
            progress.update()

        self._results.begin()
        try:
            for request in self._requests:
                earlier = self._results.earlier.get(request.id) or EarlierResults()
                if earlier.complete(request):
                    self.resumed += 1
                    if earlier.failed:
                        self.failures.append((request.line, "it failed earlier; delete its error line to retry it"))
                    progress.total = self._requests.count - self.resumed
                    continue
                while not ended.empty() or running and open_samples + request.samples > capacity:
                    await settle_one()
                task = asyncio.create_task(self._run_one(form, request, earlier))
                task.add_done_callback(ended.put_nowait)
                running[task] = request.samples
                open_samples += request.samples
                await asyncio.sleep(0)
            while running:
                await settle_one()
        finally:
            progress.close()
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _run_one(self, form: Format, request: Request, earlier: EarlierResults) -> None:
        try:
            results = [result for result in await form.answer(request) if result.get("index") not in earlier.indices]
        except (Error, ApiError) as error:
            if isinstance(error, Error) and error.code not in _FAULTS_OF_A_REQUEST:
                raise
            self.failures.append((request.line, str(error)))
            results = [form.refusal(request, error)]
        self._results.append(results)
