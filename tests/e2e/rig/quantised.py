"""Quantised checkpoints in the released byte layouts, each with the plain checkpoint that it expands to."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from rig.cache import cached_folder

BLOCK, GROUP = 128, 32
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
# The matrices that no released model quantises.
PLAIN = r"embed|head\.|\.gate\.|\.router\.|eh_proj|weights_proj|compressor\.(wkv|wgate|kv_proj|gate_proj)\."
PLAIN += r"|visual|in_proj_(a|b|ba)\.|shared_expert_gate|mtp\.fc"
_E4M3 = dict(type="float", num_bits=8, symmetric=True)
_ROWS_GROUP = dict(
    targets=["Linear"],
    weights=_E4M3 | dict(strategy="channel", dynamic=False),
    input_activations=_E4M3 | dict(strategy="token", dynamic=True),
)
FP8_BY_ROWS = dict(
    quant_method="compressed-tensors",
    format="float-quantized",
    quantization_status="compressed",
    config_groups=dict(group_0=_ROWS_GROUP),
    ignore=["lm_head", r"re:.*\.gate$"],
)
_INT4_WEIGHTS = dict(type="int", num_bits=4, strategy="group", group_size=GROUP, symmetric=True, dynamic=False)
INT4 = dict(  # As Kimi K2.5 has it.
    quant_method="compressed-tensors",
    format="pack-quantized",
    quantization_status="compressed",
    config_groups=dict(group_0=dict(targets=["Linear"], weights=_INT4_WEIGHTS, input_activations=None)),
    ignore=["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
)
MODEL_OPTIMIZER = dict(quantization=dict(quant_algo="FP8", kv_cache_quant_algo="FP8", exclude_modules=["lm_head"]))


class Quantised(NamedTuple):
    folder: Path  # For the engine.
    oracle: Path  # For transformers: `assert_matches(model.oracle, ...)`.


def quantised_model(
    source, *, dense="fp8", experts="fp8", scales="float32", leaf="weight_scale_inv", plain=PLAIN, renames=(), on="cpu"
):
    """Quantises the model in folder `source`, whose adapters then fit both results.

    `dense` is "fp8" or None, and `experts` (the routed ones) also "mxfp4" or "int4". FP8's `scales` are "float32",
    "bfloat16" or "e8m0", and are named `leaf`; or "rows", for compressed-tensors' one for each row; or "tensor", for
    NVIDIA's one for each matrix. Names that match `plain` are left alone.
    `renames` are (regular expression, text) pairs for the packed checkpoint's names. gpt-oss gets `_blocks` and
    `_scales`; all other experts a tensor each.
    """

    def build(folder):
        config = json.loads((source / "config.json").read_text())
        scale_leaf = "weight_scale" if scales in ("rows", "tensor") else leaf
        packer = _Packer(dense, experts, scales, scale_leaf, plain, config["model_type"] == "gpt_oss", on)
        packed, expanded = {}, {}
        for name, tensor in sorted(load_tensors(source).items()):
            expanded[name] = packer.pack(name, tensor, packed)
        for pattern, text in renames:
            packed = {re.sub(pattern, text, name): tensor for name, tensor in packed.items()}
        save_checkpoint(folder / "packed", packed, config | _config_fields(dense, experts, scales))
        if scales == "tensor":
            (folder / "packed" / "hf_quant_config.json").write_text(json.dumps(MODEL_OPTIMIZER))
        save_checkpoint(folder / "oracle", expanded, config)

    folder = cached_folder("quantised", [source.name, dense, experts, scales, leaf, plain, renames, on], build)
    return Quantised(folder / "packed", folder / "oracle")


def load_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def save_checkpoint(folder, tensors, config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def pack_fp8(weight, scales="float32", generator=None):
    """E4M3 codes [out, in], and a scale for each block. A generator spreads the scales, so that a wrong one shows."""
    rows, cols = weight.shape
    padded = F.pad(weight.float().abs(), (0, -cols % BLOCK, 0, -rows % BLOCK))
    scale = (padded.view(len(padded) // BLOCK, BLOCK, -1, BLOCK).amax((1, 3)) / 448).clamp_min(2.0**-126)
    if generator is not None:
        scale *= 2.0 ** torch.randint(6, scale.shape, generator=generator, device=scale.device)
    stored = _to_e8m0(scale).view(torch.float8_e8m0fnu) if scales == "e8m0" else scale.to(getattr(torch, scales))
    return (weight.float() / _by_element(stored, weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn), stored


def pack_fp8_rows(weight, generator):
    """E4M3 codes [out, in] and scales [out, 1], which are spread so that a wrong one shows."""
    scale = weight.float().abs().amax(1, keepdim=True) / 448
    scale *= 2.0 ** torch.randint(6, scale.shape, generator=generator, device=scale.device)
    return (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def unpack_fp8(codes, scales):
    return codes.float() * _by_element(scales, codes.shape)


def pack_mxfp4(weight):
    """U8 codes [..., in / 2] with the even input in the low half, and U8 exponents [..., in / 32]."""
    groups = weight.float().unflatten(-1, (-1, GROUP))
    exponents = _to_e8m0((groups.abs().amax(-1) / 6).clamp_min(2.0**-126))
    values = (groups / _from_e8m0(exponents)[..., None]).flatten(-2).contiguous()
    table = values.new_tensor(_E2M1)
    below, above = (torch.bucketize(values.abs(), (table[1:] + table[:-1]) / 2, right=right) for right in (False, True))
    codes = torch.where(below % 2 == 0, below, above) + 8 * values.signbit()  # Ties go to the even code.
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), exponents


def unpack_mxfp4(codes, exponents):
    codes = codes.view(torch.uint8).long()
    table = torch.tensor(_E2M1 + [-value for value in _E2M1], device=codes.device)
    values = table[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]
    return values * _from_e8m0(exponents).repeat_interleave(GROUP, -1)


def pack_int4(module, weight, divisor=7):
    """The tensors that stand for a matrix. Kimi's trainers divide by 7, and compressed-tensors by 7.5."""
    groups = weight.float().unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / divisor).clamp_min(1e-5)
    nibbles = ((groups / scales[..., None]).round().clamp(-8, 7) + 8).flatten(-2).to(torch.uint8)
    codes = (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).contiguous().view(torch.int32)
    leaves = dict(packed=codes, scale=scales.bfloat16(), shape=torch.tensor(weight.shape, dtype=torch.int32))
    return {f"{module}.weight_{leaf}": tensor for leaf, tensor in leaves.items()}


