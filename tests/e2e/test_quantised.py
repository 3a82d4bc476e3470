"""Block FP8 and MXFP4 checkpoints in their released layouts, against transformers on what they expand to."""

import json

import pytest
import torch
import transformers

from rig.adapters import random_adapter
from rig.drafting import drafting_model
from rig.engine import ask, generate, random_requests, run_engine, serve
from rig.models import load_model, tiny_model
from rig.oracle import assert_matches
from rig.quantised import load_tensors, quantised_model, save_checkpoint

# Every matrix has a partial block, and heads, fused parts and shares begin inside blocks.
_DEEPSEEK = dict(hidden_size=160, num_hidden_layers=2, q_lora_rank=144, kv_lora_rank=160, qk_nope_head_dim=32)
_DEEPSEEK |= dict(v_head_dim=64, intermediate_size=416, moe_intermediate_size=288, n_routed_experts=8)
SOURCES = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v3-lite": _DEEPSEEK | dict(q_lora_rank=None, moe_intermediate_size=128),  # Two shared experts.
    "qwen3_moe": dict(hidden_size=192, num_hidden_layers=2, moe_intermediate_size=160, num_experts=8),
    "qwen3": dict(hidden_size=144, num_attention_heads=8, head_dim=32, intermediate_size=400),
}
EXPERT = "model.layers.1.mlp.experts.7.down_proj"
_FP8 = dict(quant_method="fp8", weight_block_size=[128, 128])
RESTLESS = ["--enable-eplb", "--eplb-step-interval", 2, "--eplb-window-size", 2, "--eplb-move-bytes", 150001]


def source(name):
    return tiny_model(name, **SOURCES[name])


def bits(samples):
    return [(sample.token_ids, sample.logprobs, sample.prompt_logprobs) for sample in samples]


@pytest.mark.parametrize(
    ("name", "packing", "layouts"),
    [
        ("deepseek_v3", {}, ["single", "tp4", "ep2-alltoall"]),
        ("deepseek_v3", dict(scales="e8m0", leaf="scale", plain=r"embed|head|gate\.|_a_proj"), ["tp2"]),
        ("deepseek_v3", dict(scales="e8m0", experts="mxfp4"), ["tp4", "ep2-allgather"]),
        ("qwen3_moe", {}, ["tp2", "dp2-tp2-ep-alltoall"]),
        ("qwen3_moe", dict(scales="e8m0"), ["tp4"]),
        ("qwen3", dict(scales="bfloat16"), ["single", "tp4"]),
    ],
    ids=["deepseek-f32", "deepseek-e8m0-partly", "deepseek-mxfp4", "qwen3_moe-f32", "qwen3_moe-e8m0", "qwen3-bf16"],
)
def test_packed_weights_match_what_they_expand_to(name, packing, layouts, device, show):
    model = quantised_model(source(name), **packing)
    adapters = dict(a=random_adapter(source(name)))
    requests = random_requests(12, adapters=(None, "a"))
    for layout in layouts:
        flags = ["--fully-sharded-loras"] if layout == "tp4" else []
        run = generate(model.folder, requests, layout, *flags, adapters=adapters, device=device)
        show(f"{layout}: {assert_matches(model.oracle, requests, run.results, adapters=adapters, device=device)}")


def test_transformers_expands_whole_blocks_as_the_rig_does_and_its_stacked_experts_load(tmp_path):
    sizes = dict(hidden_size=256, num_hidden_layers=1, head_dim=64, moe_intermediate_size=128, num_experts=4)
    model = quantised_model(tiny_model("qwen3_moe", mlp_only_layers=[], **sizes))
    expand = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        model.folder, dtype=torch.float32, quantization_config=expand
    )
    torch.testing.assert_close(theirs.state_dict(), load_model(model.oracle).state_dict(), rtol=1e-6, atol=0)

    tensors, experts = load_tensors(model.folder), "model.layers.0.mlp.experts"
    for stack, parts in dict(gate_up_proj=["gate_proj", "up_proj"], down_proj=["down_proj"]).items():
        for leaf, suffix in dict(weight="", weight_scale_inv="_scale_inv").items():
            matrices = [torch.cat([tensors.pop(f"{experts}.{e}.{part}.{leaf}") for part in parts]) for e in range(4)]
            tensors[f"{experts}.{stack}{suffix}"] = torch.stack(matrices)
    stacked = save_checkpoint(tmp_path / "model", tensors, json.loads((model.folder / "config.json").read_text()))
    requests = random_requests(4)
    assert_matches(model.oracle, requests, generate(stacked, requests, "tp2").results)


