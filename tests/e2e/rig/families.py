"""Definitions of tiny models. Between them they use every config feature and storage form that the engine reads.

All have an odd vocabulary, a context of 512 and sizes that divide over 1, 2 and 4 ranks.
"""

FAMILIES = ["mixtral", "olmoe", "qwen3_moe", "granitemoe", "deepseek_v2", "deepseek_v3", "gpt_oss", "llama", "qwen3"]
MOE_FAMILIES = [name for name in FAMILIES if name not in ("llama", "qwen3")]
# These only recombine the layers of those above, so they run under fewer layouts, in test_families.py.
DERIVED_FAMILIES = ["qwen2", "mistral", "glm4_moe", "glm4_moe_lite", "minimax_m2", "kimi_k2", "kimi_k25"]
# These keep a recurrent state, and run in test_recurrent.py.
RECURRENT_FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h"]

VOCABULARY = 259
_COMMON = dict(
    vocab_size=VOCABULARY,
    max_position_embeddings=512,
    num_hidden_layers=2,
    rms_norm_eps=1e-3,  # Large enough that a wrong one shows.
    pad_token_id=None,
    bos_token_id=1,
    eos_token_id=2,
)
YARN = dict(rope_type="yarn", rope_theta=1000.0, factor=4.0, original_max_position_embeddings=128)


def rope(theta):
    return dict(rope_type="default", rope_theta=theta)


def gpt_oss_deviations(hidden, width):
    """One in twelve of the gate and up values passes the clamp, and the layer's output stays below 1."""
    return {"gate_up_proj": 4 * hidden**-0.5, "down_proj": 0.06 * width**-0.5, "proj_bias": 0.3, "sinks": 2}


