"""`moiety inspect` on full-size configs, against sizes worked out by hand."""

import json
from math import ceil

import pytest

from rig.engine import run_engine

DEEPSEEK_V3 = dict(
    model_type="deepseek_v3",
    torch_dtype="bfloat16",
    vocab_size=129280,
    hidden_size=7168,
    num_hidden_layers=61,
    first_k_dense_replace=3,
    intermediate_size=18432,
    moe_intermediate_size=2048,
    n_routed_experts=256,
    n_shared_experts=1,
    num_experts_per_tok=8,
    n_group=8,
    topk_group=4,
    num_attention_heads=128,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    max_position_embeddings=163840,
    num_nextn_predict_layers=1,
    quantization_config=dict(activation_scheme="dynamic", fmt="e4m3", quant_method="fp8", weight_block_size=[128, 128]),
)


def inspect(config, folder, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    status, output = run_engine("inspect", "--model", folder, "--json", *flags)
    assert status == 0, output
    return json.loads(output)


def deepseek_v3_bytes(ranks, tp, expert_parallel):
    """The mean over ranks: a byte for each FP8 weight and four for each block of them, and two for the rest."""
    hidden = 7168
    attention = (1536 + 576) * hidden + (128 * 192 * 1536 + 128 * 256 * 512 + hidden * 128 * 128) / tp
    expert = 3 * 2048 * hidden
    fp8 = 61 * attention + (3 * 3 * 18432 * hidden + 58 * expert) / tp
    fp8 += 58 * 256 * expert / (ranks if expert_parallel else tp)
    plain = 2 * ceil(129280 / tp) * hidden + 58 * 256 * hidden + 61 * (2 * hidden + 1536 + 512) + hidden
    return fp8 * (1 + 4 / 128**2) + 2 * plain + 58 * 256 * 4


@pytest.mark.parametrize(("ranks", "tp", "ep"), [(16, 16, False), (32, 32, False), (16, 8, True), (32, 1, True)])
def test_memory_per_rank_of_deepseek_v3_from_its_config_alone(ranks, tp, ep, tmp_path, show):
    flags = ["--ranks", ranks, "--tensor-parallel-size", tp, *["--enable-expert-parallel"] * ep]
    found = inspect(DEEPSEEK_V3, tmp_path, *flags)
    assert found["parameters"] == 671_026_419_200  # transformers' count, and the routers' correction biases.
    sizes = [rank["weight_bytes"] for rank in found["ranks"]]
    assert len(sizes) == ranks
    assert sum(sizes) / ranks == pytest.approx(deepseek_v3_bytes(ranks, tp, ep), rel=5e-4)
    assert max(sizes) < 1.002 * min(sizes)
    assert {rank["kv_bytes_per_token"] for rank in found["ranks"]} == {61 * 576 * 2}
    show(f"{max(sizes) / 2**30:.2f} GiB of weights on the fullest rank")
