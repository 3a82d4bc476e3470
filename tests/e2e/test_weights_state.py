"""What the engine records about its weights and adapters, and how little of a push passes between steps."""

import time

import grpc
import psutil
import pytest

import moiety
from push_tools import BarePush, read_tensors
from rig.adapters import random_adapter
from rig.engine import serve
from rig.models import tiny_model

NORM = "model.norm.weight"


def model():
    return tiny_model("qwen3_moe")


def adapter(seed=0):
    return random_adapter(model(), ("attention", "experts"), seed=seed)


@pytest.mark.parametrize("layout", ["single", "ep2-alltoall"])
def test_an_adapter_push_takes_two_rounds_between_steps(layout):
    """One round gives it an adapter slot, and the other comes with the switch."""
    with serve(model(), layout) as client:
        for step in range(4):
            before = client.status().step_commands
            client.push_adapter("policy", adapter(step % 2))
            assert client.generate([[5, 6]], adapter="policy", max_tokens=2)[0].token_ids
            assert client.status().step_commands - before == 2

        # Neither an open push that waits for its bytes, nor a refused one, costs the steps anything.
        push = BarePush(client, {NORM: read_tensors(model())[NORM]}, partial=True)
        before = client.status().step_commands
        with pytest.raises(moiety.Error, match="version"):
            client.push_adapter("policy", adapter(), if_version=99)
        time.sleep(0.6)
        assert client.status().step_commands == before
        push.abort()


def test_dummy_weights_show_until_a_whole_push_and_every_commit_has_a_new_id():
    tensors = read_tensors(model())
    with serve(model(), "single", "--load-format", "dummy") as client:
        seen = [client.status()]
        for pushed, partial in (({NORM: tensors[NORM]}, True), (tensors, False), ({NORM: tensors[NORM]}, True)):
            client.push_weights(pushed, partial=partial, version=7)
            seen.append(client.status())
        assert [status.dummy_weights for status in seen] == [True, True, False, False]
        assert [status.base_version for status in seen] == [0, 7, 7, 7]
        assert len({status.base_commit_id for status in seen}) == 4

        with pytest.raises(moiety.Error, match="a push has replaced them"):
            BarePush(client, tensors, if_base_id=seen[-2].base_commit_id)
        client.sleep(1)
        client.wake_up()
        assert BarePush(client, tensors, if_base_id=seen[-1].base_commit_id).send().commit() == 8


def test_a_copy_at_every_step_is_refused_before_it_fills_the_host():
    size = (adapter() / "adapter_model.safetensors").stat().st_size
    with serve(model(), "single", "--max-cpu-lora-bytes", 10 * size) as client:
        with pytest.raises(moiety.Error, match="--max-cpu-lora-bytes") as refusal:
            for step in range(11):
                client.push_adapter("policy", adapter(step % 2))
                client.copy_adapter("policy", f"step-{step}")
        assert refusal.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert step >= 3

        # Training goes on, nothing is lost, and unloading makes room.
        client.push_adapter("policy", adapter())
        assert client.generate([[5, 6]], adapter="step-0", max_tokens=2)[0].token_ids
        with pytest.raises(moiety.Error, match="--max-cpu-lora-bytes"):
            client.push_adapter("other", adapter())
        client.unload_adapter("step-0")
        client.push_adapter("other", adapter())


def test_refusing_an_unknown_adapter_costs_the_step_thread_the_same_however_many_are_loaded():
    name = "a-long-name-for-a-long-run-step-{:04}".format
    with serve(model()) as client:
        engine = psutil.Process(client.process.pid)

        def step_thread_seconds():
            (main,) = (thread for thread in engine.threads() if thread.id == engine.pid)
            return main.user_time + main.system_time

        def cost():
            before = step_thread_seconds()
            samples = client.generate([[5]] * 4000, adapter=name(9999), raise_errors=False)
            assert all("did you mean" in str(sample.error) for sample in samples)
            return step_thread_seconds() - before

        client.push_adapter(name(0), adapter())
        with_one = cost()
        for step in range(1, 200):
            client.copy_adapter(name(0), name(step))
        assert cost() < 3 * max(with_one, 0.05)
