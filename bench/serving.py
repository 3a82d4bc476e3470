"""gpt-oss with an attention adapter, over gRPC: a few clients that each ask again as soon as they have an answer."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from shapes import Shape, write_adapter

import moiety
from moiety.launcher import engine_command, engine_environment

ADAPTER = "attention"
# BF16 rounding gives a few hundredths; unrelated log-probabilities differ by about 1.
LARGEST_MEAN_GAP = 0.1


@dataclass(frozen=True)
class Workload:
    requests: int = 80
    clients: int = 8
    prompt_tokens: int = 250  # Both lengths vary by a fifth, around these means.
    output_tokens: int = 200
    adapter_rank: int = 64


@dataclass(frozen=True)
class Answer:
    sample: moiety.Sample
    first_token_seconds: float


def measure_serving(shape: Shape, workload: Workload, device: str) -> dict[str, float]:
    """Raises RuntimeError if the outputs are wrong, or if so few experts are used that the run is unduly fast."""
    rng = random.Random(0)
    prompts = [
        [rng.randrange(shape.vocabulary) for _ in range(length)]
        for length in _lengths(workload.prompt_tokens, workload.requests, rng)
    ]
    outputs = _lengths(workload.output_tokens, workload.requests, rng)
    with tempfile.TemporaryDirectory() as scratch:
        adapter = write_adapter(Path(scratch, ADAPTER), shape, rank=workload.adapter_rank, experts=False)
        longest = 2 * (workload.prompt_tokens + workload.output_tokens)
        flags = f"--device {device} --load-format dummy --no-enable-prefix-caching --max-model-len {longest}"
        flags += f" --max-num-seqs {workload.clients} --num-gpu-blocks-override {workload.clients * longest // 16}"
        free = _free_bytes(device)
        with moiety.launch(shape.folder, args=[*flags.split(), "--lora-modules", f"{ADAPTER}={adapter}"]) as engine:
            distinct = _distinct_experts(engine, prompts[: workload.clients], workload.output_tokens // 4)  # Warms up.
            start = time.perf_counter()
            with ThreadPoolExecutor(workload.clients) as pool:
                answers = list(pool.map(lambda i: _ask(engine, prompts[i], outputs[i], i), range(workload.requests)))
            seconds = time.perf_counter() - start
            taken = free - _free_bytes(device)
            gap = _mean_logprob_gap(engine, [answer.sample for answer in answers[-4:]])

    uniform = shape.experts * (1 - (1 - shape.top_k / shape.experts) ** workload.clients)
    first_token_seconds = [answer.first_token_seconds for answer in answers]
    figures = {
        "seconds": seconds,
        "output_tokens_per_second": sum(outputs) / seconds,
        "mean_first_token_seconds": statistics.mean(first_token_seconds),
        "median_first_token_seconds": statistics.median(first_token_seconds),
        "longest_first_token_seconds": max(first_token_seconds),
        "distinct_experts": distinct,
        "uniform_distinct_experts": uniform,
        "mean_logprob_gap": gap,
        "weight_bytes": _weight_bytes(shape, device),
        "gpu_bytes_taken": taken,  # By the whole engine: caches, adapters and the driver's own too.
        "packed_bytes": _packed_bytes(shape),
    }
    print(json.dumps(figures), file=sys.stderr)
    if [len(answer.sample.token_ids) for answer in answers] != outputs:
        raise RuntimeError("some requests did not get all their tokens")
    if not gap <= LARGEST_MEAN_GAP:
        raise RuntimeError(f"decode and prefill disagree: their log-probabilities differ by {gap:.3f} on average")
    require_even_routing(distinct, uniform)
    return figures


def require_even_routing(distinct: float, uniform: float) -> None:
    if abs(distinct / uniform - 1) > 0.1:
        raise RuntimeError(f"a step reads {distinct:.1f} experts a layer, and uniform routing gives {uniform:.1f}")


def _free_bytes(device: str) -> int:
    if device != "cuda":
        return 0
    import torch  # Slow to import, and most rows do not need it.

    return int(torch.cuda.mem_get_info()[0])


def _lengths(mean: int, count: int, rng: random.Random) -> list[int]:
    lengths = [round(length) for length in np.linspace(0.8 * mean, 1.2 * mean, count)]
    rng.shuffle(lengths)
    return lengths


def _ask(engine: moiety.Client, prompt: list[int], tokens: int, seed: int) -> Answer:
    start = time.perf_counter()
    stream = engine.stream([prompt], adapter=ADAPTER, max_tokens=tokens, seed=seed, ignore_eos=True)
    first = next(stream)
    waited = time.perf_counter() - start
    return Answer([first, *stream][-1], waited)


def _distinct_experts(engine: moiety.Client, prompts: list[list[int]], steps: int) -> float:
    """How many experts a layer uses in a decode step, on average. Returning routes is slow, so this run is untimed."""
    seeds = range(len(prompts))
    samples = engine.generate(
        prompts, adapter=ADAPTER, max_tokens=steps + 1, seed=seeds, ignore_eos=True, return_routed_experts=True
    )
    routes = np.concatenate([np.asarray(sample.routed_experts)[-steps:] for sample in samples], axis=-1)
    return float(1 + np.count_nonzero(np.diff(np.sort(routes)), axis=-1).mean())


def _mean_logprob_gap(engine: moiety.Client, samples: list[moiety.Sample]) -> float:
    """How far the timed run's log-probabilities are from those that the same tokens get as a prompt."""
    texts = [sample.prompt_token_ids + sample.token_ids for sample in samples]
    scored = engine.generate(texts, adapter=ADAPTER, max_tokens=1, prompt_logprobs=0)
    gaps = [
        np.array(sample.logprobs) - np.array(again.prompt_logprobs, float)[len(sample.prompt_token_ids) :]
        for sample, again in zip(samples, scored, strict=True)
    ]
    return float(np.abs(np.concatenate(gaps)).mean())


def _weight_bytes(shape: Shape, device: str) -> int:
    command = engine_command(["inspect", "--model", str(shape.folder), "--device", device, "--json"])
    found = subprocess.run(command, env=engine_environment(), check=True, stdout=subprocess.PIPE)
    return int(json.loads(found.stdout)["ranks"][0]["weight_bytes"])


def _packed_bytes(shape: Shape) -> int:
    """The bytes of the matrices in a released checkpoint: experts at 17 bytes for 32 values, and the rest in BF16."""
    experts = shape.experts * 3 * shape.expert_width * 17 / 32
    dense = 2 * (2 * shape.query_width + 2 * shape.key_width + shape.experts)
    return round(shape.hidden * (shape.layers * (experts + dense) + 2 * 2 * shape.vocabulary))
