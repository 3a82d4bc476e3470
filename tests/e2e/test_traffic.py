"""What a layer really sends under each layout, against the counts that the docs and the projection use."""

import importlib
import json

import pytest

from rig.cache import ROOT
from rig.engine import generate

HIDDEN, TOP_K, STEPS = 64, 2, 5
SIZES = dict(hidden_size=HIDDEN, head_dim=16, vocab_size=64, num_experts=8, num_experts_per_tok=TOP_K)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("tp4", (4, 1, None)),
        ("ep2-allgather", (2, 1, "allgather")),
        ("dp2-tp2-ep-allgather", (2, 2, "allgather")),
        ("dp2-tp2-ep-alltoall", (2, 2, "alltoall")),
        ("dp4-ep", (1, 4, "allgather")),
    ],
)
def test_a_decode_layer_sends_what_the_projection_counts(name, layout, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    projection = importlib.import_module("projection")

    def traffic(layers):
        overrides = json.dumps(SIZES | dict(num_hidden_layers=layers, moe_intermediate_size=32))
        request = dict(id="0", prompt_token_ids=[1], max_tokens=STEPS, ignore_eos=True)
        flags = ["--load-format", "dummy", "--hf-overrides", overrides, "--max-model-len", 32]
        return generate(ROOT / "bench" / "configs" / "qwen3-30b-a3b", [request], name, *flags).report["ranks"][0]

    one, two = traffic(1), traffic(2)
    expected = projection.layer_collectives(projection.Layout(*layout), 1, 4 * HIDDEN, TOP_K)
    assert two["collectives"] - one["collectives"] == STEPS * len(expected)
    assert two["sent_bytes"] - one["sent_bytes"] == STEPS * sum(each.sent_bytes for each in expected)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({}, 3 * 32), (dict(top_p=0.9), 3 * (32 + 4) + 5 * 1536), (dict(logprobs=5), 3 * (32 + 40))],
)
def test_sampling_sends_what_the_docs_say_whatever_the_vocabulary(fields, expected):
    overrides = json.dumps(SIZES | dict(num_hidden_layers=1, moe_intermediate_size=32, vocab_size=20011))
    request = dict(id="0", prompt_token_ids=[1], max_tokens=STEPS, ignore_eos=True) | fields
    flags = ["--load-format", "dummy", "--hf-overrides", overrides, "--max-model-len", 32]
    run = generate(ROOT / "bench" / "configs" / "qwen3-30b-a3b", [request], "tp4", *flags)
    sums = 3 * 2 * 4 * HIDDEN * 3 // 4  # The embedding's, attention's and the experts'.
    assert run.report["ranks"][0]["sent_bytes"] == STEPS * (sums + expected)
