"""The families with recurrent state, against transformers and PEFT, and with the engine's other features."""

import copy
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

from push_tools import answers
from rig.adapters import random_adapter, random_peft_model
from rig.drafting import assert_drafts_as_head_does, qwen_drafting_model, qwen_reference_head
from rig.engine import ask, generate, random_requests, run_engine, serve
from rig.families import RECURRENT_FAMILIES, VOCABULARY
from rig.family_pushes import EVERY_PROJECTION, engine_after_pushes, refused
from rig.models import load_model, tiny_model
from rig.oracle import CPU_TOLERANCE, adapter_effect, assert_agrees, assert_matches, assert_within_rounding
from rig.quantised import load_tensors, quantised_model

SNAPSHOT = 64  # A cached prefix ends at a multiple of this many tokens.
SHARDED, MIXED = "--fully-sharded-loras", "--mix-placement"
BALANCED = ["--enable-eplb", "--num-redundant-experts", 2, "--eplb-step-interval", 3, "--eplb-window-size", 3]
# One rank is in the test of pushes.
LAYOUTS = [
    ("qwen3_5", "tp2", []),
    ("qwen3_5_text", "tp4", [SHARDED]),
    ("qwen3_5_moe", "ep2-alltoall", [MIXED, *BALANCED]),
    ("qwen3_5_moe", "tp4", []),
    ("qwen3_5_moe_text", "dp2-tp2-ep-allgather", []),
    ("qwen3_next", "tp2", [MIXED, SHARDED]),
    ("qwen3_next", "ep4-allgather", []),
    ("nemotron_h", "ep2-alltoall", [MIXED, *BALANCED]),
    ("nemotron_h", "tp4", [SHARDED]),
    ("nemotron_h-latent", "tp2", []),
    ("nemotron_h-latent", "dp2-tp2-ep-alltoall", []),
]


def request_of(length, seed, **fields):
    tokens = random.Random(seed).choices(range(VOCABULARY), k=length)
    return dict(id=str(seed), prompt_token_ids=tokens, max_tokens=4, ignore_eos=True, seed=seed) | fields


