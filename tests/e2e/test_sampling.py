"""Sampling against transformers' logits processors, and the other fields of a request."""

import collections

import pytest
import torch

from rig.engine import ask, random_requests, serve
from rig.families import VOCABULARY
from rig.models import tiny_model
from rig.oracle import assert_matches, distribution, logits, pair_up, processed, reference

PROMPT = [7, 200, 31, 258, 0, 99]
SETTINGS = [
    dict(temperature=0.6),
    dict(temperature=1.7, top_k=5),
    dict(top_k=-1, top_p=0.7),
    dict(min_p=0.2),
    dict(repetition_penalty=1.8),
    dict(repetition_penalty=0.6, top_k=VOCABULARY + 50),
    dict(temperature=1.4, top_k=30, top_p=0.85, min_p=0.05, repetition_penalty=1.3),
]


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3")


@pytest.fixture(scope="module")
def engine(model):
    with serve(model, "tp2") as client:  # The odd vocabulary is cut unevenly.
        yield client


@pytest.mark.parametrize("mode", ["processed_logprobs", "temperature_logprobs", "raw_logprobs"])
def test_logprobs_follow_the_mode(engine, model, mode):
    requests = [
        request | settings
        for seed, settings in enumerate(SETTINGS)
        for request in random_requests(2, seed=seed, lengths=(3, 40), max_tokens=12, logprobs_mode=mode)
    ]
    assert_matches(model, requests, ask(engine, requests))


@pytest.mark.parametrize("penalty", [1, 1.5])
def test_greedy_takes_the_best_token_and_reports_the_models_own_logprob(engine, model, penalty):
    requests = random_requests(4, temperature=0, top_k=3, repetition_penalty=penalty, max_tokens=16)
    samples = ask(engine, requests)
    assert_matches(model, requests, samples)
    for request, result in pair_up(requests, samples):
        sequence = request["prompt_token_ids"] + result["token_ids"]
        [rows] = logits(reference(model), [sequence])
        for i in range(len(request["prompt_token_ids"]), len(sequence)):
            row = processed(request, sequence[:i], rows[i - 1])
            assert row[sequence[i]] >= row.max() - 1e-3


@pytest.mark.parametrize("settings", [{}, SETTINGS[-1]], ids=["plain", "truncated"])
def test_draws_follow_the_distribution(engine, model, settings):
    samples = engine.generate([PROMPT] * 100, n=16, seed=list(range(100)), max_tokens=1, **settings)
    tally = collections.Counter(sample.token_ids[0] for sample in samples)
    seen = torch.tensor([tally[token] for token in range(VOCABULARY)])
    expected = distribution(settings, PROMPT, logits(reference(model), [PROMPT])[0][-1]).exp() * len(samples)

    assert seen[expected == 0].sum() == 0
    common = expected >= 5  # Pearson's test, with the rare tokens as one class.
    seen, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (seen, expected))
    statistic, freedom = ((seen - expected) ** 2 / expected.clamp(min=1)).sum(), int(common.sum())
    assert statistic < freedom + 5 * (2 * freedom) ** 0.5


def test_a_seed_fixes_the_samples_whatever_the_batch(engine):
    def draw(prompts, **fields):
        return [tuple(s.token_ids) for s in engine.generate(prompts, n=3, max_tokens=12, ignore_eos=True, **fields)]

    alone = draw([PROMPT], seed=7)
    assert len(set(alone)) == 3
    assert draw([[5, 6], PROMPT, [9] * 40], seed=7)[3:6] == alone
    assert not set(draw([PROMPT], seed=8)) & set(alone)
    assert len(set(draw([PROMPT, PROMPT]))) == 6


@pytest.mark.parametrize("place", [0, 1, 2], ids=["first", "middle", "last"])
def test_one_seed_gives_different_prompts_independent_noise(engine, place):
    """At this temperature the noise alone picks the token, so prompts that shared it would all draw the same."""
    prompts = [[*PROMPT[:place], token, *PROMPT[place:2]] for token in range(VOCABULARY)]
    samples = engine.generate(prompts, seed=3, temperature=1e6, max_tokens=3, ignore_eos=True)
    for position in range(3):
        # Independent uniform draws hit 63% of the vocabulary, give or take 2%.
        distinct = len({sample.token_ids[position] for sample in samples})
        assert 0.55 < distinct / VOCABULARY < 0.72


def test_a_sample_that_is_sent_again_as_a_prompt_goes_on_as_it_would_have(engine):
    fields = dict(seed=11, n=2, temperature=2, repetition_penalty=1.2, ignore_eos=True)
    for whole in engine.generate([PROMPT], max_tokens=24, **fields):
        for done in (1, 2, 10, 23):
            rest = engine.generate([PROMPT + whole.token_ids[:done]], max_tokens=24 - done, **fields)[whole.index]
            assert rest.token_ids == whole.token_ids[done:]


def test_stop_tokens_and_eos_end_a_sample_and_are_kept(engine):
    fields = dict(seed=list(range(32)), max_tokens=60, temperature=3)
    free = engine.generate([PROMPT] * 32, ignore_eos=True, **fields)
    stop = free[0].token_ids[4]
    endings = collections.Counter()
    for whole, cut in zip(free, engine.generate([PROMPT] * 32, stop_token_ids=[stop], **fields), strict=True):
        end = next((i + 1 for i, token in enumerate(whole.token_ids) if token in (2, stop)), None)
        assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:end], "stop" if end else "length")
        endings[end and cut.token_ids[-1]] += 1
    assert endings.keys() == {2, stop, None}


def test_max_tokens_defaults_to_the_rest_of_the_context(engine):
    [sample] = engine.generate([[3] * 505], ignore_eos=True)
    assert (len(sample.token_ids), sample.finish_reason) == (7, "length")


def test_prompt_logprobs_bring_the_top_alternatives(engine, model):
    [sample] = engine.generate([PROMPT], prompt_logprobs=4, max_tokens=1)
    best = logits(reference(model), [PROMPT])[0][:-1].log_softmax(-1).topk(4)
    assert sample.prompt_logprobs[0] is None
    assert sample.prompt_top_token_ids == [None, *best.indices.tolist()]
    torch.testing.assert_close(torch.tensor(sample.prompt_top_logprobs[1:]), best.values, atol=1e-3, rtol=0)
