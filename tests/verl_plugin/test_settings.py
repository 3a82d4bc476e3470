"""verl's settings become the engine's flags, or are refused by name."""

import asyncio

import pytest
from training import MODEL, ROLLOUT, configuration
from verl.workers.config import DistillationTeacherModelConfig, RolloutConfig
from verl.workers.rollout.replica import get_rollout_replica_class

import moiety
from moiety import bundled
from moiety.verl.settings import engine_flags


def replica(*settings, **options):
    config = configuration(bundled.MODEL, *settings).actor_rollout_ref
    return get_rollout_replica_class("moiety")(
        0, config.rollout, config.model, config.rollout.n_gpus_per_node, **options
    )


def flags(*settings, is_policy=True):
    made = replica(*settings)
    return " ".join(engine_flags(made.config, made.model_config, is_policy=is_policy)) + " "


def test_every_setting_that_cannot_be_honoured_is_named_at_once():
    refused = [
        "rollout.pipeline_model_parallel_size=2",
        "rollout.dtype=float16",
        "rollout.load_format=gguf",
        "rollout.logprobs_mode=raw_logits",
        "rollout.quantization=torchao",
        "rollout.quantization_config_file=torchao.json",
        "rollout.enable_chunked_prefill=False",
        "rollout.cudagraph_capture_sizes=[1, 2]",
        "rollout.scheduling_policy=priority",
        "rollout.prometheus.enable=True",
        "rollout.profiler.enable=True",
        "model.lora.merge=False",
        "model.mtp.method=eagle",
    ]
    others = [f"{MODEL}.lora_rank=8", f"{MODEL}.mtp.enable_rollout=True", f"+{ROLLOUT}.engine_kwargs.moiety.host=all"]
    with pytest.raises(moiety.Error) as refusal:
        asyncio.run(replica(*(f"actor_rollout_ref.{setting}" for setting in refused), *others).init_standalone())
    assert [name for name in [*refused, "engine_kwargs.moiety.host"] if name not in refusal.value.message] == []


def test_a_replica_beyond_one_node_and_a_reward_model_are_refused():
    with pytest.raises(moiety.Error, match="tensor_model_parallel_size .* is 4, and n_gpus_per_node is 2"):
        asyncio.run(replica(f"{ROLLOUT}.tensor_model_parallel_size=4").init_standalone())
    with pytest.raises(moiety.Error, match="reward_model.rollout.name=moiety"):
        asyncio.run(replica(is_reward_model=True).init_standalone())


def test_only_weights_that_a_push_replaces_may_be_dummy():
    assert "--load-format dummy " in flags()
    assert "dummy" not in flags(is_policy=False)
    drafting = flags(f"{MODEL}.mtp.enable=True", f"{MODEL}.mtp.enable_rollout=True")
    assert "--num-speculative-tokens 1 " in drafting and "dummy" not in drafting
    for method, dummy in (("mtp", False), ("suffix", True)):
        assert ("dummy" in flags(f"+{ROLLOUT}.engine_kwargs.moiety.speculative_config.method={method}")) == dummy


def test_dummy_weights_that_verl_does_not_know_of_are_refused():
    """verl would send the adapter alone, and it would run on a random base."""
    hidden = f"+{ROLLOUT}.engine_kwargs.moiety.load_format=dummy"
    with pytest.raises(moiety.Error, match="engine_kwargs.moiety.load_format"):
        asyncio.run(replica(f"{MODEL}.lora_rank=8", f"{ROLLOUT}.load_format=auto", hidden).launch_servers())


def test_a_top_k_beyond_the_engines_limit_is_refused_before_a_teacher_starts():
    teacher = DistillationTeacherModelConfig(inference=RolloutConfig(name="moiety"))
    teacher.validate_and_prepare_for_distillation(use_topk=True, topk=128)
    teacher.validate_and_prepare_for_distillation(use_topk=False, topk=129)
    with pytest.raises(moiety.Error, match="topk=129"):
        teacher.validate_and_prepare_for_distillation(use_topk=True, topk=129)


def test_adapter_slots_are_reserved_only_for_a_live_adapter():
    assert "--max-loras 1 --max-lora-rank 64 " in flags(f"{MODEL}.lora_rank=64")
    assert "--max-lora-rank 64 " in flags(f"{MODEL}.lora_rank=64", f"{MODEL}.lora.rank=8")
    assert "--max-loras 0 " in flags(f"{MODEL}.lora_rank=64", f"{MODEL}.lora.merge=True")


def test_engine_kwargs_become_flags_and_win():
    kwargs = "{enable_eplb:true,mix_placement:false,max_num_seqs:7,lora_target_modules:[q_proj,experts]}"
    given = flags(f"++{ROLLOUT}.engine_kwargs.moiety={kwargs}", f"{ROLLOUT}.enable_prefix_caching=False")
    for words in (
        "--enable-eplb",
        "--max-num-seqs 7",
        "--lora-target-modules q_proj experts",
        "--no-enable-prefix-caching",
    ):
        assert f"{words} " in given
    assert "mix" not in given and given.count("--max-num-seqs") == 1
    assert "--no-enable-prefix-caching " in flags(f"+{ROLLOUT}.engine_kwargs.moiety.no_enable_prefix_caching=true")