def test_weights_stay_packed_and_need_no_adapter_stage(device):
    model = quantised_model(source("deepseek_v3-lite"), scales="e8m0", experts="mxfp4")
    requests = random_requests(12)
    run = generate(model.folder, requests, "single", device=device)
    assert_matches(model.oracle, requests, run.results, device=device)
    float_bytes = 4 if device == "cpu" else 2
    tensors = load_tensors(model.folder).values()
    stored = sum(t.numel() * (float_bytes if t.dtype == torch.bfloat16 else t.element_size()) for t in tensors)
    assert stored <= run.report["ranks"][0]["weight_bytes"] < 1.05 * stored


@pytest.mark.parametrize(
    ("name", "experts", "layout"),
    [("deepseek_v3", "fp8", "ep4-allgather"), ("deepseek_v3-lite", "mxfp4", "dp2-tp2-ep-alltoall")],
    ids=["one-pool", "two-pools"],
)
def test_moves_carry_scales_and_change_no_bit(name, experts, layout, device, show):
    model = quantised_model(source(name), scales="e8m0", experts=experts)
    adapters = dict(a=random_adapter(source(name)))
    flags = ["--mix-placement", "--num-redundant-experts", 3, "--deterministic", "--fully-sharded-loras"]
    flags += ["--max-num-batched-tokens", 48, "--no-enable-prefix-caching"]
    skewed = random_requests(4, prompt_token_ids=[5] * 40, max_tokens=2)
    requests = random_requests(10, adapters=(None, "a"))

    def play(*balancing):
        with serve(model.folder, layout, *flags, *balancing, adapters=adapters, device=device) as engine:
            maps = [engine.expert_map()]
            if balancing:
                ask(engine, skewed)
                engine.rebalance()
            maps.append(engine.expert_map())
            return ask(engine, requests), maps

    moved, (first, second) = play(*RESTLESS)
    assert first != second
    assert bits(moved) == bits(play()[0])
    show(assert_matches(model.oracle, requests, moved, adapters=adapters, device=device))
    if experts == "mxfp4":  # Each rank has three slots for routed experts, then both shared ones.
        slots = torch.tensor(second).view(-1, 4, 5)
        assert (slots[..., :3] < 8).all() and (slots[..., 3:] == torch.tensor([8, 9])).all()


@pytest.mark.parametrize(("experts", "layout"), [("fp8", "ep2-alltoall"), ("mxfp4", "tp2")])
def test_a_packed_draft_head_drafts_as_what_it_expands_to_across_moves_and_sleep(experts, layout):
    model = quantised_model(drafting_model("deepseek_v3", moe_intermediate_size=128, v_head_dim=32), experts=experts)
    requests = random_requests(4, lengths=(5, 20), max_tokens=24, temperature=2.5)
    flags = ["--num-speculative-tokens", 2, "--deterministic", "--mix-placement", "--no-enable-prefix-caching"]
    expanded = generate(model.oracle, requests, "single", *flags)
    accepted = expanded.report["accepted_draft_tokens"]
    assert accepted > 10

    def play():
        before = engine.status().accepted_draft_tokens
        samples = ask(engine, requests)
        assert engine.status().accepted_draft_tokens - before == accepted
        return bits(samples)

    moves = ["--enable-eplb", "--num-redundant-experts", 3] if "ep" in layout else []
    with serve(model.folder, layout, *flags, *moves) as engine:
        cold, sums = play(), engine.checksums()
        assert [tokens for tokens, *_ in cold] == [expanded.by_id()[r["id"]]["token_ids"] for r in requests]
        assert not moves or engine.rebalance() > 0
        engine.sleep(1)
        engine.wake_up()
        assert play() == cold
        engine.sleep(2)
        engine.wake_up()
        tensors = load_tensors(model.folder)
        engine.push_weights({name: tensor for name, tensor in tensors.items() if ".layers.3." not in name})
        assert (play(), engine.checksums()) == (cold, sums)


