"""Every way that trainers store an adapter, every config field that is applied, and every refusal."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import moiety
from rig.adapters import random_adapter, random_peft_model
from rig.engine import ask, generate, random_requests, run_engine, serve
from rig.models import load_model, tiny_model
from rig.oracle import CPU_TOLERANCE, adapter_effect, assert_agrees, assert_matches

SHARDED = "--fully-sharded-loras"
CUTS = [("tp4", [SHARDED]), ("tp2", []), ("ep4-alltoall", [SHARDED])]
FUSED = re.compile(r"(.*\.experts)(\.base_layer)?\.lora_A\.weight")


def read(folder):
    return json.loads((folder / "adapter_config.json").read_text()), load_file(folder / "adapter_model.safetensors")


def write(folder, config, tensors):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(
        {name: tensor.clone().contiguous() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors"
    )
    return folder


def restack(tensors, experts, store):
    """PEFT's fused factors as `store(container, is_gate_up, A [E, r, in], B [E, out, r])` spells them."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name, a in tensors.items():
        if match := FUSED.fullmatch(name):
            b = tensors[name.replace("lora_A", "lora_B")]
            a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
            for module, pair in store(match[1], bool(match[2]), a, b).items():
                result[f"{module}.lora_A.weight"], result[f"{module}.lora_B.weight"] = pair
    return result


def flat(transposed=False, by_expert=False):
    def store(container, gate_up, a, b):
        if transposed:
            a, b = b.mT, a.mT
        b = b.permute(1, 0, 2) if by_expert else b.permute(1, 2, 0)
        return {container + ".base_layer" * gate_up: (a.flatten(0, 1), b.flatten(1))}

    return store


def stacked(gate="w1", up="w3", down="w2", shared_outer=False):
    def store(container, gate_up, a, b):
        if not gate_up:
            return {f"{container}.{down}": (a, b[:1] if shared_outer else b)}
        return {
            f"{container}.{n}": (a[:1] if shared_outer else a, half)
            for n, half in zip((gate, up), b.chunk(2, 1), strict=True)
        }

    return store


def per_expert(container, gate_up, a, b):
    stacks = stacked("gate_proj", "up_proj", "down_proj")("", gate_up, a, b)
    return {f"{container}.{e}{leaf}": (a[e], b[e]) for leaf, (a, b) in stacks.items() for e in range(len(a))}


def stacked_fused(container, gate_up, a, b):
    return {container + (".gate_up_proj" if gate_up else ".down_proj"): (a, b)}


def per_expert_fused(container, gate_up, a, b):
    [leaf] = stacked_fused("", gate_up, a, b)
    return {f"{container}.{e}{leaf}": (a[e], b[e]) for e in range(len(a))}


def check(model, adapters, layout, flags, oracles=None):
    requests = random_requests(len(adapters), adapters=list(adapters), lengths=(20, 30), max_tokens=2)
    run = generate(model, requests, layout, *flags, adapters=adapters)
    assert_matches(model, requests, run.results, adapters=oracles or adapters)
    return run


