"""Bad checkpoints, configs and layouts end every rank with one message; a bad request fails alone."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rig.engine import generate, random_requests
from rig.models import tiny_model
from rig.oracle import assert_matches

EXPERT = "model.layers.1.block_sparse_moe.experts.7.w2.weight"  # Under expert parallelism, the last rank's alone.


@pytest.fixture
def model(tmp_path):
    """Mixtral, to damage."""
    return shutil.copytree(tiny_model("mixtral"), tmp_path / "model")


def assert_refused(model, cause, layout="single", *flags):
    run = generate(model, random_requests(1), layout, *flags, check=False)
    assert 0 < run.returncode < 128, run.output  # Not a crash.
    assert sum(cause in line for line in run.output.splitlines()) == 1, run.output
    assert not run.results


def shard_of(model, name):
    return model / json.loads((model / "model.safetensors.index.json").read_text())["weight_map"][name]


def replace_tensors(model, changes):
    """Rewrites the shard that holds EXPERT, and the index. None removes a tensor."""
    shard, index = shard_of(model, EXPERT), model / "model.safetensors.index.json"
    tensors = {name: tensor.clone() for name, tensor in (load_file(shard) | changes).items() if tensor is not None}
    save_file(tensors, shard)
    files = json.loads(index.read_text())["weight_map"]
    files = {name: file for name, file in files.items() if file != shard.name} | dict.fromkeys(tensors, shard.name)
    index.write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        pytest.param(EXPERT, None, id="missing"),
        pytest.param(EXPERT, torch.zeros(48, 128), id="transposed"),
        pytest.param(EXPERT, torch.zeros(128, 48, dtype=torch.int32), id="integers"),
        pytest.param(EXPERT, torch.full((128, 48), torch.nan), id="nan"),
        pytest.param(EXPERT.replace(".7.", ".8."), torch.zeros(128, 48), id="one-expert-too-many"),
        pytest.param("model.layers.0.self_attn.q_proj.bias", torch.zeros(128), id="unknown"),
    ],
)
def test_a_bad_tensor_is_named(model, name, tensor):
    replace_tensors(model, {name: tensor})
    assert_refused(model, name, "ep2-alltoall")


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:-10]), id="truncated"),
        pytest.param(lambda path: path.write_bytes(b""), id="empty"),
        pytest.param(lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), id="lfs-pointer"),
        pytest.param(lambda path: path.unlink(), id="missing"),
    ],
)
def test_a_bad_shard_is_named(model, damage):
    shard = shard_of(model, EXPERT)
    damage(shard)
    assert_refused(model, shard.name, "tp2")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mixtral", {"model_type": "mamba"}, "mamba"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act"),
        ("mixtral", {"rope_scaling": {"rope_type": "longrope", "factor": 2.0}}, "longrope"),
        ("mixtral", {"quantization_config": {"quant_method": "awq"}}, "quant"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("mixtral", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("mixtral", {"num_attention_heads": 0}, "num_attention_heads"),
        ("mixtral", {"hidden_size": "wide"}, "hidden_size"),
        ("mixtral", {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("mixtral", {"rope_scaling": {"factor": 4.0}}, "rope_scaling.factor"),
        ("mixtral", {"rope_parameters": {"rope_type": "default", "type": "yarn", "factor": 4.0}}, "other spelling"),
        ("mixtral", {"num_expert_per_tok": 1}, 'did you mean "num_experts_per_tok"'),
        ("deepseek_v3", {"num_hidden_layers": 2}, "eh_proj"),  # Its last layer is no draft head, so it is not skipped.
        ("deepseek_v3", {"scoring_func": "tanh"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 3}, "n_group"),
        ("deepseek_v3", {"topk_group": 5}, "topk_group"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("gpt_oss", {"swiglu_limit": 10}, "swiglu_limit"),
        ("gpt_oss", {"rope_scaling": None}, "rope_scaling"),
        ("gpt_oss", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
        ("llama", {"model_type": "kimi_linear"}, "model_type"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("glm4_moe", {"partial_rotary_factor": 0.2}, "an even number"),
        ("glm4_moe", {"rope_parameters": {"partial_rotary_factor": 0.25}}, "another value"),
        ("glm4_moe_lite", {"first_k_dense_replace": 2}, "first_k_dense_replace"),
        ("minimax_m2", {"partial_rotary_factor": 0.25}, "rotary_dim"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax_m2", {"shared_intermediate_size": 32}, "shared_intermediate_size"),
        ("kimi_k25", {"text_config": {"model_type": "kimi_linear"}}, "text_config.model_type"),
        ("kimi_k25", {"text_config": {"rope_teta": 5.0}}, 'did you mean "text_config.rope_theta"'),
        ("kimi_k25", {"rope_theta": 5.0}, 'inside "text_config"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_config_value_is_named(name, changes, cause):
    assert_refused(tiny_model(name), cause, "single", "--hf-overrides", json.dumps(changes))


def test_a_broken_or_missing_config_is_named(model):
    (model / "config.json").write_text('{"model_type": "mixtral",')
    assert_refused(model, "config.json")
    assert_refused(model / "absent", "absent", "tp2")


@pytest.mark.parametrize(
    ("ranks", "flags", "cause"),
    [
        (3, [], "heads"),
        (2, ["--tensor-parallel-size", 4], "--tensor-parallel-size"),
        (2, ["--data-parallel-size", 3], "--data-parallel-size"),
        (2, ["--max-model-len", 513], "--max-model-len"),
        (2, ["--no-such-flag"], "--no-such-flag"),
    ],
    ids=["heads", "tp", "dp", "context", "flag"],
)
def test_a_layout_that_does_not_fit_is_named(ranks, flags, cause):
    assert_refused(tiny_model("mixtral"), cause, ranks, *flags)


def test_bad_requests_fail_alone():
    model, good = tiny_model("mixtral"), random_requests(4)
    bad = {
        "prompt_token_ids": {"prompt_token_ids": "text"},
        "259": {"prompt_token_ids": [5, 259]},
        "-1": {"prompt_token_ids": [-1]},
        "empty": {"prompt_token_ids": []},
        "512": {"prompt_token_ids": [5] * 513},
        "nobody": {"adapter": "nobody"},
        "temperature": {"temperature": -1},
        "top_p": {"top_p": 1.5},
        "max_tokens": {"max_tokens": 2**40},
        "logprobs_mode": {"logprobs_mode": "logits"},
        "temprature": {"temprature": 0},
    }
    lines = [{"id": f"bad {cause}", "prompt_token_ids": [5], **fields} for cause, fields in bad.items()]

    run = generate(model, [*good[:2], "{not json", *lines, *good[2:]], "tp2", check=False)

    errors = {result["id"]: result["error"] for result in run.results if "error" in result}
    assert run.returncode != 0
    assert errors.keys() == {3, *(line["id"] for line in lines)}  # A line with no id goes by its number.
    assert not {cause: errors[f"bad {cause}"] for cause in bad if cause not in errors[f"bad {cause}"]}
    assert_matches(model, good, [result for result in run.results if "error" not in result])


def test_a_draft_head_and_stored_frequencies_are_skipped_aloud(tmp_path):
    original = tiny_model("deepseek_v3")
    model = shutil.copytree(original, tmp_path / "model")
    index = json.loads((model / "model.safetensors.index.json").read_text())
    head = f"model.layers.{json.loads((model / 'config.json').read_text())['num_hidden_layers']}"
    names = [f"{head}.eh_proj.weight", f"{head}.enorm.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    save_file({name: torch.ones(4) for name in names}, model / "extra.safetensors")
    index["weight_map"] |= dict.fromkeys(names, "extra.safetensors")
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    requests = random_requests(2)

    run = generate(model, requests)

    assert_matches(original, requests, run.results)
    assert f"skipping {head}.*" in run.output
    assert "skipping rotary_emb.inv_freq" in run.output
