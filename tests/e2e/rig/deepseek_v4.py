"""DeepSeek V4 checkpoints and adapters under the names that DeepSeek and vLLM use, which transformers never writes."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from rig.cache import cached_folder
from rig.quantised import PLAIN, load_tensors, quantised_model, save_checkpoint

# From transformers' names in memory, in order.
RELEASED = [
    (r"^(base_model\.model\.)?model\.", r"\1"),
    (r"embed_tokens", "embed"),
    (r"lm_head", "head"),
    (r"hc_head\.hc_", "hc_head_"),
    (r"(attn|ffn)_hc\.", r"hc_\1_"),
    (r"input_layernorm", "attn_norm"),
    (r"post_attention_layernorm", "ffn_norm"),
    (r"compressor\.indexer\.(scorer\.|(?=q_b))", "indexer."),
    (r"compressor\.indexer\.", "indexer.compressor."),
    (r"compressor\.gate_proj", "compressor.wgate"),
    (r"compressor\.kv_norm", "compressor.norm"),
    (r"position_bias", "ape"),
    (r"self_attn", "attn"),
    (r"\.(q_a|q_b|kv|o_a|o_b)_proj", r".w\1"),
    (r"q_a_norm", "q_norm"),
    (r"sinks", "attn_sink"),
    (r"\.mlp\.", ".ffn."),
    (r"e_score_correction_bias", "bias"),
    (r"\.gate_proj", ".w1"),
    (r"\.down_proj\.", ".w2."),
    (r"\.up_proj", ".w3"),
]


def released_name(name):
    for pattern, text in RELEASED:
        name = re.sub(pattern, text, name)
    return name


def released_tensors(source):
    """The tensors of a model that was saved with `fused`, with a tensor for each expert's matrix."""
    tensors = {}
    for name, tensor in load_tensors(source).items():
        if stacked := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            parts = stacked[2].split("_")
            for expert, whole in enumerate(tensor):
                for part, matrix in zip(parts, whole.chunk(len(parts)), strict=True):
                    tensors[f"{stacked[1]}.{expert}.{part}_proj.weight"] = matrix.clone()
        else:
            tensors[name] = tensor
    return {released_name(name): tensor for name, tensor in tensors.items()}


def released_model(source):
    def build(folder):
        save_checkpoint(folder, released_tensors(source), json.loads((source / "config.json").read_text()))

    return cached_folder("released", source.name, build)


def packed_model(source, experts="mxfp4", on="cpu"):
    """FP8 dense weights, with Flash's MXFP4 experts and E8M0 scales, or with Flash-Base's FP8 experts."""
    scales = "e8m0" if experts == "mxfp4" else "float32"
    plain = PLAIN + r"|indexer\.(kv|gate)_proj"
    return quantised_model(source, experts=experts, scales=scales, leaf="scale", plain=plain, renames=RELEASED, on=on)


def fusable_adapter(source):
    """The same adapter, but that projections which vLLM stacks share their A."""

    def build(folder):
        tensors = load_file(source / "adapter_model.safetensors")
        for name in tensors:
            for first, second, _ in _STACKS:
                if released_name(name).endswith(f"{second}.lora_A.weight"):
                    wanted = released_name(name).replace(second, first)
                    tensors[name] = next(t for other, t in tensors.items() if released_name(other) == wanted).clone()
        shutil.copytree(source, folder)
        save_file(tensors, folder / "adapter_model.safetensors")

    return cached_folder("fusable", source.name, build)


def renamed_adapter(source, fused=False):
    """An adapter under the released names, with a factor for the draft head. For `fused` it is a `fusable_adapter`."""

    def build(folder):
        tensors = {released_name(name): t for name, t in load_file(source / "adapter_model.safetensors").items()}
        for name in list(tensors):
            for first, second, both in _STACKS if fused else []:
                if f".{first}.lora_" in name:
                    own, other = tensors.pop(name), tensors.pop(name.replace(first, second))
                    tensors[name.replace(first, both)] = own if "lora_A" in name else torch.cat([own, other])
        for name in [name for name in tensors if "layers.0.attn.wq_b" in name]:
            tensors[name.replace("layers.0", "mtp.0")] = tensors[name].clone()
        config = json.loads((source / "adapter_config.json").read_text())
        parameters = [released_name(f".{name}")[1:] for name in config["target_parameters"]]
        modules = {name.split(".lora_")[0].rpartition(".")[2] for name in tensors}
        config |= dict(target_parameters=parameters, target_modules=sorted(modules - {"base_layer", "experts"}))
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "adapter_model.safetensors")

    return cached_folder("renamed", [source.name, fused], build)


_STACKS = [
    ("attn.wq_a", "attn.wkv", "attn.fused_wqa_wkv"),
    ("compressor.wkv", "compressor.wgate", "compressor.fused_wkv_wgate"),
    ("shared_experts.w1", "shared_experts.w3", "shared_experts.gate_up_proj"),
]
