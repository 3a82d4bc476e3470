"""A pushed folder or model is refused if its config would compute otherwise than the engine's."""

import json
import shutil

import pytest
import torch
import transformers

import moiety
from rig.adapters import random_peft_model
from rig.engine import serve
from rig.families import DEFINITIONS
from rig.models import load_model, tiny_model

NO_EFFECT = dict(eos_token_id=[3, 4], pad_token_id=1, use_cache=False, transformers_version="4.51.0", run_name="x")
BITSANDBYTES = dict(quantization_config=dict(quant_method="bitsandbytes", load_in_4bit=True))


def with_config(source, target, **changes):
    shutil.copytree(source, target, dirs_exist_ok=True)
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))
    return target


def refused(key):
    return pytest.raises(moiety.Error, match=f"{key}.*allow_mismatch=True")


def changes_of(config):
    """For each setting of a config that no tensor's shape reveals, its name and the config with another value."""
    for key, value in config.items():
        if isinstance(value, dict) and key.startswith("rope_"):
            yield from ((inner, config | {key: section}) for inner, section in changes_of(value))
        elif isinstance(value, bool):
            yield key, config | {key: not value}
        elif isinstance(value, float):
            yield key, config | {key: value * 3}
        elif isinstance(value, int) and key in ("num_experts_per_tok", "topk_group", "sliding_window", "index_topk"):
            yield key, config | {key: value - 1}


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "deepseek_v3", "gpt_oss", "llama"])
def test_any_change_that_moves_transformers_logits_is_refused(family, tmp_path):
    folder, moved = tiny_model(family), 0
    prompt = torch.randint(200, (1, 60), generator=torch.Generator().manual_seed(0))
    with serve(folder) as client, torch.no_grad():
        expected = load_model(folder)(prompt).logits
        for key, config in changes_of(json.loads((folder / "config.json").read_text())):
            other = with_config(folder, tmp_path, **config)
            if key != "tie_word_embeddings" and not torch.equal(load_model(other)(prompt).logits, expected):
                moved += 1
                with refused(key):
                    client.push_weights(other)
        assert moved >= 3 and client.status().base_version == 0


@pytest.mark.parametrize("family", DEFINITIONS)
def test_other_spellings_of_the_same_model_pass(family, tmp_path):
    folder = tiny_model(family)
    with serve(folder, "single", "--max-loras", "0") as client:
        model = load_model(folder, torch.bfloat16)
        client.push_weights(model)
        model.save_pretrained(tmp_path / "saved")
        client.push_weights(tmp_path / "saved")
        assert client.push_weights(with_config(folder, tmp_path / "noted", **NO_EFFECT, **BITSANDBYTES)) == 3


def test_models_are_compared_with_the_overridden_config():
    folder = tiny_model("llama")

    def load(**changes):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **changes)

    with serve(folder, "single", "--hf-overrides", '{"rms_norm_eps": 0.125}') as client:
        for source in (folder, load(), torch.compile(load(), backend="eager")):
            with refused("rms_norm_eps"):
                client.push_weights(source)
        with refused("rms_norm_eps"):
            client.push_adapter("policy", random_peft_model(load(), ("attention",)))
        with refused("model_type"):
            client.push_weights(tiny_model("qwen3"))
        assert client.push_adapter("policy", random_peft_model(load(rms_norm_eps=0.125), ("attention",))) == 1
        assert client.push_weights(load(rms_norm_eps=0.125)) == 1
        assert client.push_weights(folder, allow_mismatch=True) == 2


def test_a_damaged_config_is_refused_and_a_missing_one_is_not(tmp_path):
    folder = with_config(tiny_model("llama"), tmp_path)
    with serve(tiny_model("llama")) as client:
        for text in (b"", b"{", b"[]", b"{}", b"\xff\xfe{}"):
            (folder / "config.json").write_bytes(text)
            with pytest.raises(moiety.Error, match="config"):
                client.push_weights(folder)
        (folder / "config.json").unlink()
        assert client.push_weights(folder) == 1


def test_the_epsilon_of_latent_attention_is_the_one_that_the_model_uses():
    folder = tiny_model("glm_moe_dsa")
    model = load_model(folder)
    with serve(folder) as client:
        client.push_weights(model)
        for layer in model.model.layers:  # As a trainer does that takes it from the config.
            layer.self_attn.kv_a_layernorm.variance_epsilon = model.config.rms_norm_eps
        with refused("latent_norm_eps"):
            client.push_weights(model)