def test_fp8_activations_move_results_a_little_and_only_in_large_steps_unless_deterministic(device, show):
    model = quantised_model(source("deepseek_v3")).folder
    adapters = dict(a=random_adapter(source("deepseek_v3")))
    requests = random_requests(8, adapters=(None, "a"), lengths=(50, 70), prompt_logprobs=0, max_tokens=1)

    def scores(rows, *flags):
        flags = [*flags, "--max-num-batched-tokens", rows]
        results = generate(model, requests, "tp2", *flags, adapters=adapters, device=device).by_id()
        return torch.tensor([p for request in requests for p in results[request["id"]]["prompt_logprobs"][1:]])

    exact, rounded = scores(512, "--deterministic"), scores(512, "--deterministic", "--fp8-activations")
    assert rounded.equal(scores(40, "--deterministic", "--fp8-activations"))
    gap = (rounded - exact).abs().mean()
    show(f"log-probabilities move by {gap:.3f}")
    assert 0.01 < gap < 0.1 * exact.std()
    if device == "cpu":  # On a GPU, other kernels for other steps would blur the difference.
        small, large = ((scores(rows, "--fp8-activations") - exact).abs().mean() for rows in (40, 512))
        assert small < 1e-4 and large > 0.01


def test_a_server_on_dummy_weights_names_its_formats_and_quantises_a_push():
    plain, requests = source("qwen3_moe"), random_requests(4)
    override = json.dumps(dict(quantization_config=_FP8 | dict(scale_fmt="ue8m0")))
    flags = ["--load-format", "dummy", "--hf-overrides", override]
    assert generate(plain, requests, "tp2", *flags).output.count("Packed weights: FP8, as quantization_config") == 1
    oracle = quantised_model(plain, scales="e8m0").oracle  # Such scales lose nothing when it is packed again.
    with serve(plain, "tp2", *flags) as engine:
        engine.push_weights(load_model(oracle, torch.bfloat16))
        assert_matches(oracle, requests, ask(engine, requests))


def test_a_pool_of_shared_experts_is_cut_by_tensor_parallelism(device):
    model = quantised_model(source("deepseek_v3-lite"), scales="e8m0", experts="mxfp4")
    # PEFT saves copies of the embedding and the head with this one, which the engine compares with its own.
    targets = ("attention", "mlp", "experts", "router", "embedding", "head")
    adapters = dict(a=random_adapter(source("deepseek_v3-lite"), targets))
    requests = random_requests(12, adapters=(None, "a"))
    flags = ["--mix-placement", "--fully-sharded-loras"]
    run = generate(model.folder, requests, "tp2", *flags, adapters=adapters, device=device)
    assert_matches(model.oracle, requests, run.results, adapters=adapters, device=device)


def test_a_map_must_keep_the_pool_of_shared_experts(tmp_path):
    model = quantised_model(source("deepseek_v3-lite"), scales="e8m0", experts="mxfp4")
    loads, path = tmp_path / "loads.csv", tmp_path / "map.json"
    loads.write_text("90,1,2,3,50,5,6,7,55,55\n")
    requests = random_requests(4)

    def plan_and_run(*flags):
        sizes = ["--ranks", 2, "--slots", 14, "--num-shared-experts", 2]
        status, output = run_engine("plan", "--loads", loads, "--output", path, *sizes, *flags)
        assert status == 0, output
        placing = ["--mix-placement", "--num-redundant-experts", 2, "--expert-map", path]
        return generate(model.folder, requests, "ep2-allgather", *placing, check=False)

    refused = plan_and_run()
    assert refused.returncode != 0 and "plan with --shared-pool" in refused.output
    assert_matches(model.oracle, requests, plan_and_run("--shared-pool").results)


