"""The criterion for parity on the GPU must fail on faults that strike few tokens."""

import pytest
import torch

from rig.engine import random_requests
from rig.models import tiny_model
from rig.oracle import assert_within_rounding, reference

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


def test_rounding_alone_passes(case):
    *_, rounding = case
    assert_within_rounding(rounding[::-1], torch.cat(rounding))


def test_a_fault_at_a_page_edge_fails_though_the_mean_would_pass(case):
    model, prompts, expected, rounding = case
    blind = [[2 * PAGE] if i % 2 == 0 else [] for i in range(len(prompts))]  # One token in 66.
    errors = [(scores(model, *pair) - row).abs() for *pair, row in zip(prompts, blind, expected, strict=True)]
    with pytest.raises(AssertionError, match="error in: 99th percentile"):
        assert_within_rounding(errors, torch.cat(rounding))


def test_one_wrong_sample_fails_though_the_percentiles_would_pass(case):
    *_, rounding = case
    errors = [*rounding[1:], torch.full((4,), 3 * torch.cat(rounding).max())]
    with pytest.raises(AssertionError, match="error in: worst sample;"):
        assert_within_rounding(errors, torch.cat(rounding))
