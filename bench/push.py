"""Measures pushes into an engine on the Qwen3-30B-A3B shape with random weights. Needs $MOIETY_BIN.

Usage: python bench/push.py [FIGURE...] [--output FILE]. --help lists the figures, and sizes that a small machine can
lower. Each figure is printed as a line of JSON as soon as it is measured, and one that fails leaves the others alone.
"""

import argparse
import contextlib
import dataclasses
import functools
import heapq
import json
import math
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import ml_dtypes
import numpy as np

import moiety
from moiety.push import PushReport, checksum, transports
from moiety.push.pusher import DEFAULT_CONNECTIONS, TransportName

MODEL = Path(__file__).parent / "configs" / "qwen3-30b-a3b"
HIDDEN, INTERMEDIATE, QUERIES, KEYS, HEAD = 2048, 768, 4096, 512, 128
SIDES = {"gate": (INTERMEDIATE, HIDDEN), "up": (INTERMEDIATE, HIDDEN), "down": (HIDDEN, INTERMEDIATE)}
RANK = 16
PROCESSES = multiprocessing.get_context("spawn")  # They import this file, so PyTorch is imported late.
QUICK = ("auto_from_gpu", "auto_from_host", "grpc")
COLD_PUSHES = 2  # From the third of one size on, an adapter is staged in the memory of an earlier version.

Figures = dict[str, Any]
Busy = Literal["base", "adapter", None]
Shapes = dict[str, tuple[int, ...]]


def decode(address: str, adapter: str | None, started: Any, stop: Any, results: Any) -> None:
    """Notes when each token comes. It has a process to itself, so that the pushing threads cannot delay it."""
    gaps: list[tuple[float, float]] = []
    with moiety.Client(address) as client:
        while not stop.is_set():
            last = None
            for _ in client.stream([[1, 2, 3]], adapter=adapter, max_tokens=2000, ignore_eos=True):
                now = time.monotonic()
                gaps += [(now, now - last)] if last else []
                last = now
                if len(gaps) == 20:
                    started.set()
                if stop.is_set():
                    break
    results.put(gaps)


@contextlib.contextmanager
def decoding(client: moiety.Client, adapter: str | None = None) -> Iterator[list[tuple[float, float]]]:
    """Keeps a request running. Afterwards the list holds (time, seconds since the token before) for each token."""
    started, stop, results = PROCESSES.Event(), PROCESSES.Event(), PROCESSES.Queue()
    decoder = PROCESSES.Process(target=decode, args=(client.address, adapter, started, stop, results), daemon=True)
    decoder.start()
    try:
        deadline = time.monotonic() + 30
        while not started.wait(0.05):
            if not decoder.is_alive() or time.monotonic() > deadline:
                raise RuntimeError("the engine does not generate")
        gaps: list[tuple[float, float]] = []
        yield gaps
        time.sleep(0.1)
        stop.set()
        gaps += results.get(timeout=30)
    finally:
        decoder.kill()


def adapter_shapes(layers: int, experts: int, fused: bool) -> tuple[Shapes, Figures]:
    """With a tensor for each expert and projection, or as PEFT holds them for transformers 5. Also the config."""
    shapes: Shapes = {}
    config = dict(peft_type="LORA", r=RANK, lora_alpha=RANK)
    if fused:
        rank, modules = experts * RANK, {".base_layer": (2 * INTERMEDIATE, HIDDEN), "": SIDES["down"]}
        config |= dict(target_modules=[], target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])
    else:
        rank, modules = RANK, {f".{e}.{side}_proj": sizes for e in range(experts) for side, sizes in SIDES.items()}
        config |= dict(target_modules=[f"{side}_proj" for side in SIDES])
    for layer in range(layers):
        for module, (outputs, inputs) in modules.items():
            path = f"base_model.model.model.layers.{layer}.mlp.experts{module}"
            shapes |= {f"{path}.lora_A.weight": (rank, inputs), f"{path}.lora_B.weight": (outputs, rank)}
    return shapes, config


def random_factors(shapes: Shapes, device: str) -> dict[str, Any]:
    """PyTorch tensors as a trainer has them, each with an allocation of its own."""
    import torch

    most = max(map(math.prod, shapes.values()))
    pattern = (torch.randn(most) / 100).to(device, torch.bfloat16)
    kinds = {shape: pattern[: math.prod(shape)].view(shape) for shape in set(shapes.values())}
    return {name: kinds[shape].clone() for name, shape in shapes.items()}


