"""Adapters of every kind in one batch, against PEFT, under every way of cutting them."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

import moiety
from rig.adapters import load_adapter, random_adapter
from rig.engine import ask, generate, random_requests, run_engine, serve
from rig.families import FAMILIES, MOE_FAMILIES
from rig.models import load_model, tiny_model
from rig.oracle import CPU_TOLERANCE, adapter_effect, assert_agrees, assert_matches
from rig.real_widths import REAL_WIDTH

SHARDED = "--fully-sharded-loras"
EXPERT_LAYOUTS = ["ep2-allgather", "ep2-alltoall", "ep4-allgather", "ep4-alltoall"]


def mixed_adapters(name):
    """Ranks below the number of ranks, at the alignment, and far above it."""
    model = tiny_model(name)
    moe = name.split("-")[0] in MOE_FAMILIES
    inner = ("mlp", "experts") if moe else ("mlp",)
    return {
        "attention": random_adapter(model, ("attention",), rank=3, seed=1),
        "gate": random_adapter(model, ("router",) if moe else ("embedding", "head"), rank=8, seed=2),
        "experts": random_adapter(model, inner, rank=1, seed=3),
        "all": random_adapter(model, ("attention", *inner, "router", "embedding", "head"), rank=64, seed=4),
    }


def _cases():
    for name in FAMILIES:
        layouts = ["tp2", "tp4", *(EXPERT_LAYOUTS if name in MOE_FAMILIES else [])]
        yield pytest.param(name, "single", False, "cpu")
        yield from (pytest.param(name, layout, sharded, "cpu") for layout in layouts for sharded in (False, True))
    yield pytest.param("deepseek_v3-lite", "dp2-tp2-ep-alltoall", True, "cpu")
    yield pytest.param("qwen3_moe", "dp2-tp2", True, "cpu")
    for name, layout, sharded in [
        *((name, "single", False) for name in FAMILIES),
        ("mixtral", "tp4", True),
        ("granitemoe", "tp2", False),
        ("deepseek_v3", "tp2", True),
        ("qwen3_moe", "ep4-alltoall", True),
        ("olmoe", "ep2-allgather", False),
    ]:
        yield pytest.param(name, layout, sharded, "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("name", "layout", "sharded", "device"), list(_cases()))
def test_mixed_batch_matches_peft(name, layout, sharded, device, show):
    model, adapters = tiny_model(name), mixed_adapters(name)
    requests = random_requests(10 if device == "cpu" else 40, adapters=[None, *adapters], lengths=(3, 30), max_tokens=3)
    run = generate(model, requests, layout, *[SHARDED] * sharded, adapters=adapters, device=device)
    summary = assert_matches(model, requests, run.results, adapters=adapters, device=device)
    if device == "cuda":
        show(summary)


@pytest.mark.parametrize("name", [*FAMILIES, "deepseek_v3-lite"])
def test_each_adapter_moves_the_result_far_beyond_the_tolerance(name):
    for kind, folder in mixed_adapters(name).items():
        assert adapter_effect(tiny_model(name), folder, random_requests(3)) > 20 * CPU_TOLERANCE, kind


@pytest.mark.parametrize("layout", ["ep4-alltoall", "ep2-allgather"])
def test_shared_experts_keep_their_adapter_under_mix_placement(layout):
    model = tiny_model("deepseek_v3-lite")
    adapters = mixed_adapters("deepseek_v3-lite") | {"shared": random_adapter(model, ("mlp",), rank=3, lora_bias=True)}
    requests = random_requests(12, adapters=[None, *adapters], lengths=(3, 30), max_tokens=3)
    run = generate(model, requests, layout, "--mix-placement", "--num-redundant-experts", 3, SHARDED, adapters=adapters)
    assert_matches(model, requests, run.results, adapters=adapters)


def test_base_requests_are_the_same_before_beside_and_after_adapters(device):
    model, adapters = tiny_model("deepseek_v3"), mixed_adapters("deepseek_v3")
    base = random_requests(4, seed=1)
    adapted = random_requests(8, adapters=list(adapters), seed=2, max_tokens=24)
    flags = ["--deterministic", "--no-enable-prefix-caching"]

    def bits(samples):
        return [(sample.token_ids, sample.logprobs, sample.prompt_logprobs) for sample in samples[: len(base)]]

    with serve(model, "tp2", *flags, SHARDED, adapters=adapters, device=device) as client:
        before = bits(ask(client, base))
        beside = bits(ask(client, adapted + base)[len(adapted) :])
        after = bits(ask(client, base))
    assert before == beside == after
    # In one certain batch too, and equal to an engine that has no slots at all.
    together = generate(
        model, base + [r | {"id": "a" + r["id"]} for r in adapted], "tp2", *flags, adapters=adapters, device=device
    )
    alone = generate(model, base, "tp2", *flags, device=device)
    assert [together.by_id()[r["id"]] for r in base] == [alone.by_id()[r["id"]] for r in base]
    assert [rank["adapter_bytes"] for rank in alone.report["ranks"]] == [0, 0]


def test_more_adapters_than_slots_take_turns(device):
    model, adapters = tiny_model("mixtral"), mixed_adapters("mixtral")
    requests = random_requests(40, adapters=[None, *adapters], lengths=(3, 30), max_tokens=4)
    run = generate(model, requests, "tp2", "--max-loras", 1, SHARDED, adapters=adapters, device=device)
    assert_matches(model, requests, run.results, adapters=adapters, device=device)


def test_slots_evict_the_least_recently_used_but_no_pinned_adapter(tmp_path):
    model, originals = tiny_model("mixtral"), mixed_adapters("mixtral")
    copies = {name: tmp_path / name for name in originals}
    for name, folder in copies.items():
        folder.mkdir()
        for file in ("adapter_config.json", "adapter_model.safetensors"):
            (folder / file).write_bytes((originals[name] / file).read_bytes())

    with serve(model, "ep2-alltoall", "--max-loras", 2, "--max-cpu-loras", 5, adapters=copies) as client:
        for folder in copies.values():  # As a trainer does, in place.
            (folder / "adapter_model.safetensors").write_bytes(b"gone")

        def use(*names):
            for name in names:
                requests = random_requests(1, adapters=[name])
                assert_matches(model, requests, ask(client, requests), adapters=originals)
            return {adapter.name for adapter in client.list_adapters() if adapter.resident}

        assert use() == {"attention", "gate"}
        assert use("attention", "all") == {"attention", "all"}
        assert use("experts") == {"all", "experts"}
        client.pin_adapter("all")
        assert use("gate", "attention") == {"all", "attention"}
        with pytest.raises(moiety.Error, match="--max-loras"):
            client.pin_adapter("gate")

        client.copy_adapter("gate", "frozen")
        with pytest.raises(moiety.Error, match="--max-cpu-loras"):
            client.copy_adapter("gate", "sixth")
        client.unload_adapter("gate")
        originals["frozen"] = originals["gate"]
        assert use("frozen") == {"all", "frozen"}
        with pytest.raises(moiety.Error, match='no adapter "gate"'):
            use("gate")


def test_a_fully_sharded_slot_holds_a_quarter_of_the_adapter(tmp_path):
    """One layer of Qwen3-30B-A3B, with rank 16 on attention, the router and every expert."""
    model, folder = tmp_path / "model", tmp_path / "adapter"
    config = REAL_WIDTH["Qwen3-30B-A3B"] | dict(
        num_hidden_layers=1, vocab_size=512, intermediate_size=6144, rms_norm_eps=1e-6
    )
    del config["legacy_config"]
    shapes = {"q_proj": (4096, 2048), "k_proj": (512, 2048), "v_proj": (512, 2048), "o_proj": (2048, 4096)}
    shapes = {f"self_attn.{name}": shape for name, shape in shapes.items()} | {"mlp.gate": (128, 2048)}
    for expert in range(128):
        for name, shape in {"gate_proj": (768, 2048), "up_proj": (768, 2048), "down_proj": (2048, 768)}.items():
            shapes[f"mlp.experts.{expert}.{name}"] = shape
    tensors = {}
    for name, (rows, columns) in shapes.items():
        tensors[f"base_model.model.model.layers.0.{name}.lora_A.weight"] = torch.zeros(16, columns).bfloat16()
        tensors[f"base_model.model.model.layers.0.{name}.lora_B.weight"] = torch.zeros(rows, 16).bfloat16()
    for path, name, contents in [(model, "config", config), (folder, "adapter_config", dict(r=16, lora_alpha=32))]:
        path.mkdir()
        (path / f"{name}.json").write_text(json.dumps(contents))
    save_file(tensors, folder / "adapter_model.safetensors")
    size = sum(tensor.nbytes for tensor in tensors.values())

    flags = ["--load-format", "dummy", "--dtype", "bfloat16", "--max-model-len", 16, "--max-num-batched-tokens", 32]
    requests = random_requests(1, adapters=["a"], lengths=(2, 2), max_tokens=1)
    report = generate(model, requests, "tp4", *flags, SHARDED, adapters={"a": folder}).report
    reserved = [rank["adapter_bytes"] for rank in report["ranks"]]
    assert len(reserved) == 4
    assert all(0.25 * size <= bytes_here <= 0.26 * size for bytes_here in reserved)

    def inspected(*more):
        status, output = run_engine("inspect", "--model", model, "--ranks", 4, "--lora-modules", f"a={folder}", *more)
        assert status == 0, output
        return output

    assert json.loads(inspected("--json", SHARDED))["adapters"][0]["bytes_per_rank"] == reserved
    assert float(re.search(r"\(([\d.]+)%\)", inspected())[1]) > 70


def test_an_adapter_survives_sleep_and_follows_new_base_weights(device):
    """The file's copies of the embedding and the head equal the first base, so they must not outlive it."""
    model = tiny_model("granitemoe")
    folder = random_adapter(model, ("attention", "experts", "embedding", "head"), rank=32)
    weights = load_model(tiny_model("granitemoe", seed=1)).state_dict()
    requests = random_requests(4 if device == "cpu" else 24, adapters=["a"], lengths=(20, 30), max_tokens=3)

    def on_new_base(name, dtype):
        adapted = load_adapter(load_model(model, dtype), folder)
        for key, tensor in adapted.get_base_model().state_dict().items():
            if "lora_" not in key:
                tensor.copy_(weights[key.replace("base_layer.", "")])
        return adapted

    def assert_refused_for_now():
        with pytest.raises(moiety.Error, match=r"base_layer\.weight.*discarded or half written"):
            client.push_adapter("a", folder)

    with serve(model, "tp2", SHARDED, device=device) as client:
        client.push_adapter("a", folder)
        client.sleep(1)
        with pytest.raises(moiety.Error, match=r"base_layer\.weight.*asleep"):
            client.push_adapter("a", folder)
        client.wake_up()
        assert_matches(model, requests, ask(client, requests), adapters={"a": folder}, device=device)
        client.sleep(2)
        client.wake_up()
        assert_refused_for_now()
        client.push_weights(weights.items())
        assert_agrees(on_new_base, requests, ask(client, requests), device)

        with pytest.raises(moiety.Error, match="will not generate"):
            client.push_weights({name: tensor * float("nan") for name, tensor in weights.items()}, in_place=True)
        assert_refused_for_now()
        client.push_weights(model, in_place=True)
        assert client.push_adapter("a", folder) == 2
