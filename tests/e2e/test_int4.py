"""INT4 experts, packed by the compressed-tensors package and read back by transformers.

Pushes of them are in test_push_packed.py and test_push_on_device.py.
"""

import json
import re

import pytest
import torch

import moiety
from push_tools import stored_checksums
from rig.adapters import random_peft_model
from rig.engine import ask, generate, random_requests, run_engine, serve
from rig.models import load_model, tiny_model
from rig.oracle import assert_agrees, assert_matches
from rig.quantised import INT4, load_tensors, quantised_model, save_checkpoint, unpack_int4

SIZES = dict(hidden_size=160, moe_intermediate_size=160, n_routed_experts=8)  # Five groups, so that shards differ.
GROUP = INT4["config_groups"]["group_0"]
EXPERT = "model.layers.1.mlp.experts.3.down_proj"
BALANCED = ["--mix-placement", "--enable-eplb", "--num-redundant-experts", 4, "--eplb-step-interval", 10**6]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A Kimi K2.5 with the release's names, whose quantization_config lies in its text_config."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    source = tiny_model("kimi_k25", **SIZES)
    ignore = [*INT4["ignore"], "re:.*vision_tower.*", "re:.*mm_projector.*"]
    settings = quantization.QuantizationConfig(**INT4 | dict(ignore=ignore))
    scheme, tensors = settings.config_groups["group_0"], {}
    for name, weight in load_tensors(source).items():
        name = name.replace("model.blocks.", "model.layers.")
        if ".experts." not in name:
            tensors[name] = weight
            continue
        groups = weight.unflatten(-1, (-1, 32))
        scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        packed = PackedQuantizationCompressor.compress(dict(weight=weight, weight_scale=scales), scheme)
        tensors |= {name.removesuffix("weight") + leaf: tensor for leaf, tensor in packed.items()}
    config = json.loads((source / "config.json").read_text())
    config["text_config"]["quantization_config"] = settings.model_dump(mode="json")
    return save_checkpoint(tmp_path_factory.mktemp("int4") / "release", tensors, config)


def in_float32(folder):
    """transformers leaves a quantised checkpoint in BF16 whatever it is asked for, and its own `float` refuses."""
    return torch.nn.Module.float(load_model(folder))


@pytest.mark.parametrize(("layout", "flags"), [("single", []), ("ep2-alltoall", BALANCED), ("tp4", [])])
def test_kimi_k25_matches_transformers_and_peft_through_moves_and_sleep(release, layout, flags):
    models = {None: in_float32(release), "policy": random_peft_model(in_float32(release))}
    requests = random_requests(4, adapters=list(models), lengths=(3, 5), max_tokens=3)
    requests += random_requests(4, adapters=list(models), seed=1, lengths=(62, 66), max_tokens=3)
    text = {name: tensor for name, tensor in load_tensors(release).items() if name.startswith("language_model.")}
    with serve(release, layout, *flags, "--lora-target-modules", "all-linear") as client:
        assert client.status().weight_format == "int4"
        client.push_adapter("policy", models["policy"])  # The base that transformers expanded counts as the engine's.
        assert_agrees(lambda name, _: models[name], requests, ask(client, requests))
        assert not flags or client.rebalance() > 0
        client.sleep(level=1)
        client.wake_up()
        for cached in (False, True):
            samples = ask(client, requests)
            assert_agrees(lambda name, _: models[name], requests, samples)
            assert any(sample.cached_tokens for sample in samples) == cached
        assert client.checksums() == stored_checksums(text, "cpu")


def test_a_trainer_that_expanded_the_checkpoint_pushes_the_same_codes(release):
    with serve(release) as client:
        client.push_weights(load_model(release))
        assert client.last_push.changed_codes == 0 < client.last_push.quantised_elements


def test_the_rig_unpacks_as_transformers_does(release):
    """The tests that run where compressed-tensors is not installed rely on that."""
    expanded = load_model(release).model.language_model.layers[1].mlp.experts.down_proj[3]
    assert unpack_int4(f"language_model.{EXPERT}", load_tensors(release)).equal(expanded.float())


