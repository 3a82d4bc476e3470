"""What a server and a sender check, and what a server adds to a request. They run in this process, without Ray."""

import asyncio
import json
import shutil

import pytest
from training import MODEL, ROLLOUT, configuration
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutMode

import moiety
from moiety import bundled
from moiety.verl.sender import WeightSender
from moiety.verl.server import Server


@pytest.fixture
def launched(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # The server changes it.
    servers = []

    async def launch(*settings):
        config = configuration(bundled.MODEL, f"{ROLLOUT}.tensor_model_parallel_size=1", *settings).actor_rollout_ref
        servers.append(Server(omega_conf_to_dataclass(config.rollout), RolloutMode.HYBRID, 0))
        try:
            await servers[-1].launch(config.model, ["0"], is_policy=True)
        except moiety.Error:
            assert servers[-1]._launched.process.poll() is not None, "a refused engine still runs"
            raise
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


def test_an_fp8_engine_quantises_what_is_pushed(launched):
    engine = asyncio.run(launched(f"{ROLLOUT}.quantization=fp8"))._launched
    engine.push_weights(bundled.MODEL)
    assert engine.last_push.quantised_elements > 0


@pytest.mark.parametrize("setting", ["free_cache_engine", "enable_sleep_mode"])
def test_an_engine_can_be_kept_awake(launched, setting):
    async def run():
        server = await launched(f"++{ROLLOUT}.{setting}=False", f"{ROLLOUT}.load_format=auto")
        await server.release_kv_cache()
        assert not server._launched.status().asleep
        await server.resume_kv_cache()
        await server.sleep()
        assert (await asyncio.wait_for(server.generate("", [5], dict(max_tokens=1)), 60)).token_ids

    asyncio.run(run())


def test_a_lora_rank_that_the_trainer_does_not_read_fails_the_first_push(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    config = configuration(bundled.MODEL, f"{MODEL}.lora.rank=8").actor_rollout_ref
    with pytest.raises(moiety.Error, match=r"sends no adapter: FSDP reads model\.lora_rank"):
        asyncio.run(WeightSender(config.rollout, config.model, None).update_weights([], global_steps=0))
