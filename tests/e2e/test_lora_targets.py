"""An adapter must have the tensors that its config calls for. What PEFT saves loads, and a part of it is refused."""

import json
import random
import re
import shutil
import subprocess

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from moiety.launcher import engine_command
from rig.adapters import load_adapter, random_adapter
from rig.engine import generate, random_requests, run_engine
from rig.models import load_model, tiny_model
from rig.oracle import assert_agrees, assert_matches

USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def read(folder):
    return json.loads((folder / "adapter_config.json").read_text()), load_file(folder / "adapter_model.safetensors")


def write(folder, config, tensors):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


def refusals(model, folders):
    """The engine's error for each adapter, or None."""
    named = [f"{index}={folder}" for index, folder in enumerate(folders)]
    command = engine_command(["inspect", "--model", str(model), "--json", "--lora-modules", *named], ranks=1)
    report = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
    return [adapter.get("error") for adapter in json.loads(report)["adapters"]]


def selections(base, rng):
    """Fields of LoraConfig that choose modules, in each of the ways that PEFT offers."""
    linear = [name for name, module in base.named_modules() if type(module) is torch.nn.Linear and name != "lm_head"]
    plain = [name for name in linear if not name.endswith(("gate_proj", "up_proj", "down_proj"))]
    leaves = sorted({name.rpartition(".")[2] for name in plain})
    layer = rng.randrange(base.config.num_hidden_layers)
    yield dict(target_modules=[*USUAL, *leaves])
    yield dict(target_modules="all-linear")
    yield dict(target_modules=rng.sample(leaves, 2))
    yield dict(target_modules=rng.sample(plain, 3))
    yield dict(target_modules=plain[1:])  # PEFT shortens a long list to the least suffixes that match the same.
    yield dict(target_modules=leaves, layers_to_transform=[layer])
    yield dict(target_modules=[*USUAL, *leaves], layers_to_transform=layer, layers_pattern="layers")
    yield dict(target_modules=leaves, exclude_modules=rng.sample(plain, 2))
    yield dict(target_modules=leaves, exclude_modules=rf".*layers\.{layer}\.self_attn\..*")
    yield dict(target_modules=rf"model\.layers\.[0{layer}]\.self_attn\.{rng.choice(leaves)}|.*\.{leaves[0]}")
    yield dict(target_modules=rf"(?!.*layers\.{layer}\.).*\.self_attn\.({'|'.join(leaves)})")
    yield dict(target_modules=leaves, exclude_modules=rf"(?!.*layers\.{layer}\.).*")
    if any(name.endswith("experts.down_proj") for name, _ in base.named_parameters()):
        yield dict(target_modules=leaves[:1], target_parameters=["experts.gate_up_proj", "experts.down_proj"])


@pytest.mark.parametrize(
    "name", ["llama", "mixtral", "qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v3", "glm_moe_dsa", "deepseek_v4"]
)
def test_what_peft_saves_loads_and_any_dropped_module_is_refused(name, tmp_path):
    model, rng = tiny_model(name), random.Random(name)
    base = load_model(model)
    saved, damaged = [], []
    for index, fields in enumerate(list(selections(base, rng))):
        if name == "deepseek_v4" and fields["target_modules"] == "all-linear":
            continue  # PEFT cannot wrap o_a_proj.
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, **fields))
        adapted.save_pretrained(tmp_path / str(index))
        base = adapted.unload()
        saved.append(tmp_path / str(index))
        config, tensors = read(saved[-1])
        modules = sorted({key.partition(".lora_")[0] for key in tensors})
        layer = re.search(r"layers\.\d+\.", rng.choice(modules))[0]
        for number, dropped in enumerate([layer, *(module + ".lora_" for module in rng.sample(modules, 1))]):
            rest = {key: tensor for key, tensor in tensors.items() if dropped not in key}
            damaged.append(write(tmp_path / f"{index}-{number}", config, rest))

    errors = dict(zip(saved + damaged, refusals(model, saved + damaged), strict=True))

    assert {folder.name: errors[folder] for folder in saved if errors[folder]} == {}
    for folder in damaged:
        assert re.search("no tensor", errors[folder] or ""), (folder, errors[folder])


def test_a_missing_layer_is_found_under_any_naming_of_the_modules(tmp_path):
    model = tiny_model("qwen3_moe")
    config, tensors = read(random_adapter(model, ("attention",)))
    wrapped = {key.replace("model.layers", "model.language_model.layers"): value for key, value in tensors.items()}
    wholes = [
        (config | dict(target_modules="all-linear", exclude_modules=r".*\.experts\..*"), tensors),
        (config | dict(target_modules=r"(?!.*mlp).*_proj"), tensors),
        (config | dict(target_modules=r".*language_model.*self_attn\.\w_proj"), wrapped),
    ]
    partial = [(fields, {k: v for k, v in whole.items() if ".layers.1." not in k}) for fields, whole in wholes]

    errors = refusals(model, [write(tmp_path / str(i), *form) for i, form in enumerate(wholes + partial)])

    assert errors[:3] == [None] * 3
    for error in errors[3:]:
        assert re.search(r'"target_modules" covers .*layers\.1\.self_attn\.q_proj', error)


def without(tensors, pattern):
    return {key: tensor for key, tensor in tensors.items() if not re.search(pattern, key)}


