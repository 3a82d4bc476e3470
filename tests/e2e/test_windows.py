"""Layers with a sliding window keep only the window's pages."""

import json

import pytest

from rig.engine import ask, generate, random_requests, serve
from rig.models import tiny_model
from rig.oracle import assert_matches


def bytes_without_freeing(model, tokens, device):
    config = json.loads((model / "config.json").read_text())
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    values = config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * head_dim
    return tokens * values * (4 if device == "cpu" else 2)


# Every layer of the first slides, and half of the second's.
@pytest.mark.parametrize(("name", "share"), [("mixtral", 0.35), ("qwen3", 0.7)])
def test_more_tokens_run_at_once_than_the_memory_would_hold_without_freeing(name, share, device):
    model = tiny_model(name)
    requests = random_requests(6, lengths=(400, 430), max_tokens=80)
    flags = ["--max-num-seqs", 6, "--max-num-batched-tokens", 96, "--num-gpu-blocks-override", 192]

    run = generate(model, requests, "single", *flags, device=device)

    assert_matches(model, requests, run.results, device=device)
    prompts = sum(len(request["prompt_token_ids"]) for request in requests)
    assert run.report["preemptions"] == 0
    assert run.report["steps"] < prompts / 90 + 85  # The last started long before the first ended.
    taken = run.report["ranks"][0]["kv_cache_bytes"]
    assert taken < bytes_without_freeing(model, prompts, device)
    assert taken < share * bytes_without_freeing(model, 192 * 16, device)


def test_samples_and_later_turns_find_the_window_before_their_cut(device):
    model = tiny_model("qwen3")
    [first] = random_requests(1, lengths=(200, 200), max_tokens=60, n=3, prompt_logprobs=None)
    others = random_requests(4, seed=1, lengths=(450, 450), max_tokens=1, prompt_logprobs=None)
    flags = ["--max-num-seqs", 3, "--max-num-batched-tokens", 64, "--num-gpu-blocks-override", 200]
    with serve(model, "single", *flags, device=device) as client:
        samples = ask(client, [first])
        for other in others:  # They pass through all the windows' pages more than once.
            ask(client, [other])
        turn = first | {"prompt_token_ids": first["prompt_token_ids"] + samples[1].token_ids + [5, 6, 7]}
        later = ask(client, [turn])

    assert [sample.cached_tokens for sample in samples + later] == [0, 192, 192, 256, 256, 256]
    assert_matches(model, [first, turn], samples + later, device=device)
