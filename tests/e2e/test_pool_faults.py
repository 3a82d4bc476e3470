"""Engines of a pool die, restart and miss pushes."""

import collections
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch

import moiety
from moiety import bundled
from moiety.pool import roster
from moiety.push import engine as push_engine
from moiety.push import plan
from pool_tools import FAMILY, FIELDS, PROMPTS, Engine, contents, left_out, serving, start
from push_tools import eventually, read_tensors, stored_checksums
from rig.adapters import random_adapter, random_peft_model
from rig.models import load_model, tiny_model
from rig.oracle import CPU_TOLERANCE
from test_push_group import run_trainers

NORM = "model.norm.weight"
SLOW = ("--max-num-seqs", 2)  # So that there is time to stop an engine with samples running and others waiting.
LONG = FIELDS | dict(max_tokens=150)


@pytest.fixture
def engines():
    pair = [Engine(*SLOW), Engine(*SLOW)]
    yield pair
    for engine in pair:
        engine.client.close()


@pytest.fixture
def pool(engines):
    with moiety.Pool(engine.address for engine in engines) as pool:
        yield pool


@pytest.fixture
def alone():
    with start() as client:
        yield client


def adapter(seed):
    return random_adapter(tiny_model(FAMILY), ("attention",), seed=seed)


def while_waiting_on(victim, work, then):
    """Runs `work`, and calls `then` once some of its requests wait on the paused `victim`."""
    victim.client.pause()
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(work)
        eventually(lambda: victim.client.status().waiting)
        then()
        return result.result(60)


def test_training_goes_on_through_a_kill_and_a_restart(pool, engines, alone):
    model = random_peft_model(load_model(tiny_model(FAMILY)), ("attention", "experts"))
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    prompts, victim, served = [prompt[:20] for prompt in PROMPTS], engines[1], {}
    for step in range(6):
        for client in (pool, alone):
            client.push_adapter("policy", model, version=step)
        fields = FIELDS | dict(adapter="policy", n=4, seed=step)
        if step == 3:  # It is up during this step's sampling, but has no adapter.
            victim.restart()
        if step == 1:
            samples = while_waiting_on(victim, lambda: pool.generate(prompts, **fields), victim.kill)  # noqa: B023
        else:
            samples = pool.generate(prompts, **fields)
        if step >= 3:
            served[step] = victim.finished()
        assert contents(samples) == contents(alone.generate(prompts, **fields))
        assert {span.adapter for sample in samples for span in sample.versions} == {step}

        ids = torch.tensor([sample.prompt_token_ids + sample.token_ids for sample in samples])
        logprobs = model(ids).logits[:, 19:-1].log_softmax(-1).gather(2, ids[:, 20:, None])[..., 0]
        assert np.allclose([s.logprobs for s in samples], logprobs.detach(), rtol=0, atol=CPU_TOLERANCE)
        rewards = (ids[:, 20:] % 2).float().mean(1)
        optimiser.zero_grad()
        (-(rewards - rewards.mean()) * logprobs.sum(1)).mean().backward()
        optimiser.step()
    assert served == {3: 0, 4: 16, 5: 32}


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_stream_goes_on_elsewhere_with_no_token_lost_or_repeated(pool, engines, alone, ending):
    fields = LONG | dict(n=3, frequency_penalty=0.5, prompt_logprobs=0, logprobs=2, return_routed_experts=True)
    victim, tokens, ended = engines[0].client, collections.defaultdict(list), []
    with ThreadPoolExecutor(1) as thread:

        def end_in_the_middle():
            eventually(lambda: victim.status().generated_tokens > 30)
            victim.pause()
            running = victim.status().running
            victim.process.send_signal(ending)
            return running

        interrupted = thread.submit(end_in_the_middle)
        for sample in pool.stream(PROMPTS, **fields):
            tokens[sample.id, sample.index] += sample.new_token_ids
            ended += [sample] if sample.finish_reason else []
    assert interrupted.result() > 0
    ended.sort(key=lambda sample: (sample.id, sample.index))
    expected = alone.generate(PROMPTS, **fields)
    assert contents(ended) == contents(expected)
    assert tokens == {(sample.id, sample.index): sample.token_ids for sample in expected}
    assert all(np.array_equal(a.routed_experts, b.routed_experts) for a, b in zip(ended, expected, strict=True))


def test_samples_that_had_finished_are_kept_and_the_rest_are_added(pool, engines, alone):
    fields, victim = LONG | dict(n=6, stop_token_ids=list(range(4))), engines[0]
    with ThreadPoolExecutor(1) as thread:
        samples = thread.submit(pool.generate, PROMPTS, **fields)
        eventually(victim.finished)
        victim.client.pause()
        assert 0 < victim.finished() < 24
        victim.kill()
        assert contents(samples.result()) == contents(alone.generate(PROMPTS, **fields))