def assert_cold_and_cached_agree(client, models):
    """`models` maps the name of an adapter, or None, to its model in memory. Lengths lie around the convolution's
    four taps and around a snapshot."""
    lengths = (1, 3, 4, 5, 62, 63, 64, 65, 67, 130)
    requests = [request_of(length, length, adapter=name) for name in models for length in lengths]
    for cached in (False, True):
        samples = ask(client, requests)
        assert_agrees(lambda name, _: models[name], requests, samples)
        hits = [(len(request["prompt_token_ids"]) - 1) // SNAPSHOT * SNAPSHOT * cached for request in requests]
        assert [sample.cached_tokens for sample in samples] == hits


@pytest.mark.parametrize(("name", "layout", "flags"), LAYOUTS, ids=[f"{name}-{layout}" for name, layout, _ in LAYOUTS])
def test_several_ranks_match_with_an_adapter_on_every_projection(name, layout, flags):
    folder = tiny_model(name)
    adapter = random_adapter(folder, EVERY_PROJECTION)
    assert adapter_effect(folder, adapter, random_requests(2)) > 100 * CPU_TOLERANCE
    adapted = random_peft_model(load_model(folder), EVERY_PROJECTION)
    with serve(folder, layout, "--max-num-batched-tokens", 100, *flags, adapters={"all": adapter}) as client:
        assert_cold_and_cached_agree(client, {None: load_model(folder), "all": adapted})


@pytest.mark.parametrize("name", RECURRENT_FAMILIES)
def test_pushes_from_a_folder_and_from_memory_match_and_are_checked(name):
    with engine_after_pushes(name, assert_cold_and_cached_agree) as (client, _):
        client.sleep(level=2)
        client.wake_up()
        client.push_weights(model := load_model(tiny_model(name)))
        assert_cold_and_cached_agree(client, {None: model})


@pytest.mark.parametrize("name", ["qwen3_5_moe", "nemotron_h"])
def test_expert_moves_sleep_and_pushes_under_mix_placement_keep_the_bits(name, device):
    first, second = tiny_model(name), tiny_model(name, seed=1)
    adapters = {"all": random_adapter(first)}
    requests = random_requests(12, adapters=[None, "all"], lengths=(50, 100))
    flags = ["--deterministic", MIXED, "--enable-eplb", "--num-redundant-experts", 2, "--eplb-step-interval", 10**6]
    with serve(first, "ep2-alltoall", *flags, adapters=adapters, device=device) as client:
        cold = answers(client, requests)
        assert client.rebalance() > 0
        client.sleep(level=1)
        client.wake_up()
        assert answers(client, requests) == cold

        client.push_weights({key: tensor.to(device) for key, tensor in load_tensors(second).items()})
        assert_matches(second, requests, ask(client, requests), adapters=adapters, device=device)

        client.sleep(level=2)
        client.wake_up()
        client.push_weights(first)
        assert answers(client, requests) == cold


def test_ranks_that_hold_sections_of_a_matrix_take_pushes_checks_and_biased_adapters():
    first, second = tiny_model("nemotron_h"), tiny_model("nemotron_h", seed=1)
    policy = random_peft_model(load_model(second), ["attention"], rank=3, lora_bias=True)
    with serve(first, "tp2") as client:
        client.push_weights(load_model(second))
        client.push_adapter("policy", policy)
        assert_cold_and_cached_agree(client, {"policy": policy})
        pushed = client.checksums()
        with refused("time_step_limit.*each Mamba mixer"):
            client.push_weights(transformers.AutoModelForCausalLM.from_pretrained(second))
    with serve(second) as client:
        assert client.checksums() == pushed


def test_qwen3_5_takes_every_spelling_of_its_text_model_and_no_image():
    folder = tiny_model("qwen3_5_moe")
    text_only = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("qwen3_5_moe", seed=1)).float().eval()
    with serve(folder, "single", "--hf-overrides", '{"image_token_id": 300}') as client:
        tensors, loaded = load_tensors(folder), client.checksums()
        client.push_weights(
            {k.replace("model.language_model.", "language_model.model."): v for k, v in tensors.items()}
        )
        assert client.checksums() == loaded

        # It reaches the vision tower too.
        torch.manual_seed(0)
        fused = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = dict(r=4, lora_alpha=4, target_modules="all-linear", target_parameters=fused, init_lora_weights=False)
        policy = peft.get_peft_model(load_model(folder), peft.LoraConfig(**config)).eval()
        client.push_adapter("policy", policy)
        assert_cold_and_cached_agree(client, {"policy": policy})

        client.push_weights(text_only)
        policy = peft.get_peft_model(text_only, peft.LoraConfig(**config)).eval()
        client.push_adapter("policy", policy)
        assert_cold_and_cached_agree(client, {"policy": policy})
        for token in (300, 248057):
            with refused(f"is {token}, which stands for an image or a video"):
                client.generate([[5, token, 6]], max_tokens=1)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next", "nemotron_h"])
def test_adapters_that_peft_makes_from_plain_names_match(name):
    """PEFT redirects some names to the fused experts in some of these families."""
    folder = tiny_model(name)
    names = ["q_proj", "v_proj", "in_proj", "in_proj_qkv", "in_proj_ba", "gate_proj", "up_proj", "down_proj"]
    nemotron = dict(
        exclude_modules=["out_proj"], target_parameters=["mixer.experts.up_proj", "mixer.experts.down_proj"]
    )
    extra = nemotron if name == "nemotron_h" else {}
    with serve(folder) as client:
        for targets in (names, "all-linear"):
            torch.manual_seed(0)
            config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False, **extra)
            policy = peft.get_peft_model(load_model(folder), config).eval()
            client.push_adapter("policy", policy)
            requests = random_requests(2, adapters=["policy"], max_tokens=2)
            assert_agrees(lambda *_, policy=policy: policy, requests, ask(client, requests))


