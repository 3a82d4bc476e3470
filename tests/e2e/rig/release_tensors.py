"""The tensors of `releases.RELEASES` at full size, as headers alone. The files are sparse, and take no room."""

import functools
import json
import math
import struct

_BYTES = {"BF16": 2, "F32": 4, "I64": 8, "I32": 4, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1}


def _plain(module, *shape, dtype="BF16"):
    return {f"{module}.weight": (dtype, shape)}


def _within(module, tensors):
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def _fp8(module, rows, cols, leaf, dtype):
    scales = (math.ceil(rows / 128), math.ceil(cols / 128))
    return _plain(module, rows, cols, dtype="F8_E4M3") | {f"{module}.{leaf}": (dtype, scales)}


def _mxfp4(module, rows, cols):
    return _plain(module, rows, cols // 2, dtype="I8") | {f"{module}.scale": ("F8_E8M0", (rows, cols // 32))}


def _int4(module, rows, cols):
    leaves = dict(packed=("I32", (rows, cols // 8)), scale=("BF16", (rows, cols // 32)), shape=("I32", (2,)))
    return {f"{module}.weight_{leaf}": tensor for leaf, tensor in leaves.items()}


def _mlp(matrix, module, leaves, width, hidden):
    gate, up, down = (f"{module}.{leaf}" for leaf in leaves)
    return matrix(gate, width, hidden) | matrix(up, width, hidden) | matrix(down, hidden, width)


def _matrix(config, module, rows, cols):
    quantisation = config.get("quantization_config", {})
    method = quantisation.get("quant_method")
    if quantisation.get("format") == "pack-quantized":
        return (_int4 if module.startswith("experts.") else _plain)(module, rows, cols)
    if method == "modelopt":
        scales = {f"{module}.{leaf}_scale": ("F32", ()) for leaf in ("weight", "input")}
        return _plain(module, rows, cols, dtype="F8_E4M3") | scales
    if method == "compressed-tensors":
        return _plain(module, rows, cols, dtype="F8_E4M3") | {f"{module}.weight_scale": ("F32", (rows, 1))}
    return _fp8(module, rows, cols, "weight_scale_inv", "F32") if method else _plain(module, rows, cols)


def _latent_attention(config, layer):
    hidden, heads, latent = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    nope, value, matrix = config["qk_nope_head_dim"], config["v_head_dim"], functools.partial(_matrix, config)
    own = matrix("q_a_proj", latent, hidden) | _plain("q_a_layernorm", latent)
    own |= matrix("kv_a_proj_with_mqa", 576, hidden) | _plain("kv_a_layernorm", 512)
    own |= matrix("q_b_proj", heads * (nope + 64), latent) | matrix("kv_b_proj", heads * (nope + value), 512)
    own |= matrix("o_proj", hidden, heads * value)
    if "index_n_heads" in config and config.get("indexer_types", [])[layer : layer + 1] != ["shared"]:
        own |= matrix("indexer.wq_b", config["index_n_heads"] * 128, latent) | matrix("indexer.wk", 128, hidden)
        own |= _plain("indexer.weights_proj", config["index_n_heads"], hidden)
        for leaf in ("weight", "bias"):
            own[f"indexer.k_norm.{leaf}"] = ("F32" if config["model_type"] == "deepseek_v32" else "BF16", (128,))
    return own


def _grouped_attention(config):
    hidden, family = config["hidden_size"], config["model_type"]
    queries, keys = (128 * config[key] for key in ("num_attention_heads", "num_key_value_heads"))
    own = _matrix(config, "o_proj", hidden, queries)
    for side, rows in dict(q=queries, k=keys, v=keys).items():
        own |= _matrix(config, f"{side}_proj", rows, hidden)
        if family in ("qwen2", "glm4_moe"):
            own[f"{side}_proj.bias"] = ("BF16", (rows,))
        if config.get("use_qk_norm") and side != "v":
            own |= _plain(f"{side}_norm", rows if family == "minimax_m2" else 128)
    return own


def _feed_forward(config, layer):
    hidden, matrix = config["hidden_size"], functools.partial(_matrix, config)
    if config["model_type"] == "minimax_m2":
        experts, width = config["num_local_experts"], config["intermediate_size"]
        own = _plain("gate", experts, hidden, dtype="F32") | {"e_score_correction_bias": ("F32", (experts,))}
        for expert in range(experts):
            own |= _mlp(matrix, f"experts.{expert}", ("w1", "w3", "w2"), width, hidden)
        return _within("block_sparse_moe", own)
    leaves = ("gate_proj", "up_proj", "down_proj")
    if layer < config.get("first_k_dense_replace", math.inf):
        return _mlp(matrix, "mlp", leaves, config["intermediate_size"], hidden)
    experts = config["n_routed_experts"]
    own = _plain("gate", experts, hidden) | {"gate.e_score_correction_bias": ("F32", (experts,))}
    for module in ["shared_experts", *(f"experts.{expert}" for expert in range(experts))]:
        own |= _mlp(matrix, module, leaves, config["moe_intermediate_size"], hidden)
    return _within("mlp", own)


def _decoder_tensors(config):
    hidden, vocabulary, layers = config["hidden_size"], config["vocab_size"], config["num_hidden_layers"]
    tensors = _plain("model.embed_tokens", vocabulary, hidden) | _plain("lm_head", vocabulary, hidden)
    tensors |= _plain("model.norm", hidden)
    for layer in range(layers + config.get("num_nextn_predict_layers", 0)):
        attention = _latent_attention(config, layer) if "kv_lora_rank" in config else _grouped_attention(config)
        own = _plain("input_layernorm", hidden) | _plain("post_attention_layernorm", hidden)
        own |= _within("self_attn", attention) | _feed_forward(config, layer)
        if layer == layers:
            own |= _plain("enorm", hidden) | _plain("hnorm", hidden) | _plain("shared_head.norm", hidden)
            own |= _plain("eh_proj", hidden, 2 * hidden)
            for repeated in () if config["model_type"] == "glm_moe_dsa" else ("embed_tokens", "shared_head.head"):
                own |= _plain(repeated, vocabulary, hidden)
        tensors |= _within(f"model.layers.{layer}", own)
    return tensors


def _kimi_k25_tensors(config):
    """With one tensor of each kind from the vision tower."""
    vision = _plain("vision_tower.patch_embed.proj", 1152, 3, 14, 14) | _plain("mm_projector.proj.2", 7168, 4608)
    vision |= _plain("vision_tower.encoder.blocks.26.wqkv", 3456, 1152)
    return vision | _within("language_model", _decoder_tensors(config["text_config"]))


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
        tensors |= _within(prefix, own)
    return tensors


def _qwen_hybrid_tensors(outer):
    """Qwen3-Next, or Qwen3.5 with one tensor of its vision tower."""
    config, matrix = outer.get("text_config", outer), functools.partial(_matrix, outer)
    wrapped = config is not outer
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    queries, keys, values = 256 * config["num_attention_heads"], 256 * config["num_key_value_heads"], 128 * heads

    linear = _plain("conv1d", 4096 + values, 1, 4) | matrix("out_proj", hidden, values)
    kept = "F32" if wrapped else "BF16"
    linear |= _plain("norm", 128, dtype=kept) | dict(A_log=(kept, (heads,)), dt_bias=("BF16", (heads,)))
    if wrapped:
        linear |= matrix("in_proj_qkv", 4096 + values, hidden) | matrix("in_proj_z", values, hidden)
        linear |= _plain("in_proj_a", heads, hidden) | _plain("in_proj_b", heads, hidden)
    else:
        linear |= matrix("in_proj_qkvz", 4096 + 2 * values, hidden) | _plain("in_proj_ba", 2 * heads, hidden)
    full = matrix("q_proj", 2 * queries, hidden) | matrix("k_proj", keys, hidden) | matrix("v_proj", keys, hidden)
    full |= matrix("o_proj", hidden, queries) | _plain("q_norm", 256) | _plain("k_norm", 256)

    def feed_forward(fused):
        leaves = ("gate_proj", "up_proj", "down_proj")
        if "num_experts" not in config:
            return _mlp(matrix, "mlp", leaves, config["intermediate_size"], hidden)
        experts, width = config["num_experts"], config["moe_intermediate_size"]
        own = _plain("gate", experts, hidden) | _plain("shared_expert_gate", 1, hidden)
        for module in ["shared_expert", *(f"experts.{expert}" for expert in range(0 if fused else experts))]:
            own |= _mlp(matrix, module, leaves, width, hidden)
        if fused:
            own["experts.gate_up_proj"] = ("BF16", (experts, 2 * width, hidden))
            own["experts.down_proj"] = ("BF16", (experts, hidden, width))
        return _within("mlp", own)

    def layer(is_full, fused):
        norms = _plain("input_layernorm", hidden) | _plain("post_attention_layernorm", hidden)
        return norms | feed_forward(fused) | (_within("self_attn", full) if is_full else _within("linear_attn", linear))

    text = _plain("embed_tokens", config["vocab_size"], hidden) | _plain("norm", hidden)
    for index in range(config["num_hidden_layers"]):
        text |= _within(f"layers.{index}", layer(index % 4 == 3, wrapped and "quantization_config" not in outer))
    head = _plain("fc", hidden, 2 * hidden) | _within("layers.0", layer(True, False)) | _plain("norm", hidden)
    head |= _plain("pre_fc_norm_embedding", hidden) | _plain("pre_fc_norm_hidden", hidden)
    tensors = _within("model.language_model" if wrapped else "model", text) | _within("mtp", head)
    vision = _plain("model.visual.patch_embed.proj", 1152, 3, 2, 16, 16) if wrapped else {}
    return tensors | vision | _plain("lm_head", config["vocab_size"], hidden)


def _nemotron_tensors(config):
    hidden, heads, experts = config["hidden_size"], config["mamba_num_heads"], config["n_routed_experts"]
    inner, latent, matrix = 64 * heads, config.get("moe_latent_size"), functools.partial(_matrix, config)

    def mlp(module, width, inputs):
        return matrix(f"{module}.up_proj", width, inputs) | matrix(f"{module}.down_proj", inputs, width)

    mamba = matrix("in_proj", 2 * inner + 2048 + heads, hidden) | matrix("out_proj", hidden, inner)
    mamba |= _plain("conv1d", inner + 2048, 1, 4) | {"conv1d.bias": ("BF16", (inner + 2048,))} | _plain("norm", inner)
    mamba |= {name: ("F32", (heads,)) for name in ("A_log", "D", "dt_bias")}
    moe = _plain("gate", experts, hidden, dtype="F32") | {"gate.e_score_correction_bias": ("F32", (experts,))}
    moe |= mlp("shared_experts", config["moe_shared_expert_intermediate_size"], hidden)
    for expert in range(experts):
        moe |= mlp(f"experts.{expert}", config["moe_intermediate_size"], latent or hidden)
    if latent:
        moe |= matrix("fc1_latent_proj", latent, hidden) | matrix("fc2_latent_proj", hidden, latent)
    attention = _grouped_attention(config)
    mixers = {"M": mamba, "mamba": mamba, "E": moe, "moe": moe, "*": attention, "attention": attention}

    tensors = _plain("embeddings", config["vocab_size"], hidden) | _plain("norm_f", hidden)
    for index, kind in enumerate(config.get("layers_block_type") or config["hybrid_override_pattern"]):
        tensors |= _within(f"layers.{index}", _plain("norm", hidden) | _within("mixer", mixers[kind]))
    head = _plain("mtp.layers.0.eh_proj", hidden, 2 * hidden) if config.get("num_nextn_predict_layers") else {}
    return _within("backbone", tensors) | _plain("lm_head", config["vocab_size"], hidden) | head


def tensors_of(config):
    """{name: (type, shape)}."""
    special = dict(deepseek_v4=_v4_tensors, kimi_k25=_kimi_k25_tensors, nemotron_h=_nemotron_tensors)
    special |= dict(qwen3_next=_qwen_hybrid_tensors, qwen3_5_moe=_qwen_hybrid_tensors, qwen3_5=_qwen_hybrid_tensors)
    return special.get(config["model_type"], _decoder_tensors)(config)


def write_hollow_checkpoint(folder, config):
    """Returns the number of tensors and of their bytes, as the release's index gives them."""
    header, size = {}, 0
    for name, (dtype, shape) in tensors_of(config).items():
        start, size = size, size + math.prod(shape) * _BYTES[dtype]
        header[name] = dict(dtype=dtype, shape=shape, data_offsets=(start, size))
    text = json.dumps(header).encode()
    (folder / "config.json").write_text(json.dumps(config))
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)
    return len(header), size
