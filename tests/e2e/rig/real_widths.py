"""Definitions of models with the released widths and a few layers. Most have fewer experts and a small vocabulary."""

from rig.families import V4, YARN, gpt_oss_deviations, rope

REAL_WIDTH = {
    "Qwen3-30B-A3B": dict(
        model_type="qwen3_moe",
        legacy_config=True,
        vocab_size=151936,
        max_position_embeddings=40960,
        num_hidden_layers=2,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        rope_parameters=rope(1e6),
    ),
    "DeepSeek-V3": dict(
        model_type="deepseek_v3",  # The class's defaults are the released widths.
        fused=True,
        max_position_embeddings=163840,
        num_hidden_layers=2,
        first_k_dense_replace=1,
        n_routed_experts=32,
        rope_parameters=dict(
            YARN, rope_theta=1e4, factor=40.0, original_max_position_embeddings=4096, mscale=1.0, mscale_all_dim=1.0
        ),
    ),
    "DeepSeek-V2-Lite": dict(
        model_type="deepseek_v2",
        fused=True,
        vocab_size=8192,
        max_position_embeddings=163840,
        num_hidden_layers=2,
        hidden_size=2048,
        num_attention_heads=16,
        q_lora_rank=None,
        first_k_dense_replace=1,
        intermediate_size=10944,
        moe_intermediate_size=1408,
        n_routed_experts=16,
        num_experts_per_tok=6,
        rope_parameters=dict(
            YARN,
            rope_theta=1e4,
            factor=40.0,
            original_max_position_embeddings=4096,
            mscale=0.707,
            mscale_all_dim=0.707,
        ),
    ),
    "gpt-oss": dict(
        model_type="gpt_oss",  # The class's defaults are the released widths.
        deviations=gpt_oss_deviations(2880, 2880),
        vocab_size=8192,
        num_hidden_layers=2,
        num_local_experts=8,
    ),
}
REAL_WIDTH["Qwen2.5-7B"] = dict(
    model_type="qwen2",
    vocab_size=8192,
    num_hidden_layers=1,
    hidden_size=3584,
    num_attention_heads=28,
    num_key_value_heads=4,
    intermediate_size=18944,
)
# The classes' defaults are the released widths. Air lacks the larger models' Q and K norms, which are added here.
_SMALL_GLM = dict(vocab_size=8192, num_hidden_layers=2, n_routed_experts=12)
REAL_WIDTH["GLM-4.5-Air"] = _SMALL_GLM | dict(
    model_type="glm4_moe",
    num_hidden_layers=1,
    first_k_dense_replace=0,
    head_dim=128,
    attention_bias=True,
    use_qk_norm=True,
)
REAL_WIDTH["GLM-4.7-Flash"] = _SMALL_GLM | dict(model_type="glm4_moe_lite")
_ONE_LAYER = dict(vocab_size=8192, num_hidden_layers=1)
REAL_WIDTH["Mistral-7B"] = _ONE_LAYER | dict(model_type="mistral", sliding_window=None)
REAL_WIDTH["MiniMax-M2"] = _ONE_LAYER | dict(
    model_type="minimax_m2", num_local_experts=12, rope_parameters=dict(rope(5e6), partial_rotary_factor=0.5)
)
REAL_WIDTH["Kimi-K2"] = (REAL_WIDTH["DeepSeek-V3"] | _ONE_LAYER) | dict(
    model_type="kimi_k2",
    legacy_config=True,
    num_attention_heads=64,
    num_key_value_heads=64,
    first_k_dense_replace=0,
    n_routed_experts=6,
    num_experts_per_tok=4,
    n_group=1,
    topk_group=1,
)
REAL_WIDTH["Kimi-K2.5"] = REAL_WIDTH["Kimi-K2"] | dict(model_type="kimi_k25")
_SMALL_HYBRID = dict(vocab_size=8192, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
REAL_WIDTH["Qwen3.5-35B-A3B"] = _SMALL_HYBRID | dict(model_type="qwen3_5_moe", num_experts=16)
REAL_WIDTH["Qwen3.5-27B"] = _SMALL_HYBRID | dict(
    model_type="qwen3_5",
    hidden_size=5120,
    intermediate_size=17408,
    num_attention_heads=24,
    num_key_value_heads=4,
    linear_num_value_heads=48,
)
REAL_WIDTH["Qwen3-Next"] = _SMALL_HYBRID | dict(model_type="qwen3_next", num_experts=16)
REAL_WIDTH["Nemotron-3-Nano"] = dict(
    model_type="nemotron_h",
    vocab_size=8192,
    hybrid_override_pattern="ME*",
    hidden_size=2688,
    num_key_value_heads=2,
    mamba_num_heads=64,
    n_routed_experts=12,
    num_experts_per_tok=6,
    moe_intermediate_size=1856,
    moe_shared_expert_intermediate_size=3712,
)
REAL_WIDTH["Nemotron-3-Super"] = REAL_WIDTH["Nemotron-3-Nano"] | dict(
    hidden_size=4096,
    mamba_num_heads=128,
    chunk_size=16,  # transformers' memory grows with it.
    n_routed_experts=32,
    num_experts_per_tok=22,
    moe_latent_size=1024,
    moe_intermediate_size=2688,
    moe_shared_expert_intermediate_size=5376,
)
# With fewer tokens and experts, to be quantised.
REAL_WIDTH["Qwen3-small"] = REAL_WIDTH["Qwen3-30B-A3B"] | dict(vocab_size=8192, num_experts=32)
REAL_WIDTH["DeepSeek-V3-small"] = REAL_WIDTH["DeepSeek-V3"] | dict(
    vocab_size=8192, n_routed_experts=12, n_group=1, topk_group=1
)
# The class's defaults are Flash's widths. Few experts, tokens and chosen entries keep it quick.
REAL_WIDTH["DeepSeek-V4-Flash"] = V4 | dict(
    vocab_size=8192,
    max_position_embeddings=4096,
    num_hidden_layers=3,
    compress_ratios=[0, 4, 128],
    index_topk=48,
    num_hash_layers=1,
    n_routed_experts=8,
    rope_parameters=dict(rope_type="yarn", factor=16.0, original_max_position_embeddings=256),
)