def cramped_workload(adapters):
    """Samples that fork, prompts that share a beginning, and samples that outgrow their pages."""
    requests = random_requests(6, adapters=adapters, lengths=(50, 140), max_tokens=20, n=2, temperature=1.5)
    for index in range(6):
        request = request_of(3 * index + 1, index, max_tokens=70, adapter=adapters[index % 2], temperature=1.5)
        requests.append(request | dict(prompt_token_ids=list(range(70)) + request["prompt_token_ids"]))
    return [request | dict(id=str(index)) for index, request in enumerate(requests)]


CRAMPED = ["--max-model-len", 192, "--num-gpu-blocks-override", 20, "--max-num-batched-tokens", 50, "--max-num-seqs", 8]


@pytest.mark.parametrize(("name", "drafts"), [("qwen3_5_moe", ["--num-speculative-tokens", 3]), ("nemotron_h", [])])
def test_deterministic_gives_the_same_bits_alone_batched_chunked_cached_preempted_and_drafted(name, drafts, device):
    trunk = tiny_model(name)
    folder = qwen_drafting_model(name) if name == "qwen3_5_moe" else trunk
    adapters = {"all": random_adapter(trunk)}
    requests = cramped_workload([None, "all"])

    def run(*flags):
        return generate(folder, requests, "single", "--deterministic", *flags, adapters=adapters, device=device)

    def outputs(results):
        return {(r["id"], r["index"]): (r["token_ids"], r["logprobs"], r.get("prompt_logprobs")) for r in results}

    alone = run("--max-num-seqs", 1, "--no-enable-prefix-caching")
    assert_matches(trunk, requests, alone.results, adapters=adapters, device=device)
    for flags in ([], drafts) if drafts else ([],):
        together = run(*CRAMPED, *flags)
        assert outputs(together.results) == outputs(alone.results)
        assert min(together.report[key] for key in ("prefill_chunks", "preemptions", "cached_tokens")) > 0
    assert not drafts or 0 < together.report["accepted_draft_tokens"] < together.report["draft_tokens"]


@pytest.mark.parametrize("drafts", [0, 3])
def test_samples_that_wait_for_a_spare_state_keep_their_bits(drafts):
    """Nine states serve seven samples, which reach the end of a page at about the same time."""
    folder = qwen_drafting_model("qwen3_5_moe")
    requests = [request_of(20, seed, max_tokens=80, temperature=4.0) for seed in range(8)]
    flags = ["--deterministic", "--max-model-len", 192, "--num-speculative-tokens", drafts]
    roomy, crowded = (generate(folder, requests, "tp2", *flags, "--num-gpu-blocks-override", n) for n in (400, 72))
    assert roomy.report["state_waits"] == 0 < crowded.report["state_waits"] and crowded.report["preemptions"] == 0
    for name, result in roomy.by_id().items():
        assert all(crowded.by_id()[name][key] == result[key] for key in ("token_ids", "logprobs"))
    assert_matches(tiny_model("qwen3_5_moe"), requests, crowded.results)


@pytest.mark.parametrize(("name", "layout"), [("qwen3_5", "single"), ("qwen3_5_moe", "ep2-allgather")])
def test_qwen3_5_drafts_with_its_head(name, layout):
    trunk, head = tiny_model(name), qwen_reference_head(name)
    requests = random_requests(3, lengths=(50, 60), temperature=4.0, max_tokens=20, prompt_logprobs=None)
    run = generate(qwen_drafting_model(name), requests, layout, "--num-speculative-tokens", 2)
    assert_drafts_as_head_does(trunk, head, requests, run, drafts=2)