def test_the_benchmark_replays_both_pools(tmp_path):
    model = quantised_model(source("deepseek_v3-lite"), scales="e8m0", experts="mxfp4").folder
    path = tmp_path / "figures.json"
    flags = ["--model", model, "--load-format", "dummy", "--device", "cpu", "--output", path, "--input-len", 16]
    flags += ["--max-num-batched-tokens", 32, "--max-num-seqs", 8, "--num-gpu-blocks-override", 64]
    status, output = run_engine("bench", "balance", *flags, ranks=2)
    assert status == 0, output
    assert [run["mix_placement"] for run in json.loads(path.read_text())["runs"]] == [False, True]


def test_dummy_packed_weights_are_the_same_under_every_layout(device):
    model = quantised_model(source("deepseek_v3"), scales="e8m0", experts="mxfp4")
    requests = random_requests(4, prompt_logprobs=0, max_tokens=1)
    runs = [generate(model.folder, requests, x, "--load-format", "dummy", device=device) for x in ("single", "tp2")]
    one, two = (
        torch.tensor([p for r in requests for p in run.by_id()[r["id"]]["prompt_logprobs"][1:]]) for run in runs
    )
    assert 0.5 < one.std() < 2  # As with plain dummy weights, logits have a deviation of about 1.
    assert (one - two).abs().mean() < (1e-4 if device == "cpu" else 0.05)


def assert_refused(model, *causes, layout="single", flags=()):
    run = generate(model, random_requests(1), layout, *flags, check=False)
    assert 0 < run.returncode < 128, run.output
    assert sum(all(cause in line for cause in causes) for line in run.output.splitlines()) == 1, run.output


def _filled(tensor, byte):
    return torch.full_like(tensor.view(torch.uint8), byte).view(tensor.dtype)


@pytest.mark.parametrize(
    ("experts", "name", "damage", "cause"),
    [
        ("fp8", f"{EXPERT}.weight_scale_inv", lambda t: None, "needs its scales"),
        ("mxfp4", f"{EXPERT}.weight_scale_inv", lambda t: None, "needs its scales"),
        ("fp8", f"{EXPERT}.weight", lambda t: None, "need their packed weight"),
        ("fp8", f"{EXPERT}.weight", lambda t: _filled(t, 0xFF), "NaN"),
        ("fp8", f"{EXPERT}.weight_scale_inv", lambda t: t * torch.nan, "NaN"),
        ("mxfp4", f"{EXPERT}.weight_scale_inv", lambda t: _filled(t, 255), "NaN"),
        ("mxfp4", "model.layers.0.mlp.up_proj.weight_scale_inv", lambda t: _filled(t, 255), "NaN"),
        ("fp8", f"{EXPERT}.weight_scale_inv", lambda t: torch.ones(3, 5), "128 x 128"),
        ("mxfp4", f"{EXPERT}.weight_scale_inv", lambda t: torch.ones(160, 18).to(torch.float8_e4m3fn), "F8_E8M0"),
        ("fp8", f"{EXPERT}.weight", lambda t: t.view(torch.float8_e5m2), "F8_E5M2"),
        ("fp8", f"{EXPERT}.weight", lambda t: t.bfloat16(), "must have one format"),
        ("fp8", "model.layers.0.self_attn.q_a_proj.weight", lambda t: t.bfloat16(), "store them in one format"),
        ("fp8", "model.layers.0.self_attn.o_proj.weight", lambda t: t.view(torch.int8), "only routed experts"),
        ("fp8", "lm_head.weight", lambda t: t.to(torch.float8_e4m3fn), "not packed"),
        ("fp8", f"{EXPERT}.qweight", lambda t: torch.zeros(4, dtype=torch.int32), "GPTQ or AWQ"),
        ("mxfp4", f"{EXPERT}.weight_scale_2", lambda t: torch.ones(1), "NVFP4"),
    ],
    ids=lambda value: value.rpartition(".")[2] if isinstance(value, str) else "",
)
def test_a_bad_packed_tensor_is_named(experts, name, damage, cause, tmp_path):
    packing = dict(scales="e8m0", experts="mxfp4") if experts == "mxfp4" else {}
    folder = quantised_model(source("deepseek_v3"), **packing).folder
    tensors = load_tensors(folder)
    if (damaged := damage(tensors.pop(name, None))) is not None:
        tensors[name] = damaged
    model = save_checkpoint(tmp_path / "model", tensors, json.loads((folder / "config.json").read_text()))
    assert_refused(model, name.rpartition(".")[0], cause)


