"""Every family against transformers and PEFT, under every way of dividing it."""

import itertools

import pytest

from rig.adapters import random_adapter
from rig.engine import generate, random_requests
from rig.families import FAMILIES, MOE_FAMILIES, VARIANTS
from rig.models import tiny_model
from rig.oracle import adapter_effect, assert_matches

DENSE_LAYOUTS = ["single", "tp2", "tp4", "dp2-tp2"]
MOE_LAYOUTS = ["single", "tp2", "tp4", "ep2-allgather", "ep4-alltoall", "dp2-tp2-ep-allgather", "dp2-tp2-ep-alltoall"]
OTHER_LAYOUTS = ["ep4-allgather", "dp2-tp2", "ep2-alltoall", "dp4-ep", "tp2", "dp2-tp2", "tp4"]  # Variants take turns.

CPU_CASES = [(name, layout) for name in FAMILIES for layout in (MOE_LAYOUTS if name in MOE_FAMILIES else DENSE_LAYOUTS)]
CPU_CASES += zip(VARIANTS, itertools.cycle(OTHER_LAYOUTS))
# The back ends share all parallel code, so the GPU sees each family and each kind of layout, not each pair.
GPU_CASES = [(name, "single") for name in [*FAMILIES, "deepseek_v3-lite"]]
GPU_CASES += [
    ("olmoe", "tp4"),
    ("mixtral", "ep2-allgather"),
    ("granitemoe", "ep2-alltoall"),
    ("qwen3_moe", "dp2-tp2-ep-allgather"),
    ("deepseek_v3", "dp2-tp2-ep-alltoall"),
]
CASES = [(*case, "cpu") for case in CPU_CASES] + [pytest.param(*c, "cuda", marks=pytest.mark.gpu) for c in GPU_CASES]

# Nine pages hold one long sequence, or several short ones until they grow.
CRAMPED = ["--max-model-len", 128, "--num-gpu-blocks-override", 9, "--max-num-batched-tokens", 24, "--max-num-seqs", 8]


def workload(adapters):
    """Long prompts to chunk, short ones that outgrow their pages, and prompts that share a beginning."""
    requests = random_requests(6, adapters=adapters, lengths=(30, 100), max_tokens=6)
    requests += random_requests(24, adapters=adapters, seed=1, lengths=(1, 12), max_tokens=28)
    prefix = requests[0]["prompt_token_ids"][:30] + list(range(10))
    for request in random_requests(12, adapters=adapters, seed=2, lengths=(1, 9), max_tokens=4, n=2):
        request.pop("prompt_logprobs", None)  # A scored prompt cannot come from the cache.
        requests.append(request | {"prompt_token_ids": prefix + request["prompt_token_ids"]})
    return [request | {"id": str(i)} for i, request in enumerate(requests)]


@pytest.mark.parametrize(("name", "layout", "device"), CASES)
def test_chunked_preempted_and_cached_batch_matches(name, layout, device):
    model = tiny_model(name)
    adapters = {"all": random_adapter(model), "attention": random_adapter(model, ["attention"], rank=3, seed=1)}
    requests = workload([None, *adapters])

    run = generate(model, requests, layout, *CRAMPED, adapters=adapters, device=device)

    assert_matches(model, requests, run.results, adapters=adapters, device=device)
    asked = {request["id"]: request["max_tokens"] for request in requests}
    assert all(len(r["token_ids"]) == asked[r["id"]] and r["finish_reason"] == "length" for r in run.results)
    assert min(run.report[key] for key in ("prefill_chunks", "preemptions", "cached_tokens")) > 0, run.report


@pytest.mark.parametrize("name", FAMILIES + VARIANTS)
def test_adapters_move_the_result_far_beyond_the_tolerance(name):
    model = tiny_model(name)
    for adapter in (random_adapter(model), random_adapter(model, ["attention"], rank=3, seed=1)):
        assert adapter_effect(model, adapter, random_requests(2)) > 0.1


def test_long_prompts_in_one_large_batch_match(device):
    model = tiny_model("deepseek_v3")
    requests = random_requests(6, lengths=(300, 500), max_tokens=12)
    requests[0]["prompt_token_ids"] = (requests[0]["prompt_token_ids"] * 2)[:500]  # Ends on the last position.
    assert_matches(model, requests, generate(model, requests, device=device).results, device=device)


@pytest.mark.gpu
def test_the_portable_kernels_can_be_chosen_and_are_deterministic():
    model = tiny_model("qwen3_moe")
    requests = random_requests(24, max_tokens=12)
    flags = ["--kernels", "portable", "--deterministic"]
    together, cramped = (generate(model, requests, "single", *flags, *more, device="cuda") for more in ([], CRAMPED))
    assert "with the portable kernels" in together.output
    assert_matches(model, requests, together.results, device="cuda")
    for name, result in together.by_id().items():
        assert [cramped.by_id()[name][key] for key in ("token_ids", "logprobs")] == [
            result["token_ids"],
            result["logprobs"],
        ]


def test_bfloat16_on_the_cpu_meets_the_gpu_criterion():
    model = tiny_model("qwen3_moe")
    requests = random_requests(24, max_tokens=24)
    assert_matches(model, requests, generate(model, requests, "tp2", "--dtype", "bfloat16").results, device="cuda")


def test_a_wide_mlp_is_cut_in_runs_of_eight_values(device):
    model = tiny_model("deepseek_v3", num_hidden_layers=2, intermediate_size=136, moe_intermediate_size=136)
    adapters = {"all": random_adapter(model)}
    requests = random_requests(8 if device == "cpu" else 24, adapters=[None, "all"])
    run = generate(model, requests, "tp2", "--mix-placement", "--fully-sharded-loras", adapters=adapters, device=device)
    assert_matches(model, requests, run.results, adapters=adapters, device=device)
    first, second = (rank["weight_bytes"] for rank in run.report["ranks"])
    matrices = 3 * (1 + 17)  # Of the dense MLP, and of the routed and shared experts.
    assert first - second == pytest.approx(matrices * 96 * (72 - 64) * (4 if device == "cpu" else 2), rel=0.02)


def test_ranks_hold_only_their_share_of_the_weights():
    model = tiny_model("mixtral")
    whole, cut, spread = (
        [rank["weight_bytes"] for rank in generate(model, random_requests(1), layout).report["ranks"]]
        for layout in ("single", "tp4", "ep4-alltoall")
    )
    assert len(cut) == len(spread) == 4
    assert max(cut + spread) < 0.35 * whole[0]