@pytest.mark.parametrize("drafts", [0, 3])
def test_samples_fork_their_prompts_state_and_the_next_turn_starts_from_theirs(drafts):
    flags = ["--hf-overrides", '{"text_config": {"max_position_embeddings": 8192}}', "--num-speculative-tokens", drafts]
    first = request_of(3900, 0, max_tokens=100, n=3, temperature=4.0)
    with serve(qwen_drafting_model("qwen3_5"), "single", *flags) as client:
        samples = ask(client, [first])
        assert [sample.cached_tokens for sample in samples] == [0, 3840, 3840]
        for sample in samples:
            second = request_of(10, 1)
            second["prompt_token_ids"][:0] = first["prompt_token_ids"] + sample.token_ids
            [turn] = ask(client, [second])
            assert 4000 - turn.cached_tokens <= SNAPSHOT
    assert_matches(tiny_model("qwen3_5"), [second], [turn])


@torch.no_grad()
def logprobs_across_versions(models, sample, keep):
    """What transformers gives with each span on its own weights, from the old state or a new one."""
    start, tokens = len(sample.prompt_token_ids), torch.tensor([[*sample.prompt_token_ids, *sample.token_ids]])
    cache, done, values = None, 0, []
    for span in sample.versions:
        cache, done = (cache, done) if keep else (None, 0)
        end = start + span.end - 1
        output = models[span.base % 2](input_ids=tokens[:, done:end], past_key_values=cache, use_cache=True)
        cache, done = output.past_key_values, end
        rows = output.logits[0, span.start - span.end :].float().log_softmax(-1)
        values.append(rows[range(len(rows)), sample.token_ids[span.start : span.end]])
    return torch.cat(values)


def test_a_running_sample_meets_a_push_under_each_policy_and_sleep(device):
    name = "qwen3_5_moe_text" if device == "cpu" else "qwen3_5_text"  # In BF16, rounding would choose some experts.
    folders = [tiny_model(name, seed=seed) for seed in (0, 1)]
    models = [load_model(folder) for folder in folders]
    # A kept state takes in its last few tokens with the new values of these, so both versions get the same.
    alike = {key: each for key, each in models[0].state_dict().items() if re.search("conv1d|A_log|dt_bias", key)}
    models[1].load_state_dict(alike, strict=False)
    rounded, errors, roundings = [copy.deepcopy(model).bfloat16() for model in models], [], []
    with serve(folders[0], device=device) as client, ThreadPoolExecutor(1) as pool:

        def pause_mid_sample():
            for seed in range(20):
                before = client.status().generated_tokens
                future = pool.submit(ask, client, [request_of(70, seed, max_tokens=400)])
                while client.status().generated_tokens < before + 2:
                    assert not future.done() or future.result()
                client.pause()
                if client.status().generated_tokens < before + 300:
                    return future
                client.resume()
                future.result()
            raise AssertionError("the sample always ran too far")

        for running in ("keep", "recompute", "abort", "finish", "sleep"):
            old, future = client.status().base_version, pause_mid_sample()
            if running == "finish":
                client.resume()
            if running == "sleep":
                client.sleep(level=1)
                client.wake_up()
            else:
                client.push_weights(models[(old + 1) % 2], running=running)
            client.resume()
            [sample] = future.result()
            assert [span.base for span in sample.versions] == [old, old + 1][: 1 + (running in ("keep", "recompute"))]

            # No state of the old version, or of both, may serve the same tokens again.
            prompt = [*sample.prompt_token_ids, *sample.token_ids[:380]]
            [again] = client.generate([prompt], max_tokens=4, ignore_eos=True)
            assert bool(again.cached_tokens) == (running in ("recompute", "sleep"))
            for each in (sample, again):
                expected = logprobs_across_versions(models, each, keep=running == "keep")
                errors.append((torch.tensor(each.logprobs) - expected).abs())
                if device == "cpu":
                    assert errors[-1].max() < CPU_TOLERANCE, running
                else:
                    roundings.append((logprobs_across_versions(rounded, each, running == "keep") - expected).abs())
    if roundings:
        assert_within_rounding(errors, torch.cat(roundings))