def base_shapes(layers: int, experts: int, vocabulary: int, fused: bool = False) -> Shapes:
    shapes: Shapes = {"model.norm.weight": (HIDDEN,)}
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = (vocabulary, HIDDEN)
    attention: Shapes = dict(q_proj=(QUERIES, HIDDEN), k_proj=(KEYS, HIDDEN), v_proj=(KEYS, HIDDEN))
    attention |= dict(o_proj=(HIDDEN, QUERIES), q_norm=(HEAD,), k_norm=(HEAD,))
    modules: Shapes = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    modules |= {f"self_attn.{module}": shape for module, shape in attention.items()} | {"mlp.gate": (experts, HIDDEN)}
    layer = {f"{module}.weight": shape for module, shape in modules.items()}
    if fused:
        layer["mlp.experts.gate_up_proj"] = (experts, 2 * INTERMEDIATE, HIDDEN)
        layer["mlp.experts.down_proj"] = (experts, *SIDES["down"])
    else:
        layer |= {f"mlp.experts.{e}.{side}_proj.weight": size for e in range(experts) for side, size in SIDES.items()}
    return shapes | {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}


def random_weights(shapes: Shapes) -> tuple[dict[str, Any], Any]:
    """Small BF16 values. Each tensor is the start of one array, also returned, so that 16 GB take no time to make."""
    pattern = np.random.default_rng(0).integers(0, 1 << 16, 1 << 22, np.uint16) & 0x807F | 0x3B80
    bits = np.resize(pattern, max(map(math.prod, shapes.values())))
    values = bits.view(ml_dtypes.bfloat16)
    return {name: values[: math.prod(shape)].reshape(shape) for name, shape in shapes.items()}, bits


