"""Adapters made and applied by PEFT, with both factors random."""

import contextlib
import re
from unittest import mock

import peft
import torch
from peft.tuners import tuners_utils
from peft.utils import transformers_weight_conversion

from rig.cache import cached_folder
from rig.models import load_model

# Module paths, and for parameters that are in no linear module their names. "mlp" is dense MLPs and shared experts.
_MODULES = {
    "indexer": r".*\.indexer\.(wq_b|wk|weights_proj)",
    "attention": r".*\.self_attn\.(compressor\.[\w.]+|(?!o_a_)\w+)_proj(_with_mqa)?",
    "mlp": r".*\.(mlp|shared_experts)\.(gate|up|down)_proj",
    "embedding": r".*\.embed_tokens",
    "head": r"lm_head",
}
# What the families with recurrent state add to those.
_HYBRID_MODULES = {
    "attention": r".*\.(linear_attn\.\w+_proj\w*|mixer\.(q|k|v|o|in|out)_proj)",
    "mlp": r".*\.(shared_expert\.\w+_proj|shared_expert_gate|mixer\.(up|down)_proj)",
    "experts": r".*\.fc\d_latent_proj",
    "embedding": r"model\.embeddings",
}
_PARAMETERS = {
    "attention": r".*\.(self_attn\.o_a_proj\.weight)",  # PEFT cannot wrap this grouped product, only its weight.
    "experts": r".*\.(\w+\.experts\.(?:gate_up|up|down)_proj)",
    "router": r".*\.(\w+\.(?:gate|router)\.weight)",
}


def random_adapter(model, targets=("attention", "mlp", "experts"), *, rank=8, seed=0, on="cpu", **lora_config):
    """The folder of an FP32 adapter for the model in folder `model`.

    `targets` are any of attention, indexer, mlp, experts, router, embedding and head; those it lacks are left out.
    `lora_config` goes to `peft.LoraConfig`.
    """

    def build(folder):
        adapted = random_peft_model(load_model(model, on=on), targets, rank=rank, seed=seed, **lora_config)
        adapted.save_pretrained(folder)

    return cached_folder("adapter", [model.name, targets, rank, seed, lora_config], build)


def random_peft_model(base, targets=("attention", "mlp", "experts"), *, rank=8, seed=0, **lora_config):
    """The same in memory. It wraps and changes the transformers model `base`."""
    assert set(targets) <= _MODULES.keys() | _PARAMETERS.keys(), targets
    paths = [path for path, module in base.named_modules() if not isinstance(module, torch.nn.Identity)]
    wanted = [known[target] for target in targets for known in (_MODULES, _HYBRID_MODULES) if target in known]
    modules = "|".join(pattern for pattern in wanted if any(re.fullmatch(pattern, path) for path in paths))
    patterns = [_PARAMETERS[target] for target in targets if target in _PARAMETERS]
    parameters = {m[1] for name, _ in base.named_parameters() for p in patterns if (m := re.fullmatch(p, name))}
    fields = dict(r=rank, lora_alpha=2 * rank, target_modules=modules or [], target_parameters=sorted(parameters))
    config = peft.LoraConfig(**fields | lora_config)
    with _targets_as_written(config), _any_mamba_target():
        adapted = peft.get_peft_model(base, config)
    _randomise(adapted, rank, seed)
    return adapted.eval()


def load_adapter(base, folder):
    """PEFT's model of the adapter in `folder`. It wraps and changes `base`, and keeps its dtype."""
    with _targets_as_written(peft.PeftConfig.from_pretrained(folder)), _any_mamba_target():
        return peft.PeftModel.from_pretrained(base, folder, autocast_adapter_dtype=False).eval()


def _targets_as_written(config):
    """On an MoE model PEFT redirects every `gate_proj` target to the routed experts, even a dense MLP's.

    Adapters from transformers 4 do reach those MLPs. To make and apply such ones, regular expressions are left alone.
    """
    if not isinstance(config.target_modules, str) or config.target_modules == "all-linear":
        return contextlib.nullcontext()
    return mock.patch.object(transformers_weight_conversion, "_convert_peft_config_moe")


def _any_mamba_target():
    """PEFT refuses Mamba's `out_proj`, which a fused kernel may bypass in training. Other trainers adapt it."""
    return mock.patch.object(tuners_utils, "_check_lora_target_modules_mamba")


@torch.no_grad()
def _randomise(adapted, rank, seed):
    """With lora_alpha = 2 * rank, an adapter adds about a third of its layer's output."""
    generator = torch.Generator(adapted.device).manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if not parameter.requires_grad:
            continue
        noise = torch.empty_like(parameter).normal_(generator=generator)
        if "lora_embedding_A" in name:
            parameter.copy_(noise)
        elif "lora_A" in name:
            parameter.copy_(noise * parameter.shape[-1] ** -0.5)
        elif "lora_" in name:
            parameter.copy_(noise * 0.15 * rank**-0.5)
        else:  # A copy of a base weight, from modules_to_save.
            parameter.add_(noise * 0.3 * parameter.std())
