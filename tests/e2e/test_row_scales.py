"""FP8 in the compressed-tensors format, with a scale for each row, as GLM-4.5 to 4.7 are released."""

import json

import pytest
import torch

import moiety
from push_tools import answers
from rig.adapters import random_adapter, random_peft_model
from rig.engine import ask, generate, random_requests, run_engine, serve
from rig.models import load_model, tiny_model
from rig.oracle import assert_matches
from rig.quantised import FP8_BY_ROWS, load_tensors, quantised_model, save_checkpoint

# Rows end in a partial group of 128 inputs, and on four ranks some groups are divided.
SIZES = dict(hidden_size=160, num_attention_heads=8, head_dim=32, intermediate_size=416, moe_intermediate_size=288)
GROUP = FP8_BY_ROWS["config_groups"]["group_0"]
BALANCED = ["--enable-eplb", "--eplb-step-interval", 10**6, "--num-redundant-experts", 3, "--mix-placement"]


def source(seed):
    return tiny_model("glm4_moe", seed=seed, n_routed_experts=8, **SIZES)


def packed(seed):
    return quantised_model(source(seed), scales="rows")


def with_group(**changes):
    return FP8_BY_ROWS | dict(config_groups=dict(group_0=GROUP | changes))


def test_loads_and_pushes_match_what_they_expand_to_under_any_layout():
    first, second = packed(0), packed(1)
    adapters = dict(a=random_adapter(source(0)))
    requests = random_requests(8, adapters=(None, "a"), max_tokens=3)
    sums = []
    for layout, flags in [("tp4", []), ("ep2-alltoall", BALANCED)]:
        with serve(first.folder, layout, "--deterministic", *flags, adapters=adapters) as client:
            assert_matches(first.oracle, requests, ask(client, requests), adapters=adapters)
            assert not flags or client.rebalance() > 0
            client.push_adapter("policy", random_peft_model(load_model(source(0), torch.bfloat16)))
            cold, sums_of_first = answers(client), client.checksums()
            assert sums_of_first.keys() == load_tensors(first.folder).keys()

            client.push_weights(second.folder, delta=True)
            assert_matches(second.oracle, requests, ask(client, requests), adapters=adapters)
            tensors = load_tensors(second.folder)
            for name in tensors:
                if name.endswith("_scale"):
                    tensors[name][3] *= 2
            client.push_weights(tensors, delta=True)
            by_delta = client.checksums()
            client.push_weights(tensors)
            assert client.checksums() == by_delta

            client.push_weights(load_model(source(1), torch.bfloat16))
            sums.append((sums_of_first, client.checksums()))
            client.push_adapter("policy", random_peft_model(load_model(source(1), torch.bfloat16)))
            client.push_weights(first.folder, in_place=True)
            assert answers(client) == cold
            with pytest.raises(moiety.Error, match="or one scale for each row"):
                client.push_weights(quantised_model(source(1)).folder)
    assert sums[0] == sums[1]


def test_pushed_floats_get_a_scale_for_each_128_inputs_of_a_row(tmp_path):
    floats, expanded = load_tensors(source(1)), {}
    for name, stored in load_tensors(packed(1).folder).items():
        if stored.dtype == torch.float8_e4m3fn:
            groups = floats[name].float().split(128, 1)
            scales = [group.abs().amax(1, keepdim=True) / 448 for group in groups]
            rounded = [(g / s).to(torch.float8_e4m3fn).float() * s for g, s in zip(groups, scales, strict=True)]
            expanded[name] = torch.cat(rounded, 1)
    oracle = save_checkpoint(
        tmp_path / "oracle", floats | expanded, json.loads((source(1) / "config.json").read_text())
    )
    requests = random_requests(6, max_tokens=3)
    with serve(packed(0).folder, "tp2", "--load-format", "dummy") as client:
        client.push_weights(source(1))
        assert_matches(oracle, requests, ask(client, requests))


def test_blocks_in_compressed_tensors_match(tmp_path):
    model = quantised_model(source(0), leaf="weight_scale")
    blocks = with_group(weights=GROUP["weights"] | dict(strategy="block", block_structure=[128, 128]))
    config = json.loads((source(0) / "config.json").read_text()) | dict(quantization_config=blocks)
    folder = save_checkpoint(tmp_path / "model", load_tensors(model.folder), config)
    requests = random_requests(6, max_tokens=3)
    assert_matches(model.oracle, requests, generate(folder, requests).results)


def inspect(folder, quantisation):
    config = json.loads((source(0) / "config.json").read_text()) | dict(quantization_config=quantisation)
    (folder / "config.json").write_text(json.dumps(config))
    return run_engine("inspect", "--model", folder)


def test_without_a_checkpoint_the_ignore_list_decides_what_is_packed(tmp_path):
    ignored = (["re:self_attn"], [], ["re:.*self_attn"], ["self_attn"])
    unmatched, nothing, expression, name = (inspect(tmp_path, FP8_BY_ROWS | dict(ignore=each)) for each in ignored)
    assert nothing[0] == name[0] == 0
    assert unmatched == nothing != expression == name


@pytest.mark.parametrize(
    ("quantisation", "cause"),
    [
        (with_group(weights=GROUP["weights"] | dict(type="int")), "INT8"),
        (with_group(weights=GROUP["weights"] | dict(num_bits=4)), "num_bits"),
        (with_group(weights=GROUP["weights"] | dict(strategy="tensor")), "strategy"),
        (with_group(weights=GROUP["weights"] | dict(symmetric=False)), "symmetric"),
        (with_group(input_activations=GROUP["input_activations"] | dict(dynamic=False)), "static"),
        (FP8_BY_ROWS | dict(kv_cache_scheme=dict(num_bits=8)), "kv_cache_scheme"),
        (FP8_BY_ROWS | dict(transform_config=dict(config_groups={"u": {}})), "transform_config"),
        (FP8_BY_ROWS | dict(ignore=["re:("]), "ignore"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_compressed_tensors_are_named(quantisation, cause, tmp_path):
    status, output = inspect(tmp_path, quantisation)
    assert status != 0 and cause in output, output
