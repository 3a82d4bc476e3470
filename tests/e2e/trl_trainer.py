"""One of two processes of a GRPOTrainer; see test_trl_attach.py."""

import os
import sys
from unittest import mock

import pytest
import torch.distributed as distributed

import moiety.trl
from trl_tools import CONTEXT, MAX_GAP, SORTING, assert_serves, build_trainer, checking_tool, logged


def main(rank, port, address, folder):
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    engine, calls = moiety.Client(address), []

    def attached(other_prompt):
        """Each process gets all the samples of one prompt."""
        prompts = [SORTING[0], [{"role": "user", "content": other_prompt}]]
        fields = dict(per_device_train_batch_size=8, num_generations=8, shuffle_dataset=False, learning_rate=1e-3)
        fields |= dict(max_completion_length=40, vllm_enable_sleep_mode=True, ddp_backend="gloo")
        trainer = build_trainer(folder, prompts=prompts, keywords=dict(tools=[checking_tool(calls)]), **fields)
        return moiety.trl.attach(trainer, engine)

    # The second process has no tool to call, and then not even a sample.
    for other_prompt in ("Count from one to three.", "Count" + " one" * CONTEXT + "."):
        trainer = attached(other_prompt)
        trainer.train()
        assert trainer.accelerator.num_processes == 2 and bool(calls) == (rank == "0")
        assert max(logged(trainer, MAX_GAP)) < 1e-3 and min(logged(trainer, "grad_norm")) > 0
        assert_serves(engine, trainer, step=2)

    generate = engine.generate

    def fail_after_a_tool_call(prompts, **fields):
        if calls:
            raise moiety.Error("no second turn")
        return generate(prompts, **fields)

    calls.clear()
    trainer = attached("Count from one to three.")
    with (
        mock.patch.object(engine, "generate", fail_after_a_tool_call),
        pytest.raises(moiety.Error, match="second turn"),
    ):
        trainer.train()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