def unpack_int4(module, tensors):
    pairs = tensors[f"{module}.weight_packed"].view(torch.uint8)
    nibbles = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)
    return ((nibbles.bfloat16() - 8) * tensors[f"{module}.weight_scale"].repeat_interleave(GROUP, -1)).float()


def _to_e8m0(scale):
    """Rounds up."""
    mantissa, exponent = torch.frexp(scale)
    return (exponent - (mantissa == 0.5).int() + 127).to(torch.uint8)


def _from_e8m0(exponents):
    return (exponents.view(torch.uint8).int() << 23).view(torch.float32)


def _by_element(scales, shape):
    values = _from_e8m0(scales) if scales.dtype == torch.float8_e8m0fnu else scales.float()
    return values.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: shape[0], : shape[1]]


def _config_fields(dense, experts, scales):
    if scales == "tensor":
        return {}
    if scales == "rows":
        return dict(quantization_config=FP8_BY_ROWS)
    if experts == "int4":
        blocks = dict(targets=["re:.*"], weights=_E4M3 | dict(strategy="block", block_structure=[BLOCK, BLOCK]))
        mixed = dict(format="mixed-precision", config_groups=INT4["config_groups"] | dict(group_1=blocks), ignore=[])
        return dict(quantization_config=INT4 | (mixed if dense else {}))
    if dense is None and experts == "mxfp4":
        return dict(quantization_config=dict(quant_method="mxfp4"))
    fields = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[BLOCK, BLOCK])
    if scales == "e8m0":
        fields["scale_fmt"] = "ue8m0"
    return dict(quantization_config=fields) | (dict(expert_dtype="fp4") if experts == "mxfp4" else {})


class _Packer:
    def __init__(self, dense, experts, scales, leaf, plain, gpt_oss, on):
        self.dense, self.experts, self.scales, self.leaf = dense, experts, scales, leaf
        self.plain, self.gpt_oss, self.on = plain, gpt_oss, on
        self.generator = torch.Generator(on).manual_seed(0)

    def pack(self, name, tensor, packed):
        """Adds what stands for a tensor to `packed`, and returns what that expands to, in BF16 if that is exact."""
        kind = self.experts if ".experts." in name else self.dense
        stacked = re.search(r"\.experts\.(gate_up|down)_proj$", name)
        if kind is None or re.search(self.plain, name) or not (stacked or (tensor.ndim == 2 and ".weight" in name)):
            packed[name] = tensor
            return tensor
        tensor = tensor.to(self.on)
        if not stacked:
            expanded = self._matrix(name.removesuffix(".weight"), tensor, kind, packed)
        elif self.gpt_oss:
            codes, exponents = pack_mxfp4(tensor.mT)
            packed |= {f"{name}_blocks": codes.unflatten(-1, (-1, GROUP // 2)), f"{name}_scales": exponents}
            expanded = unpack_mxfp4(codes, exponents).mT
        else:
            prefix, parts = name.rpartition(".")[0], stacked[1].split("_")
            matrices = [
                self._matrix(f"{prefix}.{expert}.{part}_proj", matrix, kind, packed)
                for expert, whole in enumerate(tensor)
                for part, matrix in zip(parts, whole.chunk(len(parts)), strict=True)
            ]
            expanded = torch.cat(matrices).view(tensor.shape)
        return (expanded.bfloat16() if expanded.bfloat16().float().equal(expanded) else expanded).cpu()

    def _matrix(self, module, weight, kind, packed):
        if kind == "int4":
            tensors = pack_int4(module, weight, divisor=7.5)
            packed |= {name: tensor.cpu() for name, tensor in tensors.items()}
            return unpack_int4(module, tensors)
        if self.scales == "rows":
            codes, scales = pack_fp8_rows(weight, self.generator)
            expanded = codes.float() * scales
        elif self.scales == "tensor":
            scales = weight.float().abs().max() / 448
            codes = (weight.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
            expanded = codes.float() * scales
            packed[f"{module}.input_scale"] = torch.tensor(0.5)
            if module.endswith(("k_proj", "v_proj")):
                packed[f"{module}.{module[-6]}_scale"] = torch.tensor(0.5)
        elif kind == "fp8":
            codes, scales = pack_fp8(weight, self.scales, self.generator)
            expanded = unpack_fp8(codes, scales)
        else:
            codes, scales = pack_mxfp4(weight)
            expanded = unpack_mxfp4(codes, scales)
            codes, scales = codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)
        packed |= {f"{module}.weight": codes.cpu(), f"{module}.{self.leaf}": scales.cpu()}
        return expanded
