"""Trainers that are written for vLLM, with their real packages, against `python -m moiety serve`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import moiety
from moiety import bundled
from rig.models import load_model
from rig.served import served

pytest.importorskip("pydantic")

HERE = Path(__file__).parent
QWEN_TOKENS = "<|im_start|> <|im_end|> <|endoftext|> <tool_call> </tool_call> <tool_response> </tool_response> "
QWEN_TOKENS += "<think> </think>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--enable-lora", "--max-lora-rank", 8, "--max-loras", 3, "--logprobs-mode", "processed_logprobs", "-dp", 2]
    flags += ["--return-sampling-mask", "--enable-scale-out", "--enable-return-routed-experts"]
    flags += ["--lora-modules", f"french={bundled.FRENCH_ADAPTER}", "--lora-target-modules", "all-linear"]
    with served(*flags, "--load-root", tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture
def engine(server):
    with server.engine() as client:
        yield client


def run(script, *arguments, packages):
    environment = os.environ | {"PYTHONPATH": str(packages), "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    command = [sys.executable, HERE / script, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def distributions(model, token_ids, temperature, top_k):
    """The log-probabilities from which each token but the first was drawn."""
    with torch.no_grad():
        logits = model(torch.tensor([token_ids])).logits[0, :-1] / temperature
    return (transformers.TopKLogitsWarper(top_k)(None, logits) if top_k else logits).log_softmax(-1)


def with_adapter(folder):
    return peft.PeftModel.from_pretrained(load_model(bundled.MODEL), folder)


@pytest.mark.parametrize("top_k", [0, 20], ids=["completions", "sampling-masks"])
def test_trls_async_trainer_samples_from_the_adapter_that_it_trains(server, engine, tmp_path, top_k, show):
    pytest.importorskip("trl")
    result = run("async_grpo_trainer.py", server.url, tmp_path, top_k, packages=Path(moiety.__file__).parents[1])
    assert "/metrics" not in result.stderr and "KV capacity" not in result.stderr  # As TRL warns if it lacks them.
    assert [adapter.name for adapter in engine.list_adapters()] == ["french", "trl-policy-v4", "trl-policy-v5"]
    # Later steps may train on samples of an earlier adapter, so TRL's own comparison is exact only at the first.
    assert json.loads((tmp_path / "log.json").read_text())[0]["sampling/sampling_logp_difference/max"] < 1e-3

    turns = [json.loads(line) for line in (tmp_path / "turns.jsonl").read_text().splitlines()]
    models = {step: with_adapter(tmp_path / f"step-{step}") for step in (1, 2, 3)}

    def gap(turn, model):
        tokens = turn["output_ids"]
        rows = distributions(model, turn["prompt_ids"] + tokens, 2.0, top_k)[-len(tokens) :]
        reported = zip(tokens, turn["output_log_probs"], turn["output_sampler_logprobs"], strict=True)
        assert all(len(best) >= 8 for best in turn["output_sampler_logprobs"])
        return max(
            abs(row[int(each)].item() - value)
            for row, (token, logprob, best) in zip(rows, reported, strict=True)
            for each, value in [(token, logprob), *best.items()]
        )

    steps = {turn["step"] for turn in turns} & models.keys()  # Which of them sampled depends on timing.
    assert steps
    for step in steps:
        asked = [turn for turn in turns if turn["step"] == step][:4]
        own, stale = (max(gap(turn, models[each]) for turn in asked) for each in (step, step % 3 + 1))
        show(f"log-probabilities of step {step} differ by {own:.1e} from its adapter, and {stale:.1e} from another")
        assert own < 1e-3 and stale > 0.1


def test_verifiers_client_records_an_episode_that_the_trainer_can_replay(server, engine, tmp_path):
    packages = Path(os.environ.get("MOIETY_VERIFIERS", Path(sys.prefix, "verifiers")))
    if not (packages / "verifiers").is_dir():
        pytest.skip(f"needs `pip install --target {packages} verifiers==0.4.0`")
    tokenizer = transformers.AutoTokenizer.from_pretrained(bundled.MODEL)
    tokenizer.add_tokens(QWEN_TOKENS.split(), special_tokens=True)  # The model has spare rows for them.
    tokenizer.save_pretrained(tmp_path)
    episode = json.loads(run("verifiers_episode.py", server.url, "french", tmp_path, packages=packages).stdout)
    assert episode["bridged"] == [False, True]

    ids, sampled = episode["token_ids"], torch.tensor(episode["sampled"])
    rows = distributions(with_adapter(bundled.FRENCH_ADAPTER), ids, 1.5, 5)
    wanted = rows[range(len(rows)), ids[1:]][sampled[1:]].tolist()
    assert len(wanted) >= 2 and torch.tensor(episode["logprobs"])[sampled].tolist() == pytest.approx(wanted, abs=1e-3)
    assert episode["mask_sizes"] == (sampled * 5).tolist()
    [replay] = engine.generate([ids], adapter="french", max_tokens=1, return_routed_experts=True)
    assert episode["routed_experts"][:-1] == replay.routed_experts[:-1].tolist()
