"""Drafts from the prompt, the sample and its siblings: results are those of the model alone."""

import json
import random

import pytest

import moiety
from push_tools import answers
from rig.adapters import random_adapter
from rig.drafting import BALANCED, counted, mixed_requests, results_of
from rig.engine import generate, random_requests, run_engine, serve
from rig.models import tiny_model
from rig.oracle import assert_matches
from rig.quantised import load_tensors

FLAG = "--speculative-config"
OFF = [FLAG, '{"num_speculative_tokens": 0}']
REPETITIVE = {11: 32, 12: 31, 13: 30}  # A logit_bias under which samples repeat themselves.


def suffix(tokens, probability=0.03):
    config = dict(method="suffix", num_speculative_tokens=tokens, suffix_decoding_min_token_prob=probability)
    return [FLAG, json.dumps(config)]


@pytest.mark.parametrize(
    ("name", "layout", "drafts", "more"),
    [
        ("qwen3_moe", "single", 3, []),
        ("gpt_oss", "tp2", 7, []),
        ("deepseek_v32", "ep2-alltoall", 2, BALANCED),
        ("mixtral", "dp2-tp2-ep-allgather", 3, []),
        ("deepseek_v4", "single", 5, []),
        ("qwen3_5_moe", "single", 3, []),
        ("nemotron_h", "single", 15, []),
    ],
)
def test_suffix_drafts_change_no_bit_of_any_result(name, layout, drafts, more, device):
    model, requests = tiny_model(name), mixed_requests()
    for request in requests[1::2]:
        request["logit_bias"] = REPETITIVE
    adapters = {"all": random_adapter(model), "attention": random_adapter(model, ["attention"], rank=3, seed=1)}
    flags = ["--deterministic", "--max-model-len", 96, "--num-gpu-blocks-override", 11, "--max-num-seqs", 6]
    flags += ["--max-num-batched-tokens", 37, *more]
    plain, drafted = (
        generate(model, requests, layout, *flags, *config, adapters=adapters, device=device)
        for config in (OFF, suffix(drafts))
    )

    assert results_of(drafted) == results_of(plain)
    report = drafted.report
    assert min(report[key] for key in ("prefill_chunks", "preemptions")) > 0, report
    assert report["draft_tokens"] > report["accepted_draft_tokens"] > 50
    assert plain.report["draft_tokens"] == 0
    assert (report["ranks"][0]["graph_steps"] > 0) == (device == "cuda")


@pytest.fixture(scope="module")
def client(device):
    with serve(tiny_model("qwen3_moe"), "single", *suffix(3), device=device) as client:
        yield client


def test_drafted_samples_match_transformers(client, device):
    bias = {token: value / 4 for token, value in REPETITIVE.items()}
    requests = random_requests(6, max_tokens=40, n=3, logit_bias=bias, logprobs_mode="raw_logprobs")
    samples, (verified, accepted) = counted(client, requests)
    assert verified > accepted > 50
    thrice = [request | {"n": 1} for request in requests for _ in range(3)]
    assert_matches(tiny_model("qwen3_moe"), thrice, samples, device=device)


def test_a_push_between_drafted_requests_takes_effect(device):
    requests = random_requests(4, max_tokens=30, logit_bias=REPETITIVE, logprobs_mode="raw_logprobs")
    old, new = (tiny_model("qwen3_moe", seed=seed) for seed in (0, 1))
    with serve(new, "single", "--deterministic", *OFF, device=device) as cold:
        expected = answers(cold, requests)
    with serve(old, "single", "--deterministic", *suffix(3), device=device) as engine:
        assert answers(engine, requests) != expected
        engine.sleep(2)
        engine.wake_up()
        engine.push_weights(load_tensors(new).items())
        assert answers(engine, requests) == expected
        assert engine.status().accepted_draft_tokens > 50


def test_drafts_are_on_by_default_only_on_a_gpu(device):
    flags = ["--device", device, "--max-num-seqs", "8", "--num-gpu-blocks-override", "512"]
    with moiety.launch(tiny_model("qwen3_moe"), args=flags) as engine:
        [sample] = engine.generate([[1, 2, 3]], logit_bias={7: 100}, max_tokens=200, ignore_eos=True)
        assert sample.token_ids == [7] * 200
        assert (engine.status().accepted_draft_tokens > 0) == (device == "cuda")


def test_random_tokens_get_no_rows_unless_drafts_are_forced():
    rng = random.Random(0)
    requests = [dict(prompt_token_ids=rng.sample(range(259), 50), n=8, max_tokens=60, temperature=50, ignore_eos=True)]
    chosen, forced = (
        generate(tiny_model("llama"), requests, "single", *config).report
        for config in ([FLAG, '{"method": "suffix"}'], suffix(2, probability=0))
    )
    assert chosen["draft_tokens"] == 0
    assert forced["draft_tokens"] > 1.8 * forced["generated_tokens"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["suffix"], "JSON"),
        (["[]"], "takes a JSON object"),
        (['{"num_speculative_tokens": 2}'], '"method" must be "suffix"'),
        (['{"method": "eagle", "model": "x"}'], 'not "eagle"'),
        (['{"method": "suffix", "num_speculative_token": 2}'], 'did you mean "num_speculative_tokens"'),
        (['{"method": "suffix", "num_speculative_tokens": 16}'], "whole number from 0 to 15"),
        (['{"method": "suffix", "num_speculative_tokens": "2"}'], "whole number from 0 to 15"),
        (['{"method": "suffix", "suffix_decoding_min_token_prob": 2}'], "number from 0 to 1"),
        (['{"method": "mtp", "suffix_decoding_min_token_prob": 0.1}'], 'but not "suffix_decoding_min_token_prob"'),
        (['{"method": "deepseek_mtp"}'], "this llama has none"),
        (['{"method": "suffix"}', "--num-speculative-tokens", 2], "excludes"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(words, message):
    status, output = run_engine("inspect", "--model", tiny_model("llama"), FLAG, *words)
    assert status != 0
    assert message in output


def test_the_benchmark_times_each_way_of_drafting(tmp_path):
    flags = "--device cpu --max-model-len 128 --input-len 40 --output-len 8 --batch-size 3 12 --max-num-seqs 12".split()
    status, output = run_engine("bench", "drafts", "--model", tiny_model("mixtral"), *flags, "--output", tmp_path / "f")
    assert status == 0, output
    runs = json.loads((tmp_path / "f").read_text())["runs"]
    rows = {(run["batch_size"], run["drafts"]): run["rows"] for run in runs if run["drafts"] != "on"}
    ways = {"off": 1, "forced_1": 2, "forced_3": 4}
    assert rows == {(batch, way): batch * each for batch in (3, 12) for way, each in ways.items()}