_BLOCKS = dict(hidden_size=144, head_dim=64, moe_intermediate_size=160)
_DELTA_BLOCKS = _BLOCKS | dict(shared_expert_intermediate_size=160, linear_key_head_dim=48, linear_value_head_dim=32)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("qwen3_5_moe", _DELTA_BLOCKS), ("qwen3_next", _DELTA_BLOCKS), ("nemotron_h", _BLOCKS | dict(mamba_num_heads=32))],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_block_fp8_matches_what_it_expands_to(name, sizes):
    source = tiny_model(name, **sizes)
    model, adapters = quantised_model(source), dict(a=random_adapter(source))
    requests = random_requests(8, adapters=(None, "a"), max_tokens=3)
    run = generate(model.folder, requests, "tp2", adapters=adapters)
    assert_matches(model.oracle, requests, run.results, adapters=adapters)


def test_nemotrons_fp8_with_one_scale_for_each_matrix_loads_and_is_pushed():
    sources = [
        tiny_model(
            "nemotron_h",
            seed=seed,
            moe_intermediate_size=64,
            moe_shared_expert_intermediate_size=128,
            mamba_num_heads=32,
            head_dim=64,
        )
        for seed in (0, 1)
    ]
    first, second = (quantised_model(source, scales="tensor") for source in sources)
    with serve(first.folder, "ep2-allgather", MIXED) as client:
        assert_cold_and_cached_agree(client, {None: load_model(first.oracle)})
        client.push_weights(second.folder)
        assert_cold_and_cached_agree(client, {None: load_model(second.oracle)})


@pytest.mark.parametrize(
    ("name", "changes", "flags", "cause"),
    [
        ("qwen3_5_moe_text", dict(attn_output_gate=False), [], "attn_output_gate"),
        ("qwen3_5_moe_text", dict(output_gate_type="sigmoid"), [], "output_gate_type"),
        ("qwen3_5_moe_text", dict(norm_topk_prob=False), [], "norm_topk_prob"),
        ("qwen3_5_moe_text", dict(mlp_only_layers=[0]), [], "mlp_only_layers"),
        ("qwen3_5_moe_text", dict(full_attention_interval=1), [], "full_attention_interval"),
        ("qwen3_5_moe_text", dict(layer_types=["linear_attention", "sliding_attention"]), [], "layer_types"),
        ("qwen3_5_moe_text", dict(linear_num_value_heads=6), [], "multiple of linear_num_key_heads"),
        ("qwen3_5_moe_text", dict(linear_num_key_heads=2), ["--ranks", 4], "linear_num_key_heads"),
        ("qwen3_5_moe_text", {}, [MIXED], "no multiple"),
        ("qwen3_5_moe", {}, ["--num-speculative-tokens", 1], "mtp.pre_fc_norm_embedding.weight"),
        ("qwen3_5_moe", dict(text_config=dict(hidden_act="gelu")), [], "text_config.hidden_act"),
        ("nemotron_h", dict(time_step_limit=[0.001, 100.0]), [], "time_step_limit"),
        ("nemotron_h", dict(hybrid_override_pattern="MEX-M"), [], "hybrid_override_pattern"),
        ("nemotron_h", dict(num_hidden_layers=3), [], "num_hidden_layers"),
        ("nemotron_h", dict(mlp_hidden_act="silu"), [], "mlp_hidden_act"),
        ("nemotron_h", dict(use_bias=True), [], "use_bias"),
        ("nemotron_h", dict(sliding_window=32), [], "sliding_window"),
        ("nemotron_h-latent", {}, [MIXED], "latent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_applied_is_refused_by_name(name, changes, flags, cause):
    overrides = ["--hf-overrides", json.dumps(changes)]
    status, output = run_engine("inspect", "--model", tiny_model(name), "--device", "cpu", *overrides, *flags)
    assert status != 0 and cause in output, output
