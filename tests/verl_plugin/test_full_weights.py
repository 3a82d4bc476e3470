"""verl's own workers and managers push full weights, and the rollouts are transformers'."""

import asyncio
import copy
import time

import numpy as np
import pytest
import ray
import torch
from rollouts import PROMPTS, SAMPLING, assert_on_policy, engine_client, errors, generate, status, update
from training import MODEL, PROMPT_LENGTH, RESPONSE_LENGTH, ROLLOUT, Trainer, configuration
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient

from rig import oracle
from rig.models import load_model, randomise, tiny_model

LONG = dict(SAMPLING, max_tokens=450, ignore_eos=True)


@pytest.fixture(scope="module")
def trainer(cluster, tmp_path_factory):
    folder = tiny_model("qwen3_moe")
    config = configuration(
        folder,
        f"+{MODEL}.override_config.rms_norm_eps=0.05",
        f"{ROLLOUT}.enable_rollout_routing_replay=True",
        f"{ROLLOUT}.nnodes=1",
        f"{ROLLOUT}.checkpoint_engine.backend=file",
        f'+{ROLLOUT}.checkpoint_engine.engine_kwargs.file.folder="{tmp_path_factory.mktemp("weights")}"',
    )
    model = load_model(folder)
    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 0.05
    return Trainer(config, model)


@pytest.fixture(scope="module")
def colocated(trainer):
    with trainer.rollouts() as managers:
        yield managers


def assert_routes(model, prompt, output):
    chosen = []
    routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    hooks = [router.register_forward_hook(lambda _, __, result: chosen.append(result[2])) for router in routers]
    oracle.logits(model, [prompt + output.token_ids[:-1]])
    for hook in hooks:
        hook.remove()
    np.testing.assert_array_equal(np.sort(output.routed_experts), torch.stack(chosen, 1).sort().values)


def assert_partial_rollouts_resume(trainer, servers, push):
    """Calls `push` when every sample has a few tokens. Each must be the old model's up to there, and then the new's."""
    old_model, engine = copy.deepcopy(trainer.model), engine_client(servers)
    enough = engine.status().generated_tokens + 8 * len(PROMPTS)

    def interrupt():
        while engine.status().waiting < len(PROMPTS):
            time.sleep(0.01)
        while engine.status().generated_tokens < enough:
            engine.resume()
            engine.pause()
        push()
        engine.resume()

    with engine:
        engine.pause()
        outputs = generate(servers.get_client(FullyAsyncLLMServerClient), sampling=LONG, meanwhile=interrupt)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        old, new = (errors(model, prompt, output) < oracle.CPU_TOLERANCE for model in (old_model, trainer.model))
        cut = int(old.cumprod(0).sum())
        assert 0 < cut < len(new) == LONG["max_tokens"] and new[cut:].all()
        assert len(output.routed_experts) == len(prompt) + len(new) - 1
        versions = output.extra_fields["min_global_steps"], output.extra_fields["max_global_steps"]
        assert versions == (trainer.step - 1, trainer.step)


def test_colocated_rollouts_follow_full_weights(trainer, colocated):
    servers, weights = colocated
    with pytest.raises(Exception, match="load_format=dummy left the engine with random weights"):
        generate(servers.get_client())
    for _ in range(2):
        update(trainer, weights)
        outputs = generate(servers.get_client())
        assert_on_policy(trainer, outputs)
        assert_routes(trainer.model, PROMPTS[0], outputs[0])

    weights.sleep_replicas()
    weights.sleep_replicas()
    assert sorted(status(servers).asleep) == ["kv_cache", "weights"]
    weights.update_weights()  # As after validation with a colocated reward model.
    assert_on_policy(trainer, generate(servers.get_client()))


def test_each_trainer_rank_sends_half(trainer, colocated):
    update(trainer, colocated[1])
    sent = trainer.on_workers(lambda worker: worker.rollout._engine.last_push.sent_bytes)
    total = sum(tensor.nbytes for tensor in trainer.model.state_dict().values())
    assert sum(sent) == total and max(sent) < 0.51 * total


def test_a_refused_push_fails_the_step_and_the_next_one_recovers(trainer, colocated):
    servers, weights = colocated
    with pytest.raises(Exception, match=r"layers\.0\.input_layernorm\.weight.*NaN"):
        update(trainer, weights, lambda model, _: model.model.layers[0].input_layernorm.weight.data[-1:].fill_(np.nan))
    trainer.train(randomise)
    weights.update_weights(trainer.step)
    assert_on_policy(trainer, generate(servers.get_client()))


def test_a_partial_rollout_goes_on_under_the_next_weights(trainer, colocated):
    servers, weights = colocated
    update(trainer, weights)

    def step():
        weights.abort_replicas()
        update(trainer, weights)
        weights.resume_generation_replicas()

    assert_partial_rollouts_resume(trainer, servers, step)


def test_a_paused_replica_holds_requests_or_turns_them_away(trainer, colocated):
    servers, weights = colocated
    update(trainer, weights)
    weights.abort_replicas()
    held = servers.server_handles[0].generate.remote("held", PROMPTS[0], SAMPLING)
    assert ray.wait([held], timeout=0.3) == ([], [held])

    weights.abort_replicas(reject_request=True)
    for output in [ray.get(held, timeout=60), *generate(servers.get_client())]:
        assert (output.token_ids, output.stop_reason, output.routed_experts) == ([], "aborted", None)
        assert output.extra_fields["global_steps"] == trainer.step
    weights.resume_generation_replicas()
    assert_on_policy(trainer, generate(servers.get_client()))


def test_limits_and_bad_requests(trainer, colocated):
    servers, weights = colocated
    update(trainer, weights)

    def length(prompt_length, **sampling):
        [output] = generate(servers.get_client(), [[5] * prompt_length], dict(sampling, ignore_eos=True))
        assert output.log_probs is None
        return len(output.token_ids)

    assert length(PROMPT_LENGTH + 5) == RESPONSE_LENGTH - 5  # A later turn of an episode.
    assert length(PROMPT_LENGTH + RESPONSE_LENGTH + 5) == 1
    assert length(3, max_new_tokens=20) == 20
    assert length(509, max_tokens=20) == 3
    for prompt_length, sampling, message in [(512, {}, "512"), (3, {"n": 2}, "n=2"), (3, {"best_of": 2}, "best_of")]:
        with pytest.raises(Exception, match=message):
            length(prompt_length, **sampling)
    with pytest.raises(Exception, match="only token ids.*image_data"):
        asyncio.run(servers.get_client().generate("", prompt_ids=[5], sampling_params={}, image_data=["picture"]))


def test_standalone_rollouts_follow_full_weights(trainer):
    with trainer.rollouts(standalone=True) as (servers, weights):
        update(trainer, weights)
        assert_on_policy(trainer, generate(servers.get_client()))

        def step():
            trainer.train(randomise)
            weights.update_weights(trainer.step)

        assert_partial_rollouts_resume(trainer, servers, step)
