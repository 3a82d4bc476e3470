"""Checkpoints made by transformers, with every parameter random."""

import copy
import json
import math
from pathlib import Path

import torch
import transformers

from rig.cache import cached_folder
from rig.families import DEFINITIONS
from rig.real_widths import REAL_WIDTH

transformers.logging.disable_progress_bar()

_WRAPPERS = ("kimi_k25", "qwen3_5", "qwen3_5_moe")


def tiny_model(name, *, seed=0, **changes):
    """The folder of a model of `families.DEFINITIONS`, sharded over several files.

    `changes` are config fields, or `dtype`, `fused` (transformers 5's tensor names), `legacy_config` (the released
    spelling of config.json) and `deviations` (of the tensors whose names end so).
    """
    definition = DEFINITIONS[name] | changes
    return cached_folder(name, [definition, seed], lambda folder: _build(folder, seed, "cpu", "200KB", **definition))


def real_width_model(name, **changes):
    """The folder of a model of `real_widths.REAL_WIDTH`, made on the GPU."""
    definition = REAL_WIDTH[name] | changes
    return cached_folder(name, definition, lambda folder: _build(folder, 0, "cuda", "1GB", **definition))


def load_model(folder, dtype=torch.float32, on="cpu"):
    """A fresh transformers model with its plainest attention and expert code."""
    fields = json.loads(Path(folder, "config.json").read_text())
    options = dict(dtype=dtype, device_map=on, attn_implementation="eager", experts_implementation="eager")
    if fields["model_type"] == "kimi_k2":  # transformers knows it only as a DeepSeek-V3.
        options["config"] = transformers.AutoConfig.for_model(**fields | dict(model_type="deepseek_v3"))
    if "rotary_dim" in fields:  # transformers ignores MiniMax-M2's key.
        factor = fields["rotary_dim"] / fields["head_dim"]
        options["config"] = transformers.AutoConfig.for_model(**fields | dict(partial_rotary_factor=factor))
    model = _auto_class(fields["model_type"]).from_pretrained(folder, **options)
    for name, module in model.named_modules():
        # transformers loads V4's norms in FP32, and its next product then refuses their outputs.
        if model.config.model_type == "deepseek_v4" and name.endswith("norm"):
            module.to(dtype)
        if hasattr(module, "time_step_limit"):  # transformers clamps Nemotron's time step, though not when it decodes.
            module.time_step_limit = (0.0, math.inf)
    return model.eval()


@torch.no_grad()
def randomise(model, seed, deviations=None):
    """Fresh models hide faults behind norms of 1 and biases of 0. These scales keep activations near 1."""
    generator = torch.Generator(model.device).manual_seed(seed)
    zero_centred = model.config.model_type.startswith(("qwen3_5", "qwen3_next"))
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # Some rows name an expert twice.
            tensor.random_(model.config.n_routed_experts, generator=generator)
            continue
        if name.endswith(("norm.weight", "norm_f.weight")):
            mean, deviation = int(not zero_centred or "linear_attn" in name), 0.2
        elif name.endswith("A_log"):  # Some heads remember hundreds of tokens, so that a wrong state shows.
            mean, deviation = -3, 1.5
        elif name.endswith((".D", "dt_bias")):
            mean, deviation = 0, 1
        elif tensor.ndim == 1:
            mean, deviation = 0, 0.1
        elif "embed_tokens" in name or "model.embeddings" in name:
            mean, deviation = 0, 1
        else:  # A tied head comes last, and so sets the embedding's scale.
            gain = 2 if "lm_head" in name else 0.5 if "o_proj" in name or "down_proj" in name else 1
            mean, deviation = 0, gain * tensor.shape[-1] ** -0.5
        deviation = next((value for end, value in (deviations or {}).items() if name.endswith(end)), deviation)
        tensor.normal_(mean, deviation, generator=generator)


def _build(
    folder, seed, on, shard_size, *, dtype="bfloat16", fused=False, legacy_config=False, deviations=None, **fields
):
    family = fields["model_type"]
    with torch.device(on):
        model = _auto_class(family).from_config(_config(copy.deepcopy(fields)), dtype=getattr(torch, dtype))
    randomise(model, seed, deviations)
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    if legacy_config:
        path = folder / "config.json"
        saved = json.loads(path.read_text()) | dict(model_type=family)
        path.write_text(json.dumps(_released_spelling(saved), indent=1))


def _auto_class(family):
    return transformers.AutoModelForImageTextToText if family in _WRAPPERS else transformers.AutoModelForCausalLM


def _config(fields):
    family = fields["model_type"]
    if family.startswith("kimi_"):
        fields |= dict(model_type="deepseek_v3")
    if family not in _WRAPPERS:
        return transformers.AutoConfig.for_model(**fields)
    if family != "kimi_k25":
        vision = dict(depth=1, hidden_size=16, intermediate_size=24, num_heads=2, patch_size=2, out_hidden_size=16)
        wrapper = dict(vision_config=vision, tie_word_embeddings=fields.pop("tie_word_embeddings", False))
        return transformers.AutoConfig.for_model(
            family, text_config=fields | dict(model_type=f"{family}_text"), **wrapper
        )
    vision = dict(hidden_size=16, intermediate_size=24, num_attention_heads=2, num_hidden_layers=1, patch_size=2)
    wrapper = dict(projection_hidden_size=16, tie_word_embeddings=False)
    return transformers.AutoConfig.for_model(family, text_config=fields, vision_config=vision, **wrapper)


def _released_spelling(config):
    if config["model_type"] == "kimi_k25":
        text = _released_spelling(config["text_config"] | dict(model_type="kimi_k2", dtype=config["dtype"]))
        return config | dict(text_config=text, media_placeholder_token_id=config.pop("image_token_id"))
    config["torch_dtype"] = config.pop("dtype")
    if config["model_type"] == "nemotron_h":
        pattern = transformers.NemotronHConfig._list_to_pattern(config.pop("layers_block_type"))
        return config | dict(hybrid_override_pattern=pattern, time_step_limit=[0.0, math.inf], rope_theta=10000)
    rope = config.pop("rope_parameters")
    if config["model_type"] == "deepseek_v4":
        return _released_v4_spelling(config, rope["compress"])
    config["rope_theta"] = rope.pop("rope_theta")
    if config["model_type"] == "minimax_m2":
        config["rotary_dim"] = int(config["head_dim"] * rope.pop("partial_rotary_factor"))
    if config["model_type"] == "glm4_moe_lite":
        config["first_k_dense_replace"] = config.pop("mlp_layer_types").count("dense")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if config["model_type"] == "deepseek_v2":
        rope["type"] = rope.pop("rope_type")
        config |= dict(scoring_func="softmax", moe_layer_freq=1)
    if config["model_type"] in ("deepseek_v3", "deepseek_v32", "kimi_k2"):
        rope["type"] = rope.pop("rope_type")
        config |= dict(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    if config["model_type"] == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts")
    config.pop("layer_types", None)
    return config


def _released_v4_spelling(config, rope):
    ratios = config.pop("compress_rates")
    config["compress_ratios"] = [ratios.get(kind, 0) for kind in config.pop("layer_types")] + [0]
    config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")
    config["qk_rope_head_dim"] = int(config["head_dim"] * config.pop("partial_rotary_factor"))
    scaling = {key: rope[key] for key in ("factor", "original_max_position_embeddings")}
    return config | dict(rope_scaling=dict(scaling, type="yarn", beta_fast=32, beta_slow=1), topk_method="noaux_tc")
