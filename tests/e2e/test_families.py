"""The families that recombine other families' layers, against transformers and PEFT. Also what only some have."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from rig.adapters import random_adapter, random_peft_model
from rig.drafting import assert_drafts_as_head_does, drafting_model, reference_head
from rig.engine import ask, generate, random_requests, serve
from rig.families import DERIVED_FAMILIES
from rig.family_pushes import EVERY_PROJECTION, engine_after_pushes, refused
from rig.models import load_model, tiny_model
from rig.oracle import CPU_TOLERANCE, adapter_effect, assert_agrees, assert_matches
from rig.quantised import PLAIN, load_tensors, quantised_model

# The layouts on two and four ranks. One rank is in the test of pushes.
LAYOUTS = {
    "qwen2": ["tp2", "tp4"],
    "mistral": ["tp2", "tp4"],
    "glm4_moe": ["ep2-alltoall", "tp4"],
    "glm4_moe-saved": ["tp2"],
    "glm4_moe_lite": ["tp2", "dp2-tp2-ep-allgather"],
    "minimax_m2": ["ep2-allgather", "tp4"],
    "kimi_k2": ["tp2", "ep4-alltoall"],
    "kimi_k25": ["tp2", "dp2-tp2-ep-alltoall"],
}


def workload(adapters):
    """Prompts of about 4 and 64 tokens. Those without prompt log-probabilities can come from the prefix cache."""
    short = random_requests(2 * len(adapters), adapters=adapters, lengths=(3, 5), max_tokens=3)
    return short + random_requests(2 * len(adapters), adapters=adapters, seed=1, lengths=(62, 66), max_tokens=3)


def assert_cold_and_cached_agree(client, models):
    """`models` maps the name of an adapter, or None, to its model in memory."""
    requests = workload(list(models))
    for cached in (False, True):
        samples = ask(client, requests)
        assert_agrees(lambda name, _: models[name], requests, samples)
        assert any(sample.cached_tokens for sample in samples) == cached


@pytest.mark.parametrize(("name", "layout"), [(name, layout) for name in LAYOUTS for layout in LAYOUTS[name]])
def test_several_ranks_match_with_an_adapter_on_every_projection(name, layout):
    folder = tiny_model(name)
    adapter = random_adapter(folder, EVERY_PROJECTION)
    assert adapter_effect(folder, adapter, random_requests(2)) > 100 * CPU_TOLERANCE
    adapted = random_peft_model(load_model(folder), EVERY_PROJECTION)
    flags = ["--max-num-batched-tokens", 40, *["--fully-sharded-loras"] * (layout == "tp4")]
    with serve(folder, layout, *flags, adapters={"all": adapter}) as client:
        assert_cold_and_cached_agree(client, {None: load_model(folder), "all": adapted})


@pytest.mark.parametrize("name", DERIVED_FAMILIES)
def test_pushes_from_a_folder_and_from_memory_match_and_are_checked(name):
    with engine_after_pushes(name, assert_cold_and_cached_agree) as (client, policy):
        model = load_model(tiny_model(name))
        client.push_weights(model)
        assert_cold_and_cached_agree(client, {None: model, "policy": policy})
        model.config.get_text_config().rms_norm_eps *= 2
        with refused("rms_norm_eps"):
            client.push_weights(model)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["glm4_moe", "minimax_m2", "kimi_k25"])
def test_expert_parallel_gpu_ranks_take_a_base_and_an_adapter(name):
    second = tiny_model(name, seed=1)
    adapters = {"all": random_adapter(second)}
    requests = random_requests(12, adapters=[None, "all"], lengths=(50, 100))
    with serve(tiny_model(name), "ep2-alltoall", device="cuda") as client:
        client.push_weights({key: tensor.cuda() for key, tensor in load_tensors(second).items()})
        client.push_adapter("all", adapters["all"])
        assert_matches(second, requests, ask(client, requests), adapters=adapters, device="cuda")


@pytest.mark.parametrize("name", ["glm4_moe", "minimax_m2", "kimi_k25"])
def test_adapters_that_peft_makes_from_plain_names_match(name):
    """PEFT redirects some names to the fused experts, except in Kimi K2.5. There they also reach the vision tower."""
    folder = tiny_model(name)
    fused = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] if name == "kimi_k25" else None
    names = ["q_proj", "v_proj", "o_proj", "q_a_proj", "gate_proj", "up_proj", "down_proj"]
    with serve(folder) as client:
        for targets in (names, "all-linear"):
            torch.manual_seed(0)
            config = peft.LoraConfig(
                r=4, lora_alpha=4, target_modules=targets, target_parameters=fused, init_lora_weights=False
            )
            policy = peft.get_peft_model(load_model(folder), config).eval()
            client.push_adapter("policy", policy)
            assert_cold_and_cached_agree(client, {"policy": policy})


@pytest.mark.parametrize(
    ("name", "sizes", "layout"),
    [
        ("minimax_m2", dict(hidden_size=144, num_attention_heads=8, head_dim=32, intermediate_size=160), "tp2"),
        ("kimi_k2", dict(hidden_size=160, v_head_dim=64, moe_intermediate_size=160), "single"),
        ("kimi_k25", dict(hidden_size=160, v_head_dim=64, moe_intermediate_size=160), "ep2-alltoall"),
    ],
)
def test_block_fp8_matches_what_it_expands_to(name, sizes, layout):
    source = tiny_model(name, **sizes)
    model, adapters = quantised_model(source, plain=f"{PLAIN}|vision|projector"), dict(a=random_adapter(source))
    requests = random_requests(8, adapters=(None, "a"), max_tokens=3)
    run = generate(model.folder, requests, layout, adapters=adapters)
    assert_matches(model.oracle, requests, run.results, adapters=adapters)


@pytest.mark.parametrize("name", ["glm4_moe", "glm4_moe_lite"])
def test_glm_drafts_with_its_head(name):
    trunk, head = tiny_model(name), reference_head(name)
    requests = random_requests(4, temperature=2.5, max_tokens=20, prompt_logprobs=None)
    run = generate(drafting_model(name), requests, "single", "--num-speculative-tokens", 2)
    assert_drafts_as_head_does(trunk, head, requests, run, drafts=2)


def test_a_trainer_that_rotates_all_of_minimaxs_heads_is_refused_until_it_follows_the_advice(tmp_path):
    folder = shutil.copytree(tiny_model("minimax_m2"), tmp_path / "model")
    prompt = torch.arange(10)[None]

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

    naive = load()
    assert not torch.allclose(naive(prompt).logits, load_model(folder)(prompt).logits, atol=0.01)
    with serve(tiny_model("minimax_m2")) as client:
        advice = 'rotary_dim is 8.*add "partial_rotary_factor": 0.5 to config.json'
        with refused(advice):
            client.push_weights(naive)
        late = transformers.AutoConfig.from_pretrained(folder)
        late.partial_rotary_factor = 0.5  # As verl's override_config sets it, which is too late to count.
        unmended = transformers.AutoModelForCausalLM.from_pretrained(folder, config=late, dtype=torch.float32).eval()
        assert torch.equal(unmended(prompt).logits, naive(prompt).logits)
        with refused(advice):
            client.push_weights(unmended)
        with refused(advice):
            client.push_adapter("policy", random_peft_model(naive))
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | dict(partial_rotary_factor=0.5)))
        client.push_weights(mended := load())
        assert_cold_and_cached_agree(client, {None: mended})


def test_kimi_k25_takes_every_spelling_of_its_text_model(tmp_path):
    folder, text_only = tiny_model("kimi_k25"), tiny_model("kimi_k2", seed=1)
    adapter = random_adapter(folder, EVERY_PROJECTION)
    with serve(folder) as client:
        # transformers saves the layers as "blocks", which the releases do not.
        tensors = {name.replace("model.blocks.", "model.layers."): each for name, each in load_tensors(folder).items()}
        loaded = client.checksums()
        assert loaded.keys() == {name for name in tensors if name.startswith("language_model.")}
        client.push_weights(tensors)
        assert client.checksums() == loaded

        config = json.loads((adapter / "adapter_config.json").read_text())
        config["target_modules"] = config["target_modules"].replace("|lm_head", r"|.*\.lm_head")
        released = {}
        for name, tensor in load_tensors(adapter).items():
            name = name.replace(".model.language_model.", ".language_model.model.")
            released[name.replace(".lm_head.", ".language_model.lm_head.")] = tensor
        client.push_adapter("policy", released, config=config)
        assert_cold_and_cached_agree(client, {"policy": random_peft_model(load_model(folder), EVERY_PROJECTION)})

        client.push_weights(text_only)
        policy = random_peft_model(load_model(text_only), EVERY_PROJECTION)
        client.push_adapter("policy", policy)
        assert_cold_and_cached_agree(client, {None: load_model(text_only), "policy": policy})

        vision = peft.get_peft_model(load_model(folder), peft.LoraConfig(target_modules=["fc1"]))
        client.push_weights(folder)
        with refused("all others are for the vision tower"):
            client.push_adapter("policy", vision)
        model = load_model(folder)
        for layer in model.model.language_model.layers:  # As a trainer does that takes it from the config.
            layer.self_attn.kv_a_layernorm.variance_epsilon = 1e-3
        with refused("text_config.latent_norm_eps"):
            client.push_weights(model)


def test_an_image_is_refused():
    with serve(tiny_model("kimi_k25"), "single", "--hf-overrides", '{"image_token_id": 77}') as client:
        for token in (77, 163605, 163840):
            with refused(rf"prompt_token_ids\[1\] is {token}, which stands for an image or a video"):
                client.generate([[5, token, 6]], max_tokens=1)
        assert len(client.generate([[5, 76, 6]], max_tokens=1)[0].token_ids) == 1
