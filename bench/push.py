"""Measures pushes into an engine on the Qwen3-30B-A3B shape with random weights. Needs $MOIETY_BIN.

Usage: python bench/push.py [--only adapter|base] [--output FILE]. --help lists sizes that a small machine can lower.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import numpy as np

import moiety
from moiety.push import PushReport
from moiety.push.tensors import Shard, whole
from moiety.push.upload import CHUNK_BYTES
from moiety.v1 import weights_pb2, weights_pb2_grpc

MODEL = Path(__file__).parent / "configs" / "qwen3-30b-a3b"
HIDDEN, INTERMEDIATE, RANK, CONNECTIONS = 2048, 768, 16, 4
PROCESSES = multiprocessing.get_context("spawn")

Figures = dict[str, Any]


def sink(ports: Any) -> None:
    """A gRPC server that drops what it is sent."""

    def drop(messages: Iterator[bytes], _: object) -> bytes:
        for _ in messages:
            pass
        return b""

    handler = grpc.method_handlers_generic_handler("Sink", {"Drop": grpc.stream_unary_rpc_method_handler(drop)})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    ports.put(port)
    server.wait_for_termination()


def bare_stream_rate(size: int) -> float:
    """Bytes a second of one ready-made message sent again and again, with a server process for each connection."""
    ports, message = PROCESSES.Queue(), bytes(CHUNK_BYTES)
    count = max(size // CHUNK_BYTES // CONNECTIONS, 1)
    with contextlib.ExitStack() as cleanup, ThreadPoolExecutor(CONNECTIONS) as pool:
        for server in [PROCESSES.Process(target=sink, args=(ports,)) for _ in range(CONNECTIONS)]:
            server.start()
            cleanup.callback(server.kill)
        addresses = [f"127.0.0.1:{ports.get(timeout=120)}" for _ in range(CONNECTIONS)]
        channels = [cleanup.enter_context(grpc.insecure_channel(a, [("grpc.enable_http_proxy", 0)])) for a in addresses]
        seconds = []
        for _ in range(2):
            start = time.monotonic()
            list(pool.map(lambda channel: channel.stream_unary("/Sink/Drop")(iter([message] * count)), channels))
            seconds.append(time.monotonic() - start)
    return count * CONNECTIONS * CHUNK_BYTES / min(seconds)


def decode(address: str, started: Any, stop: Any, results: Any) -> None:
    """Notes when each token comes. It has a process to itself, so that the pushing threads cannot delay it."""
    gaps: list[tuple[float, float]] = []
    with moiety.Client(address) as client:
        while not stop.is_set():
            last = None
            for _ in client.stream([[1, 2, 3]], max_tokens=2000, ignore_eos=True):
                now = time.monotonic()
                gaps += [(now, now - last)] if last else []
                last = now
                if len(gaps) == 20:
                    started.set()
                if stop.is_set():
                    break
    results.put(gaps)


@contextlib.contextmanager
def decoding(client: moiety.Client) -> Iterator[list[tuple[float, float]]]:
    """Keeps a request running. Afterwards the list holds (time, seconds since the token before) for each token."""
    started, stop, results = PROCESSES.Event(), PROCESSES.Event(), PROCESSES.Queue()
    PROCESSES.Process(target=decode, args=(client.address, started, stop, results), daemon=True).start()
    if not started.wait(120):
        raise TimeoutError("the engine does not generate")
    gaps: list[tuple[float, float]] = []
    yield gaps
    time.sleep(0.1)
    stop.set()
    gaps += results.get(timeout=120)


def engine(options: argparse.Namespace, layers: int, *flags: str) -> moiety.Client:
    sizes = dict(num_hidden_layers=layers, num_experts=options.experts, vocab_size=options.vocabulary)
    model = ["--load-format", "dummy", "--hf-overrides", json.dumps(sizes), "--device", options.device]
    limits = ["--dtype", "bfloat16", "--max-num-seqs", "4", "--max-model-len", "2048"]
    return moiety.launch(MODEL, args=[*model, *limits, *flags], quiet=True)


def random_tensors(shapes: dict[str, tuple[int, ...]]) -> dict[str, Shard]:
    """Small BF16 values. Each tensor has memory of its own, so that no cache flatters the push."""
    pattern = np.random.default_rng(0).integers(0, 1 << 16, 1 << 22, np.uint16) & 0x807F | 0x3B80

    def fill(name: str) -> Shard:
        count = math.prod(shapes[name])
        bits = pattern[:count].copy() if count <= len(pattern) else np.resize(pattern, count)
        return whole(name, "BF16", shapes[name], bits.view(np.uint8))

    with ThreadPoolExecutor(8) as pool:
        return dict(zip(shapes, pool.map(fill, shapes), strict=True))


def report(client: moiety.Client) -> PushReport:
    assert client.last_push is not None
    return client.last_push


def timings(pushes: list[PushReport]) -> Figures:
    fields = ("seconds", "upload_seconds", "staging_seconds", "switch_seconds")
    figures = {field: statistics.median(getattr(push, field) for push in pushes) for field in fields}
    return figures | {"upload_gb_per_second": pushes[0].sent_bytes / figures["upload_seconds"] / 1e9}


def measure_adapter(options: argparse.Namespace) -> Figures:
    sides = {"gate": (INTERMEDIATE, HIDDEN), "up": (INTERMEDIATE, HIDDEN), "down": (HIDDEN, INTERMEDIATE)}
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, expert in np.ndindex(options.layers, options.experts):
        for side, (outputs, inputs) in sides.items():
            module = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{side}_proj"
            shapes |= {f"{module}.lora_A.weight": (RANK, inputs), f"{module}.lora_B.weight": (outputs, RANK)}
    tensors = random_tensors(shapes)
    config = dict(peft_type="LORA", r=RANK, lora_alpha=RANK, target_modules=[f"{side}_proj" for side in sides])
    size = sum(len(tensor.data) for tensor in tensors.values())
    figures: Figures = dict(bytes=size, tensors=len(tensors), bare_grpc_gb_per_second=bare_stream_rate(size) / 1e9)

    with engine(options, options.layers, "--max-loras", "2", "--max-lora-rank", str(RANK)) as client:
        commits = []
        with decoding(client) as gaps:
            start = time.monotonic()
            for transport in ("grpc", "shared_memory"):
                pushes = []
                for _ in range(options.repeats):
                    client.push_adapter("policy", tensors, config, transport=transport, connections=CONNECTIONS)
                    pushes.append(report(client))
                    commits.append(time.monotonic())
                figures[transport] = timings(pushes)
    step = statistics.median(gap for at, gap in gaps if at < start)
    near_commits = [gap for end in commits for at, gap in gaps if at > end - 4 * step and at - gap < end + step]
    return figures | dict(
        share_of_bare_grpc=figures["grpc"]["upload_gb_per_second"] / figures["bare_grpc_gb_per_second"],
        decode_step_seconds=step,
        longest_step_at_a_commit_seconds=max(near_commits),
        longest_step_while_pushing_seconds=max(gap for at, gap in gaps if at > start),
    )


def pinned_copy_rate() -> float:
    import torch

    host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    start = time.monotonic()
    for _ in range(4):
        device.copy_(host, non_blocking=True)
    torch.cuda.synchronize()
    return 4 * len(host) / (time.monotonic() - start)


def measure_delta(client: moiety.Client, tensors: dict[str, Shard]) -> Figures:
    client.push_weights(tensors, partial=True, delta=True)
    dense, rng = report(client), np.random.default_rng(1)
    for tensor in tensors.values():
        bits = tensor.data.view(np.uint16)
        bits[rng.choice(len(bits), len(bits) // 50, replace=False, shuffle=False)] ^= 1
    client.push_weights(tensors, partial=True, delta=True)
    share = report(client).sent_bytes / dense.sent_bytes
    return dict(dense_bytes=dense.sent_bytes, share_of_bytes=share, seconds=report(client).seconds)


def measure_base(options: argparse.Namespace) -> Figures:
    # On a GPU the KV cache takes all spare device memory, so the push is staged on the host.
    with engine(options, options.base_layers, "--max-loras", "0") as client:
        stub = weights_pb2_grpc.WeightsStub(client.connection.channel)
        listing = client.connection.call(stub.Checksums, weights_pb2.ChecksumsRequest())
        tensors = random_tensors({tensor.name: tuple(tensor.shape) for tensor in listing.tensors})
        with decoding(client) as gaps:
            client.push_weights(tensors, transport="grpc", connections=CONNECTIONS)
        push, pause = report(client), max(gap for _, gap in gaps)
        figures = dict(bytes=push.sent_bytes, **timings([push]), longest_step_seconds=pause)
        figures["delta"] = measure_delta(client, {n: t for n, t in tensors.items() if ".layers.0." in n})
    if options.device == "cuda":
        rate = pinned_copy_rate()
        figures |= dict(pinned_copy_gb_per_second=rate / 1e9, pause_over_copy_time=pause / (push.sent_bytes / rate))
    return figures


def main() -> None:
    measurements = {"adapter": measure_adapter, "base": measure_base}
    parser = argparse.ArgumentParser(description="Measures pushes on the Qwen3-30B-A3B shape with random weights.")
    parser.add_argument("--only", choices=list(measurements))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--layers", type=int, default=48, help="for the adapter")
    parser.add_argument("--base-layers", type=int, default=12)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--repeats", type=int, default=3, help="adapter pushes per transport; medians are reported")
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    figures = {}
    for name in [options.only] if options.only else measurements:
        figures[name] = measurements[name](options)
        print(json.dumps({name: figures[name]}, indent=1), flush=True)
    if options.output:
        options.output.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
