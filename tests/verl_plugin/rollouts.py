"""Asks verl's client for rollouts, and compares them with the trainer's reference model."""

import asyncio

import ray
import torch
from training import PROMPT_LENGTH, RESPONSE_LENGTH

import moiety
from rig import oracle
from rig.engine import random_requests
from rig.models import randomise

PROMPTS = [request["prompt_token_ids"] for request in random_requests(4, lengths=(3, PROMPT_LENGTH))]
SAMPLING = dict(temperature=0.8, top_p=1, top_k=-1, repetition_penalty=1.0, logprobs=True)  # As verl's agent loop's.
END_TOKEN = 2


def generate(client, prompts=PROMPTS, sampling=SAMPLING, meanwhile=lambda: None):
    async def run():
        calls = [
            client.generate(str(i), prompt_ids=prompt, sampling_params=sampling) for i, prompt in enumerate(prompts)
        ]
        *outputs, _ = await asyncio.wait_for(asyncio.gather(*calls, asyncio.to_thread(meanwhile)), 120)
        return outputs

    return asyncio.run(run())


def errors(model, prompt, output):
    """For each generated token, how far its log-probability is from the model's."""
    request = dict(prompt_token_ids=prompt, temperature=SAMPLING["temperature"])
    [expected] = oracle.expected_logprobs(model, [(request, dict(token_ids=output.token_ids))])
    return (torch.tensor(output.log_probs) - expected).abs()


def assert_on_policy(trainer, outputs):
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert output.stop_reason == "completed"
        assert len(output.token_ids) == RESPONSE_LENGTH or output.token_ids[-1] == END_TOKEN
        assert errors(trainer.model, prompt, output).max() < oracle.CPU_TOLERANCE
        assert {output.extra_fields[f"{end}global_steps"] for end in ("", "min_", "max_")} == {trainer.step}


def engine_client(servers):
    address, key = ray.get(servers.server_handles[0].admin_access.remote())
    return moiety.Client(address, admin_key=key)


def status(servers):
    with engine_client(servers) as engine:
        return engine.status()


def update(trainer, weights, change=randomise):
    """The rest of a step of verl's synchronous trainer, once the rollouts are in."""
    weights.sleep_replicas()
    trainer.train(change)
    weights.update_weights(trainer.step)