def test_an_abort_holds_for_requests_on_an_engine_that_has_died(pool, engines):
    engines[1].client.pause()
    stream = pool.stream(PROMPTS, **FIELDS)
    first = next(stream)
    engines[1].kill()
    pool.abort()
    reasons = {sample.id: sample.finish_reason for sample in [first, *stream]}
    assert len(reasons) == 8 and list(reasons.values()).count("abort") >= 4
    assert engines[0].finished() <= 4


def test_a_stop_string_concerns_one_engine_and_its_sample_does_not_run_again(monkeypatch):
    prompts, asked = ["Count from two to nine.", "Count from one to nine."], []
    with (
        start(model=bundled.MODEL) as victim,
        start(model=bundled.MODEL) as other,
        moiety.Pool([victim, other]) as pool,
    ):

        def die_instead(client, request):
            asked.append(client.address)
            victim.process.kill()

        monkeypatch.setattr(moiety.Client, "_abort_samples", die_instead)
        other.pause()
        stream = pool.stream(prompts, stop=" five", temperature=0, ignore_eos=True, max_tokens=490)
        ended = (sample for sample in stream if sample.finish_reason)
        first = next(ended)
        assert asked == [victim.address]  # The other might be frozen, or in a long step.
        victim.process.wait()
        other.resume()
        [second] = ended
        assert first.stop_reason == second.stop_reason == " five"
        assert other.status().prompt_tokens == len(second.prompt_token_ids)


def test_a_restarted_engine_serves_each_adapter_once_it_has_that_and_the_base(pool, engines, alone):
    def push(method, *arguments, **options):
        assert getattr(pool, method)(*arguments, **options) == getattr(alone, method)(*arguments, **options)

    def second_serves():
        return [serving(pool, engines, alone, adapter=name)[1] for name in (None, "a", "b")]

    tensors = read_tensors(tiny_model(FAMILY, seed=1))
    push("push_weights", tensors, delta=True, version=0)  # The version that an engine starts with.
    push("load_adapter", "a", adapter(0), pinned=True)
    push("push_adapter", "b", adapter(1))
    engines[1].restart()
    assert second_serves() == [False, False, False]
    push("push_adapter", "a", adapter(2))
    push("push_weights", {NORM: tensors[NORM] * 2}, partial=True, delta=True)
    assert second_serves() == [False, False, False] and "base weights" in left_out(pool)[1]
    push("push_weights", tensors, delta=True, if_version=1)
    assert second_serves() == [True, False, False]
    push("push_adapter", "a", adapter(3), if_version=2)
    assert second_serves() == [True, True, False] and engines[1].client.list_adapters()[0].pinned
    with pytest.raises(moiety.Error, match="unload it first"):
        pool.copy_adapter("a", "b")
    push("unload_adapter", "b")
    push("copy_adapter", "a", "b")
    assert second_serves() == [True, True, True] and left_out(pool) == ["", ""]
    push("push_weights", tensors | {NORM: tensors[NORM] * 3}, delta=True)
    assert pool.last_push.sent_bytes < 1000 and second_serves() == [True, True, True]


def test_without_an_engine_the_error_says_what_each_lacks(pool, engines, alone):
    for client in (pool, alone):
        client.push_adapter("a", adapter(0))
    engines[0].restart()
    engines[1].kill()
    with pytest.raises(moiety.Error, match="(?s)awaits a push of the adapter 'a'.*unavailable") as refusal:
        pool.generate(PROMPTS, adapter="a", **FIELDS)
    assert refusal.value.code == grpc.StatusCode.UNAVAILABLE
    assert pool.push_adapter("a", adapter(1)) == alone.push_adapter("a", adapter(1)) == 2
    assert serving(pool, engines[:1], alone, adapter="a") == [True]


