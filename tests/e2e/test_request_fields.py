"""Biases, penalties, min_tokens, alternatives, scoring and the fields of each prompt, against transformers."""

import contextlib
import json

import grpc
import pytest
import torch

import moiety
from moiety.request_schema import MAX_ALTERNATIVES
from moiety.v1 import engine_pb2, engine_pb2_grpc
from rig.adapters import random_adapter
from rig.engine import ask, generate, random_requests, serve
from rig.families import VOCABULARY
from rig.models import tiny_model
from rig.oracle import (
    CPU_TOLERANCE,
    END_TOKEN,
    OTHER_ROUNDINGS,
    assert_matches,
    assert_within_rounding,
    distribution,
    logits,
    pair_up,
    reference,
    rounded_otherwise,
)

CONTEXT = 96
PROMPT = [7, 200, 31, 258, 0, 99]
BIASES = {5: 6.0, VOCABULARY - 1: 4.5, 0: -3.0, 77: -100.0}
EVERY_PENALTY = dict(presence_penalty=0.7, frequency_penalty=0.4, repetition_penalty=1.3)
# None of these truncates, since rounding on a GPU moves tokens across a cut.
SETTINGS = [
    dict(logprobs=128),
    dict(logprobs=5, logit_bias=BIASES, temperature=0.7),
    dict(logprobs=5, presence_penalty=2),
    dict(logprobs=1, frequency_penalty=-0.3, resumed_tokens=3),
    dict(logprobs=9, min_tokens=17, stop_token_ids=[9], logit_bias={9: 9.0, END_TOKEN: 9.0}, ignore_eos=False),
    dict(logprobs=20, logit_bias=BIASES, temperature=1.5, n=2, **EVERY_PENALTY),
    dict(logprobs=3, logit_bias=BIASES, logprobs_mode="raw_logprobs", **EVERY_PENALTY),
    dict(logprobs=3, logit_bias=BIASES, logprobs_mode="temperature_logprobs", temperature=2),
    dict(logprobs=3, logit_bias=BIASES, temperature=0, frequency_penalty=2),
    dict(),
]


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3_moe")


@pytest.fixture(scope="module")
def adapters(model):
    return {"all": random_adapter(model)}


@pytest.fixture(scope="module")
def engine(model, adapters, device):
    flags = ["--deterministic", "--max-model-len", CONTEXT, "--max-num-batched-tokens", 40]
    with serve(model, "tp2", *flags, adapters=adapters, device=device) as client:
        yield client


def assert_alternatives_match(model, requests, results, device):
    """Each alternative has transformers' log-probability, and they are transformers' best."""
    pairs = [(request, result) for request, result in pair_up(requests, results) if request.get("logprobs")]
    sequences = [[*request["prompt_token_ids"], *result["token_ids"]] for request, result in pairs]

    def expected(dtype):
        """For each sample: [2, tokens, alternatives], of the engine's tokens and of transformers' own best."""
        samples = []
        for (request, result), tokens, rows in zip(
            pairs, sequences, logits(reference(model, None, dtype), sequences), strict=True
        ):
            positions = range(len(request["prompt_token_ids"]), len(tokens))
            rows = torch.stack([distribution(request, tokens[:i], rows[i - 1]) for i in positions])
            ids = torch.tensor(result["top_token_ids"])
            samples.append(torch.stack([rows.gather(1, ids), rows.topk(request["logprobs"]).values]))
        return samples

    exact = expected(torch.float32)
    errors = [
        (torch.tensor(result["top_logprobs"]) - want).abs() for (_, result), want in zip(pairs, exact, strict=True)
    ]
    if device == "cpu":
        assert all((error < CPU_TOLERANCE).all() for error in errors)
    else:
        # One error for each token, or a few tokens with many alternatives would decide the percentiles.
        def rounding(seed=None):
            low = reference(model, None, torch.bfloat16)
            with contextlib.nullcontext() if seed is None else rounded_otherwise(low, seed):
                rounded = expected(torch.bfloat16)
            return torch.cat([(a - b).abs().mean((0, 2)) for a, b in zip(rounded, exact, strict=True)])

        assert_within_rounding([e.mean((0, 2)) for e in errors], rounding(), map(rounding, range(OTHER_ROUNDINGS)))
    for _, result in pairs:
        rows = zip(
            result["token_ids"], result["logprobs"], result["top_token_ids"], result["top_logprobs"], strict=True
        )
        for token, logprob, ids, logprobs in rows:
            assert logprobs == sorted(logprobs, reverse=True) and len(set(ids)) == len(ids)
            assert logprobs[ids.index(token)] == logprob if token in ids else logprob <= logprobs[-1]


