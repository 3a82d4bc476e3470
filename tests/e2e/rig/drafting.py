"""Tiny models with a random draft head, and how many of its drafts the engine must accept.

The engine shows no draft. But the head draws with the sampler's noise, which `noise` reproduces, so a head in Python
tells which drafts equal the tokens that followed.
"""

import functools
import json
import random
import re

import numpy as np
import torch
from transformers.modeling_layers import MtpModel

from rig.cache import cached_folder
from rig.engine import ask, random_requests
from rig.models import load_model, tiny_model
from rig.oracle import assert_matches, processed, reference
from rig.quantised import load_tensors, save_checkpoint

# What makes the text models' definitions those of their wrappers.
_QWEN_BLOCK = dict(qwen3_5={}, qwen3_5_moe=dict(attention_bias=False, shared_expert_intermediate_size=32))
WARM = 2.5  # At this temperature a random head and the model often make the same of the same noise.
BALANCED = ["--enable-eplb", "--eplb-step-interval", 10, "--num-redundant-experts", 2, "--mix-placement"]


def counted(client, requests):
    """The samples, and the drafts that were verified and accepted meanwhile."""
    before = client.status()
    samples = ask(client, requests)
    after = client.status()
    return samples, (
        after.draft_tokens - before.draft_tokens,
        after.accepted_draft_tokens - before.accepted_draft_tokens,
    )


def mixed_requests():
    """Every field of a request, on prompts that are chunked, shared and preempted."""
    settings = [
        dict(temperature=0, frequency_penalty=0.5, logprobs=2),
        dict(temperature=WARM, return_routed_experts=True, n=2, presence_penalty=-1, logit_bias={7: 9, 8: -100}),
        dict(temperature=WARM, repetition_penalty=3, logprobs_mode="raw_logprobs"),
        dict(temperature=4, top_k=100, top_p=0.9, min_p=0.05, prompt_logprobs=3, logprobs=128),
        dict(temperature=9, stop_token_ids=list(range(20)), ignore_eos=False, return_routed_experts=True),
    ]
    rng = random.Random(0)
    requests = random_requests(30, adapters=[None, "all", "attention"], lengths=(1, 50))
    for i, request in enumerate(requests):
        request |= dict(max_tokens=rng.randint(1, 40)) | settings[i % len(settings)]
        request["min_tokens"] = min(i % 3 * 4, request["max_tokens"])
        if i % 4 == 3:
            request["prompt_token_ids"] = [*range(33), *request["prompt_token_ids"][:9]]
    for request in requests[1:3]:
        del request["max_tokens"]  # They run to the end of the context.
    return [*requests, dict(id="scored", prompt_token_ids=[*range(96)], max_tokens=0, prompt_logprobs=1)]


def results_of(run):
    """A run's results, without what depends on the schedule."""
    return {(result["id"], result["index"]): result | {"cached_tokens": 0} for result in run.results}


def _block(name, seed, **sizes):
    """The head's layer and last norm, as a model of one layer."""
    config = json.loads((tiny_model(name) / "config.json").read_text())
    by_layer = {key: None for key in ("layer_types", "mlp_layer_types", "indexer_types") if key in config}
    if name == "glm4_moe_lite":  # transformers ignores its first_k_dense_replace.
        by_layer = dict(mlp_layer_types=["sparse"], legacy_config=False)
    return tiny_model(name, seed=100 + seed, num_hidden_layers=1, first_k_dense_replace=0, **by_layer, **sizes)


