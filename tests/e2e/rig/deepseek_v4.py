"""What transformers lacks of DeepSeek V4: the names that DeepSeek and vLLM use, and the draft head."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from rig.cache import cached_folder
from rig.models import load_model, tiny_model
from rig.oracle import reference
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
_STACKS = [
    ("attn.wq_a", "attn.wkv", "attn.fused_wqa_wkv"),
    ("compressor.wkv", "compressor.wgate", "compressor.fused_wkv_wgate"),
    ("shared_experts.w1", "shared_experts.w3", "shared_experts.gate_up_proj"),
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
    plain = PLAIN + r"|indexer\.(kv|gate)_proj|tok_emb"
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


def _block(name):
    """The draft head's layer, last collapse and last norm, as a model of one layer."""
    return tiny_model(name, seed=100, num_hidden_layers=1, compress_ratios=[0], num_hash_layers=0)


def _in_head(name):
    return "mtp.0." + name.removeprefix("model.").removeprefix("layers.0.")


def drafting_model(name):
    """`tiny_model(name)` with a random draft head, for `released_model` or `packed_model`."""
    trunk, block = tiny_model(name), _block(name)

    def build(folder):
        config = json.loads((trunk / "config.json").read_text())
        tensors, own, hidden = load_tensors(trunk), load_tensors(block), config["hidden_size"]
        generator = torch.Generator().manual_seed(0)
        del own["model.embed_tokens.weight"], own["lm_head.weight"]
        for side in "eh":
            own[f"{side}norm.weight"] = 1 + 0.2 * torch.randn(hidden, generator=generator)
            own[f"{side}_proj.weight"] = torch.randn(hidden, hidden, generator=generator) * (2 * hidden) ** -0.5
        own["emb.tok_emb.weight"] = tensors["model.embed_tokens.weight"].clone()
        own["head.weight"] = tensors["lm_head.weight"].clone()
        save_checkpoint(folder, tensors | {_in_head(key): tensor.bfloat16() for key, tensor in own.items()}, config)

    return cached_folder(f"{name}-drafting", [trunk.name, block.name], build)


def reference_head(name, folder):
    """As in `rig.drafting`, for the tensors of `drafting_model(name)` as `folder` has them. States are streams."""
    tensors = {key: tensor.float() for key, tensor in load_tensors(folder).items()}
    block = load_model(_block(name))
    block.load_state_dict({key: tensors.get(_in_head(key), tensors.get(key)) for key in block.state_dict()})

    def project(side, x):
        normed = torch.rms_norm(x, x.shape[-1:], tensors[f"mtp.0.{side}norm.weight"], block.config.rms_norm_eps)
        return normed @ tensors[f"mtp.0.{side}_proj.weight"].T

    def head(states, tokens):
        streams = project("e", block.model.embed_tokens(torch.tensor(tokens)))[:, None] + project("h", states)
        with block.model.layers[0].register_forward_pre_hook(lambda _, inputs: (streams[None], *inputs[1:])):
            own, logits = _streams_and_logits(block, tokens)
        return own, logits[-1]

    return head


def final_streams(model, tokens, adapter=None):
    """What the head of the model in folder `model` reads: [tokens, streams, hidden]."""
    return _streams_and_logits(reference(model, adapter, torch.float32, "cpu"), tokens)[0]


@torch.no_grad()
def _streams_and_logits(model, tokens):
    [collapse] = [module for name, module in model.named_modules() if name.endswith(".hc_head")]
    streams = []
    with collapse.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])):
        logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits
    return streams[0][0], logits[0]