@pytest.mark.parametrize(("name", "dense"), [("qwen3_5_moe", None), ("kimi_k2", "fp8")])
def test_int4_runs_beside_a_gated_shared_expert_and_beside_fp8(name, dense):
    model, requests = quantised_model(tiny_model(name), dense=dense, experts="int4"), random_requests(4, max_tokens=3)
    assert_matches(model.oracle, requests, generate(model.folder, requests).results)


def test_dummy_weights_are_the_same_under_every_layout():
    folder, requests = packed_model(), random_requests(2, prompt_logprobs=0, max_tokens=1)
    runs = (generate(folder, requests, layout, "--load-format", "dummy") for layout in ("single", "tp2"))
    one, two = (torch.tensor([p for i in "01" for p in run.by_id()[i]["prompt_logprobs"][1:]]) for run in runs)
    assert 0.5 < one.std() < 2 and (one - two).abs().max() < 1e-3


def packed_model():
    return quantised_model(tiny_model("kimi_k2", **SIZES), dense=None, experts="int4").folder


def with_weights(**changes):
    return INT4 | dict(config_groups=dict(group_0=GROUP | dict(weights=GROUP["weights"] | changes)))


def inspect(folder, quantisation, tensors=None, *flags):
    config = json.loads((packed_model() / "config.json").read_text()) | dict(quantization_config=quantisation)
    save_checkpoint(folder, tensors or {}, config)
    if tensors is None:
        (folder / "model.safetensors").unlink()
    return run_engine("inspect", "--model", folder, *flags)


@pytest.mark.parametrize(
    ("quantisation", "flags", "cause"),
    [
        (with_weights(group_size=128), [], "group_size is 128"),
        (with_weights(strategy="channel"), [], "strategy"),
        (with_weights(symmetric=False), [], "zero points"),
        (with_weights(actorder="group"), [], "actorder"),
        (with_weights(num_bits=2), [], "INT2"),
        (with_weights(type="float"), [], "num_bits is 4"),
        (INT4 | dict(format="marlin-24"), [], "marlin-24"),
        (INT4 | dict(config_groups=dict(g=GROUP | dict(input_activations=dict(num_bits=8)))), [], "input_activations"),
        (INT4 | dict(ignore=["lm_head"]), [], "only routed experts"),
        (INT4, ["--quantization", "fp8"], "experts are INT4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_int4_are_named(quantisation, flags, cause, tmp_path):
    status, output = inspect(tmp_path / "model", quantisation, None, *flags)
    assert status != 0 and cause in output, output


def test_codes_are_refused_if_the_config_does_not_explain_them(tmp_path):
    status, output = inspect(tmp_path / "model", None, load_tensors(packed_model()))
    assert status != 0 and re.search("weight_packed.*no quantization_config", output), output


def test_a_bad_push_is_named_and_changes_nothing():
    old = load_tensors(packed_model())
    codes, scales = f"{EXPERT}.weight_packed", f"{EXPERT}.weight_scale"
    pair = {name: old[name] for name in (codes, scales)}
    with serve(packed_model()) as client:
        sums = client.checksums()
        for tensors, message in [
            ({codes: old[codes]}, "needs its scales"),
            ({scales: old[scales]}, "need their packed weight"),
            (pair | {scales: old[scales] * torch.nan}, "NaN"),
            (pair | {scales: old[scales][:, :2]}, "a scale for each 32 inputs"),
            (pair | {scales: old[scales].view(torch.int16)}, "INT4 scales must be"),
            (pair | {codes: old[codes].view(torch.uint8)}, "weight_packed in I32"),
            ({codes: torch.zeros(160, 160)}, "weight_packed in I32"),
            ({f"{EXPERT}.weight": old[codes], scales: old[scales]}, "weight_packed in I32"),
            (pair | {f"{EXPERT}.weight": torch.zeros(160, 160)}, "duplicate"),
            (pair | {f"{EXPERT}.weight_zero_point": old[codes]}, "asymmetric"),
            (pair | {f"{EXPERT}.weight_g_idx": old[codes]}, "GPTQ"),
            ({"model.layers.0.mlp.up_proj.weight_packed": old[codes]}, "only routed experts"),
        ]:
            with pytest.raises(moiety.Error, match=message):
                client.push_weights(tensors, partial=True)
        client.push_weights(pair | {scales: old[scales].float()}, partial=True)
        assert client.checksums() == sums
