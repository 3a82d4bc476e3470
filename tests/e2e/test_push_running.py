"""What pushes do to running requests, and how their tokens are labelled."""

import functools
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import moiety
from push_tools import eventually, rank_processes, read_tensors, staging_files
from rig.adapters import random_adapter, random_peft_model
from rig.engine import serve
from rig.models import load_model, tiny_model
from rig.oracle import CPU_TOLERANCE, reference

PUSHES = int(os.environ.get("MOIETY_TEST_PUSHES", "60"))
PROMPT = list(range(40, 75))
TOKENS = 300


@functools.cache
def base(version):
    """Even and odd versions have different weights."""
    return tiny_model("qwen3_moe", seed=version % 2)


@functools.cache
def adapter(version):
    return random_adapter(base(0), ("attention", "experts"), seed=version % 2)


@pytest.fixture(scope="module")
def client(device):
    flags = ["--max-loras", "3", "--enable-eplb", "--num-redundant-experts", "2"]
    flags += ["--eplb-step-interval", "10", "--eplb-window-size", "10"]  # Experts move all the while.
    # With a small KV cache and one arena for malloc, memory is soon warm, and what grows after that is a leak.
    flags += ["--num-gpu-blocks-override", "64"]
    with mock.patch.dict(os.environ, MALLOC_ARENA_MAX="1"):
        client = serve(base(0), "ep2-alltoall", *flags, adapters={"policy": adapter(0)}, device=device)
    with client:
        yield client


@torch.no_grad()
def expected(prompt, tokens, spans, keep, dtype):
    """transformers' log-probabilities with each span on its own weights, over the old cache or a new one."""
    sequence, cache, done, values = torch.tensor([[*prompt, *tokens]]), None, 0, []
    for start, end, base_version, adapter_version in spans:
        folder = None if adapter_version is None else adapter(adapter_version)
        model = reference(base(base_version), folder, dtype, "cpu")
        cache, done = (cache, done) if keep else (None, 0)
        output = model(input_ids=sequence[:, done : len(prompt) + end - 1], past_key_values=cache, use_cache=True)
        cache, done = output.past_key_values, len(prompt) + end - 1
        values.append(output.logits[0, start - end :].float().log_softmax(-1)[range(end - start), tokens[start:end]])
    return torch.cat(values)


def assert_labels_are_true(samples, device, keep):
    oracle, ours, theirs = functools.cache(expected), [], []
    for sample in samples:
        spans = tuple((s.start, s.end, s.base % 2, s.adapter and s.adapter % 2) for s in sample.versions)
        assert [0, *(span[1] for span in spans)] == [*(span[0] for span in spans), len(sample.token_ids)]
        case = (tuple(sample.prompt_token_ids), tuple(sample.token_ids), spans, keep)
        exact = oracle(*case, torch.float32)
        ours.append((torch.tensor(sample.logprobs) - exact).abs())
        if device == "cpu":
            assert ours[-1].max() < CPU_TOLERANCE, sample.versions
        else:
            theirs.append((oracle(*case, torch.bfloat16) - exact).abs())
    assert device == "cpu" or torch.cat(ours).mean() <= 2 * torch.cat(theirs).mean()


def pause_mid_request(client, pool, name):
    """Leaves the engine paused with a request that has some of its tokens, and returns its future."""
    for _ in range(20):
        before = client.status().generated_tokens
        future = pool.submit(client.generate, [PROMPT], adapter=name, max_tokens=TOKENS, ignore_eos=True, seed=1)
        while client.status().generated_tokens < before + 2:
            assert not future.done() or future.result()
        client.pause()
        if client.status().generated_tokens < before + TOKENS // 2:
            return future
        client.resume()
        future.result()
    raise AssertionError("the request always ran too far")


def versions(client):
    return client.status().base_version, client.list_adapters()[0].version


def push_next(client, name, **options):
    old_base, old_adapter = versions(client)
    if name is None:
        return client.push_weights(base(old_base + 1), **options)
    return client.push_adapter(name, adapter(old_adapter + 1), **options)


@pytest.mark.parametrize(
    ("name", "running"),
    [*itertools.product([None, "policy"], [None, "recompute", "abort"]), ("policy", "keep"), (None, "in place")],
)
def test_running_requests(client, device, name, running):
    with ThreadPoolExecutor(1) as pool:
        future = pause_mid_request(client, pool, name)
        try:
            version = push_next(
                client, name, **(dict(in_place=True) if running == "in place" else dict(running=running))
            )
        finally:
            client.resume()
        [sample] = future.result()

    policy = {None: "finish" if name else "keep", "in place": "keep"}.get(running, running)
    labels = [span.adapter if name else span.base for span in sample.versions]
    assert labels == ([version - 1] if policy in ("finish", "abort") else [version - 1, version])
    assert sample.finish_reason == ("abort" if policy == "abort" else "length")
    # The same tokens again: no page of the old version, or of a mixed cache, may serve them.
    [again] = client.generate([PROMPT + sample.token_ids[:200]], adapter=name, max_tokens=40, ignore_eos=True, seed=2)
    assert [span.adapter if name else span.base for span in again.versions] == [version]
    assert_labels_are_true([sample, again], device, keep=policy == "keep")


