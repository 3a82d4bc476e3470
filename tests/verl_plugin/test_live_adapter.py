"""verl's own workers and managers push a LoRA adapter, unmerged, and the rollouts are PEFT's."""

import peft
import pytest
import ray
from rollouts import PROMPTS, assert_on_policy, generate, status, update
from training import MODEL, ROLLOUT, Trainer, configuration

from moiety import bundled
from rig import adapters
from rig.models import load_model

pytestmark = pytest.mark.usefixtures("cluster")


def test_colocated_rollouts_follow_a_live_adapter():
    targets = dict(
        target_modules=["q_b_proj", "o_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )
    config = configuration(
        bundled.MODEL,
        f"{MODEL}.lora_rank=4",
        f"{MODEL}.target_modules={targets['target_modules']}",
        f"++{MODEL}.target_parameters={targets['target_parameters']}",
        f"{ROLLOUT}.tensor_model_parallel_size=1",
        f"{ROLLOUT}.data_parallel_size=2",
        f"{ROLLOUT}.expert_parallel_size=2",
        f"{ROLLOUT}.full_determinism=True",
    )
    model = peft.get_peft_model(load_model(bundled.MODEL), peft.LoraConfig(r=4, lora_alpha=16, **targets)).eval()
    trainer = Trainer(config, model)
    with trainer.rollouts() as (servers, weights):
        for _ in range(3):
            update(trainer, weights, lambda model, seed: adapters._randomise(model, 4, seed))
            outputs = generate(servers.get_client())
            assert_on_policy(trainer, outputs)
        assert status(servers).base_version == 1  # It replaced the dummy weights, and was not sent again.

        hot = dict(temperature=5, ignore_eos=True)

        def samples_of_one_id():
            """Under full_determinism, verl's trainer gives every request the id "det-0"."""
            weights.sleep_replicas()
            weights.update_weights(trainer.step)
            calls = [servers.server_handles[0].generate.remote("det-0", PROMPTS[0], hot) for _ in range(4)]
            return {tuple(output.token_ids) for output in ray.get(calls)}

        first = samples_of_one_id()
        assert len(first) == 4 and samples_of_one_id() == first