@pytest.mark.parametrize(("layout", "flags"), CUTS)
def test_every_expert_layout_and_spelling_matches_peft(layout, flags, tmp_path):
    model = tiny_model("deepseek_v3")
    config, tensors = read(random_adapter(model, ("attention", "experts", "head"), rank=3))
    # Values that every type holds exactly, so that one oracle serves all.
    tensors = {name: t if "base_layer.weight" in name else (t * 128).round() / 128 for name, t in tensors.items()}

    def outer(container, gate_up, a, b):
        return flat()(container, gate_up, *((a[:1].expand_as(a), b) if gate_up else (a, b[:1].expand_as(b))))

    def renamed(pattern, replacement):
        return {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}

    plain = config | dict(target_modules="all-linear", target_parameters=None)
    forms = {
        "fused": (config, tensors),
        "reversed": (config | dict(peft_version="0.18.1"), restack(tensors, 16, flat(transposed=True))),
        "unsloth": (config | dict(lora_B_layout="grouped_by_expert"), restack(tensors, 16, flat(by_expert=True))),
        "per-expert": (plain, restack(tensors, 16, per_expert)),
        "stacked": (plain, restack(tensors, 16, stacked("gate_proj", "up_proj", "down_proj"))),
        "stacked-fused": (plain, restack(tensors, 16, stacked_fused)),
        "per-expert-fused": (plain, restack(tensors, 16, per_expert_fused)),
        "tinker": (plain, restack(renamed("lm_head", "model.unembed_tokens"), 16, stacked())),
        "float16": (config, {name: t if "base_layer.weight" in name else t.half() for name, t in tensors.items()}),
        "bfloat16": (config, {name: tensor.bfloat16() for name, tensor in tensors.items()}),
        "bare": (config, renamed(r"^base_model\.model\.", "")),
        "wrapped": (
            config,
            renamed(r"^(.*layers\.\d+)(.*lora_.)", r"module._orig_mod.\1._fsdp_wrapped_module\2.default"),
        ),
        "multimodal": (config, renamed(r"model\.layers", "model.language_model.layers")),
        "shared-outer": (plain, restack(tensors, 16, stacked(shared_outer=True))),
    }
    adapters = {name: write(tmp_path / name, *form) for name, form in forms.items()}
    oracles = dict.fromkeys(adapters, adapters["fused"])
    oracles["shared-outer"] = write(tmp_path / "outer-oracle", config, restack(tensors, 16, outer))
    check(model, adapters, layout, flags, oracles)

    named = [f"{name}={adapters[name]}" for name in ("stacked", "shared-outer")]
    found = json.loads(run_engine("inspect", "--model", model, "--json", "--lora-modules", *named)[1])["adapters"]
    assert found[1]["bytes_per_rank"][0] < 0.6 * found[0]["bytes_per_rank"][0]


@pytest.mark.parametrize(("layout", "flags"), CUTS)
def test_every_config_field_matches_peft(layout, flags):
    model = tiny_model("qwen3_moe")
    everything = ("attention", "mlp", "experts", "router")
    patterns = dict(
        rank_pattern={"q_proj": 2, r"layers\.2\..*gate_up_proj": 11, "gate.weight": 9},
        alpha_pattern={"^model.layers.0.self_attn.o_proj": 40, "down_proj": 3},
    )
    adapters = {
        "rslora": random_adapter(model, everything, rank=5, use_rslora=True),
        "patterns": random_adapter(model, everything, rank=4, **patterns),
        "bias": random_adapter(model, ("attention", "mlp", "head"), rank=3, lora_bias=True),
        "parts": random_adapter(model, (), target_modules=r".*\.(k_proj|mlp\.up_proj)"),
        "layers": random_adapter(model, (), target_modules=["q_proj", "v_proj"], layers_to_transform=[1]),
        "only-gate-up": random_adapter(model, (), target_parameters=["layers.2.mlp.experts.gate_up_proj"]),
        "only-down": random_adapter(model, (), target_parameters=["mlp.experts.down_proj"]),
        "old-names": random_adapter(model, (), rank=4, target_modules=["gate_proj", "up_proj", "down_proj", "gate"]),
        "all-linear": random_adapter(model, (), rank=4, target_modules="all-linear"),
        "saved": random_adapter(model, ("attention",), modules_to_save=["gate", "lm_head", "embed_tokens"]),
    }
    check(model, adapters, layout, flags)
    if not flags:
        for name, folder in adapters.items():
            assert adapter_effect(model, folder, random_requests(3)) > 10 * CPU_TOLERANCE, name


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "deepseek_v3"])
def test_whole_weights_in_an_adapter_match_peft(name, tmp_path):
    """Granite ties its embedding to its head, and DeepSeek saves a bias along with its router."""
    model = tiny_model(name)
    config, tensors = read(random_adapter(model, ("head",)))
    [copy] = [key for key in tensors if key.endswith("lm_head.base_layer.weight")]
    tensors[copy][-3:] += 0.2  # Only the last rank's share.
    adapters = {
        "changed-copy": write(tmp_path / "changed", config, tensors),
        "router": random_adapter(model, ("experts",), modules_to_save=["router" if name == "granitemoe" else "gate"]),
        "head": random_adapter(model, ("attention",), modules_to_save=["lm_head"]),
    }
    if name == "granitemoe":
        adapters["tied"] = random_adapter(model, ("embedding",), ensure_weight_tying=True)
        adapters["tied-saved"] = random_adapter(
            model, ("attention",), modules_to_save=["embed_tokens"], ensure_weight_tying=True
        )
    check(model, adapters, "tp2", [SHARDED])


