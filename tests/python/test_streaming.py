"""The updates of a stream, in the client and in the gateway, fed the engine's messages directly."""

import dataclasses
import json
import pickle
import random
import statistics
import time

import pytest

import moiety
from moiety import bundled
from moiety.gateway import body, schema
from moiety.gateway.job import Job
from moiety.gateway.replies import Replies
from moiety.generation import Generation
from moiety.v1 import engine_pb2

LAYERS, TOP_K = 3, 4


@pytest.fixture(scope="module")
def tokenizer():
    return moiety.Tokenizer(bundled.MODEL)


def response(start, tokens, finish_reason="", version=0):
    output = engine_pb2.Output(
        token_ids=tokens,
        logprobs=[-token for token in tokens],
        versions=[engine_pb2.VersionSpan(start=start, end=start + len(tokens), base=version)],
        routed_experts=[token for token in tokens for _ in range(LAYERS * TOP_K)],
        finish_reason=finish_reason,
    )
    return engine_pb2.GenerateResponse(outputs=[output], moe_layers=LAYERS, top_k=TOP_K)


def client_stream(tokenizer):
    return Generation(["Count"], dict(return_routed_experts=True), lambda: tokenizer, stream=True)


@pytest.mark.parametrize("seed", range(10))
def test_each_update_is_the_sample_so_far_and_stays_so(tokenizer, seed):
    rng = random.Random(seed)
    tokens = rng.choices(range(576), k=200)  # Any byte, so that characters span tokens and updates.
    ends = [*sorted(rng.sample(range(1, 200), 60)), 200]
    stream, updates = client_stream(tokenizer), []
    for start, end in zip([0, *ends], ends, strict=False):
        updates += stream.absorb(response(start, tokens[start:end], "length" * (end == 200), version=start // 50))
    text = ""
    for start, end, update in zip([0, *ends], ends, updates, strict=False):
        text += update.new_text
        assert (update.new_token_ids, update.new_logprobs) == (tokens[start:end], [-t for t in tokens[start:end]])
        for copy in (pickle.loads(pickle.dumps(update)), dataclasses.replace(update), update):
            assert (copy.token_ids, copy.logprobs, copy.text) == (tokens[:end], [-t for t in tokens[:end]], text)
            assert copy.routed_experts[:, -1, -1].tolist() == tokens[:end] and copy.versions[-1].end == end
        assert json.loads(json.dumps(update.to_dict()))["token_ids"] == tokens[:end]
        update.token_ids.clear()  # The list is the update's own.
    assert text == tokenizer.decode(tokens)


def client_reader(tokenizer):
    stream = client_stream(tokenizer)

    def read(message):
        [update] = stream.absorb(message)
        assert update.new_token_ids and update.new_text is not None and len(update.routed_experts)

    return read


def gateway_reader(tokenizer, streamed):
    fields = dict(model="m", prompt="Count", stream=streamed, stop=[" two one", "never"], logprobs=0)
    request = body.parse(schema.CompletionRequest, json.dumps(fields | {"return_routed_experts": True}).encode())
    job = Job(request, None, tokenizer, engine_pb2.StatusResponse(max_model_len=2**16, vocab_size=576))
    replies, [choice] = Replies(job), job.choices

    def read(message):
        updates = job.generation.absorb(message)
        assert len(updates) == streamed and not job.generation.done
        for update in updates:
            choice.advance(update)
            assert replies.chunk([choice.take()])

    return read


@pytest.mark.parametrize("text", [" two", "\x80"], ids=["words", "bytes that are no text"])
@pytest.mark.parametrize(
    "reader",
    [client_reader, lambda t: gateway_reader(t, streamed=True), lambda t: gateway_reader(t, streamed=False)],
    ids=["client", "gateway stream", "gateway stop strings"],
)
def test_a_token_costs_the_same_at_32000_tokens_as_at_1000(tokenizer, reader, text):
    token = tokenizer.encode(text)[-1]
    readers = {length: reader(tokenizer) for length in (1000, 32000)}
    for length, read in readers.items():
        read(response(0, [token] * length))

    def seconds(length, batch):
        messages = [response(length + 16 * batch + i, [token]) for i in range(16)]
        start = time.thread_time()
        for message in messages:
            readers[length](message)
        return time.thread_time() - start

    # The two lengths take turns, so that a busy machine slows both alike.
    assert statistics.median(seconds(32000, batch) / seconds(1000, batch) for batch in range(40)) < 1.5
