"""Reading a PEFT model in memory, without an engine."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import moiety
from moiety.policy.base_weights import BaseWeight, widen_by_rounding
from moiety.push import sources
from rig.adapters import random_peft_model
from rig.models import load_model, tiny_model


def intervals(weight):
    """Of all its elements."""
    indices = np.arange(np.prod(weight.shape))
    bounds = weight.read(indices, torch.from_numpy(weight.locate(indices)[1]))
    return widen_by_rounding(*(bound.float().numpy() for bound in bounds), np.array([len(indices)]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_floats_interval_holds_what_was_rounded_to_it_and_no_other_float(dtype):
    generator = torch.Generator().manual_seed(0)
    exact = torch.randn(100_000, generator=generator) * 10 ** (torch.rand(100_000, generator=generator) * 10 - 7)
    rounded = exact.to(dtype)
    low, high = map(torch.from_numpy, intervals(BaseWeight("w", rounded)))
    assert ((low <= exact) & (exact <= high)).all()
    assert (high - low <= (exact.abs() * max(torch.finfo(dtype).eps, 2**-21) * 1.01).clamp_min(2**-22)).all()


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16, torch.float32])
def test_a_4_bit_interval_holds_what_bitsandbytes_quantised_to_it(kind, double, storage):
    functional = pytest.importorskip("bitsandbytes.functional")
    generator = torch.Generator().manual_seed(0)
    exact = torch.randn(512, 192, generator=generator) * torch.randn(512, 1, generator=generator).mul(0.3).exp() / 50
    codes, state = functional.quantize_4bit(
        exact.bfloat16(), quant_type=kind, compress_statistics=double, quant_storage=storage
    )
    low, high = map(torch.from_numpy, intervals(BaseWeight("w", codes, state)))
    exact = exact.flatten()
    assert ((low < exact) & (exact < high)).all()
    # Rounding errors are about uniform over a tight interval, so their mean is a quarter of its width.
    error = (functional.dequantize_4bit(codes, state).float().flatten() - exact).abs().mean()
    assert (high - low).mean() < 5.5 * error


@pytest.mark.parametrize("rslora", [False, True])
def test_a_config_that_does_not_give_the_models_scales_is_refused(rslora):
    ranks = {"q_proj": 2, r"layers\.2\..*gate_up_proj": 11, "gate.weight": 9}
    alphas = {"^model.layers.0.self_attn.o_proj": 40, "experts.gate_up_proj": 5, "down_proj": 3}
    base, targets = load_model(tiny_model("qwen3_moe")), ("attention", "mlp", "experts", "router")
    model = random_peft_model(base, targets, rank_pattern=ranks, alpha_pattern=alphas, use_rslora=rslora)
    base.model.layers[0] = checkpoint_wrapper(base.model.layers[0])
    true = json.loads(sources.adapter_source(model, None, "default")[1])

    for field, value in dict(lora_alpha=32, alpha_pattern={}, use_rslora=not rslora).items():
        with pytest.raises(moiety.Error, match="but its config gives"):
            sources.adapter_source(model, true | {field: value}, "default")[1]
        with mock.patch.object(model.peft_config["default"], field, value):
            with pytest.raises(moiety.Error, match="but its config gives"):
                sources.adapter_source(model, None, "default")[1]
            assert json.loads(sources.adapter_source(model, true, "default")[1]) == true
    base.model.layers[1].self_attn.q_proj.set_scale("default", 2)
    with pytest.raises(moiety.Error, match="^model.layers.1.self_attn.q_proj scales"):
        sources.adapter_source(model, None, "default")[1]