def test_square_experts_take_their_orientation_from_the_other_projection_or_the_version(tmp_path):
    model = tiny_model("olmoe", intermediate_size=48)  # Gate and up together are as wide as the hidden state.
    both = random_adapter(model, ("experts",), rank=2)
    config, tensors = read(both)
    tensors = restack(tensors, 16, flat(transposed=True))
    alone = random_adapter(model, (), rank=2, target_parameters=["experts.gate_up_proj"])
    alone_config, alone_tensors = read(alone)
    alone_tensors = restack(alone_tensors, 16, flat(transposed=True))
    adapters = {
        "shapes": write(tmp_path / "shapes", config, tensors),
        "new": alone,
        "old": write(tmp_path / "old", alone_config | dict(peft_version="0.18.1"), alone_tensors),
    }
    check(model, adapters, "single", [], {"shapes": both, "new": alone, "old": alone})
    unknown = write(tmp_path / "unknown", alone_config | dict(peft_version=None), alone_tensors)
    status, output = run_engine("inspect", "--model", model, "--lora-modules", f"a={unknown}")
    assert status != 0
    assert "peft_version" in output


@pytest.mark.parametrize(("layout", "flags"), CUTS[::2])
def test_every_layout_of_interleaved_experts_matches_peft(layout, flags, tmp_path):
    """Down is square here, as released, and old PEFT reversed these transposed experts in one version only."""
    model = tiny_model("gpt_oss-square")
    both = random_adapter(model, ("attention", "experts", "router"), rank=3)
    down = random_adapter(model, (), rank=2, target_parameters=["experts.down_proj"])
    (config, tensors), (down_config, down_tensors) = read(both), read(down)
    plain = config | dict(target_modules="all-linear", target_parameters=None)

    def separated(form):
        return lambda where, gate_up, a, b: form(
            where, gate_up, a, torch.cat([b[:, 0::2], b[:, 1::2]], 1) if gate_up else b
        )

    tinkers = {name.replace(".self_attn.", ".attn."): tensor for name, tensor in tensors.items()}
    forms = {
        "tinker": (plain, restack(tinkers, 8, separated(stacked()))),
        "reversed": (config | dict(peft_version="0.19.0"), restack(tensors, 8, flat(transposed=True))),
        "per-expert": (plain, restack(tensors, 8, separated(per_expert))),
        "per-expert-fused": (plain, restack(tensors, 8, per_expert_fused)),
        "stacked-fused": (plain, restack(tensors, 8, stacked_fused)),
        "down-0.18": (down_config | dict(peft_version="0.18.1"), down_tensors),
        "down-0.19": (down_config | dict(peft_version="0.19.0"), restack(down_tensors, 8, flat(transposed=True))),
    }
    adapters = {name: write(tmp_path / name, *form) for name, form in forms.items()} | {"down": down}
    check(model, adapters, layout, flags, {name: down if "down" in name else both for name in adapters})


@pytest.mark.parametrize(
    ("name", "router", "state"), [("gpt_oss", "router", "bias"), ("deepseek_v4", "gate", "tid2eid")]
)
def test_a_saved_router_may_change_only_its_weight(name, router, state, tmp_path):
    model = tiny_model(name)
    config, tensors = read(random_adapter(model, ("attention",), modules_to_save=[router]))
    base = {f"base_model.model.{key}": tensor for key, tensor in load_model(model).state_dict().items()}
    kept = {key: base[key] for key in tensors if key.endswith(f"{router}.{state}")}
    check(model, {"a": write(tmp_path / "kept", config, tensors | kept)}, "single", [])

    changed = write(tmp_path / "changed", config, tensors | {key: tensor.flip(0) for key, tensor in kept.items()})
    run = generate(model, random_requests(1), adapters={"a": changed}, check=False)
    assert run.returncode != 0
    assert re.search(rf"{router}\.{state}.*differs", run.output)


