"""Chooses a transport for each host of an engine, and runs the uploads of one batch at a time in threads."""

import collections
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
from tqdm import tqdm

from moiety.errors import Error
from moiety.push import cuda_ipc, transports
from moiety.push.chunks import Part
from moiety.push.engine import Engine
from moiety.v1 import weights_pb2

_MAX_CONNECTIONS = 64
TRANSPORTS: dict[str, transports.Transport] = {
    "grpc": transports.over_grpc,
    "shared_memory": transports.through_shared_memory,
    "cuda_ipc": cuda_ipc.hand_over,
}


class UploadOptions(NamedTuple):
    transport: str  # "auto", or one of TRANSPORTS.
    connections: int
    progress: bool | None

    def check(self) -> None:
        if self.transport not in ("auto", *TRANSPORTS):
            raise Error(f'transport must be "auto" or one of {list(TRANSPORTS)}, not {self.transport!r}')
        if not isinstance(self.connections, int) or not 1 <= self.connections <= _MAX_CONNECTIONS:
            raise Error(f"connections must be from 1 to {_MAX_CONNECTIONS}, not {self.connections!r}")
        if self.transport == "cuda_ipc":
            cuda_ipc.require_cuda()


class Uploader:
    def __init__(self, engine: Engine, options: UploadOptions, trainer_rank: int) -> None:
        self.sent_bytes: collections.Counter[str] = collections.Counter()  # By transport.
        self._engine = engine
        self._options = options
        self._trainer_rank = trainer_rank
        self._channels: dict[tuple[str, int | None], grpc.Channel] = {}
        self._threads: list[threading.Thread] = []
        self._failures: list[Exception] = []
        self._read_bytes = 0
        self._lock = threading.Condition()
        # Unless it is asked for, the bar shows only on a terminal, and after a second.
        hidden, delay = (None, 1) if options.progress is None else (not options.progress, 0)
        self._bar = tqdm(desc="Pushing", total=0, unit="B", unit_scale=True, leave=False, disable=hidden, delay=delay)

    def hands_over(self, push: weights_pb2.BeginPushResponse, gpus: set[int]) -> bool:
        """Whether `start` would send bytes from any of these GPUs by CUDA IPC."""
        return any(link.is_local and self._hands_over(link, gpu) for link in self._links(push) for gpu in gpus)

    def start(self, push: weights_pb2.BeginPushResponse, parts: list[Part]) -> None:
        """Returns at once. The batch before must have been waited for."""
        first_tensor = push.declaration.first_tensor
        for link, layout in zip(self._links(push), push.declaration.hosts, strict=True):
            by_gpu: dict[int | None, list[Part]] = collections.defaultdict(list)
            for part in parts:
                if layout.offsets[part.tensor - first_tensor] >= 0 and len(part.data):
                    by_gpu[cuda_ipc.gpu_of(part.data) if link.is_local else None].append(part)
            for gpu in [gpu for gpu in by_gpu if gpu is not None]:
                if self._hands_over(link, gpu):
                    self._spawn("cuda_ipc", link, by_gpu.pop(gpu))
            if rest := [part for left in by_gpu.values() for part in left]:
                self._spawn("shared_memory" if link.is_local else "grpc", link, rest)

    def wait_until_read(self) -> None:
        """Returns once the source is no longer needed, which can be well before the last byte has arrived."""
        with self._lock:
            self._lock.wait_for(lambda: self._failures or self._read_bytes == self.sent_bytes.total())

    def wait(self) -> None:
        while self._threads:
            self._threads[-1].join()
            self._threads.pop()
        if self._failures:
            raise self._failures[0]

    def close(self) -> None:
        with self._lock:
            self._failures.append(Error("the push has ended", grpc.StatusCode.CANCELLED))
            for channel in self._channels.values():
                channel.close()
        for thread in self._threads:
            thread.join()
        self._failures.clear()  # Their tracebacks hold this object and the tensors.
        self._bar.close()

    def _note_read(self, size: int) -> None:
        with self._lock:
            self._read_bytes += size
            self._bar.update(size)
            if self._failures or self._read_bytes == self.sent_bytes.total():
                self._lock.notify()

    def _links(self, push: weights_pb2.BeginPushResponse) -> list[transports.Link]:
        """One for each host."""
        wanted = self._options.transport
        links = [
            transports.Link(
                self._engine.connection,
                push.push_id,
                host.address,
                wanted != "grpc" and transports.is_local(layout.transfer_memory),
                functools.partial(self._channel, host.address),
                layout.transfer_memory,
                self._options.connections,
                self._trainer_rank,
                self._failures,
                self._note_read,
            )
            for host, layout in zip(push.hosts, push.declaration.hosts, strict=True)
        ]
        local = [link.is_local for link in links]
        if (wanted == "shared_memory" and not all(local)) or (wanted == "cuda_ipc" and not any(local)):
            raise Error(f"transport={wanted!r} needs the engine on this host, under this user and PID namespace")
        return links

    def _channel(self, address: str, number: int | None) -> grpc.Channel:
        if number is None and not address:  # An empty address stands for the one that the client has.
            return self._engine.connection.channel
        with self._lock:
            if self._failures:
                raise Error("the push has ended", grpc.StatusCode.CANCELLED)
            if (address, number) not in self._channels:
                self._channels[address, number] = self._engine.connection.open_channel(address or None)
            return self._channels[address, number]

    def _hands_over(self, link: transports.Link, gpu: int) -> bool:
        if self._options.transport != "auto":
            return self._options.transport == "cuda_ipc"
        if not cuda_ipc.has_room(gpu):
            return False
        if (link.address, gpu) not in self._engine.reaches_gpu:
            with ThreadPoolExecutor(1) as pool:  # The caller's thread must keep its current GPU.
                self._engine.reaches_gpu[link.address, gpu] = pool.submit(cuda_ipc.engine_reaches, link, gpu).result()
        return self._engine.reaches_gpu[link.address, gpu]

    def _spawn(self, transport: str, link: transports.Link, parts: list[Part]) -> None:
        def run(job: transports.Job) -> None:
            try:
                job()
            except Exception as error:
                if link.address and isinstance(error, Error) and error.code == grpc.StatusCode.UNAVAILABLE:
                    error = Error(f"cannot send to the engine's host at {link.address}: {error.message}", error.code)
                self._failures.append(error)
            self._note_read(0)  # Wakes the waiting thread if this job has failed.

        self.sent_bytes[transport] += sum(len(part.data) for part in parts)
        self._bar.total = self.sent_bytes.total()
        for job in TRANSPORTS[transport](link, parts):
            self._threads.append(threading.Thread(target=run, args=(job,), daemon=True))
            self._threads[-1].start()
