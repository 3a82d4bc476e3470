"""Runs the program that the Python blocks of docs/tutorial.md make up, with other values for its settings."""

import re
import statistics
from pathlib import Path

import pytest
import torch

import moiety
from moiety import bundled
from moiety.hub import model_folder

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
SETTINGS, *PROGRAM = re.findall(r"^```python\n(.*?)^```$", PAGE.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def run(device, tmp_path, monkeypatch):
    """`run(**settings)` returns the program's variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    torch.manual_seed(0)
    launch, small_cache = moiety.launch, ["--num-gpu-blocks-override", "1024"]  # Other tests share the GPU.
    monkeypatch.setattr(moiety, "launch", lambda model, args: launch(model, args=args + small_cache))

    def run(**settings):
        names = {}
        exec(SETTINGS, names)
        assert settings.keys() <= names.keys()
        names |= settings
        exec(compile("\n".join(PROGRAM), "the tutorial", "exec"), names)
        assert (tmp_path / "adder" / "adapter_model.safetensors").exists()
        return names

    return run


def test_the_bundled_model_learns_the_task(run, device, show):
    rewards, gaps = zip(*run(MODEL=str(bundled.MODEL), STEPS=16, LEARNING_RATE=3e-3)["history"], strict=True)
    first, last = statistics.mean(rewards[:2]), statistics.mean(rewards[-4:])
    show(f"reward {first:.2f} to {last:.2f}; largest gap {max(gaps):.1e}")
    assert last > first + 0.2  # Four times the standard error of that difference.
    assert device == "cuda" or max(gaps) < 2e-3  # The engine rounds the adapter to BF16.


@pytest.mark.parametrize("device", ["cpu"])
def test_the_agreement_check_notices_another_adapter(run, monkeypatch):
    push = moiety.Client.push_adapter

    def push_another(client, name, model, version):
        return push(client, name, bundled.SHOUT_ADAPTER, version=version)

    monkeypatch.setattr(moiety.Client, "push_adapter", push_another)
    with pytest.raises(RuntimeError, match="disagree"):
        run(MODEL=str(bundled.MODEL), STEPS=1)


@pytest.mark.released
def test_the_released_model_runs(run, device, show):
    try:
        model_folder(re.search(r'MODEL = "(.*)"', SETTINGS)[1])
    except moiety.Error as error:
        pytest.skip(error.message)
    names = run() if device == "cuda" else run(STEPS=2, QUESTIONS=1, SAMPLES=4, MAX_TOKENS=12)
    show("; ".join(f"reward {reward:.2f}, gap {gap:.1e}" for reward, gap in names["history"]))
    assert len(names["history"]) == names["STEPS"]