@pytest.mark.parametrize(("layout", "flags"), [("tp4", [SHARDED]), ("ep2-alltoall", ["--mix-placement"])])
def test_fused_projections_are_applied_and_the_draft_head_is_skipped_aloud(layout, flags, tmp_path):
    model = tiny_model("deepseek_v3-lite")
    config, tensors = read(random_adapter(model, ("mlp",), rank=3, lora_bias=True))
    fused = {name: tensor for name, tensor in tensors.items() if "down_proj" in name}
    for gate in [name for name in tensors if "gate_proj" in name]:
        up, both = (gate.replace("gate_proj", leaf) for leaf in ("up_proj", "gate_up_proj"))
        if "lora_A" in gate:
            fused[both] = tensors[up] = tensors[gate]
        else:
            fused[both] = torch.cat([tensors[gate], tensors[up]])
    for module in ("mtp.0.ffn.gate", "model.mtp.layers.0.eh_proj", "model.layers.3.mlp.shared_experts.down_proj"):
        fused |= {f"base_model.model.{module}.lora_{factor}.weight": torch.ones(5, 5) for factor in "AB"}
    targets = r".*\.(mlp|shared_experts)\.(gate_up|down)_proj"
    folder = write(tmp_path / "fused", config | dict(target_modules=targets), fused)

    run = check(model, {"a": folder}, layout, flags, {"a": write(tmp_path / "separate", config, tensors)})

    assert len(re.findall("skipped 6 tensors.*draft head", run.output)) == 1


def test_an_adapter_on_some_experts_leaves_the_others_alone(tmp_path):
    model = tiny_model("mixtral")
    config, tensors = read(random_adapter(model, ("experts",), rank=2))
    kept = torch.tensor([0, 1, 0, 0, 0, 0, 1, 0])[:, None, None]
    oracle = write(tmp_path / "oracle", config, restack(tensors, 8, lambda c, g, a, b: flat()(c, g, a, b * kept)))
    names = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    some = {
        re.sub("|".join(names), lambda match: names[match[0]], name): tensor
        for name, tensor in restack(tensors, 8, per_expert).items()
        if re.search(r"experts\.[16]\.", name)
    }
    leaves = ["w1", "w2", "w3"]
    selections = {
        "expression": dict(target_modules=r".*experts\.[16]\.w\d"),
        "look-ahead": dict(target_modules=r".*experts\.(?![02-57])\d\.w\d"),
        "paths": dict(target_modules=sorted({re.search(r"model\.layers.*\.w\d", name)[0] for name in some})),
        "suffixes": dict(target_modules=[f"{expert}.{leaf}" for expert in (1, 6) for leaf in leaves]),
        "excluded": dict(target_modules=leaves, exclude_modules=r".*block_sparse_moe\.experts\.[02-57]\..*"),
        "all-but": dict(target_modules="all-linear", exclude_modules=r".*\.(self_attn|experts\.[02-57])\..*"),
    }
    adapters = {name: write(tmp_path / name, dict(r=2, lora_alpha=4, **how), some) for name, how in selections.items()}
    check(model, adapters, "ep4-allgather", [], dict.fromkeys(adapters, oracle))


