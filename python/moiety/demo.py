"""`python -m moiety demo`: ranks serve the bundled model, and take a new adapter while they generate."""

import random
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import grpc

from moiety import bundled
from moiety.bundled import task
from moiety.client import Client
from moiety.errors import Error
from moiety.launcher import launch
from moiety.sample import Sample

_CALLERS = 8
_ANSWERS_PER_VERSION = 12  # For each caller.
_STYLE_OF_VERSION: dict[int | None, task.Style] = {None: "plain", 1: "shout", 2: "french"}

_Answer = tuple[task.Problem, Sample]


def run(ranks: int, args: Sequence[str]) -> None:
    print(f"Starting {ranks} MPI rank(s) on the bundled model, a 1.2M-parameter DeepSeek-V3 with expert parallelism.")
    with launch(bundled.MODEL, ranks=ranks, args=["--enable-expert-parallel", *args], quiet=True) as engine:
        print(f"Serving at {engine.address} on {engine.status().device}.\n\nThe base model:")
        rng = random.Random(5)
        base = [_ask(engine, rng, None) for _ in range(4)]
        _show(base)

        version = engine.push_adapter("policy", bundled.SHOUT_ADAPTER)
        print(
            f"\nPushed an attention adapter as 'policy', version {version}. {_CALLERS} callers now ask without pause:"
        )
        answers, seconds = _push_during_generation(engine)
        switch = next(i for i, (_, sample) in enumerate(answers) if _version(sample) == 2)
        _show(answers[max(switch - 4, 0) : switch])
        print(f"  -- v2 (attention and experts) pushed in {seconds * 1000:.0f} ms; running requests finish on v1 --")
        _show(answers[switch:][:6])

    answers += base
    right = sum(map(_is_right, answers))
    print(f"\n{right} of {len(answers)} answers are correct, in the style of the version that they are labelled with.")
    if right < 0.95 * len(answers):
        raise Error("too many wrong answers: this build of the engine is faulty", grpc.StatusCode.INTERNAL)


def _push_during_generation(engine: Client) -> tuple[list[_Answer], float]:
    """Pushes version 2 while callers keep asking. Returns the answers as they finished, and the push's seconds."""
    answers: list[_Answer] = []
    under_way, push_ended = threading.Event(), threading.Event()

    def keep_asking(seed: int) -> None:
        rng, asked, asked_after_push = random.Random(seed), 0, 0
        try:
            while asked_after_push < _ANSWERS_PER_VERSION:
                asked_after_push += push_ended.is_set()
                answers.append(_ask(engine, rng, "policy"))
                asked += 1
                if asked == _ANSWERS_PER_VERSION:
                    under_way.set()
        finally:
            under_way.set()

    with ThreadPoolExecutor(_CALLERS) as pool:
        callers = [pool.submit(keep_asking, seed) for seed in range(_CALLERS)]
        try:
            under_way.wait()
            start = time.perf_counter()
            engine.push_adapter("policy", bundled.FRENCH_ADAPTER)
            seconds = time.perf_counter() - start
        finally:
            push_ended.set()
        for caller in callers:
            caller.result()
    return answers, seconds


def _ask(engine: Client, rng: random.Random, adapter: str | None) -> _Answer:
    problem = task.draw(rng, held_out=True)
    [sample] = engine.generate([problem.question], adapter=adapter, temperature=0, max_tokens=32)
    return problem, sample


def _version(sample: Sample) -> int | None:
    return sample.versions[0].adapter


def _is_right(answer: _Answer) -> bool:
    problem, sample = answer
    return sample.text == problem.answer(_STYLE_OF_VERSION[_version(sample)])


def _show(answers: list[_Answer]) -> None:
    for problem, sample in answers:
        label = "base" if _version(sample) is None else f"policy v{_version(sample)}"
        verdict = "" if _is_right((problem, sample)) else "  (wrong)"
        print(f"  {label:<10} {problem.question:<40} {sample.text}{verdict}", flush=True)