def drafting_model(name, seed=0, **sizes):
    """`tiny_model(name, **sizes)` with a head in the released layout, for DeepSeek-V3 and its descendants."""
    trunk, block = tiny_model(name, seed=seed, **sizes), _block(name, seed, **sizes)

    def build(folder):
        config = json.loads((trunk / "config.json").read_text())
        tensors, own, hidden = load_tensors(trunk), load_tensors(block), config["hidden_size"]
        normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
        head = {key.removeprefix("model.layers.0."): own[key] for key in own if key.startswith("model.layers.0.")}
        head["shared_head.norm.weight"] = own["model.norm.weight"]
        head["enorm.weight"], head["hnorm.weight"] = (1 + 0.2 * normal(hidden).bfloat16() for _ in range(2))
        head["eh_proj.weight"] = (normal(hidden, 2 * hidden) * (2 * hidden) ** -0.5).bfloat16()
        head["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        head["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        tensors |= {f"model.layers.{config['num_hidden_layers']}.{key}": tensor for key, tensor in head.items()}
        save_checkpoint(folder, tensors, config | {"num_nextn_predict_layers": 1})

    return cached_folder(f"{name}-drafting", [trunk.name, block.name], build)


def _qwen_block(name):
    """The layer and last norm of Qwen3.5's head, as a text model of one layer."""
    return tiny_model(
        f"{name}_text", seed=100, **_QWEN_BLOCK[name], num_hidden_layers=1, layer_types=["full_attention"]
    )


def qwen_drafting_model(name):
    """`tiny_model(name)` with a head in the released layout, for Qwen3.5's two wrappers."""
    trunk, block = tiny_model(name), _qwen_block(name)

    def build(folder):
        config = json.loads((trunk / "config.json").read_text())
        hidden = config["text_config"]["hidden_size"]
        normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        own = {re.sub(r"^model\.(language_model\.)?", "", key): each for key, each in load_tensors(block).items()}
        head = {key: tensor for key, tensor in own.items() if key.startswith(("layers.", "norm."))}
        for side in ("embedding", "hidden"):
            head[f"pre_fc_norm_{side}.weight"] = 0.2 * normal(hidden).bfloat16()
        head["fc.weight"] = (normal(hidden, 2 * hidden) * (2 * hidden) ** -0.5).bfloat16()
        save_checkpoint(folder, load_tensors(trunk) | {f"mtp.{key}": each for key, each in head.items()}, config)

    return cached_folder(f"{name}-drafting", [trunk.name, block.name], build)


def qwen_reference_head(name):
    """As `reference_head`, for `qwen_drafting_model(name)`. transformers has no such head, so this follows vLLM."""
    tensors = load_tensors(qwen_drafting_model(name))
    norms = [1 + tensors[f"mtp.pre_fc_norm_{side}.weight"].float() for side in ("embedding", "hidden")]
    return _joining_head(load_model(tiny_model(name)), _qwen_block(name), *norms, tensors["mtp.fc.weight"].float())


def reference_head(name):
    """`head(states, next tokens)` gives the head's own states and its last logits, for `drafting_model(name)`."""
    folder = drafting_model(name)
    model = load_model(folder)
    layers = model.config.num_hidden_layers
    if model.config.model_type == "deepseek_v3":
        model._keys_to_ignore_on_load_unexpected = {rf"model\.layers\.{layers}\..*"}
        mtp = MtpModel.from_pretrained(model).eval()
        states_out = []
        mtp.layers[0].register_forward_hook(lambda _module, _inputs, output: states_out.append(output))

        def head(states, tokens):
            ids = torch.tensor([tokens])
            logits = mtp(ids, states[None], torch.ones_like(ids), torch.arange(1, len(tokens) + 1)[None], None)[1]
            return states_out.pop()[0], logits[0, -1]

        return head

    tensors = load_tensors(folder)  # transformers has no head for the others.
    weights = (tensors[f"model.layers.{layers}.{n}.weight"].float() for n in ("enorm", "hnorm", "eh_proj"))
    return _joining_head(model, _block(name, 0), *weights)


def _joining_head(model, block_folder, enorm, hnorm, join):
    block, eps = load_model(block_folder).model, model.config.get_text_config().rms_norm_eps

    def head(states, tokens):
        pairs = [(model.get_input_embeddings()(torch.tensor(tokens)), enorm), (states, hnorm)]
        both = torch.cat([torch.rms_norm(x, w.shape, w, eps) for x, w in pairs], -1)
        own = block(inputs_embeds=(both @ join.T)[None], use_cache=False).last_hidden_state[0]
        return own, model.lm_head(own[-1])

    return head


@torch.no_grad()
def final_states(model, tokens, adapter=None):
    """What the head of the model in folder `model` reads: [tokens, hidden], after the last norm."""
    inputs = dict(input_ids=torch.tensor([tokens]), use_cache=False, output_hidden_states=True)
    return reference(model, adapter, torch.float32, "cpu")(**inputs).hidden_states[-1][0]


def _mix(bits):
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _random_bits(key, indices):
    return _mix(key + (np.array(indices, np.uint64, ndmin=1) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15))


def noise(seed, index, tokens, vocabulary):
    """What the sampler adds to the logits of sample `index` to draw the token after `tokens`; see kernels/noise.h."""
    taken_in = _random_bits(np.uint64(0), [position << 32 | token for position, token in enumerate(tokens)]).sum()
    key = _random_bits(_mix(_random_bits(_mix(np.array([seed], np.uint64)), index) + taken_in), len(tokens))
    uniform = _random_bits(key, range(vocabulary)).astype(np.float64) * 2.0**-64
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))


@torch.no_grad()
def expected_acceptances(head, states, request, generated, drafts, index=0):
    """(verified, accepted) for a sample that ran to `max_tokens` and was never preempted.

    `states` are the model's for all its tokens, and `head` is as `reference_head` gives it.
    """
    tokens = [*request["prompt_token_ids"], *generated]
    last = len(request["prompt_token_ids"])  # The position of the last sampled token.
    verified = accepted = 0
    while last < len(tokens) - 1:
        count = min(drafts, len(tokens) - 2 - last)
        verified += count
        inputs = states[:last]
        for _ in range(count):
            own, logits = head(inputs, tokens[1 : last + 1])
            scores = processed(request, tokens[: last + 1], logits)
            if request.get("temperature", 1) > 0:
                scores = scores + noise(request["seed"], index, tokens[: last + 1], len(scores))
            if scores.argmax() != tokens[last + 1]:
                break
            inputs = torch.cat([inputs, own[-1:]])
            accepted += 1
            last += 1
        last += 1
    return verified, accepted


def assert_drafts_as_head_does(trunk, head, requests, run, drafts):
    """`run` has the samples of the model in folder `trunk`, and accepted exactly the drafts that `head` gets right."""
    assert_matches(trunk, requests, run.results)
    expected = []
    for request in requests:
        tokens = run.by_id()[request["id"]]["token_ids"]
        states = final_states(trunk, request["prompt_token_ids"] + tokens)
        expected.append(expected_acceptances(head, states, request, tokens, drafts))
    verified, accepted = map(sum, zip(*expected, strict=True))
    counts = run.report["draft_tokens"], run.report["accepted_draft_tokens"]
    assert counts == (verified, accepted) and 0 < accepted < verified, (counts, verified, accepted)