def bad_adapters(model):
    """(what the refusal must say, config, tensors)"""
    config, tensors = read(random_adapter(model, ("attention", "experts"), rank=4))
    layer = "base_model.model.model.layers.1."
    a, b = (f"{layer}self_attn.o_proj.lora_{factor}.weight" for factor in "AB")

    def without(pattern, source=tensors):
        return {name: tensor for name, tensor in source.items() if not re.search(pattern, name)}

    def pair(module, rows, columns, rank=4):
        return {f"{module}.lora_A.weight": torch.ones(rank, columns), f"{module}.lora_B.weight": torch.ones(rows, rank)}

    for field, value in [
        ("use_dora", True),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("peft_type", "IA3"),
        ("bias", "all"),
        ("alora_invocation_tokens", [1, 2]),
        ("layer_replication", [[0, 2], [1, 3]]),
        ("trainable_token_indices", [5]),
        ("use_qalora", True),
        ("arrow_config", {"top_k": 2}),
        ("modules_to_save", ["input_layernorm"]),
        ("modules_to_save", ["lm_head"]),
        ("lora_bias", True),
        ("lora_alpha", None),
        ("r", "4"),
        ("rank_pattern", {"(?!x)o_proj": 4}),
        ("lora_B_layout", "sideways"),
    ]:
        yield field, config | {field: value}, tensors
    yield "has rank 4.*give 8", config | dict(r=8), tensors
    yield "o_proj.*rank_pattern", config | dict(rank_pattern={"o_proj": 2}), tensors
    yield "target_modules", config | dict(target_modules=["o_proj"]), tensors
    yield "target_parameters.*experts", config, without(r"\.experts\.")
    yield "o_proj.lora_A.*without its lora_B", config, without(re.escape(b))
    yield r"experts\.7\.", config, without(r"1\.mlp\.experts\.7\.", restack(tensors, 16, per_expert))
    split = restack(tensors, 16, per_expert)
    listed = config | dict(target_modules="all-linear", target_parameters=None)
    yield r"no tensor adapts.*experts\.7\.", listed, without(r"1\.mlp\.experts\.7\.", split)
    yield r"experts\.7\..*would ignore", listed | dict(exclude_modules=["7.up_proj"]), split
    yield r"experts\.7\..*would ignore", listed | dict(target_modules=r".*(self_attn|experts\.([^7]|\d\d))\..*"), split
    yield "expert 16", config, restack(tensors, 16, per_expert) | pair(f"{layer}mlp.experts.16.up_proj", 32, 96)
    yield "same weight", config, tensors | pair(f"{layer}mlp.experts.3.up_proj", 32, 96)
    yield "same weight", config, split | pair(f"{layer}mlp.experts.3.gate_up_proj", 64, 96)
    yield r"gate_up_proj.lora_B.*\[64, 4\]", config, tensors | pair(f"{layer}mlp.shared_experts.gate_up_proj", 32, 96)
    yield "all others are for the draft head", config, pair("mtp.0.attn.wq_a", 96, 96)
    yield "o_prog.*did you mean.*o_proj", config, tensors | pair(f"{layer}self_attn.o_prog", 96, 96)
    yield r"layers\.9\.", config, tensors | pair("model.layers.9.self_attn.o_proj", 96, 96)
    yield (
        "lora_magnitude_vector.*DoRA",
        config,
        tensors | {f"{layer}self_attn.o_proj.lora_magnitude_vector": torch.ones(96)},
    )
    yield "input_layernorm", config, tensors | {f"{layer}input_layernorm.weight": torch.ones(96)}
    yield (
        "e_score_correction_bias.*differs",
        config,
        tensors | {f"{layer}mlp.gate.e_score_correction_bias": torch.ones(16)},
    )
    yield r"lm_head.*\[300, 96\]", config, tensors | {"lm_head.base_layer.weight": torch.ones(300, 96)}
    yield r"o_proj.lora_B.*\[48, 4\]", config, tensors | {b: tensors[b][:48]}
    yield "experts.lora_A.*16 experts", config, tensors | {f"{layer}mlp.experts.lora_A.weight": torch.ones(32, 32)}
    yield "o_proj.lora_A.*I32", config, tensors | {a: tensors[a].int()}
    for value in (float("nan"), float("inf")):
        yield "o_proj.lora_B.*NaN", config, tensors | {b: tensors[b].index_fill(0, torch.tensor([95]), value)}
    yield "rank 9.*--max-lora-rank 9", *read(random_adapter(model, ("attention",), rank=9))
    yield "lm_head.*--lora-target-modules", *read(random_adapter(model, ("head",), rank=4))
    yield "kv_b_proj.*lora_bias", *read(random_adapter(model, ("attention",), rank=4, lora_bias=True))