@pytest.mark.parametrize("layout", ["single", "dp2-tp2-ep-alltoall"])
def test_adjusted_samples_match_transformers_through_preemption(model, layout, device):
    requests = random_requests(3 * len(SETTINGS), lengths=(3, 30), max_tokens=40, prompt_logprobs=None)
    requests = [request | SETTINGS[i % len(SETTINGS)] | dict(priority=i % 4) for i, request in enumerate(requests)]
    flags = ["--max-model-len", CONTEXT, "--num-gpu-blocks-override", 12, "--max-num-seqs", 7]
    run = generate(model, requests, layout, *flags, device=device)
    assert run.report["preemptions"] > 0
    assert (run.report["ranks"][0]["graph_steps"] > 0) == (device == "cuda")
    assert_matches(model, requests, run.results, device=device)
    assert_alternatives_match(model, requests, run.results, device)
    for request, result in pair_up(requests, run.results):
        assert ("top_token_ids" in result) == ("logprobs" in request)
        assert 77 not in result["token_ids"] or request.get("logit_bias") != BIASES


def test_min_tokens_holds_back_end_and_stop_tokens_for_exactly_so_long(engine):
    for ending in (END_TOKEN, 9):
        for count in (0, 1, 6):
            fields = dict(min_tokens=count, stop_token_ids=[9], logit_bias={ending: 100}, max_tokens=10, n=2)
            for sample in engine.generate([PROMPT], **fields):
                assert (sample.token_ids[count:], sample.finish_reason) == ([ending], "stop")


def test_truncated_tokens_are_alternatives_with_no_probability(engine):
    fields = dict(top_k=3, logprobs=5, max_tokens=8, ignore_eos=True, seed=1)
    [sample] = engine.generate([PROMPT], **fields)
    top = torch.tensor(sample.top_logprobs)
    torch.testing.assert_close(top[:, :3].exp().sum(1), torch.ones(8))
    assert (top[:, 3:] == -torch.inf).all()
    json.dumps(sample.to_dict(), allow_nan=False)

    updates = list(engine.stream([PROMPT], **fields))
    assert [row for update in updates for row in update.new_top_logprobs] == sample.top_logprobs
    assert [row for update in updates for row in update.new_top_token_ids] == sample.top_token_ids
    assert all(update.top_token_ids == sample.top_token_ids[: len(update.token_ids)] for update in updates)


def test_asking_for_alternatives_changes_no_bit_of_a_sample(engine):
    requests = random_requests(6, max_tokens=12, top_p=0.9)
    plain, asked = ask(engine, requests), ask(engine, [request | dict(logprobs=7) for request in requests])
    assert [(s.token_ids, s.logprobs) for s in plain] == [(s.token_ids, s.logprobs) for s in asked]


def test_a_resumed_sample_goes_on_as_it_would_have(engine):
    fields = dict(seed=5, min_tokens=12, logit_bias={END_TOKEN: 30, 5: 8, 6: 8}, logprobs=2, **EVERY_PENALTY)
    [whole] = engine.generate([PROMPT], **fields)
    assert len(whole.token_ids) == 13
    for done in (1, 7, 12):
        [rest] = engine.generate([PROMPT + whole.token_ids[:done]], resumed_tokens=done, **fields)
        assert (rest.token_ids, rest.top_logprobs) == (whole.token_ids[done:], whole.top_logprobs[done:])


def test_truncation_keeps_the_same_bits_in_any_batch(engine):
    """Under tensor parallelism, a step takes more collectives, and another graph, if any of its rows is truncated."""
    settings = [{}, dict(top_k=4), dict(top_p=0.6), dict(min_p=0.1), dict(top_k=20, top_p=0.8, presence_penalty=1)]
    requests = [request | fields for request, fields in zip(random_requests(5), settings, strict=True)]
    alone = [sample for request in requests for sample in ask(engine, [request])]
    assert [(s.token_ids, s.logprobs) for s in ask(engine, requests)] == [(s.token_ids, s.logprobs) for s in alone]


def test_penalties_go_on_as_they_would_have_after_a_sleep(engine):
    fields = dict(seed=2, max_tokens=60, ignore_eos=True, logit_bias={5: 8, 6: 8}, **EVERY_PENALTY)
    [whole] = engine.generate([PROMPT], **fields)
    updates = engine.stream([PROMPT], **fields)
    next(updates)
    engine.sleep()
    engine.wake_up()
    assert [*updates][-1].token_ids == whole.token_ids == engine.generate([PROMPT], **fields)[0].token_ids


def test_many_samples_with_many_biases_start_in_one_step(engine):
    """Their adjustments do not fit the staging buffer at once, and each reuses the tables of an earlier sample."""
    for favoured in (11, 12):
        biases = dict.fromkeys(range(VOCABULARY), -50.0) | {favoured: 50.0}
        samples = engine.generate([[3]] * 32, logit_bias=biases, presence_penalty=1, resumed_tokens=1, max_tokens=3)
        assert [sample.token_ids for sample in samples] == [[favoured] * 3] * 32


