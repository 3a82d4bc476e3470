"""What a server checks as it starts, and adds to a request. It runs in this process, without Ray."""

import asyncio
import json
import shutil

import pytest
from training import MODEL, ROLLOUT, configuration
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutMode

import moiety
from moiety import bundled
from moiety.verl.server import Server


@pytest.fixture
def launched(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # The server changes it.
    servers = []

    async def launch(*settings):
        config = configuration(bundled.MODEL, f"{ROLLOUT}.tensor_model_parallel_size=1", *settings).actor_rollout_ref
        servers.append(Server(omega_conf_to_dataclass(config.rollout), RolloutMode.HYBRID, 0))
        await servers[-1].launch(config.model, ["0"], is_policy=True)
        return servers[-1]

    yield launch
    for server in servers:
        server._launched.close()


def changed_copy(tmp_path, file, **changes):
    folder = shutil.copytree(bundled.MODEL, tmp_path / "changed")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


def test_a_trainer_with_another_config_is_refused(launched, tmp_path):
    folder = changed_copy(tmp_path, "config.json", routed_scaling_factor=2.5)
    with pytest.raises(moiety.Error, match="config is not the trainer's.*routed_scaling_factor"):
        asyncio.run(launched(f'{MODEL}.hf_config_path="{folder}"'))


def test_a_cache_that_would_cut_responses_short_is_refused(launched):
    with pytest.raises(moiety.Error, match="holds 32 tokens, but a prompt and its response may take 52"):
        asyncio.run(launched(f"{ROLLOUT}.engine_kwargs.moiety.num_gpu_blocks_override=2"))


def test_a_drafting_engine_stops_at_the_end_token_of_the_tokenizer(launched, tmp_path):
    folder = changed_copy(tmp_path, "tokenizer_config.json", eos_token=".")
    tokenizer = moiety.text.Tokenizer(bundled.MODEL)
    prompt = tokenizer.encode("What is two plus two?")

    async def run():
        server = await launched(
            f'{MODEL}.tokenizer_path="{folder}"', f"+{ROLLOUT}.engine_kwargs.moiety.num_speculative_tokens=2"
        )
        stopped = await server.generate("", prompt, dict(temperature=0, max_tokens=30))
        whole = await server.generate("", prompt, dict(temperature=0, max_tokens=30, ignore_eos=True))
        assert server._launched.status().accepted_draft_tokens > 0
        return stopped.token_ids, whole.token_ids

    stopped, whole = asyncio.run(run())
    assert stopped == whole[: whole.index(2)] and tokenizer.decode(stopped).endswith("four.")