def pinned_copy_rate() -> float:
    import torch

    host = torch.empty(1 << 29, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    start = time.monotonic()
    for _ in range(8):
        device.copy_(host, non_blocking=True)
    torch.cuda.synchronize()
    return 8 * len(host) / (time.monotonic() - start)


def report(client: moiety.Client) -> PushReport:
    assert client.last_push is not None
    return client.last_push


def require_effect(client: moiety.Client, tensors: dict[str, Any], push: Callable[[], object]) -> None:
    """The timed pushes all held the same values, so memory that was reused but not written would have gone unseen."""
    import torch

    def scores() -> Any:
        return client.generate([list(range(32))], adapter="policy", max_tokens=1, prompt_logprobs=0)[0].prompt_logprobs

    client.abort()  # The results depend on the batch.
    seen = [scores()]
    torch._foreach_neg_([tensor for name, tensor in tensors.items() if "lora_B" in name])
    for _ in range(COLD_PUSHES):
        push()
        seen.append(scores())
    if not seen[0] != seen[1] == seen[2]:
        raise RuntimeError("the engine's results do not follow what was pushed")


def timings(pushes: list[PushReport]) -> Figures:
    fields = [field.name for field in dataclasses.fields(PushReport) if field.name.endswith("seconds")]
    figures = {field: statistics.median(getattr(push, field) for push in pushes) for field in fields}
    size = pushes[0].sent_bytes
    ways = dict(shared_bytes=pushes[0].shared_bytes, handed_bytes=pushes[0].handed_bytes)
    ways["device_bytes"] = pushes[0].device_bytes
    return dict(bytes=size, **ways, **figures, upload_gb_per_second=size / figures["upload_seconds"] / 1e9)


def phases(figures: Figures) -> str:
    """Where an adapter's push spends its time, as one line."""
    ends = {phase: figures[f"{phase}_seconds"] for phase in ("plan", "begin", "upload")} | {
        "commit": figures["seconds"]
    }
    spans = {phase: end - start for (phase, end), start in zip(ends.items(), (0, *ends.values()), strict=False)}
    engine = f"(in the engine: staging {figures['staging_seconds']:.3f}, switch {figures['switch_seconds']:.3f})"
    return f"{figures['seconds']:.3f} s = {' + '.join(f'{phase} {span:.3f}' for phase, span in spans.items())} {engine}"


class Bench:
    """Keeps one engine at a time, for as long as the figures that follow can use it."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._client: moiety.Client | None = None
        self._flags: list[str] = []
        self._warm: set[bool] = set()  # For which values of `fused` this engine has staging memory to reuse.

    def close(self) -> None:
        if self._client is not None:
            client, self._client = self._client, None
            client.close()

    def adapter(
        self, transport: TransportName, fused: bool = False, busy: Busy = "base", on_gpu: bool = False
    ) -> Figures:
        """The medians of `--repeats` warm pushes, while a request decodes on the base or on each version in turn."""
        options = self._options
        on_gpu |= transport == "cuda_ipc"
        if on_gpu and options.device != "cuda":
            raise RuntimeError("tensors on a GPU need --device cuda")
        client = self._engine(options.layers, "--max-loras", "2", "--max-lora-rank", str(RANK))
        shapes, config = adapter_shapes(options.layers, options.experts, fused)
        tensors = random_factors(shapes, "cuda" if on_gpu else "cpu")

        def push() -> tuple[PushReport, float]:
            client.push_adapter(
                "policy",
                tensors,
                config,
                transport=transport,
                running="keep",
                connections=options.connections,
                progress=False,
            )
            return report(client), time.monotonic()

        cold = 0 if fused in self._warm else COLD_PUSHES
        figures: Figures = dict(tensors=len(tensors), cold_seconds=[push()[0].seconds for _ in range(cold)])
        self._warm.add(fused)
        with contextlib.ExitStack() as stack:
            gaps = stack.enter_context(decoding(client, "policy" if busy == "adapter" else None)) if busy else []
            start = time.monotonic()
            pushes, ends = zip(*(push() for _ in range(options.repeats)), strict=True)
        figures |= timings(list(pushes)) | dict(each_seconds=[each.seconds for each in pushes])
        if busy:
            step = statistics.median(gap for at, gap in gaps if at < start)
            # A push returns a few steps after its switch.
            near = [gap for end in ends for at, gap in gaps if at > end - 6 * step and at - gap < end + step]
            figures |= dict(decode_step_seconds=step, commit_delay_in_steps=max(near) / step - 1)
            figures |= dict(longest_step_while_pushing_seconds=max(gap for at, gap in gaps if at > start))
        require_effect(client, tensors, push)
        return figures

    def base(self) -> Figures:
        options = self._options
        rate = pinned_copy_rate() if options.device == "cuda" else None
        client = self._base_engine()
        tensors, _ = self._base_weights()
        with decoding(client) as gaps:
            start = time.monotonic()
            client.push_weights(tensors, connections=options.connections, progress=False)
        push, (pause, next_longest) = report(client), heapq.nlargest(2, (gap for _, gap in gaps))
        step = statistics.median(gap for at, gap in gaps if at < start)
        steps = sum(start < at < start + push.seconds for at, _ in gaps)
        figures = timings([push]) | dict(pause_seconds=pause, next_longest_step_seconds=next_longest)
        figures |= dict(decode_speed_while_pushing=steps * step / push.seconds)
        if rate:
            if push.switch_seconds < 0.5 * push.sent_bytes / rate:
                raise RuntimeError(f"the switch was too quick to have come from host staging: {figures}")
            figures |= dict(pinned_copy_gb_per_second=rate / 1e9, pause_over_copy_time=pause * rate / push.sent_bytes)
        return figures

    def colocated(self, fused: bool = True) -> Figures:
        """A trainer on the engine's GPU pushes all weights from an iterator, with default arguments, after sleep(2)."""
        import torch

        options = self._options
        client = self._engine(options.base_layers, "--max-loras", "0")
        shapes = base_shapes(options.base_layers, options.experts, options.vocabulary, fused)
        make = functools.partial(torch.empty, dtype=torch.bfloat16, device=options.device)
        tensors = {name: make(shape).normal_(std=0.02) for name, shape in shapes.items()}
        pushes = []
        for _ in range(options.repeats):
            client.sleep(2)
            client.wake_up(["weights"])
            client.push_weights(iter(tensors.items()))
            client.wake_up(["kv_cache"])
            pushes.append(report(client))
        experts, last = f"model.layers.{options.base_layers - 1}.mlp.experts", options.experts - 1
        name = f"{experts}.{last}.down_proj.weight"
        if client.checksums([name])[name] != checksum(
            tensors[f"{experts}.down_proj"][last] if fused else tensors[name]
        ):
            raise RuntimeError("the engine's weights are not those that were pushed")
        figures: Figures = timings(pushes) | dict(tensors=len(tensors), each_seconds=[each.seconds for each in pushes])
        return figures | dict(gb_per_second=figures["bytes"] / figures["seconds"] / 1e9)

    def delta(self) -> Figures:
        client, (tensors, bits) = self._base_engine(), self._base_weights()
        client.push_weights(tensors, delta=True, progress=False)
        dense, fifties = report(client), np.arange(0, len(bits) - 49, 50)
        bits[fifties + np.random.default_rng(1).integers(0, 50, len(fifties))] ^= 1
        client.push_weights(tensors, delta=True, progress=False)
        name = "model.layers.0.self_attn.q_proj.weight"
        if client.checksums([name])[name] != checksum(tensors[name]):
            raise RuntimeError("the engine's weights do not follow the delta")
        share = report(client).sent_bytes / dense.sent_bytes
        return dict(dense_bytes=dense.sent_bytes, share_of_bytes=share, seconds=report(client).seconds)

    def sleep(self) -> Figures:
        """At level 1, which keeps the weights on the host."""
        client = self._base_engine()
        before, start = client.checksums(["lm_head.weight"]), time.monotonic()
        client.sleep(1)
        asleep = time.monotonic()
        client.wake_up()
        figures = dict(sleep_seconds=asleep - start, wake_seconds=time.monotonic() - asleep)
        if client.checksums(before) != before:
            raise RuntimeError("the weights have changed in their sleep")
        return figures

    def _base_weights(self) -> tuple[dict[str, Any], Any]:
        options = self._options
        return random_weights(base_shapes(options.base_layers, options.experts, options.vocabulary))

    def _base_engine(self) -> moiety.Client:
        """It may take no more of a GPU than its weights do, so that a push is staged on the host."""
        tight = ["--gpu-memory-utilization", "0.01"] if self._options.device == "cuda" else []
        return self._engine(self._options.base_layers, "--max-loras", "0", *tight)

    def _engine(self, layers: int, *more: str) -> moiety.Client:
        options = self._options
        sizes = dict(num_hidden_layers=layers, num_experts=options.experts, vocab_size=options.vocabulary)
        flags = ["--load-format", "dummy", "--hf-overrides", json.dumps(sizes), "--device", options.device]
        flags += ["--dtype", "bfloat16", "--max-num-seqs", "4", "--max-model-len", "2048"]
        flags += ["--num-gpu-blocks-override", "512", *more]
        if self._client is None or flags != self._flags:
            self.close()
            self._client, self._flags, self._warm = moiety.launch(MODEL, args=flags, quiet=True), flags, set()
        return self._client


FIGURES: dict[str, Callable[[Bench], Figures]] = {
    "auto_from_gpu": functools.partial(Bench.adapter, transport="auto", on_gpu=True),
    "auto_from_host": functools.partial(Bench.adapter, transport="auto"),
    "cuda_ipc_idle": functools.partial(Bench.adapter, transport="cuda_ipc", busy=None),
    "cuda_ipc_on_adapter": functools.partial(Bench.adapter, transport="cuda_ipc", busy="adapter"),
    "grpc": functools.partial(Bench.adapter, transport="grpc"),
    "grpc_from_gpu": functools.partial(Bench.adapter, transport="grpc", on_gpu=True),
    "cuda_ipc_fused": functools.partial(Bench.adapter, transport="cuda_ipc", fused=True),
    "grpc_fused": functools.partial(Bench.adapter, transport="grpc", fused=True),
    "shared_memory_fused": functools.partial(Bench.adapter, transport="shared_memory", fused=True),
    "colocated": Bench.colocated,
    "colocated_by_expert": functools.partial(Bench.colocated, fused=False),
    "base": Bench.base,
    "delta": Bench.delta,
    "sleep": Bench.sleep,
}


def main() -> int:
    parser = argparse.ArgumentParser(description="Measures pushes on the Qwen3-30B-A3B shape with random weights.")
    parser.add_argument("figures", nargs="*", metavar="FIGURE", help=f"default: all of {', '.join(FIGURES)}")
    parser.add_argument("--quick", action="store_true", help=f"only {', '.join(QUICK)}, with the time of each phase")
    parser.add_argument("--chunk-mib", type=int, default=transports.CHUNK_BYTES >> 20, help="half as much over gRPC")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--layers", type=int, default=48, help="for the adapter")
    parser.add_argument("--base-layers", type=int, default=12)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--connections", type=int, default=DEFAULT_CONNECTIONS, help="for all but the delta")
    parser.add_argument("--repeats", type=int, default=5, help="pushes per figure; medians are reported")
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    if unknown := [name for name in options.figures if name not in FIGURES]:
        parser.error(f"there is no figure {unknown[0]!r}; choose from {', '.join(FIGURES)}")

    transports.CHUNK_BYTES = options.chunk_mib << 20
    results: dict[str, Figures] = {}
    with contextlib.closing(Bench(options)) as bench:
        for name in options.figures or (QUICK if options.quick else FIGURES):
            start = time.monotonic()
            try:
                results[name] = FIGURES[name](bench)
            except Exception as error:
                traceback.print_exc()
                results[name] = dict(failed=repr(error))
                bench.close()  # The next figure gets a sound engine.
            print(json.dumps({name: results[name], "took_seconds": round(time.monotonic() - start, 1)}), flush=True)
            if options.quick and "plan_seconds" in results[name]:
                print(f"{name}: {phases(results[name])}", file=sys.stderr)
            if options.output:
                options.output.write_text(json.dumps(results, indent=1) + "\n")
    return int(any("failed" in figures for figures in results.values()))


if __name__ == "__main__":
    sys.exit(main())
