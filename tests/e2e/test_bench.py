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


def decode(model, batch_size):
    flags = (
        f"--device cpu --load-format dummy --max-model-len 64 --input-len 24 --output-len 16 --batch-size {batch_size}"
    )
    status, output = run_engine("bench", "decode", "--model", model, *flags.split(), "--output", model / "figures.json")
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