# `dtype`, `fused`, `legacy_config` and `deviations` are described at `models.tiny_model`; the rest is the config.
DEFINITIONS = {
    "mixtral": dict(
        legacy_config=True,
        hidden_size=128,
        num_attention_heads=8,
        num_key_value_heads=2,
        intermediate_size=48,
        num_local_experts=8,
        num_experts_per_tok=2,
        sliding_window=40,
        rope_parameters=rope(5e4),
    ),
    "olmoe": dict(
        dtype="float16",
        legacy_config=True,
        hidden_size=96,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_bias=True,
        clip_qkv=1.5,
        intermediate_size=32,
        num_experts=16,
        num_experts_per_tok=4,
        rope_parameters=rope(2e3),
    ),
    "qwen3_moe": dict(
        fused=True,
        hidden_size=64,
        num_hidden_layers=3,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=32,
        mlp_only_layers=[1],
        intermediate_size=160,
        moe_intermediate_size=96,
        num_experts=16,
        num_experts_per_tok=4,
        norm_topk_prob=True,
        rope_parameters=YARN,
    ),
    "granitemoe": dict(
        dtype="float32",
        legacy_config=True,
        tie_word_embeddings=True,
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=4,
        intermediate_size=40,
        num_local_experts=12,
        num_experts_per_tok=3,
        embedding_multiplier=1.5,
        residual_multiplier=0.7,
        attention_multiplier=0.2,
        logits_scaling=1.3,
        rope_parameters=rope(3e4),
    ),
    "deepseek_v2": dict(
        legacy_config=True,
        hidden_size=64,
        num_attention_heads=4,
        q_lora_rank=40,
        kv_lora_rank=32,
        qk_nope_head_dim=24,
        qk_rope_head_dim=8,
        v_head_dim=16,
        first_k_dense_replace=1,
        intermediate_size=112,
        moe_intermediate_size=24,
        n_routed_experts=12,
        n_shared_experts=2,
        num_experts_per_tok=4,
        topk_method="group_limited_greedy",
        n_group=4,
        topk_group=2,
        routed_scaling_factor=3.0,
        rope_parameters=dict(YARN, mscale=0.707, mscale_all_dim=0.707),
    ),
    "deepseek_v3": dict(
        legacy_config=True,
        hidden_size=96,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=48,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=16,
        v_head_dim=24,
        first_k_dense_replace=1,
        intermediate_size=160,
        moe_intermediate_size=32,
        n_routed_experts=16,
        n_shared_experts=1,
        num_experts_per_tok=3,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=1.7,
        rms_norm_eps=1e-6,  # transformers ignores any other in the latent norms.
        rope_parameters=dict(YARN, mscale=1.0, mscale_all_dim=0.7, beta_fast=16.0, beta_slow=2.0),
    ),
    "gpt_oss": dict(
        legacy_config=True,
        deviations=gpt_oss_deviations(96, 160),
        hidden_size=96,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=16,
        sliding_window=20,
        intermediate_size=160,  # Five groups of MXFP4.
        num_local_experts=8,
        num_experts_per_tok=3,
        rope_parameters=dict(YARN, truncate=False),
    ),
    "llama": dict(
        legacy_config=True,
        tie_word_embeddings=True,
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=64,
        attention_bias=True,
        mlp_bias=True,
        intermediate_size=176,
        rope_parameters=dict(
            rope_type="llama3",
            rope_theta=1e4,
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    ),
    "qwen3": dict(
        dtype="float16",
        hidden_size=80,
        num_attention_heads=12,
        num_key_value_heads=4,
        head_dim=16,
        intermediate_size=128,
        use_sliding_window=True,
        sliding_window=24,
        max_window_layers=1,
        rope_parameters=rope(1e6),
    ),
    "qwen2": dict(
        legacy_config=True,
        tie_word_embeddings=True,
        hidden_size=112,
        num_attention_heads=28,
        num_key_value_heads=4,
        intermediate_size=96,
        use_sliding_window=True,
        sliding_window=24,
        max_window_layers=1,
        rope_parameters=rope(1e6),
    ),
    "mistral": dict(
        legacy_config=True,
        hidden_size=80,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=16,
        intermediate_size=112,
        sliding_window=20,
        rope_parameters=rope(2e4),
    ),
    "glm4_moe": dict(
        legacy_config=True,
        hidden_size=64,
        num_attention_heads=12,
        num_key_value_heads=2,
        head_dim=16,
        attention_bias=True,
        use_qk_norm=True,
        intermediate_size=112,
        moe_intermediate_size=32,
        n_routed_experts=12,
        num_experts_per_tok=3,
        routed_scaling_factor=2.5,
        rope_parameters=rope(1e3),
    ),
    "glm4_moe_lite": dict(
        legacy_config=True,
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=40,
        kv_lora_rank=32,
        qk_nope_head_dim=24,
        qk_rope_head_dim=8,
        v_head_dim=32,
        intermediate_size=112,
        moe_intermediate_size=32,
        n_routed_experts=8,
        num_experts_per_tok=2,
        rope_parameters=rope(1e3),
    ),
    "minimax_m2": dict(
        legacy_config=True,
        hidden_size=64,
        num_attention_heads=12,
        num_key_value_heads=2,
        head_dim=16,
        intermediate_size=32,
        num_local_experts=12,
        num_experts_per_tok=3,
        rope_parameters=dict(rope(1e3), partial_rotary_factor=0.5),
    ),
}
DEFINITIONS = {name: {"model_type": name, **_COMMON, **rest} for name, rest in DEFINITIONS.items()}

# Each MoE family's other spelling, and the features that its first definition lacks.
_VARIANTS = {
    "mixtral-fused": dict(fused=True, legacy_config=False, dtype="float32", sliding_window=None),
    "olmoe-fused": dict(fused=True, legacy_config=False, norm_topk_prob=True, clip_qkv=None, num_key_value_heads=4),
    "granitemoe-fused": dict(fused=True, legacy_config=False, tie_word_embeddings=False, attention_bias=True),
    "qwen3_moe-released": dict(
        fused=False,
        legacy_config=True,
        tie_word_embeddings=True,
        num_hidden_layers=4,
        mlp_only_layers=[],
        decoder_sparse_step=2,
        norm_topk_prob=False,
        attention_bias=True,
        use_sliding_window=True,
        sliding_window=33,
    ),
    "deepseek_v2-lite": dict(
        fused=True, legacy_config=False, q_lora_rank=None, topk_method="greedy", routed_scaling_factor=1.0
    ),
    "gpt_oss-square": dict(  # As released, only the names tell inputs from outputs.
        legacy_config=False,
        dtype="float32",
        deviations=gpt_oss_deviations(96, 96),
        intermediate_size=96,
        attention_bias=False,
        layer_types=["full_attention", "sliding_attention"],
    ),
    "deepseek_v3-lite": dict(
        fused=True,
        legacy_config=False,
        q_lora_rank=None,
        attention_bias=True,
        n_shared_experts=2,
        n_group=1,
        topk_group=1,
        norm_topk_prob=False,
        routed_scaling_factor=0.8,
        rope_interleave=False,
        rope_parameters=rope(1e4),
    ),
}
VARIANTS = list(_VARIANTS)
DEFINITIONS |= {name: DEFINITIONS[name.split("-")[0]] | changes for name, changes in _VARIANTS.items()}

_KIMI = DEFINITIONS["deepseek_v3"] | dict(num_hidden_layers=2, n_group=1, topk_group=1, rms_norm_eps=1e-3)
DEFINITIONS["kimi_k2"] = _KIMI | dict(model_type="kimi_k2")
DEFINITIONS["kimi_k25"] = _KIMI | dict(model_type="kimi_k25")  # The fields are those of its text model.
DEFINITIONS["glm4_moe-saved"] = DEFINITIONS["glm4_moe"] | dict(
    fused=True,
    legacy_config=False,
    attention_bias=False,
    use_qk_norm=False,
    n_group=3,
    topk_group=2,
    rope_parameters=dict(YARN, partial_rotary_factor=0.75),
    partial_rotary_factor=0.75,
)

_HYBRID = _COMMON | dict(
    hidden_size=64,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    linear_key_head_dim=16,
    linear_value_head_dim=12,
    rope_parameters=dict(rope(1e3), partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True),
)
_GATED_MOE = dict(num_experts=8, num_experts_per_tok=3, moe_intermediate_size=32, shared_expert_intermediate_size=32)
# For the two wrappers, the fields are those of the text model.
DEFINITIONS["qwen3_5"] = _HYBRID | dict(model_type="qwen3_5", intermediate_size=96, tie_word_embeddings=True)
DEFINITIONS["qwen3_5_moe"] = _HYBRID | _GATED_MOE | dict(model_type="qwen3_5_moe", fused=True)
DEFINITIONS["qwen3_5_text"] = DEFINITIONS["qwen3_5"] | dict(model_type="qwen3_5_text", linear_num_value_heads=12)
DEFINITIONS["qwen3_5_moe_text"] = (_HYBRID | _GATED_MOE) | dict(
    model_type="qwen3_5_moe_text", attention_bias=True, shared_expert_intermediate_size=48, linear_conv_kernel_dim=3
)
DEFINITIONS["qwen3_next"] = (_HYBRID | _GATED_MOE) | dict(
    model_type="qwen3_next",
    legacy_config=True,
    num_hidden_layers=4,
    layer_types=None,
    mlp_only_layers=[0, 2],
    intermediate_size=80,
    shared_expert_intermediate_size=64,
    norm_topk_prob=False,
    rope_parameters=rope(1e3),
)
DEFINITIONS["nemotron_h"] = dict(
    model_type="nemotron_h",
    legacy_config=True,
    vocab_size=VOCABULARY,
    max_position_embeddings=512,
    layer_norm_epsilon=1e-3,
    pad_token_id=None,
    hybrid_override_pattern="ME*-M",
    hidden_size=64,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    n_groups=4,
    mamba_num_heads=12,
    mamba_head_dim=8,
    ssm_state_size=16,
    chunk_size=16,
    intermediate_size=80,
    n_routed_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=48,
    moe_shared_expert_intermediate_size=96,
    routed_scaling_factor=2.5,
    deviations={"down_proj": 0.02, "down_proj.weight": 0.02},  # Squares grow quickly.
)
DEFINITIONS["nemotron_h-latent"] = DEFINITIONS["nemotron_h"] | dict(
    legacy_config=False, fused=True, hybrid_override_pattern="M*E", moe_latent_size=32, use_conv_bias=False
)

# Sparse attention needs long prompts, so it has tests of its own. Fewer index heads would give many tied scores.
_SPARSE = DEFINITIONS["deepseek_v3"] | dict(index_n_heads=16, index_head_dim=32, index_topk=24)
DEFINITIONS["deepseek_v32"] = _SPARSE | dict(model_type="deepseek_v32", num_hidden_layers=2)
DEFINITIONS["glm_moe_dsa"] = _SPARSE | dict(
    model_type="glm_moe_dsa",
    legacy_config=False,
    num_hidden_layers=4,
    indexer_types=["full", "shared", "full", "shared"],
    mlp_layer_types=["dense", "sparse", "dense", "sparse"],
    n_group=1,
    topk_group=1,
    rms_norm_eps=1e-3,
    rope_parameters=rope(1e4),
)

# DeepSeek V4 needs longer prompts than the other families' tests have, so it is in none of the lists above.
V4 = dict(
    model_type="deepseek_v4",
    fused=True,
    legacy_config=True,
    deviations={"hc.scale": 0.7, "hc_scale": 0.7, "base": 0.5, "sinks": 1, "position_bias": 0.5},
)
DEFINITIONS["deepseek_v4"] = (_COMMON | V4) | dict(
    hidden_size=64,
    num_hidden_layers=4,
    compress_ratios=[0, 4, 128, 4],
    sliding_window=24,
    num_attention_heads=8,
    head_dim=32,
    qk_rope_head_dim=8,
    q_lora_rank=48,
    o_groups=4,
    o_lora_rank=24,
    index_n_heads=16,  # Fewer would give ties at 0.
    index_head_dim=16,
    index_topk=12,
    num_hash_layers=2,
    n_routed_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=32,
    swiglu_limit=1.25,
    routed_scaling_factor=1.3,
    hc_sinkhorn_iters=3,
    hc_eps=1e-2,
    rope_theta=300.0,
    compress_rope_theta=2000.0,
    rope_parameters=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128),
)
DEFINITIONS["deepseek_v4-saved"] = DEFINITIONS["deepseek_v4"] | dict(
    fused=False, legacy_config=False, compress_ratios=[128, 4, 0, 128], sliding_window=128, hc_mult=3, num_hash_layers=1
)
# Several blocks of scales, some of them partial.
DEFINITIONS["deepseek_v4-blocks"] = DEFINITIONS["deepseek_v4"] | dict(
    hidden_size=160,
    num_hidden_layers=3,
    compress_ratios=[0, 4, 128],
    head_dim=48,
    q_lora_rank=144,
    o_groups=2,
    o_lora_rank=128,
    moe_intermediate_size=64,
)