def test_scoring_generates_nothing_and_may_fill_the_context(engine, model, adapters, device):
    fields = dict(adapters=[None, "all"], max_tokens=0, prompt_logprobs=128, return_routed_experts=True)
    requests = [r for n in (2, 17, 41, CONTEXT) for r in random_requests(4, seed=n, lengths=(n, n), **fields)]
    before = engine.status().generated_tokens
    samples = ask(engine, requests)
    assert engine.status().generated_tokens == before
    assert_matches(model, requests, samples, adapters=adapters, device=device)
    for request, sample in zip(requests, samples, strict=True):
        assert (sample.token_ids, sample.finish_reason) == ([], "length")
        assert sample.versions == [dict(start=0, end=0, base=0, adapter=0 if "adapter" in request else None)]
        assert len(sample.routed_experts) == len(sample.prompt_token_ids) - 1
    if device == "cpu":
        best = logits(reference(model), [samples[-2].prompt_token_ids])[0][:-1].log_softmax(-1).topk(128).values
        torch.testing.assert_close(torch.tensor(samples[-2].prompt_top_logprobs[1:]), best, atol=CPU_TOLERANCE, rtol=0)

    [generating] = ask(engine, [requests[8] | dict(max_tokens=1)])
    assert generating.prompt_top_logprobs == samples[8].prompt_top_logprobs
    [lone] = engine.generate([[5]], max_tokens=0, prompt_logprobs=0)
    assert (lone.prompt_logprobs, lone.finish_reason, len(lone.versions)) == ([None], "length", 1)


def test_each_prompt_has_its_own_adapter_and_max_tokens(engine):
    fields = dict(seed=3, ignore_eos=True, prompt_logprobs=0)
    names, lengths = [None, "all", "all"], [4, 9, 0]
    together = engine.generate([PROMPT] * 3, adapter=names, max_tokens=lengths, **fields)
    for name, length, sample in zip(names, lengths, together, strict=True):
        [alone] = engine.generate([PROMPT], adapter=name, max_tokens=length, **fields)
        assert len(sample.token_ids) == length
        assert (sample.logprobs, sample.prompt_logprobs) == (alone.logprobs, alone.prompt_logprobs)
    assert together[0].prompt_logprobs != together[1].prompt_logprobs


def test_a_salt_keeps_pages_apart(engine):
    salts = ["a", "b", None, "a"]
    cached = [engine.generate([[41] * 40], max_tokens=1, cache_salt=salt)[0].cached_tokens for salt in salts]
    assert cached == [0, 0, 0, 32]


def test_status_tells_the_adapter_limits_and_what_was_loaded(engine):
    with grpc.insecure_channel(engine.address) as channel:
        status = engine_pb2_grpc.EngineStub(channel).Status(engine_pb2.StatusRequest())
    assert status.max_loras > 0 and status.max_lora_rank > 0
    shared = {"weights", "config", "eos_token_ids", "dtype", "deterministic"}
    assert status.started_with.keys() == shared | {"adapter all", "lora_modules"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(logprobs=129), f"logprobs must be between 0 and {MAX_ALTERNATIVES}, not 129"),
        (dict(max_tokens=0), "set prompt_logprobs"),
        (dict(max_tokens=0, prompt_logprobs=0, n=2), "n must be 1"),
        (dict(logit_bias={5: float("-inf")}), "must be finite"),
        (dict(logit_bias=dict.fromkeys(range(1025), 1.0)), "more than 1024"),
        (dict(cache_salt="x" * 1025), "cache_salt is longer"),
    ],
)
def test_a_bad_field_is_named(engine, fields, message):
    with pytest.raises(moiety.Error, match=message):
        engine.generate([PROMPT], **fields)


def test_a_bad_field_in_a_line_is_named(model):
    faults = {
        "must be an object whose keys are token ids": dict(logit_bias=[[5, 1]]),
        "which is not a token id": dict(logit_bias={"the": 1}),
        "of the token 5 must be a number": dict(logit_bias={"5": "1"}),
        "names the token -1": dict(logit_bias={"-1": 1}),
        "logprobs must be a whole number": dict(logprobs=True),
        "priority must be below 2^63": dict(priority=2**63),
        "prompt_token_ids is missing": dict(prompt_token_ids=None, resumed_tokens=1),
        f"exceeds the context of {CONTEXT}": dict(prompt_token_ids=[5] * 97, max_tokens=0, prompt_logprobs=0),
    }
    lines = [dict(id=message, prompt_token_ids=PROMPT, max_tokens=1) | fields for message, fields in faults.items()]
    # --resume tells requests apart by their hashes, which the order of the biases must not change.
    differing = [{}, dict(max_tokens=0), dict(resumed_tokens=1), dict(min_tokens=1), dict(logit_bias={"5": 1})]
    variants = [*differing, dict(logit_bias=BIASES), dict(logit_bias=dict(reversed(BIASES.items())))]
    lines += [dict(id=i, prompt_token_ids=PROMPT, prompt_logprobs=0) | fields for i, fields in enumerate(variants)]
    results = generate(model, lines, "single", "--max-model-len", CONTEXT, check=False).by_id()
    for message in faults:
        assert message in results[message]["error"]
    hashes = [results[i]["request_hash"] for i in range(len(variants))]
    assert len(set(hashes)) == len(hashes) - 1 and hashes[-1] == hashes[-2]