def test_a_cut_inside_a_block_is_refused():
    model = quantised_model(source("deepseek_v3")).folder
    flags = ["--load-format", "dummy", "--hf-overrides"]
    assert_refused(model, "o_proj", "inside a block", layout="tp2", flags=[*flags, '{"v_head_dim": 96}'])
    assert_refused(model, "too small for 2", layout="tp2", flags=[*flags, '{"moe_intermediate_size": 32}'])


def test_a_flag_that_the_stored_formats_would_void_is_refused():
    plain, packed = source("deepseek_v3"), quantised_model(source("deepseek_v3")).folder
    assert_refused(plain, "--fp8-activations needs FP8 weights", flags=["--fp8-activations"])
    mxfp4 = quantised_model(tiny_model("gpt_oss"), dense=None, experts="mxfp4").folder
    assert_refused(mxfp4, "--quantization fp8", "MXFP4", flags=["--quantization", "fp8"])
    for model, override, message in [
        (plain, dict(quantization_config=_FP8), "are FP8, but the checkpoint's are not quantised"),
        (packed, dict(quantization_config=None), "are not quantised, but the checkpoint's are FP8"),
        (packed, dict(expert_dtype="fp4"), "are FP8 and MXFP4, but the checkpoint's are FP8"),
    ]:
        assert_refused(model, message, flags=["--hf-overrides", json.dumps(override)])
    generate(packed, random_requests(1), "single", "--hf-overrides", '{"quantization_config": {"scale_fmt": "ue8m0"}}')


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        *[
            ("config.json", dict(quantization_config=dict(quant_method=method)), method)
            for method in ("gptq", "awq", "compressed-tensors", "bitsandbytes", "something-new")
        ],
        ("config.json", dict(quantization_config=dict(quant_method="modelopt", quant_algo="NVFP4")), "NVFP4"),
        ("config.json", dict(quantization_config=dict(load_in_4bit=True)), "bitsandbytes"),
        ("config.json", dict(quantization=dict(bits=4, group_size=64)), "MLX"),
        ("config.json", dict(quantization_config=dict(quant_method="fp8")), "weight_block_size"),
        ("config.json", dict(quantization_config=_FP8 | dict(weight_block_size=[64, 64])), "[64,64]"),
        ("config.json", dict(quantization_config=_FP8 | dict(fmt="e5m2")), "e5m2"),
        ("config.json", dict(quantization_config=_FP8 | dict(activation_scheme="static")), "static"),
        ("config.json", dict(quantization_config=_FP8, expert_dtype="nvfp4"), "nvfp4"),
        ("hf_quant_config.json", dict(quantization=dict(quant_algo="NVFP4")), "NVFP4"),
        ("model-Q4_K_M.gguf", {}, "GGUF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_quantisation_is_refused_before_memory_is_allocated(file, content, cause, tmp_path):
    config = json.loads((source("qwen3") / "config.json").read_text())
    config |= dict(hidden_size=2**17, intermediate_size=2**17, vocab_size=2**24)  # No machine could hold it.
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / file).write_text(json.dumps(config | content if file == "config.json" else content))
    assert_refused(tmp_path, cause, flags=["--load-format", "dummy"])