def test_base_weights_wait_for_requests_to_finish(client, device):
    old = client.status().base_version
    with ThreadPoolExecutor(1) as pool:
        future = pause_mid_request(client, pool, None)
        try:
            with pytest.raises(moiety.Error, match="cannot finish while the engine stands still"):
                push_next(client, None, running="finish")
        finally:
            client.resume()
        push_next(client, None, running="finish")
        assert client.status().running == 0
        [sample] = future.result()
    assert [(span.end, span.base) for span in sample.versions] == [(TOKENS, old)]
    assert_labels_are_true([sample], device, keep=False)


def test_requests_outwait_the_deepest_sleep_but_not_a_failed_push_in_place(client):
    weights = read_tensors(base(client.status().base_version))
    with ThreadPoolExecutor(1) as pool:
        future = pause_mid_request(client, pool, None)
        try:
            client.sleep(2)
            client.wake_up()
            with pytest.raises(moiety.Error, match="cannot finish, since their weights are gone"):
                push_next(client, None, running="finish")
            with pytest.raises(moiety.Error, match="will not generate"):
                client.push_weights({name: tensor * float("nan") for name, tensor in weights.items()}, in_place=True)
            with pytest.raises(moiety.Error, match="half written.*NaN"):
                future.result(timeout=30)
            push_next(client, None, running="finish", in_place=True)
        finally:
            client.resume()
            if client.status().refusal:
                push_next(client, None)


def test_a_copy_stays_as_it_was(client, device):
    version = client.copy_adapter("policy", "snapshot")
    client.pin_adapter("snapshot")
    push_next(client, "policy")
    listed = [(each.name, each.version, each.pinned) for each in client.list_adapters()]
    assert listed == [("policy", version + 1, False), ("snapshot", version, True)]
    [sample] = client.generate([PROMPT], adapter="snapshot", max_tokens=100, ignore_eos=True, seed=3)
    assert sample.versions[0].adapter == version
    assert_labels_are_true([sample], device, keep=False)
    client.unload_adapter("snapshot")
    with pytest.raises(moiety.Error, match="snapshot"):
        client.generate([PROMPT], adapter="snapshot")


def test_takes_a_peft_model_in_its_wrappers(client, device):
    if client.status().base_version % 2:  # An earlier test has left the other base.
        client.push_weights(base(0))
    model = random_peft_model(load_model(base(0)), ("attention", "experts"), seed=1)
    model.add_adapter("unused", peft.LoraConfig(target_modules=["q_proj"]))
    layers = model.base_model.model.model.layers
    layers[0], layers[2].self_attn = checkpoint_wrapper(layers[0]), checkpoint_wrapper(layers[2].self_attn)
    with pytest.raises(moiety.Error, match=r"adapter 'unused': its active adapters are \['default'\]"):
        client.push_adapter("policy", model, peft_adapter="unused")
    assert client.push_adapter("policy", torch.nn.DataParallel(model), version=1001) == 1001
    samples = client.generate([PROMPT], adapter="policy", max_tokens=100, ignore_eos=True, seed=5)
    assert_labels_are_true(samples, device, keep=False)

    with pytest.raises(moiety.Error, match="one of .'default', 'unused'"):
        client.push_adapter("policy", model, peft_adapter="other")
    layers[1].self_attn.q_proj.set_scale("default", 0.5)
    with pytest.raises(moiety.Error, match="q_proj scales 'default' by 1, but its config gives 2"):
        client.push_adapter("policy", model)


def private_megabytes(client):
    lines = [
        line for rank in rank_processes(client) for line in Path(f"/proc/{rank.pid}/status").read_text().split("\n")
    ]
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def test_many_pushes_under_continuous_generation(client, device, show):
    """MOIETY_TEST_PUSHES=1000 runs it at full length."""
    stop, maps, bases = threading.Event(), [], [read_tensors(base(version)) for version in (0, 1)]

    def generate(name):
        samples = []
        while not stop.is_set():
            prompt = [50 + len(maps) // 5 % 3] * 35  # The load shifts every few pushes.
            samples += client.generate([prompt], adapter=name, max_tokens=8, ignore_eos=True, seed=4)
        return samples

    def push(count):
        for i in range(count):
            maps.append(str(client.expert_map()))
            if i % 4 == 3:
                running = ("finish", "recompute")[i // 4 % 2]
                client.push_weights(bases[(client.status().base_version + 1) % 2], running=running)
            else:
                push_next(
                    client,
                    "policy",
                    running=("finish", "recompute")[i % 2],
                    transport=("shared_memory", "grpc")[i % 3 % 2],
                )

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(generate, name) for name in (None, "policy", "policy")]
        try:
            push(PUSHES // 2)
            halfway = private_megabytes(client)
            push(PUSHES - PUSHES // 2)
            growth = private_megabytes(client) - halfway
        finally:
            stop.set()
        samples = [sample for future in futures for sample in future.result()]

    crossing = sum(len(sample.versions) > 1 for sample in samples)
    show(f"{PUSHES} pushes, {len(samples)} requests, {crossing} across a commit; {growth:+.1f} MiB in the second half")
    show(f"the placement changed between pushes {sum(a != b for a, b in itertools.pairwise(maps))} times")
    assert crossing > 0 and len(set(maps)) > 1
    assert all(len(sample.token_ids) == 8 for sample in samples)
    assert_labels_are_true(samples, device, keep=False)
    eventually(lambda: len(staging_files(client)) == 1)  # The adapter's last version.
    assert growth < 8
