"""The criterion for parity on the GPU must fail on faults that strike few tokens."""

import pytest
import torch

from rig.engine import random_requests
from rig.models import tiny_model
from rig.oracle import OTHER_ROUNDINGS, assert_within_rounding, logits, reference, rounded_otherwise

PAGE = 16


@torch.no_grad()
def scores(model, prompt, blind=()):
    """The prompt's log-probabilities. The positions in `blind` see only their own page of the KV cache."""
    visible = torch.ones(len(prompt), len(prompt), dtype=torch.bool).tril()
    for position in blind:
        visible[position, : position // PAGE * PAGE] = False
    mask = torch.zeros(visible.shape, dtype=model.dtype).masked_fill(~visible, float("-inf"))
    logits = model(input_ids=torch.tensor([prompt]), attention_mask=mask[None, None], use_cache=False).logits[0]
    return logits[:-1].float().log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]


@pytest.fixture(scope="module")
def case():
    """The FP32 model, prompts with their exact scores, and the errors of BF16."""
    exact, rounded = (reference(tiny_model("qwen3_moe"), dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    prompts = [request["prompt_token_ids"] for request in random_requests(24, lengths=(34, 34))]
    expected = [scores(exact, prompt) for prompt in prompts]
    return (
        exact,
        prompts,
        expected,
        [(scores(rounded, p) - row).abs() for p, row in zip(prompts, expected, strict=True)],
    )


@pytest.fixture(scope="module")
def others(case):
    """The errors of BF16 when its roundings fall otherwise. The first eight play the engine's part."""
    _, prompts, expected, _ = case
    model, tokens = reference(tiny_model("qwen3_moe"), dtype=torch.bfloat16), torch.tensor(prompts)
    runs = []
    for seed in range(8 + OTHER_ROUNDINGS):
        with rounded_otherwise(model, seed):
            rows = torch.stack(logits(model, prompts))[:, :-1].log_softmax(-1)
        runs.append((rows.gather(2, tokens[:, 1:, None])[..., 0] - torch.stack(expected)).abs().flatten())
    return runs


def test_rounding_alone_passes(case, others):
    *_, rounding = case
    for errors in others[:8]:
        assert not torch.equal(errors, torch.cat(rounding))
        assert_within_rounding(errors.split(len(rounding[0])), torch.cat(rounding), others[8:])


def test_a_fault_at_a_page_edge_fails_though_the_mean_would_pass(case, others):
    model, prompts, expected, rounding = case
    blind = [[2 * PAGE] if i % 2 == 0 else [] for i in range(len(prompts))]  # One token in 66.
    errors = [(scores(model, *pair) - row).abs() for *pair, row in zip(prompts, blind, expected, strict=True)]
    with pytest.raises(AssertionError, match="error in: 99th percentile"):
        assert_within_rounding(errors, torch.cat(rounding), others[8:])


def test_one_wrong_sample_fails_though_the_percentiles_would_pass(case, others):
    rounding = torch.cat(case[-1])
    errors = [torch.full((4,), 3 * rounding.max()), *rounding[4:].split(32)]
    with pytest.raises(AssertionError, match="error in: worst sample;"):
        assert_within_rounding(errors, rounding, others[8:])


def test_a_token_is_left_out_only_if_bfloat16_goes_as_far_wrong_on_that_token():
    rounding = torch.full((300,), 0.01)
    errors, elsewhere, less = (rounding.index_fill(0, torch.tensor(at), to) for at, to in [(7, 2), (8, 2), (7, 0.5)])
    assert assert_within_rounding(errors.split(30), rounding, [elsewhere, errors]).endswith("1 ties")
    with pytest.raises(AssertionError, match="error in: worst sample;"):
        assert_within_rounding(errors.split(30), rounding, [elsewhere, less])
