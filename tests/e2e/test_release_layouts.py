"""The largest releases, as far as they can be tested without their weights: every key, name, type and shape."""

import json
import math
import re

import pytest

from rig.engine import generate, random_requests, run_engine
from rig.release_tensors import tensors_of, write_hollow_checkpoint
from rig.releases import RELEASES

DRAFTS = ["--num-speculative-tokens", 2]
EP = ["--enable-expert-parallel", "--tensor-parallel-size"]
# The tensors and bytes in each release's own index. They show that the rig's headers are the real ones.
PUBLISHED = {
    "GLM-5": (59_870, 1_507_728_316_928),
    "GLM-5.2-FP8": (118_629, 755_617_140_416),
    "DeepSeek-V4-Flash": (69_187, 159_609_485_896),
    "DeepSeek-V4-Pro": (145_116, 864_704_792_696),
}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("DeepSeek-V3.2", ["--ranks", 16, *DRAFTS]),
        ("GLM-5", ["--ranks", 32]),
        ("GLM-5.2-FP8", ["--ranks", 16, *EP, 8, "--mix-placement", *DRAFTS]),
        ("DeepSeek-V4-Flash", ["--ranks", 4, "--mix-placement", *DRAFTS]),
        ("DeepSeek-V4-Flash-Base", ["--ranks", 8, *EP, 1, *DRAFTS]),
        ("DeepSeek-V4-Pro", ["--ranks", 16]),
        ("GLM-4.5-Air", ["--ranks", 4]),
        ("GLM-4.7-FP8", ["--ranks", 8, "--mix-placement", *DRAFTS]),
        ("GLM-4.7-Flash", ["--ranks", 4, *DRAFTS]),
        ("Qwen3-Next-80B-FP8", ["--ranks", 4, "--mix-placement", *DRAFTS]),
        ("Nemotron-3-Ultra", ["--ranks", 8]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_tensor_has_its_place(name, flags, tmp_path):
    totals = write_hollow_checkpoint(tmp_path, RELEASES[name])
    status, output = run_engine("inspect", "--model", tmp_path, *flags)
    (tmp_path / "model.safetensors").unlink()

    assert totals == PUBLISHED.get(name, totals)
    assert status == 0, output
    skipped = [line for line in output.splitlines() if "skipped" in line]
    if DRAFTS[0] in flags:
        assert all("repeats the model's own" in line for line in skipped), skipped
    else:
        assert skipped
        assert all(line.endswith(" head") for line in skipped), skipped


@pytest.mark.parametrize(
    ("name", "ranks", "skipped"),
    [
        ("Qwen2.5-7B", 4, []),
        ("Mistral-7B-v0.3", 8, []),
        ("MiniMax-M2.7", 8, []),
        ("Kimi-K2", 16, []),
        ("Nemotron-3-Nano", 2, []),
        ("Nemotron-3-Nano-FP8", 2, ["*.input_scale"]),
        ("Kimi-K2.5", 32, ["*.weight_shape", "mm_projector.*", "vision_tower.*"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_releases_without_a_draft_head_skip_only_what_changes_no_result(name, ranks, skipped, tmp_path):
    write_hollow_checkpoint(tmp_path, RELEASES[name])
    status, output = run_engine("inspect", "--model", tmp_path, "--ranks", ranks)
    (tmp_path / "model.safetensors").unlink()
    assert status == 0, output
    assert sorted(set(re.findall(r"skipped: ([^ ,]+)", output))) == skipped


@pytest.mark.parametrize(
    ("name", "ranks", "heads"),
    [("Qwen3.5-122B", 8, 36 * 64), ("Qwen3.5-122B-FP8", 2, 36 * 64), ("Qwen3.5-27B", 4, 48 * 48)],
)
def test_qwen3_5_skips_only_its_vision_tower_and_reports_its_state(name, ranks, heads, tmp_path):
    write_hollow_checkpoint(tmp_path, RELEASES[name])
    status, output = run_engine("inspect", "--model", tmp_path, "--ranks", ranks, "--json", *DRAFTS)
    (tmp_path / "model.safetensors").unlink()
    assert status == 0, output
    report = json.loads(output)
    assert [t["name"] for t in report["tensors"] if t["use"] == "skipped"] == ["model.visual.patch_embed.proj.weight"]
    matrices = heads * 128 * 128 * 4  # A state also holds the inputs of its latest tokens.
    assert matrices < sum(rank["state_bytes"] for rank in report["ranks"]) < 1.15 * matrices


@pytest.mark.parametrize(
    ("name", "tensors", "elements"),
    [("GLM-4.7-Flash", 9_703, 31_221_488_576), ("MiniMax-M2.7", 96_103, 228_703_644_928)],
)
def test_the_rig_has_as_many_tensors_and_elements_as_listings_of_the_release(name, tensors, elements):
    shapes = [shape for _, shape in tensors_of(RELEASES[name]).values()]
    assert (len(shapes), sum(map(math.prod, shapes))) == (tensors, elements)


def test_kimis_config_alone_gives_its_int4_and_dummy_weights_can_take_another_format(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RELEASES["Kimi-K2.5"]))
    status, output = run_engine("inspect", "--model", tmp_path, "--ranks", 32, "--json")
    assert status == 0 and json.loads(output)["packed_parameters"] == {"INT4": 60 * 384 * 3 * 7168 * 2048}, output

    fp8 = json.dumps(dict(quantization_config=RELEASES["Kimi-K2"]["quantization_config"]))
    status, output = run_engine("inspect", "--model", tmp_path, "--ranks", 32, "--hf-overrides", fp8)
    assert status == 0 and "FP8" in output, output


def test_v4_drafts_with_the_first_of_several_heads(tmp_path):
    changes = dict(num_hidden_layers=4, compress_ratios=[0, 0, 4, 128, 0, 0], num_nextn_predict_layers=2)
    write_hollow_checkpoint(tmp_path, RELEASES["DeepSeek-V4-Flash"] | changes)
    status, output = run_engine("inspect", "--model", tmp_path, *DRAFTS)
    (tmp_path / "model.safetensors").unlink()
    assert status == 0, output
    assert "skipped: mtp.1.*" in output


@pytest.mark.parametrize(
    ("name", "narrow"),
    [
        ("GLM-5.2-FP8", dict(kv_lora_rank=64, num_key_value_heads=1, num_hidden_layers=1, mlp_layer_types=["sparse"])),
        ("DeepSeek-V4-Flash", dict(o_groups=1, o_lora_rank=128, num_hidden_layers=4)),
    ],
    ids=["GLM", "V4"],
)
def test_a_context_of_a_million_tokens_changes_no_result(name, narrow, tmp_path, device):
    """The released attention in a narrow model. Page tables and the indexer's rounds follow from the context."""
    small = dict(hidden_size=128, moe_intermediate_size=128, n_routed_experts=16, vocab_size=512, q_lora_rank=128)
    config = RELEASES[name] | narrow | small | dict(num_attention_heads=1, index_topk=8, eos_token_id=1)
    (tmp_path / "config.json").write_text(json.dumps(config))
    requests = random_requests(48, lengths=(30, 40), max_tokens=4, prompt_logprobs=None)
    flags = ["--load-format", "dummy", "--deterministic", "--max-num-seqs", 48, *DRAFTS]
    flags += ["--num-gpu-blocks-override", 2**16, "--max-model-len"]
    short, long = (generate(tmp_path, requests, "single", *flags, length, device=device) for length in (256, 2**20))
    assert long.by_id() == short.by_id()
