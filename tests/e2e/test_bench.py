"""The benchmarks of quantised models, on narrow copies of their shapes."""

import importlib
import json

import pytest

from rig.cache import ROOT
from rig.engine import run_engine

HIDDEN, WIDTH, VOCABULARY = 256, 64, 2048
NARROW = dict(hidden_size=HIDDEN, vocab_size=VOCABULARY, intermediate_size=WIDTH, num_attention_heads=2)


def narrow_copy(name, folder, **changes):
    config = json.loads((ROOT / "bench" / "configs" / name / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | NARROW | changes))
    return folder


def decode(model, batch_size, *more):
    flags = (
        f"--device cpu --load-format dummy --max-model-len 64 --input-len 24 --output-len 16 --batch-size {batch_size}"
    )
    status, output = run_engine(
        "bench", "decode", "--model", model, *flags.split(), *more, "--output", model / "figures.json"
    )
    assert status == 0, output
    [run] = json.loads((model / "figures.json").read_text())["runs"]
    assert run["distinct_experts"] == pytest.approx(run["uniform_distinct_experts"], rel=0.1)
    return run


def test_the_floor_counts_packed_bytes_and_only_the_window(tmp_path):
    model = narrow_copy("gpt-oss-120b", tmp_path, num_hidden_layers=2, num_key_value_heads=1, sliding_window=10)
    run = decode(model, 8)
    expert = 3 * HIDDEN * WIDTH * 17 / 32 + 2 * (2 * WIDTH + HIDDEN)
    attention = 2 * (HIDDEN * 6 * 64 + 4 * 64 + HIDDEN) + 2 * 4  # Matrices, biases and two sinks.
    layer = attention + 2 * (128 * (HIDDEN + 1) + 2 * HIDDEN) + expert * run["distinct_experts"]
    cache = 8 * (10 + run["context_tokens"]) * 2 * 64 * 4
    assert run["step_bytes"] == pytest.approx(2 * layer + 2 * HIDDEN * (VOCABULARY + 1) + cache)


def test_dummy_fp8_weights_route_evenly(tmp_path):
    decode(narrow_copy("deepseek-v3-4-layers", tmp_path, moe_intermediate_size=128, q_lora_rank=128), 16)


def test_deepseek_v4_decodes_with_a_brief_count_of_its_experts(tmp_path):
    sizes = dict(moe_intermediate_size=128, q_lora_rank=128, o_lora_rank=128, o_groups=1, index_n_heads=2)
    decode(narrow_copy("deepseek-v4-flash-4-layers", tmp_path, n_routed_experts=32, **sizes), 8, "--routed-len", 10)


def test_steps_are_timed_with_and_without_the_heads_drafts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    measure_steps = importlib.import_module("head_drafts").measure_steps
    sizes = dict(num_hidden_layers=2, num_key_value_heads=2, moe_intermediate_size=WIDTH, n_routed_experts=8)
    model = narrow_copy("glm-4.7-flash", tmp_path, **sizes)
    for drafts in (0, 2):  # It raises unless every timed step had the whole batch, with that many drafts.
        seconds = measure_steps(model, drafts, (1, 3), prompt_tokens=20)
        assert list(seconds) == [1, 3] and min(seconds.values()) > 0


def test_serving_with_an_adapter_reports_its_figures(tmp_path, monkeypatch):
    """With every layer, since routing grows less even with depth."""
    monkeypatch.syspath_prepend(ROOT / "bench")
    serving, shapes = map(importlib.import_module, ("serving", "shapes"))
    shape = shapes.read_shape(narrow_copy("gpt-oss-120b", tmp_path, num_key_value_heads=1))
    figures = serving.measure_serving(shape, serving.Workload(requests=10, prompt_tokens=30, output_tokens=16), "cpu")
    assert figures["output_tokens_per_second"] == pytest.approx(160 / figures["seconds"])
    assert 0 < figures["median_first_token_seconds"] <= figures["longest_first_token_seconds"] < figures["seconds"]
    assert figures["distinct_experts"] == pytest.approx(figures["uniform_distinct_experts"], rel=0.1)
    assert figures["mean_logprob_gap"] < 1e-3
    assert 1 < figures["weight_bytes"] / figures["packed_bytes"] < 1.25  # Narrow rows of scales are mostly padding.
