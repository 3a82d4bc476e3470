"""A thousand streams at once, among cancellations, pushes and moves of experts. `make soak` runs it for ten minutes."""

import asyncio
import collections
import contextlib
import itertools
import os
import random
import re
import time
import urllib.request
from pathlib import Path

import numpy as np
import psutil

import moiety
from moiety import bundled
from rig.engine import serve

SECONDS = float(os.environ.get("MOIETY_SOAK_SECONDS", 0))
STREAMS = 1000
LEAST_ROUNDS = 9
STREAMS_PER_ROUND = 250
PATIENCE = 600  # A request or call that takes longer is lost.
HEAP_GROWTH_BYTES = 1 << 20
RESIDENT_GROWTH_BYTES = 8 << 20
FLAGS = ["--deterministic", "--enable-eplb", "--num-redundant-experts", 4, "--eplb-window-size", 8]
FLAGS += ["--eplb-step-interval", 50, "--max-num-seqs", 128, "--num-gpu-blocks-override", 96]  # Too few, to preempt.
FLAGS += ["--max-num-batched-tokens", 256]  # So that the first round already touches all the memory of a step.
FLAGS += ["--max-lora-rank", 8, "--metrics-port", 0, "--threads", 1]
STYLES = [bundled.SHOUT_ADAPTER, bundled.FRENCH_ADAPTER]  # By the parity of the adapter's version.
FIELDS = dict(max_tokens=6, ignore_eos=True, seed=1)
PROMPTS = [random.Random(i).choices(range(3, 500), k=2 + i) for i in range(20)]


