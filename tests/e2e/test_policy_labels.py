"""Two runs that push the same name and version cannot sample each other's weights."""

import asyncio
import threading
from unittest import mock

import pytest

import moiety
from moiety.push.transaction import Transaction
from rig.adapters import random_adapter, random_peft_model
from rig.engine import serve
from rig.models import load_model, tiny_model

PROMPT = [[1, 2, 3]]


@pytest.fixture
def runs():
    with serve(tiny_model("llama")) as first, moiety.Client(first.address) as second:
        yield first, second


def adapter(seed):
    return random_adapter(tiny_model("llama"), seed=seed)


def test_an_adapter_of_another_run_under_the_same_version_raises(runs):
    first, second = runs
    first.push_adapter("policy", adapter(0), version=5)
    second.push_adapter("policy", adapter(1), version=5)
    for sample in (first.generate, lambda *prompts, **fields: list(first.stream(*prompts, **fields))):
        with pytest.raises(moiety.Error, match="also pushed version 5 of the adapter 'policy'"):
            sample(PROMPT, adapter="policy", max_tokens=2)
    [theirs] = second.generate(PROMPT, adapter="policy", max_tokens=2)
    assert theirs.versions[0].adapter_commit_id == second.last_push.commit_id != first.last_push.commit_id

    second.push_adapter("policy", adapter(1), version=6)  # This label is true, so the caller can judge it.
    assert first.generate(PROMPT, adapter="policy", max_tokens=2)[0].versions[0].adapter == 6
    first.push_adapter("other", adapter(0), version=5)
    second.unload_adapter("policy")
    first.copy_adapter("other", "policy")
    assert first.generate(PROMPT, adapter="policy", max_tokens=2)[0].versions[0].adapter == 5


def test_base_weights_of_another_run_under_the_same_version_raise(runs):
    first, second = runs

    async def run():
        async with moiety.AsyncClient(first.address) as client:
            await client.push_weights(tiny_model("llama"), version=5)
            await client.generate(PROMPT, max_tokens=2)
            second.push_weights(tiny_model("llama", seed=1), version=5)
            with pytest.raises(moiety.Error, match="also pushed version 5 of the base weights"):
                await client.generate(PROMPT, max_tokens=2)

    asyncio.run(run())


@pytest.mark.parametrize("name", ["policy", None])
def test_a_trainer_that_gives_no_version_does_not_sample_another_runs_later_push(runs, name):
    first, second = runs
    model = load_model(tiny_model("llama"))
    model = random_peft_model(model, ("attention",)) if name else model

    def push(client):
        return client.push_adapter(name, model) if name else client.push_weights(model)

    assert (push(first), push(second)) == (1, 2)
    with pytest.raises(moiety.Error, match="also pushed version 2"):
        first.generate(PROMPT, adapter=name, max_tokens=2)
    assert second.generate(PROMPT, adapter=name, max_tokens=2)
    push(first)
    with moiety.Client(first.address) as sampler:
        for client in (first, sampler):
            assert client.generate(PROMPT, adapter=name, max_tokens=2)


def test_another_runs_version_raises_during_a_push_of_the_next(runs):
    first, second = runs
    first.push_adapter("policy", adapter(0), version=5)
    second.push_adapter("policy", adapter(1), version=5)
    run = Transaction.run

    def sampling_meanwhile(*arguments):
        with pytest.raises(moiety.Error, match="also pushed version 5"):
            first.generate(PROMPT, adapter="policy", max_tokens=2)
        return run(*arguments)

    with mock.patch.object(Transaction, "run", sampling_meanwhile):
        assert first.push_adapter("policy", adapter(0), version=6) == 6


def test_a_run_may_repeat_its_own_version_while_it_samples(runs):
    client, _ = runs
    client.push_adapter("policy", adapter(0), version=5)
    pusher = threading.Thread(target=lambda: [client.push_adapter("policy", adapter(0), version=5) for _ in range(20)])
    commits = set()
    pusher.start()
    while pusher.is_alive():
        commits.add(client.generate(PROMPT, adapter="policy", max_tokens=2)[0].versions[0].adapter_commit_id)
    assert len(commits) > 1
