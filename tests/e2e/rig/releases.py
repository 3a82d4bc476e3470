"""Released checkpoints at full size, as their configs and tensor headers. The files are sparse, and take no room."""

import json
import math
import struct

_BYTES = {"BF16": 2, "F32": 4, "I64": 8, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1}
_FP8 = dict(activation_scheme="dynamic", fmt="e4m3", quant_method="fp8", weight_block_size=[128, 128])
_YARN = dict(type="yarn", beta_fast=32, beta_slow=1)
_COMMON = dict(
    attention_bias=False,
    hidden_act="silu",
    index_head_dim=128,
    moe_intermediate_size=2048,
    n_routed_experts=256,
    n_shared_experts=1,
    norm_topk_prob=True,
    num_nextn_predict_layers=1,
    qk_rope_head_dim=64,
    tie_word_embeddings=False,
    topk_method="noaux_tc",
)
_DEEPSEEK = dict(
    _COMMON,
    eos_token_id=1,
    index_n_heads=64,
    quantization_config=dict(_FP8, scale_fmt="ue8m0"),
    rms_norm_eps=1e-6,
    rope_theta=10000,
    torch_dtype="bfloat16",
    vocab_size=129280,
)
_LATENT = dict(
    first_k_dense_replace=3,
    index_topk=2048,
    kv_lora_rank=512,
    moe_layer_freq=1,
    num_experts_per_tok=8,
    routed_scaling_factor=2.5,
    scoring_func="sigmoid",
)
_V32 = dict(
    _DEEPSEEK | _LATENT,
    model_type="deepseek_v32",
    hidden_size=7168,
    intermediate_size=18432,
    max_position_embeddings=163840,
    n_group=8,
    num_attention_heads=128,
    num_hidden_layers=61,
    num_key_value_heads=128,
    q_lora_rank=1536,
    qk_nope_head_dim=128,
    rope_scaling=dict(_YARN, factor=40, mscale=1.0, mscale_all_dim=1.0, original_max_position_embeddings=4096),
    topk_group=4,
    v_head_dim=128,
)
_GLM_5 = dict(
    _COMMON | _LATENT,
    model_type="glm_moe_dsa",
    dtype="bfloat16",
    eos_token_id=[154820, 154827, 154829],
    head_dim=64,
    hidden_size=6144,
    index_n_heads=32,
    indexer_rope_interleave=True,
    intermediate_size=12288,
    max_position_embeddings=202752,
    n_group=1,
    num_attention_heads=64,
    num_hidden_layers=78,
    num_key_value_heads=64,
    q_lora_rank=2048,
    qk_head_dim=256,
    qk_nope_head_dim=192,
    rms_norm_eps=1e-5,
    rope_interleave=True,
    rope_parameters=dict(rope_theta=1000000, rope_type="default"),
    topk_group=1,
    v_head_dim=256,
    vocab_size=154880,
)
_GLM_52_FP8 = dict(
    _GLM_5,
    head_dim=192,
    index_share_for_mtp_iteration=True,
    index_skip_topk_offset=3,
    index_topk_freq=4,
    index_topk_pattern=None,
    indexer_types=["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(78)],
    max_position_embeddings=1048576,
    mlp_layer_types=["dense"] * 3 + ["sparse"] * 75,
    quantization_config=dict(_FP8, modules_to_not_convert=["lm_head", "model.layers.0.self_attn.indexers_proj"]),
    rope_parameters=dict(rope_theta=8000000, rope_type="default"),
)
_FLASH = dict(
    _DEEPSEEK,
    model_type="deepseek_v4",
    compress_ratios=[0, 0, *[4, 128] * 20, 4, 0],
    compress_rope_theta=160000,
    expert_dtype="fp4",
    hc_eps=1e-6,
    hc_mult=4,
    hc_sinkhorn_iters=20,
    head_dim=512,
    hidden_size=4096,
    index_topk=512,
    max_position_embeddings=1048576,
    num_attention_heads=64,
    num_experts_per_tok=6,
    num_hash_layers=3,
    num_hidden_layers=43,
    num_key_value_heads=1,
    o_groups=8,
    o_lora_rank=1024,
    q_lora_rank=1024,
    rope_scaling=dict(_YARN, factor=16, original_max_position_embeddings=65536),
    routed_scaling_factor=1.5,
    scoring_func="sqrtsoftplus",
    sliding_window=128,
    swiglu_limit=10.0,
)
_PRO = dict(
    _FLASH,
    compress_ratios=[128, 128, *[4, 128] * 29, 4, 0],
    hidden_size=7168,
    index_topk=1024,
    moe_intermediate_size=3072,
    n_routed_experts=384,
    num_attention_heads=128,
    num_hidden_layers=61,
    o_groups=16,
    q_lora_rank=1536,
    routed_scaling_factor=2.5,
)
RELEASES = {
    "DeepSeek-V3.2": _V32,
    "GLM-5": _GLM_5,
    "GLM-5.2-FP8": _GLM_52_FP8,
    "DeepSeek-V4-Flash": _FLASH,
    "DeepSeek-V4-Flash-Base": dict(_FLASH, expert_dtype="fp8"),
    "DeepSeek-V4-Pro": _PRO,
}


def _plain(module, *shape, dtype="BF16"):
    return {f"{module}.weight": (dtype, shape)}


def _fp8(module, rows, cols, leaf, dtype):
    scales = (math.ceil(rows / 128), math.ceil(cols / 128))
    return _plain(module, rows, cols, dtype="F8_E4M3") | {f"{module}.{leaf}": (dtype, scales)}


def _mxfp4(module, rows, cols):
    return _plain(module, rows, cols // 2, dtype="I8") | {f"{module}.scale": ("F8_E8M0", (rows, cols // 32))}


def _mlp(matrix, module, leaves, width, hidden):
    gate, up, down = (f"{module}.{leaf}" for leaf in leaves)
    return matrix(gate, width, hidden) | matrix(up, width, hidden) | matrix(down, hidden, width)


def _latent_tensors(config):
    hidden, heads, latent = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    nope, value, layers = config["qk_nope_head_dim"], config["v_head_dim"], config["num_hidden_layers"]
    experts, vocabulary = config["n_routed_experts"], config["vocab_size"]
    deepseek = config["model_type"] == "deepseek_v32"

    def matrix(*place):
        return _fp8(*place, "weight_scale_inv", "F32") if "quantization_config" in config else _plain(*place)

    def mlp(module, width):
        return _mlp(matrix, module, ("gate_proj", "up_proj", "down_proj"), width, hidden)

    tensors = _plain("model.embed_tokens", vocabulary, hidden) | _plain("lm_head", vocabulary, hidden)
    tensors |= _plain("model.norm", hidden)
    for layer, kind in enumerate([*config.get("indexer_types", ["full"] * layers), "full"]):
        own = _plain("input_layernorm", hidden) | _plain("post_attention_layernorm", hidden)
        own |= matrix("self_attn.q_a_proj", latent, hidden) | _plain("self_attn.q_a_layernorm", latent)
        own |= matrix("self_attn.kv_a_proj_with_mqa", 576, hidden) | _plain("self_attn.kv_a_layernorm", 512)
        own |= matrix("self_attn.q_b_proj", heads * (nope + 64), latent)
        own |= matrix("self_attn.kv_b_proj", heads * (nope + value), 512)
        own |= matrix("self_attn.o_proj", hidden, heads * value)
        if kind == "full":
            own |= matrix("self_attn.indexer.wq_b", config["index_n_heads"] * 128, latent)
            own |= matrix("self_attn.indexer.wk", 128, hidden)
            own |= _plain("self_attn.indexer.weights_proj", config["index_n_heads"], hidden)
            for leaf in ("weight", "bias"):
                own[f"self_attn.indexer.k_norm.{leaf}"] = ("F32" if deepseek else "BF16", (128,))
        if layer < config["first_k_dense_replace"]:
            own |= mlp("mlp", config["intermediate_size"])
        else:
            own |= _plain("mlp.gate", experts, hidden) | {"mlp.gate.e_score_correction_bias": ("F32", (experts,))}
            for module in ["shared_experts", *(f"experts.{expert}" for expert in range(experts))]:
                own |= mlp(f"mlp.{module}", config["moe_intermediate_size"])
        if layer == layers:
            own |= _plain("enorm", hidden) | _plain("hnorm", hidden) | _plain("shared_head.norm", hidden)
            own |= _plain("eh_proj", hidden, 2 * hidden)
            for repeated in ("embed_tokens", "shared_head.head") if deepseek else ():
                own |= _plain(repeated, vocabulary, hidden)
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in own.items()}
    return tensors


def _v4_tensors(config):
    hidden, heads, latent = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    experts, vocabulary, narrow = config["n_routed_experts"], config["vocab_size"], config["o_groups"] * 1024
    layers, fp4 = config["num_hidden_layers"], config["expert_dtype"] == "fp4"

    def matrix(*place):
        return _fp8(*place, "scale", "F8_E8M0" if fp4 else "F32")

    def mixer(name, mixes, scales):
        shapes = dict(fn=(mixes, 4 * hidden), base=(mixes,), scale=(scales,))
        return {f"hc_{name}_{leaf}": ("F32", shape) for leaf, shape in shapes.items()}

    def compressor(module, ratio, width):
        rows = 2 * width if ratio == 4 else width
        own = _plain(f"{module}.wkv", rows, hidden) | _plain(f"{module}.wgate", rows, hidden)
        return own | _plain(f"{module}.norm", width) | {f"{module}.ape": ("F32", (ratio, rows))}

    def mlp(matrix, module):
        return _mlp(matrix, module, ("w1", "w3", "w2"), config["moe_intermediate_size"], hidden)

    end = _plain("norm", hidden) | mixer("head", 4, 1)
    tensors = _plain("embed", vocabulary, hidden) | _plain("head", vocabulary, hidden) | end
    for layer, ratio in enumerate(config["compress_ratios"]):
        own = _plain("attn_norm", hidden) | _plain("ffn_norm", hidden) | mixer("attn", 24, 3) | mixer("ffn", 24, 3)
        own |= matrix("attn.wq_a", latent, hidden) | _plain("attn.q_norm", latent)
        own |= matrix("attn.wkv", 512, hidden) | _plain("attn.kv_norm", 512)
        own |= matrix("attn.wq_b", heads * 512, latent) | {"attn.attn_sink": ("F32", (heads,))}
        own |= matrix("attn.wo_a", narrow, 4096) | matrix("attn.wo_b", hidden, narrow)
        if ratio:
            own |= compressor("attn.compressor", ratio, 512)
        if ratio == 4:
            own |= compressor("attn.indexer.compressor", 4, 128) | matrix("attn.indexer.wq_b", 8192, latent)
            own |= _plain("attn.indexer.weights_proj", 64, hidden)
        own |= _plain("ffn.gate", experts, hidden) | mlp(matrix, "ffn.shared_experts")
        if layer < config["num_hash_layers"]:
            own["ffn.gate.tid2eid"] = ("I64", (vocabulary, 6))
        else:
            own["ffn.gate.bias"] = ("F32", (experts,))
        for expert in range(experts):
            own |= mlp(_mxfp4 if fp4 else matrix, f"ffn.experts.{expert}")
        for side in "eh" if layer >= layers else "":
            own |= end | _plain(f"{side}norm", hidden) | matrix(f"{side}_proj", hidden, hidden)
        prefix = f"layers.{layer}" if layer < layers else f"mtp.{layer - layers}"
        tensors |= {f"{prefix}.{name}": tensor for name, tensor in own.items()}
    return tensors


def write_hollow_checkpoint(folder, config):
    """Returns the number of tensors and of their bytes, as the release's index gives them."""
    header, size = {}, 0
    tensors = (_v4_tensors if config["model_type"] == "deepseek_v4" else _latent_tensors)(config)
    for name, (dtype, shape) in tensors.items():
        start, size = size, size + math.prod(shape) * _BYTES[dtype]
        header[name] = dict(dtype=dtype, shape=shape, data_offsets=(start, size))
    text = json.dumps(header).encode()
    (folder / "config.json").write_text(json.dumps(config))
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)
    return len(header), size