def test_bad_adapters_are_refused_by_name_and_serving_goes_on():
    model = tiny_model("deepseek_v3")
    flags = ["--max-lora-rank", 8, "--lora-target-modules", "self_attn", "experts", "gate"]
    with serve(model, "ep2-allgather", *flags) as client:
        # PEFT doubles the rank of the fused gate and up, which a slot of rank 8 still takes.
        good = random_peft_model(load_model(model), (), target_modules=["o_proj", "gate_proj", "up_proj", "down_proj"])
        version = client.push_adapter("policy", good)
        for message, config, tensors in bad_adapters(model):
            with pytest.raises(moiety.Error, match=message) as refusal:
                client.push_adapter("policy", tensors.items(), config=config)
            assert refusal.value.code.name == "INVALID_ARGUMENT", message
        requests = random_requests(2, adapters=["policy"])
        samples = ask(client, requests)
    assert_agrees(lambda name, dtype: good, requests, samples)
    assert {span.adapter for sample in samples for span in sample.versions} == {version}


def test_a_bad_folder_ends_every_rank_with_one_message(tmp_path):
    model = tiny_model("mixtral")
    config, tensors = read(random_adapter(model, ("attention",)))
    last = max(tensors)
    folder = write(tmp_path / "nan", config, tensors | {last: tensors[last] * float("nan")})
    run = generate(model, random_requests(1), "tp2", adapters={"policy": folder}, check=False)
    assert run.returncode != 0
    assert len(re.findall(f'adapter "policy".*{last}.*NaN', run.output)) == 1


def test_inspect_shows_what_the_engine_would_refuse(tmp_path):
    model = tiny_model("mixtral")
    good = random_adapter(model, ("attention", "experts"))
    pickled = write(tmp_path / "pickled", *read(good))
    torch.save(read(good)[1], pickled / "adapter_model.bin")
    (pickled / "adapter_model.safetensors").unlink()
    truncated = write(tmp_path / "truncated", *read(good))
    (truncated / "adapter_model.safetensors").write_bytes((good / "adapter_model.safetensors").read_bytes()[:-9])
    for message, folder, *flags in [
        ("adapter_model.bin, a pickle file", pickled),
        ("truncated", truncated),
        ("no adapter_config.json", model),
        ("no folder", tmp_path / "absent"),
        ("--max-lora-rank 8", good, "--max-lora-rank", 4),
        ("--max-loras 0", good, "--max-loras", 0),
        ('did you mean "q_proj"', good, "--lora-target-modules", "q_prog"),
        ("twice", good, "--lora-modules", f"a={good}"),
    ]:
        status, output = run_engine("inspect", "--model", model, "--lora-modules", f"a={folder}", *flags)
        assert status != 0, output
        assert message in output


def test_inspect_maps_every_tensor_and_agrees_with_the_report():
    model = tiny_model("granitemoe")
    folder = random_adapter(model, ("attention", "experts", "router"), rank=3, use_rslora=True)
    flags = ["--enable-expert-parallel", "--dtype", "float32", "--max-loras", 1, SHARDED]
    status, output = run_engine(
        "inspect", "--model", model, "--ranks", 2, *flags, "--json", "--lora-modules", f"a={folder}"
    )
    assert status == 0, output
    found = json.loads(output)
    assert found["parameters"] == load_model(model).num_parameters()
    assert {tensor["use"] for tensor in found["tensors"]} == {"weight"}
    tensors = {tensor["name"]: tensor for tensor in found["adapters"][0]["tensors"]}
    assert tensors.keys() == read(folder)[1].keys()
    down = tensors["base_model.model.model.layers.1.block_sparse_moe.experts.lora_B.weight"]
    assert down["maps_to"] == "model.layers.1.block_sparse_moe.experts.{e}.down_proj"
    assert (down["use"], down["rank"], down["scale"]) == ("B", 3, pytest.approx(6 / 3**0.5))

    report = generate(model, random_requests(1), 2, *flags, adapters={"a": folder}).report
    assert [rank["weight_bytes"] for rank in found["ranks"]] == [rank["weight_bytes"] for rank in report["ranks"]]
    assert found["adapters"][0]["bytes_per_rank"] == [rank["adapter_bytes"] for rank in report["ranks"]]