def usage(process):
    """Resident bytes, without the pages of files, which come and go; and open files."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))), process.num_fds()


class Soak:
    def __init__(self, client, ranks, metrics):
        self.client, self.ranks, self.metrics = client, ranks, metrics
        self.counts = collections.Counter()
        self.round = 0
        self.ending = False
        self.heap = []  # [round]: rank 0's bytes in use
        self.usage = []  # [round][rank]: (bytes, open files)

    async def run(self):
        self.expected = {None: await self.client.generate(PROMPTS, **FIELDS)}
        for version, folder in enumerate(STYLES):
            await self.client.push_adapter("policy", folder, version=version)
            self.expected[version] = await self.client.generate(PROMPTS, adapter="policy", **FIELDS)
        tasks = [asyncio.create_task(self.keep_asking(caller)) for caller in range(STREAMS)]
        await asyncio.gather(self.disturb(), *tasks)
        await self.until(lambda status: status.running == status.waiting == status.used_pages == 0)

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition(status := await self.client.status()):
            assert time.monotonic() < deadline, (status, self.counts)
            await asyncio.sleep(0.05)
        return status

    async def disturb(self):
        end = time.monotonic() + SECONDS
        policies = itertools.cycle(["keep", "recompute"])
        while self.round < LEAST_ROUNDS or time.monotonic() < end:
            # The callers are slower than the engine, so it waits until it has a stream from each.
            await self.client.pause()
            await self.until(lambda status: status.running + status.waiting >= STREAMS)
            self.usage.append([usage(rank) for rank in self.ranks])
            self.heap.append(await asyncio.to_thread(self.scrape))
            await self.client.resume()
            goal = self.counts["ended"] + STREAMS_PER_ROUND
            calls = [self.client.push_adapter("policy", STYLES[self.round % 2]), self.client.rebalance()]
            calls.append(asyncio.to_thread(self.scrape))
            if self.round % 2:  # The same weights again, so that every answer stays known.
                transport = "grpc" if self.round % 3 else "shared_memory"
                calls.append(self.push_weights(running=next(policies), transport=transport))
            version, moved, *_ = await asyncio.wait_for(asyncio.gather(*calls), PATIENCE)
            assert version == self.round + 2
            self.counts.update(pushes=1 + self.round % 2, rebalances=1, experts_moved=moved)
            await self.until(lambda _, goal=goal: self.counts["ended"] >= goal)
            self.round += 1
        self.ending = True

    async def push_weights(self, **options):
        """From a client of its own: after large messages, gRPC holds a varying few MiB until the connection closes."""
        async with moiety.AsyncClient(self.client.address) as trainer:
            await trainer.push_weights(bundled.MODEL, **options)

    def scrape(self):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.metrics, timeout=PATIENCE) as page:
            return float(re.search(rb"^moiety_heap_bytes (\S+)", page.read(), re.MULTILINE)[1])

    async def keep_asking(self, caller):
        rng = random.Random(caller)
        while not self.ending:
            [fate] = rng.choices(["finished", "left early", "left waiting", "aborted"], [85, 8, 5, 2])
            prompt = (self.round * 3 + rng.randrange(4)) % len(PROMPTS)  # The load drifts, so experts have to move.
            await asyncio.wait_for(self.ask(str(caller), prompt, rng.choice([None, "policy"]), fate), PATIENCE)
            self.counts.update(["ended", fate])

    async def ask(self, name, prompt, adapter, fate):
        stream = self.client.stream([PROMPTS[prompt]], id=name, adapter=adapter, **FIELDS)
        async with contextlib.aclosing(stream):
            if fate == "left waiting":
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(anext(stream), 0.05)
                return
            sample = await anext(stream)
            if fate == "aborted":
                await self.client.abort(name)
            if fate != "left early":
                sample = [sample, *[grown async for grown in stream]][-1]
                assert sample.finish_reason == "length" or (sample.finish_reason == fate[:5] == "abort")
        [version] = {span.adapter for span in sample.versions}
        whole = self.expected[None if adapter is None else version % 2][prompt]
        count = len(whole.token_ids if sample.finish_reason == "length" else sample.token_ids)
        assert (sample.token_ids, sample.logprobs) == (whole.token_ids[:count], whole.logprobs[:count]), sample


async def soak(engine):
    metrics = re.search(r"metrics on (http://127\.0\.0\.1:\d+/metrics)", engine.output)[1]
    async with moiety.AsyncClient(engine.address) as client:
        result = Soak(client, psutil.Process(engine.process.pid).children(), metrics)
        await result.run()
    return result


def test_no_request_is_lost_or_wrong_and_memory_stays_flat(show, monkeypatch):
    if not SECONDS:  # Too short for the allocator's arenas to reach their full size.
        monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.arena_max=1:glibc.malloc.mmap_threshold=65536")
    with serve(bundled.MODEL, "ep2-allgather", *FLAGS) as engine:
        result = asyncio.run(soak(engine))
        status = engine.status()
    show(f"{dict(result.counts)}, {status.generated_tokens} tokens, {status.preemptions} preemptions")
    assert result.counts["experts_moved"] > 0 and status.preemptions > 0 and len(result.ranks) == 2

    # The first third warms up. A third's least leaves out what a push has yet to give back.
    thirds = np.array_split(np.array(result.usage), 3)
    (bytes_before, files_before), (bytes_after, files_after) = (third.min(axis=0).T for third in thirds[1:])
    heap = [third.min() for third in np.array_split(result.heap, 3)]
    resident = np.array(result.usage)[:, :, 0].T
    for name, sizes in zip(
        ["rank 0's heap", "rank 0 resident", "rank 1 resident"], [result.heap, *resident], strict=True
    ):
        show(f"{name}, MiB by sixths: {', '.join(f'{part.min() / 2**20:.1f}' for part in np.array_split(sizes, 6))}")
    assert max(files_after - files_before) <= 4
    if "TSAN_OPTIONS" not in os.environ:  # Its record of past accesses grows.
        assert max(bytes_after - bytes_before) < RESIDENT_GROWTH_BYTES
        assert heap[2] - heap[1] < HEAP_GROWTH_BYTES