@pytest.mark.parametrize(
    ("name", "needed", "optional"),
    [
        ("llama", ["self_attn", "k_proj", r"\.mlp\.", "down_proj"], "lm_head"),
        ("deepseek_v3", ["self_attn", "kv_b_proj", r"\.experts\."], r"(mlp|shared_experts)\.\w+_proj"),
    ],
)
def test_all_linear_needs_every_kind_of_module_that_it_always_stands_for(name, needed, optional, tmp_path):
    model = tiny_model(name)
    config, tensors = read(random_adapter(model, ("attention", "mlp", "experts", "head")))
    config |= dict(target_modules="all-linear", target_parameters=None)
    forms = [tensors, *(without(tensors, pattern) for pattern in [optional, *needed])]

    errors = refusals(model, [write(tmp_path / str(i), config, form) for i, form in enumerate(forms)])

    assert errors[:2] == [None, None]
    for pattern, error in zip(needed, errors[2:], strict=True):
        assert re.search(f"covers .*{pattern}.*no tensor", error or ""), (pattern, error)


def test_a_config_without_targets_needs_each_adapted_kind_in_every_layer(tmp_path):
    model = tiny_model("llama")
    config, tensors = read(random_adapter(model, ("attention",)))
    del config["target_modules"]
    forms = [tensors, without(tensors, r"layers\.1\.")]

    whole, partial = refusals(model, [write(tmp_path / str(i), config, form) for i, form in enumerate(forms)])

    assert whole is None
    assert re.search(r"no tensor adapts .*layers\.1\..*target_modules", partial)


def test_an_expression_that_the_engine_cannot_evaluate_is_refused(tmp_path):
    model = tiny_model("llama")
    config, tensors = read(random_adapter(model, ("attention",)))
    forms = [
        ("target_modules", r".*(?<=self_attn)\.\w_proj"),
        ("target_modules", r"(?!x).*self_attn\.\w_proj\Z"),
        ("target_modules", r"(?!x)(.*)*y"),
        ("exclude_modules", r".*(?<=mlp)\..*"),
    ]

    errors = refusals(model, [write(tmp_path / str(i), config | dict([form]), tensors) for i, form in enumerate(forms)])

    for (field, _), error in zip(forms, errors, strict=True):
        assert re.search(f"{field}.*cannot evaluate.*list the modules", error or ""), error


def test_targeted_experts_without_any_tensor_are_refused(tmp_path):
    """transformers 4 has a module for each expert, and an export from one trainer rank may lack them."""
    model = tiny_model("olmoe")
    config, tensors = read(random_adapter(model, ("attention",)))
    forms = [USUAL, r".*(self_attn\.\w|experts\.5\.up)_proj"]
    folders = [write(tmp_path / str(i), config | dict(target_modules=form), tensors) for i, form in enumerate(forms)]

    every, one = refusals(model, folders)

    assert "experts.0.gate_proj" in every
    assert "experts.5.up_proj" in one


def test_fused_experts_from_unsloth_need_their_column_order(tmp_path):
    model = tiny_model("mixtral")
    mark = dict(auto_mapping={"base_model_class": "MixtralForCausalLM", "unsloth_fixed": True})
    config, experts = read(random_adapter(model, ("experts",), rank=2))
    attention_config, attention = read(random_adapter(model, ("attention",)))
    forms = [
        (config | mark, experts),
        (config | mark | dict(lora_B_layout="rank_major"), experts),
        (config | mark | dict(lora_B_layout="grouped_by_expert"), experts),
        (config | dict(base_model_name_or_path="unsloth/Mixtral"), experts),  # Plain PEFT, on one of Unsloth's uploads.
        (attention_config | mark, attention),
    ]

    unmarked, *others = refusals(model, [write(tmp_path / str(i), *form) for i, form in enumerate(forms)])

    assert re.search("Unsloth.*lora_B_layout", unmarked)
    assert others == [None] * 4


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
def test_peft_folders_for_added_tokens_match_peft(tied, tmp_path):
    """After a resize PEFT saves the embedding and the head, and each module in modules_to_save under three names."""
    original = tiny_model("llama", tie_word_embeddings=tied)

    def resized():
        torch.manual_seed(0)
        base = load_model(original)
        base.resize_token_embeddings(base.config.vocab_size + 3)
        return base

    resized().save_pretrained(tmp_path / "resized")
    adapters = {}
    for modules in (["embed_tokens", "lm_head"], ["embed_tokens"], ["lm_head"], []):
        adapted = peft.get_peft_model(resized(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=modules))
        with torch.no_grad():
            for weight in adapted.parameters():
                if weight.requires_grad:
                    weight += 0.05 * torch.randn_like(weight)
        name = "-".join(modules) or "none"
        adapted.save_pretrained(adapters.setdefault(name, tmp_path / name))
    assert any("original_module" in key for key in read(adapters["lm_head"])[1])
    requests = random_requests(len(adapters), adapters=list(adapters), max_tokens=2)
    for request in requests:
        request["prompt_token_ids"][1] = load_model(original).config.vocab_size + 1

    run = generate(tmp_path / "resized", requests, "tp2", adapters=adapters)

    assert_agrees(lambda name, dtype: load_adapter(resized(), adapters[name]), requests, run.results)
    assert "resized if its vocabulary was" in refusals(original, [adapters["lm_head"]])[0]


def test_an_adapter_in_the_models_folder_is_served_or_refused(tmp_path):
    model = tiny_model("llama")
    adapter = random_adapter(model, ("attention",))
    both = tmp_path / "both"
    for source in (model, adapter):
        shutil.copytree(source, both, dirs_exist_ok=True)
    (tmp_path / "link").symlink_to(both)

    for folder, flags in [(both, []), (both, ["--lora-modules", f"other={adapter}"]), (adapter, [])]:
        status, output = run_engine("inspect", "--model", folder, *flags)
        assert status != 0
        assert re.search(f"adapter_config.json.*--lora-modules NAME={re.escape(str(folder))}", output)

    requests = random_requests(2, adapters=["tuned", None], max_tokens=2)
    run = generate(both, requests, adapters={"tuned": tmp_path / "link"})
    assert_matches(model, requests, run.results, adapters={"tuned": adapter})
