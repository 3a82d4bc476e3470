"""`moiety inspect` on full-size configs, against sizes worked out by hand."""

import json
from math import ceil, prod

import pytest

from rig.engine import run_engine
from rig.released import CONFIGS, tensors_of, write_hollow_checkpoint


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
    embedding_and_head = (1 + 12.125 / 16) * ceil(129280 / tp) * hidden
    plain = embedding_and_head + 58 * 256 * hidden + 61 * (2 * hidden + 1536 + 512) + hidden
    return fp8 * (1 + 4 / 128**2) + 2 * plain + 58 * 256 * 4


@pytest.mark.parametrize(("ranks", "tp", "ep"), [(16, 16, False), (32, 32, False), (16, 8, True), (32, 1, True)])
def test_memory_per_rank_of_deepseek_v3_from_its_config_alone(ranks, tp, ep, tmp_path, show):
    flags = ["--ranks", ranks, "--tensor-parallel-size", tp, *["--enable-expert-parallel"] * ep]
    found = inspect(CONFIGS["DeepSeek-V3"], tmp_path, *flags)
    assert found["parameters"] == 671_026_419_200  # transformers' count, and the routers' correction biases.
    sizes = [rank["weight_bytes"] for rank in found["ranks"]]
    assert len(sizes) == ranks
    assert sum(sizes) / ranks == pytest.approx(deepseek_v3_bytes(ranks, tp, ep), rel=5e-4)
    assert max(sizes) < 1.002 * min(sizes)
    assert {rank["kv_bytes_per_token"] for rank in found["ranks"]} == {61 * 576 * 2}
    show(f"{max(sizes) / 2**30:.2f} GiB of weights on the fullest rank")


@pytest.mark.parametrize(("ranks", "matrices"), [(1, 3), (4, 2)])  # On 4, a shard of down_proj is not whole blocks.
def test_bf16_experts_and_the_head_take_12_bits_on_a_gpu_unless_that_is_turned_off(ranks, matrices, tmp_path):
    config = {key: value for key, value in CONFIGS["Qwen3-30B-A3B-FP8"].items() if key != "quantization_config"}
    packed, plain = (
        inspect(config, tmp_path, "--ranks", ranks, *flags)["ranks"][0]["weight_bytes"]
        for flags in ([], ["--disable-weight-compression"])
    )
    values = (48 * 128 * matrices * 768 + 151936) * 2048 / ranks
    assert plain - packed == values * (16 - 12.125) / 8


@pytest.mark.parametrize("ranks", [32, 128])
@pytest.mark.parametrize("mode", [[], ["--deterministic"]], ids=["default", "deterministic"])
def test_a_step_of_deepseek_v3_takes_at_most_6_gib_on_any_number_of_ranks(ranks, mode, tmp_path, show):
    found = inspect(CONFIGS["DeepSeek-V3"], tmp_path, "--data-parallel-size", ranks, "--enable-expert-parallel", *mode)
    [step_bytes] = {rank["step_bytes"] for rank in found["ranks"]}
    assert (
        8192 * 8 * (7168 + 2048) * 2 < step_bytes <= 6 * 2**30
    )  # At least the experts' products for one group's step.
    show(f"{step_bytes / 2**30:.2f} GiB for steps")


@pytest.mark.parametrize(
    ("name", "count", "elements"),  # Of the published files.
    [
        ("DeepSeek-V3", 91_991, 684_531_386_000),
        ("DeepSeek-V2-Lite", 5_291, 15_706_484_224),
        ("Qwen3-30B-A3B-FP8", 37_491, 30_533_947_392),
        ("gpt-oss-20b", 459, 11_956_805_184),
    ],
)
def test_every_released_tensor_is_taken_under_the_usual_layouts(name, count, elements, tmp_path):
    shapes = [shape for _, shape in tensors_of(CONFIGS[name]).values()]
    assert (len(shapes), sum(map(prod, shapes))) == (count, elements)

    config = CONFIGS[name] | dict(num_hidden_layers=2, first_k_dense_replace=1)
    write_hollow_checkpoint(tmp_path, config)
    drafts = ["--num-speculative-tokens", 1] * config.get("num_nextn_predict_layers", 0)
    mixed = ["--mix-placement"] * ("n_shared_experts" in config)
    for ranks in (2, 4, 8, 16):
        for flags in ([], ["--enable-expert-parallel", *drafts, *mixed]):
            found = inspect(config, tmp_path, "--ranks", ranks, *flags)
            unused = {tensor["name"] for tensor in found["tensors"] if tensor["use"] != "weight"}
            assert found["has_checkpoint"] and all(name.startswith("model.layers.2.") for name in unused)
            assert len(unused) == 2 or not (drafts and flags)  # The head's copies of the embedding and of lm_head.
            # A server that starts on dummy weights has the formats that a push of these files brings.
            dummy = inspect(config, tmp_path, "--ranks", ranks, *flags, "--load-format", "dummy")
            assert (dummy["packed_parameters"], dummy["ranks"]) == (found["packed_parameters"], found["ranks"])
