"""Plays two turns through verifiers' training client, and prints what it would train on. usage: URL MODEL TOKENIZER"""

import asyncio
import json
import sys

from renderers import Qwen3RendererConfig
from verifiers.v1.clients.train import TrainClient
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.graph import prepare_turn
from verifiers.v1.trace import Trace
from verifiers.v1.types import SamplingConfig, UserMessage


async def play(url, model, tokenizer):
    renderer = Qwen3RendererConfig(thinking_retention="all")  # The second turn extends the first one's tokens.
    config = TrainClientConfig(
        base_url=f"{url}/v1", api_key_var="NO_KEY", renderer=renderer, renderer_model_name=tokenizer
    )
    client, trace, messages, bridged = TrainClient(config), Trace.model_construct(), [], []
    sampling = SamplingConfig(temperature=1.5, max_tokens=8, top_k=5, seed=1, cache_salt="1")
    for question in ("Sort two one six.", "Count from two to four."):
        messages.append(UserMessage(content=question))
        turn = prepare_turn(trace, list(messages))
        response = await client.get_response(ChatDialect(), {"model": model}, sampling, "episode", turn)
        bridged.append(response.tokens.bridged)
        turn.commit(response)
        messages.append(response.message)
    await client.close()
    [branch] = trace.branches
    return {
        "bridged": bridged,
        "token_ids": branch.token_ids,
        "sampled": branch.sampled_mask,
        "logprobs": branch.logprobs,
        "mask_sizes": branch.sampling_mask.counts.tolist(),
        "routed_experts": branch.routed_experts.tolist(),
    }


print(json.dumps(asyncio.run(play(*sys.argv[1:]))))
