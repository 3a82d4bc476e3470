"""A rollout as a trainer asks for it, over gRPC: several samples of each prompt, of uneven lengths."""

import asyncio
import random
import time

from shapes import Shape

import moiety

PROMPTS = 64
SAMPLES = 8


async def _sample_all(address: str, shape: Shape) -> int:
    rng = random.Random(0)
    async with moiety.AsyncClient(address) as client:
        calls = []
        for seed in range(PROMPTS):
            prompt = [rng.randrange(shape.vocabulary) for _ in range(rng.randint(64, 512))]
            calls.append(
                client.generate([prompt], n=SAMPLES, max_tokens=rng.randint(32, 384), seed=seed, ignore_eos=True)
            )
        return sum(len(sample.token_ids) for samples in await asyncio.gather(*calls) for sample in samples)


def measure_rollout(shape: Shape) -> dict[str, float]:
    flags = [
        "--load-format",
        "dummy",
        "--max-loras",
        "0",
        "--max-model-len",
        "1024",
        "--gpu-memory-utilization",
        "0.95",
    ]
    with moiety.launch(shape.folder, args=flags) as engine:
        before = engine.status().device_seconds
        start = time.perf_counter()
        tokens = asyncio.run(_sample_all(engine.address, shape))
        seconds = time.perf_counter() - start
        busy = engine.status().device_seconds - before
    return {"seconds": seconds, "tokens_per_second": tokens / seconds, "gpu_idle_share": 1 - busy / seconds}
