"""The configs of released checkpoints, and the names, types and shapes of their tensors, written out by hand."""

import json
from math import ceil, prod

_FP8 = dict(activation_scheme="dynamic", fmt="e4m3", quant_method="fp8", weight_block_size=[128, 128])
_YARN = dict(beta_fast=32, beta_slow=1, original_max_position_embeddings=4096)
_DEEPSEEK = dict(
    torch_dtype="bfloat16",
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    max_position_embeddings=163840,
    moe_layer_freq=1,
    rope_theta=10000,
)
CONFIGS = {
    "DeepSeek-V3": _DEEPSEEK
    | dict(model_type="deepseek_v3", vocab_size=129280, hidden_size=7168, num_attention_heads=128, q_lora_rank=1536)
    | dict(num_hidden_layers=61, first_k_dense_replace=3, num_nextn_predict_layers=1, intermediate_size=18432)
    | dict(n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048)
    | dict(n_group=8, topk_group=4, topk_method="noaux_tc", scoring_func="sigmoid", norm_topk_prob=True, ep_size=1)
    | dict(rope_scaling=_YARN | dict(type="yarn", factor=40, mscale=1.0, mscale_all_dim=1.0), quantization_config=_FP8),
    "DeepSeek-V2-Lite": _DEEPSEEK
    | dict(model_type="deepseek_v2", vocab_size=102400, hidden_size=2048, num_attention_heads=16, q_lora_rank=None)
    | dict(num_hidden_layers=27, first_k_dense_replace=1, intermediate_size=10944)
    | dict(n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6, moe_intermediate_size=1408)
    | dict(n_group=1, topk_group=1, topk_method="greedy", scoring_func="softmax", norm_topk_prob=False)
    | dict(rope_scaling=_YARN | dict(type="yarn", factor=40, mscale=0.707, mscale_all_dim=0.707)),
    "Qwen3-30B-A3B-FP8": dict(model_type="qwen3_moe", torch_dtype="bfloat16", vocab_size=151936, hidden_size=2048)
    | dict(num_hidden_layers=48, num_attention_heads=32, num_key_value_heads=4, head_dim=128, intermediate_size=6144)
    | dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True, mlp_only_layers=[])
    | dict(max_position_embeddings=40960, rope_theta=1e6, rope_scaling=None, sliding_window=None)
    | dict(quantization_config=_FP8 | dict(modules_to_not_convert=["lm_head", "model.layers.0.mlp.gate"])),
    "gpt-oss-20b": dict(model_type="gpt_oss", vocab_size=201088, hidden_size=2880, intermediate_size=2880)
    | dict(num_hidden_layers=24, num_attention_heads=64, num_key_value_heads=8, head_dim=64, attention_bias=True)
    | dict(num_local_experts=32, num_experts_per_tok=4, experts_per_token=4, swiglu_limit=7.0, hidden_act="silu")
    | dict(max_position_embeddings=131072, initial_context_length=4096, sliding_window=128, rope_theta=150000)
    | dict(rope_scaling=_YARN | dict(rope_type="yarn", factor=32.0, truncate=False))
    | dict(quantization_config=dict(quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn"])),
}
_BYTES = dict(F32=4, BF16=2, F8_E4M3=1, U8=1)


def tensors_of(config):
    """{name: (type, shape)}."""
    hidden, layers, family = config["hidden_size"], config["num_hidden_layers"], config["model_type"]
    vocabulary = ("BF16", [config["vocab_size"], hidden])
    tensors = {"model.embed_tokens.weight": vocabulary, "lm_head.weight": vocabulary} | _norms(hidden, "model.norm")
    for index in range(layers + config.get("num_nextn_predict_layers", 0)):
        layer = _norms(hidden, "input_layernorm", "post_attention_layernorm")
        layer |= dict(gpt_oss=_gpt_oss, qwen3_moe=_qwen3).get(family, _deepseek)(config, index)
        if index == layers:
            layer |= _norms(hidden, "enorm", "hnorm", "shared_head.norm") | _matrix("eh_proj", hidden, 2 * hidden)
            layer |= {"embed_tokens.weight": vocabulary, "shared_head.head.weight": vocabulary}
        tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return tensors


def write_hollow_checkpoint(folder, config):
    """A header, and a hole in place of the values, which takes no room on disk."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors_of(config).items():
        header[name] = dict(dtype=dtype, shape=shape, data_offsets=[end, end := end + _BYTES[dtype] * prod(shape)])
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def _norms(width, *modules):
    return {f"{module}.weight": ("BF16", [width]) for module in modules}


def _matrix(module, rows, cols, scales=None):
    if scales is None:
        return {f"{module}.weight": ("BF16", [rows, cols])}
    blocks = [ceil(rows / 128), ceil(cols / 128)]
    return {f"{module}.weight": ("F8_E4M3", [rows, cols]), f"{module}.weight_scale_inv": (scales, blocks)}


def _mlps(modules, width, hidden, scales):
    tensors = {}
    for module in modules:
        for leaf, shape in dict(gate_proj=(width, hidden), up_proj=(width, hidden), down_proj=(hidden, width)).items():
            tensors |= _matrix(f"{module}.{leaf}", *shape, scales)
    return tensors


def _attention(shapes, scales=None):
    return {k: v for leaf, shape in shapes.items() for k, v in _matrix(f"self_attn.{leaf}", *shape, scales).items()}


def _grouped_shapes(config):
    hidden = config["hidden_size"]
    q, kv = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    return dict(q_proj=(q, hidden), k_proj=(kv, hidden), v_proj=(kv, hidden), o_proj=(hidden, q))


def _experts(config, count, scales):
    hidden, modules = config["hidden_size"], [f"mlp.experts.{expert}" for expert in range(count)]
    return _matrix("mlp.gate", count, hidden) | _mlps(modules, config["moe_intermediate_size"], hidden, scales)


def _qwen3(config, _index):
    norms = _norms(config["head_dim"], "self_attn.q_norm", "self_attn.k_norm")
    return norms | _attention(_grouped_shapes(config), "BF16") | _experts(config, config["num_experts"], "BF16")


def _deepseek(config, index):
    hidden, heads, query_rank = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    scales = "F32" if "quantization_config" in config else None
    tensors = _norms(512, "self_attn.kv_a_layernorm")
    shapes = dict(kv_a_proj_with_mqa=(576, hidden), kv_b_proj=(256 * heads, 512), o_proj=(hidden, 128 * heads))
    if query_rank:
        shapes |= dict(q_a_proj=(query_rank, hidden), q_b_proj=(192 * heads, query_rank))
        tensors |= _norms(query_rank, "self_attn.q_a_layernorm")
    else:
        shapes["q_proj"] = (192 * heads, hidden)
    tensors |= _attention(shapes, scales)
    if index < config["first_k_dense_replace"]:
        return tensors | _mlps(["mlp"], config["intermediate_size"], hidden, scales)
    if config["topk_method"] == "noaux_tc":
        tensors["mlp.gate.e_score_correction_bias"] = ("F32", [config["n_routed_experts"]])
    shared = _mlps(["mlp.shared_experts"], config["n_shared_experts"] * config["moe_intermediate_size"], hidden, scales)
    return tensors | shared | _experts(config, config["n_routed_experts"], scales)


def _gpt_oss(config, _index):
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    tensors = _attention(_grouped_shapes(config)) | _matrix("mlp.router", experts, hidden)
    tensors |= {name.replace(".weight", ".bias"): ("BF16", shape[:1]) for name, (_, shape) in tensors.items()}
    tensors["self_attn.sinks"] = ("BF16", [config["num_attention_heads"]])
    for stack, (rows, cols) in dict(gate_up_proj=(2 * width, hidden), down_proj=(hidden, width)).items():
        tensors[f"mlp.experts.{stack}_blocks"] = ("U8", [experts, rows, cols // 32, 16])
        tensors[f"mlp.experts.{stack}_scales"] = ("U8", [experts, rows, cols // 32])
        tensors[f"mlp.experts.{stack}_bias"] = ("BF16", [experts, rows])
    return tensors
