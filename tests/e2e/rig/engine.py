"""Runs the engine in $MOIETY_BIN on real MPI ranks."""

import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import moiety
from moiety.launcher import engine_command, engine_environment
from rig.families import VOCABULARY

TIMEOUT = 300

_EP = ["--enable-expert-parallel"]
_ALLGATHER, _ALLTOALL = ([*_EP, "--expert-exchange", name] for name in ("allgather", "alltoall"))
_DP2_TP2 = ["--data-parallel-size", "2", "--tensor-parallel-size", "2"]
# Name: (ranks, flags).
LAYOUTS = {
    "single": (1, []),
    "tp2": (2, []),
    "tp4": (4, []),
    "ep2-allgather": (2, _ALLGATHER),
    "ep2-alltoall": (2, _ALLTOALL),
    "ep4-allgather": (4, _ALLGATHER),
    "ep4-alltoall": (4, _ALLTOALL),
    "dp2-tp2": (4, _DP2_TP2),
    "dp2-tp2-ep-allgather": (4, _DP2_TP2 + _ALLGATHER),
    "dp2-tp2-ep-alltoall": (4, _DP2_TP2 + _ALLTOALL),
    "dp4-ep": (4, ["--data-parallel-size", "4", "--tensor-parallel-size", "1", *_EP]),
}
# Ranks on each of two hosts: (a family, flags). The steps are small, so that most take several chunks.
_SMALL_STEPS = ["--max-num-batched-tokens", "48", "--max-num-seqs", "6"]
TWO_HOSTS = {
    2: ("qwen3_moe", [*_EP, "--data-parallel-size", "4", *_SMALL_STEPS]),
    4: ("deepseek_v3", [*_EP, "--data-parallel-size", "4", "--tensor-parallel-size", "2", *_SMALL_STEPS]),
}


@dataclass
class Run:
    returncode: int
    output: str  # Of every rank, both streams.
    results: list
    report: dict | None

    def by_id(self):
        """The first sample, or the error, of each request."""
        return {result["id"]: result for result in self.results if not result.get("index")}


def random_requests(count, *, adapters=(None,), seed=0, lengths=(3, 70), vocabulary=VOCABULARY, **fields):
    """Seeded requests that take the adapters in turn. Every other one asks for prompt log-probabilities."""
    rng = random.Random(seed)
    requests = []
    for i in range(count):
        request = dict(id=str(i), max_tokens=8, ignore_eos=True, seed=rng.randrange(2**31))
        request["prompt_token_ids"] = [rng.randrange(vocabulary) for _ in range(rng.randint(*lengths))]
        if name := adapters[i % len(adapters)]:
            request["adapter"] = name
        if i // len(adapters) % 2 == 0:
            request["prompt_logprobs"] = 0
        requests.append(request | fields)
    return requests


def run_engine(*arguments, ranks=1, timeout=TIMEOUT):
    """Runs `moiety ARGUMENTS...` and returns its status and output."""
    command = engine_command([str(argument) for argument in arguments], ranks=ranks)
    print(shlex.join(command), file=sys.stderr)  # pytest shows it when a test fails.
    pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    with subprocess.Popen(command, env=engine_environment(), text=True, errors="replace", **pipes) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # mpirun passes this on to its ranks, which it cannot do if it is killed.
            raise AssertionError(f"still running after {timeout} s:\n{process.communicate()[0]}") from None
    return process.returncode, output


def generate(model, requests, layout="single", *flags, adapters=None, device="cpu", check=True):
    """Runs `moiety generate`. A request is a dict, or a str for a line as it stands; `adapters` is {name: folder}."""
    ranks, arguments = _arguments(layout, flags, adapters, device)
    with tempfile.TemporaryDirectory() as scratch:
        source, results, report = (Path(scratch) / name for name in ("requests.jsonl", "results.jsonl", "report.json"))
        source.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in requests))
        files = ["--model", model, "--input", source, "--output", results, "--report", report]
        returncode, output = run_engine("generate", *files, *arguments, ranks=ranks)
        assert returncode == 0 or not check, output
        lines = results.read_text().splitlines() if results.exists() else []
        summary = json.loads(report.read_text()) if report.exists() else None
        # Tests compare results across checkpoints, adapter formats and flags, which `computed_by` tells apart.
        rows = [{key: value for key, value in json.loads(line).items() if key != "computed_by"} for line in lines]
        return Run(returncode, output, rows, summary)


def serve(model, layout="single", *flags, adapters=None, device="cpu", **options):
    """Starts `moiety serve`; use it in a `with`. `options` go to `moiety.launch`, whose client it returns."""
    ranks, arguments = _arguments(layout, flags, adapters, device)
    return moiety.launch(model, ranks=ranks, args=arguments, timeout=TIMEOUT, **options)


def ask(client, requests):
    """Sends request dicts to a client all at once, and returns their samples in order."""

    def send(request):
        fields = {key: value for key, value in request.items() if key not in ("id", "prompt_token_ids")}
        return client.generate([request["prompt_token_ids"]], **fields)

    with ThreadPoolExecutor(min(len(requests), 32)) as pool:
        return [sample for samples in pool.map(send, requests) for sample in samples]


def _arguments(layout, flags, adapters, device):
    """`layout` is a name in LAYOUTS, or a number of ranks."""
    ranks, layout_flags = (layout, []) if isinstance(layout, int) else LAYOUTS[layout]
    arguments = [*layout_flags, *map(str, flags)]
    if adapters:
        arguments += ["--lora-modules", *(f"{name}={os.fspath(folder)}" for name, folder in adapters.items())]
    defaults = {"--device": device, "--dtype": "float32" if device == "cpu" else "bfloat16", "--max-num-seqs": "32"}
    if kernels := os.environ.get("MOIETY_TEST_KERNELS"):
        defaults["--kernels"] = kernels
    if "--gpu-memory-utilization" not in arguments:  # Many engines share the machine.
        defaults["--num-gpu-blocks-override"] = "512"
    if "--speculative-config" not in arguments:  # A GPU's default drafts follow the clock, and so would the rounding.
        defaults["--num-speculative-tokens"] = "0"
    return ranks, arguments + [word for pair in defaults.items() if pair[0] not in arguments for word in pair]
