"""What drafting with a model's own head adds to the time of a decode step.

A random head's drafts are accepted at a rate that says nothing about a trained one, so this times steps, not tokens.
"""

import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shapes import read_config

import moiety
from moiety.v1.engine_pb2 import StatusResponse

TIMED_STEPS = 32


def measure_steps(model: Path, drafts: int, batch_sizes: Sequence[int], prompt_tokens: int = 960) -> dict[int, float]:
    """The seconds of a step with `drafts` drafts a sequence, for each batch size."""
    most = max(batch_sizes)
    new_tokens = 8 * TIMED_STEPS * (1 + drafts)  # So that no sample ends before the timing does.
    context = prompt_tokens + new_tokens + 16
    flags = f"--load-format dummy --max-loras 0 --max-model-len {context} --max-num-seqs {most}"
    flags += f" --num-gpu-blocks-override {most * (context // 16 + 1)} --num-speculative-tokens {drafts}"
    rng = random.Random(0)
    prompts = [rng.choices(range(read_config(model)["vocab_size"]), k=prompt_tokens) for _ in range(most)]
    seconds = {}
    with moiety.launch(model, args=flags.split()) as engine, ThreadPoolExecutor(1) as pool:
        engine.generate(prompts, max_tokens=1)  # Fills the prefix cache, so that each batch starts together.
        for size in batch_sizes:
            settled = engine.status().steps + 4
            samples = pool.submit(engine.generate, prompts[:size], max_tokens=new_tokens, ignore_eos=True)
            first, start = _await_step(engine, settled, samples.done)
            last, end = _await_step(engine, first.steps + TIMED_STEPS, samples.done)
            engine.abort()
            samples.result()
            steps = last.steps - first.steps
            verified = last.draft_tokens - first.draft_tokens
            if (first.running, last.running) != (size, size) or abs(verified / steps / size - drafts) > 0.2:
                raise RuntimeError(
                    f"{steps} steps of {last.running} sequences verified {verified} drafts, not {drafts} each"
                )
            seconds[size] = (end - start) / steps
    return seconds


def _await_step(engine: moiety.Client, step: int, ended: Callable[[], bool]) -> tuple[StatusResponse, float]:
    while (status := engine.status()).steps < step and not ended():
        time.sleep(0.0002)
    return status, time.perf_counter()