@pytest.mark.parametrize("transport", ["grpc", "shared_memory"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_push_outlives_an_engine(pool, engines, victim, transport, monkeypatch):
    monkeypatch.setattr(plan, "BATCH_BYTES", 50_000)
    tensors = read_tensors(tiny_model(FAMILY, seed=1))

    def pairs():
        for number, pair in enumerate(tensors.items()):
            if number == len(tensors) // 2:
                engines[victim].kill()
            yield pair

    assert pool.push_weights(pairs(), transport=transport) == 1
    assert pool.checksums() == stored_checksums(tensors, "cpu")


def test_an_engine_that_alone_fails_to_commit_gives_no_more_samples(pool, engines, alone, monkeypatch):
    victim, commit = engines[1], push_engine.RemotePush.commit

    def aborted_on_one(remote):
        if remote.engine.connection.address == victim.address:
            victim.client.abort_push(remote.state.push_id)
        return commit(remote)

    def push_and_resume():
        with monkeypatch.context() as patch:
            patch.setattr(push_engine.RemotePush, "commit", aborted_on_one)
            pool.push_weights(tiny_model(FAMILY, seed=1))
        pool.resume()

    engines[0].client.pause()
    alone.push_weights(tiny_model(FAMILY, seed=1))
    samples = while_waiting_on(victim, lambda: pool.generate(PROMPTS, **FIELDS), push_and_resume)
    assert contents(samples) == contents(alone.generate(PROMPTS, **FIELDS))
    assert "missed a push of the base weights" in left_out(pool)[1] and "aborted" in left_out(pool)[1]


def test_after_an_interrupted_commit_no_engine_is_trusted(pool, engines, monkeypatch):
    commit = push_engine.RemotePush.commit

    def interrupted(remote):
        commit(remote)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(push_engine.RemotePush, "commit", interrupted)
        pool.push_weights(tiny_model(FAMILY, seed=1))
    with pytest.raises(moiety.Error, match="missed a push of the base weights"):
        pool.generate(PROMPTS, **FIELDS)
    pool.push_weights(tiny_model(FAMILY, seed=1))
    assert left_out(pool) == ["", ""]


def test_a_frozen_engine_comes_back_with_what_it_had(pool, engines, alone, monkeypatch):
    for client in (pool, alone):
        client.push_adapter("kept", adapter(0))
        client.push_adapter("pushed", adapter(1))
    pool.pause()
    engines[1].client.process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr("moiety.push.engine._STATUS_SECONDS", 2)
        patch.setattr("moiety.pool.member.CONTACT_SECONDS", 0.2)
        try:
            pool.resume()
            pool.pin_adapter("kept")
            for client in (pool, alone):
                client.push_adapter("pushed", adapter(2))
        finally:
            engines[1].client.process.send_signal(signal.SIGCONT)
    assert "missed a push of the adapter 'pushed'" in left_out(pool)[1]
    assert [serving(pool, engines, alone, adapter=name)[1] for name in ("kept", "pushed")] == [True, False]
    assert [adapter.name for adapter in engines[1].client.list_adapters() if adapter.pinned] == ["kept"]


def test_a_pool_that_only_samples_follows_another_that_pushes(pool, engines, alone, monkeypatch):
    monkeypatch.setattr(roster, "_RECALL_SECONDS", 0)

    def push(version):
        for client in (pool, alone):
            client.push_weights(tiny_model(FAMILY, seed=version % 2), version=version)

    def prompts_reach_both():
        return serving(sampler, engines, alone, cache_salt=str(engines[0].finished())) == [True, True]

    with moiety.Pool(engine.address for engine in engines) as sampler:
        push(5)
        assert serving(sampler, engines, alone) == [True, True]
        engines[1].restart()
        assert "base weights" in left_out(sampler)[1] and serving(sampler, engines, alone) == [True, False]
        with moiety.Pool(engine.address for engine in reversed(engines)) as late:
            assert serving(late, engines, alone) == [True, False]
        engines[1].restart()
        push(2)  # As when training resumes from an earlier checkpoint.
        eventually(prompts_reach_both)
        for client in (engines[1].client, alone):
            client.push_weights(tiny_model(FAMILY, seed=1), version=3)
        assert serving(sampler, engines, alone) == [False, True]


def test_another_model_at_a_members_address_stays_out_and_an_engine_can_be_added(pool, engines, alone):
    engines[1].restart(model=tiny_model(FAMILY, seed=1))
    for client in (pool, alone):
        client.push_adapter("a", adapter(0))
    assert "different models" in left_out(pool)[1] and not engines[1].client.list_adapters()
    engines.append(Engine(*SLOW))
    pool.add(engines[2].address)
    assert serving(pool, engines, alone, adapter="a") == [True, False, False]
    for client in (pool, alone):
        client.push_adapter("a", adapter(1))
    assert serving(pool, engines, alone, adapter="a") == [True, False, True]


def test_two_trainer_ranks_push_shards_through_a_kill(engines, tmp_path):
    new = tiny_model(FAMILY, seed=1)
    addresses = [engine.address for engine in engines]
    run_trainers("pool_trainer.py", 2, tmp_path / "rendezvous", new, str(engines[1].client.process.pid), *addresses)
    assert engines[0].client.checksums() == stored_checksums(read_tensors(new), "cpu")
