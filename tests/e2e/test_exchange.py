"""The token exchange on several hosts and by each of its transports. test_network.py has hosts with a real network."""

import json

import numpy as np
import pytest

from rig.adapters import random_adapter
from rig.cache import ROOT
from rig.engine import TWO_HOSTS, ask, generate, random_requests, run_engine, serve
from rig.models import tiny_model
from rig.oracle import assert_matches


@pytest.mark.gpu
@pytest.mark.parametrize("per_host", TWO_HOSTS)
def test_gpus_that_are_told_that_they_are_on_two_hosts_match(per_host, monkeypatch):
    monkeypatch.setenv("MOIETY_RANKS_PER_HOST", str(per_host))
    family, flags = TWO_HOSTS[per_host]
    model = tiny_model(family)
    adapters = {"all": random_adapter(model)}
    requests = random_requests(24, adapters=[None, "all"], max_tokens=12)
    run = generate(model, requests, 2 * per_host, *flags, adapters=adapters, device="cuda")
    assert_matches(model, requests, run.results, adapters=adapters, device="cuda")
    assert "each other's memory" not in run.output
    assert all(rank["sent_bytes_between_hosts"] > 0 and rank["graph_steps"] > 0 for rank in run.report["ranks"])


def test_a_long_prefill_sends_a_token_only_to_the_hosts_of_its_experts(device, monkeypatch):
    monkeypatch.setenv("MOIETY_RANKS_PER_HOST", "1")
    hidden, length = 1024, 1400
    model = tiny_model("mixtral", hidden_size=hidden, num_hidden_layers=1, max_position_embeddings=2048)
    adapters = {"all": random_adapter(model)}
    requests = random_requests(1, adapters=["all"], lengths=(length, length), max_tokens=2)
    requests += [request | dict(id=f"short {i}") for i, request in enumerate(random_requests(3, lengths=(9, 20)))]
    run = generate(model, requests, "dp4-ep", "--max-num-batched-tokens", 2048, adapters=adapters, device=device)
    assert_matches(model, requests, run.results, adapters=adapters, device=device)
    # A token has two experts, so it goes to at most two of the three other hosts.
    to_all = 3 * length * 2 * hidden * (2 if device == "cuda" else 4)
    assert 0.25 * to_all < sum(rank["sent_bytes_between_hosts"] for rank in run.report["ranks"]) < 0.75 * to_all


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["dp4-ep", "dp2-tp2-ep-alltoall"])
def test_groups_that_split_the_head_match_before_and_after_a_sleep(layout):
    model = tiny_model("qwen3_moe", hidden_size=512, vocab_size=1008)
    requests = random_requests(13, vocabulary=1008, max_tokens=12)
    with serve(model, layout, "--max-num-seqs", 8, device="cuda") as engine:
        assert_matches(model, requests, ask(engine, requests), device="cuda")
        engine.sleep()
        engine.wake_up()
        assert_matches(model, requests, ask(engine, requests), device="cuda")
    assert "split the LM head in decode steps of up to 8 rows" in engine.output


def test_deterministic_bits_depend_on_no_transport_and_outlast_a_sleep(device, monkeypatch):
    model = tiny_model("deepseek_v3")
    adapters = {"all": random_adapter(model)}
    requests = random_requests(12, adapters=[None, "all"])
    flags = ["--deterministic", "--max-num-batched-tokens", 40, "--max-num-seqs", 4]

    def bits(engine):
        return [(sample.token_ids, sample.logprobs) for sample in ask(engine, requests)]

    with serve(model, "dp4-ep", *flags, adapters=adapters, device=device) as engine:
        expected = bits(engine)
        engine.sleep()
        engine.wake_up()
        assert bits(engine) == expected
        assert "each other's memory" not in engine.output
    monkeypatch.setenv("MOIETY_RANKS_PER_HOST", "2")
    with serve(model, "dp4-ep", *flags, "--disable-custom-all-reduce", adapters=adapters, device=device) as engine:
        assert bits(engine) == expected


def test_memory_does_not_grow_when_every_token_goes_to_one_rank(device, show):
    hidden, rows = (2048, 1024) if device == "cuda" else (64, 64)
    sizes = dict(num_hidden_layers=1, hidden_size=hidden, num_experts=16, num_experts_per_tok=1, vocab_size=1024)
    model = ROOT / "bench" / "configs" / "qwen3-30b-a3b"
    flags = ["--load-format", "dummy", "--hf-overrides", json.dumps(sizes | dict(moe_intermediate_size=hidden // 2))]
    flags += ["--max-loras", 0, "--max-model-len", rows + 1, "--max-num-batched-tokens", rows, "--max-num-seqs", 4]
    flags += ["--no-enable-prefix-caching"]

    def run(prompts):
        fields = dict(max_tokens=1, return_routed_experts=True)
        requests = [dict(id=str(i), prompt_token_ids=prompt, **fields) for i, prompt in enumerate(prompts)]
        return generate(model, requests, "dp4-ep", *flags, device=device)

    idle = run([[7]])  # The warm-up has many different tokens.
    flooded = run([[7] * rows] * 8)  # Equal tokens attend to equal values, and so choose the same expert.

    routes = np.concatenate([np.ravel(result["routed_experts"]) for result in flooded.results])
    assert len(routes) == 8 * rows and len(set(routes)) == 1
    allocated = [[rank["allocated_bytes"] for rank in each.report["ranks"]] for each in (idle, flooded)]
    assert allocated[0] == allocated[1]
    layout = ["--data-parallel-size", 4, "--enable-expert-parallel", "--device", device]
    status, output = run_engine("inspect", "--model", model, "--json", *layout, *flags)
    assert status == 0, output
    for rank, inspected in zip(flooded.report["ranks"], json.loads(output)["ranks"], strict=True):
        taken = rank["allocated_bytes"] - rank["weight_bytes"] - rank["extension_bytes"] - rank["kv_cache_bytes"]
        assert 2 * rows * hidden * 2 < taken <= inspected["step_bytes"]
    show(f"{taken / 2**20:.0f} MiB for steps, of {inspected['step_bytes'] / 2**20:.0f} that `moiety inspect` allows")
