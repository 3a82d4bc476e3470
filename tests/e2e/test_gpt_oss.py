"""gpt-oss as released, with experts in MXFP4. The parity and adapter suites run it unpacked."""

import pytest
import torch
import transformers

from rig.adapters import random_adapter
from rig.engine import ask, generate, random_requests, serve
from rig.models import load_model, tiny_model
from rig.oracle import assert_matches, logits
from rig.quantised import load_tensors, quantised_model

SHARDED = "--fully-sharded-loras"
# Two ranks get three and two of the five groups of scales, and four ranks two, one, one and one.
CUTS = [("single", []), ("tp2", []), ("tp4", [SHARDED]), ("ep2-alltoall", [SHARDED])]
OTHER_CUTS = [("tp4", []), ("ep4-allgather", []), ("dp2-tp2", [SHARDED])]


def released(seed=0):
    return quantised_model(tiny_model("gpt_oss", seed=seed), dense=None, experts="mxfp4")


@pytest.mark.parametrize(
    ("layout", "flags", "device"),
    [(*cut, "cpu") for cut in CUTS + OTHER_CUTS] + [pytest.param(*cut, "cuda", marks=pytest.mark.gpu) for cut in CUTS],
)
def test_the_released_layout_matches_with_and_without_adapters(layout, flags, device, show):
    model, source = released(), tiny_model("gpt_oss")
    adapters = {
        "experts": random_adapter(source, ("experts",), rank=1, seed=3),
        "all": random_adapter(source, ("attention", "experts", "router"), rank=11),
    }
    requests = random_requests(9 if device == "cpu" else 24, adapters=[None, *adapters], lengths=(15, 90))
    run = generate(
        model.folder, requests, layout, *flags, "--max-num-batched-tokens", 75, adapters=adapters, device=device
    )
    show(assert_matches(model.oracle, requests, run.results, adapters=adapters, device=device))


def test_transformers_reads_the_packed_files_as_the_oracle():
    model = released()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        model.folder, quantization_config=transformers.Mxfp4Config(dequantize=True)
    ).state_dict()
    ours = load_model(model.oracle).state_dict()
    assert theirs.keys() == ours.keys()
    assert [name for name in ours if not theirs[name].float().equal(ours[name])] == []


@pytest.mark.parametrize("feature", ["limit", "sinks", "gate_up_proj_bias", "down_proj_bias", "router.bias", "window"])
def test_each_feature_moves_the_result_far_beyond_the_tolerance(feature):
    model = load_model(released().oracle)
    prompts = [request["prompt_token_ids"] for request in random_requests(2, lengths=(40, 60))]
    before = torch.cat(logits(model, prompts)).log_softmax(-1)
    for name, parameter in model.named_parameters():
        if name.endswith(feature):
            parameter.data.zero_()
    for layer in model.model.layers:
        layer.mlp.experts.limit += 1 if feature == "limit" else 0
    model.config.sliding_window += 1 if feature == "window" else 0
    assert (torch.cat(logits(model, prompts)).log_softmax(-1) - before).abs().mean() > 0.01


def test_moved_experts_keep_their_scales_biases_and_adapters_across_pushes(device):
    first, second = released(), released(seed=1)
    adapters = {"a": random_adapter(tiny_model("gpt_oss"))}
    requests = random_requests(4 if device == "cpu" else 16, adapters=[None, "a"], lengths=(25, 50))
    flags = ["--enable-eplb", "--eplb-step-interval", 10**6, "--num-redundant-experts", 4, "--deterministic"]

    def answers(model):
        samples = ask(engine, requests)
        assert_matches(model.oracle, requests, samples, adapters=adapters, device=device)
        return [(sample.token_ids, sample.logprobs) for sample in samples]

    with serve(
        first.folder, "ep2-allgather", *flags, "--no-enable-prefix-caching", adapters=adapters, device=device
    ) as engine:
        cold, cold_sums = answers(first), engine.checksums()
        assert engine.rebalance() > 0
        assert answers(first) == cold
        # As a trainer has them: unpacked, transposed and interleaved. MXFP4 holds these values exactly.
        engine.push_weights(load_model(second.oracle, torch.bfloat16).state_dict().items())
        assert answers(second) != cold
        engine.rebalance()
        engine.push_weights(load_tensors(first.folder).items())
        assert answers(first) == cold
        assert engine.checksums() == cold_sums
