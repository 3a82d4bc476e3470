"""After a push of base weights, the engine is what a cold start from them would be."""

import asyncio
import json
import os
import random
import time

import ml_dtypes
import numpy as np
import pytest
import torch
from tqdm import tqdm

import moiety
from moiety.push import plan, transports
from moiety.push.checksum import MODULUS, hash_elements
from moiety.v1 import weights_pb2
from push_tools import DTYPE_NAMES, PROBES, BarePush, answers, eventually, read_tensors, staging_files, stored_checksums
from rig.engine import ask, random_requests, serve
from rig.models import load_model, tiny_model
from rig.oracle import assert_matches

BALANCED = ["--enable-eplb", "--num-redundant-experts", "4"]
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@pytest.mark.parametrize(
    ("family", "layout", "flags"),
    [
        ("llama", "single", []),
        ("mixtral", "tp4", []),
        ("olmoe", "dp2-tp2", []),
        ("gpt_oss", "tp2", []),
        ("granitemoe", "ep2-allgather", []),
        ("qwen3_moe", "dp2-tp2-ep-alltoall", []),
        ("deepseek_v3", "dp4-ep", [*BALANCED, "--mix-placement"]),
    ],
)
def test_equals_a_cold_start(device, family, layout, flags):
    first, second = tiny_model(family), tiny_model(family, seed=1)
    with serve(first, layout, "--deterministic", *flags, device=device) as client:
        cold, cold_sums = answers(client), client.checksums()
        if flags:
            assert client.rebalance() > 0

        # As a trainer has them: fused experts, FP32, and a tied head a second time.
        assert client.push_weights(load_model(second).state_dict().items(), transport="grpc") == 1
        requests = PROBES + random_requests(12 if device == "cuda" else 0, seed=1)
        samples = ask(client, requests)
        assert_matches(second, requests, samples, device=device)
        assert {span.base for sample in samples for span in sample.versions} == {1}
        if family not in ("qwen3_moe", "granitemoe", "gpt_oss"):  # The others' files have a tensor per expert.
            assert client.checksums() == stored_checksums(read_tensors(second), device)
        if flags:
            client.rebalance()

        assert client.push_weights(first, transport="shared_memory") == 2
        assert client.checksums() == cold_sums
        assert answers(client) == cold


@pytest.fixture(scope="module")
def running(device):
    with serve(tiny_model("qwen3_moe-released"), "ep2-alltoall", "--deterministic", device=device) as client:
        yield client, answers(client)


@pytest.fixture
def client(running):
    """An engine with a tied head, which holds `old` and must hold it again after the test."""
    client, cold = running
    yield client
    client.push_weights(tiny_model("qwen3_moe-released"))
    assert answers(client) == cold


@pytest.fixture
def old():
    return read_tensors(tiny_model("qwen3_moe-released"))


@pytest.fixture
def new():
    return read_tensors(tiny_model("qwen3_moe-released", seed=1))


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(plan, "BATCH_BYTES", 300_000)
    monkeypatch.setattr(transports, "CHUNK_BYTES", 10_001)
    monkeypatch.setattr(transports, "BYTES_PER_THREAD", 50_000)


def test_takes_wrapped_names_any_float_type_and_any_strides(client, device, new):
    forms = [
        lambda tensor: tensor.double().numpy(),
        lambda tensor: tensor.float().numpy().astype(">f4") * np.float32(1.001),
        lambda tensor: tensor.half(),
        lambda tensor: tensor.t().contiguous().t().to(device),
        lambda tensor: torch.nn.Parameter(tensor.float() / 3),
    ]
    sent = {name: forms[i % len(forms)](tensor) for i, (name, tensor) in enumerate(new.items())}

    def wrap(name):
        name = name.replace(".self_attn", "._checkpoint_wrapped_module.self_attn").replace("proj.", "proj.base_layer.")
        return "module._orig_mod.base_model.model." + name.replace(".mlp", "._fsdp_wrapped_module.mlp")

    client.push_weights({wrap(name): tensor for name, tensor in sent.items()})
    stored = torch.float32 if device == "cpu" else torch.bfloat16
    rounded = {n: torch.tensor(t.astype("f4")) if isinstance(t, np.ndarray) else t for n, t in sent.items()}
    assert client.checksums() == stored_checksums({n: t.to(stored) for n, t in rounded.items()}, device)
    assert client.checksums() == stored_checksums(sent, device)


@pytest.mark.parametrize("in_place", [False, True])
def test_takes_an_iterator_that_reuses_its_buffer(client, device, new, small_batches, in_place):
    def pairs():
        buffer = torch.empty(max(tensor.numel() for tensor in new.values()))
        for name, tensor in [(HEAD, new[EMBEDDING]), *reversed(new.items())]:
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    client.push_weights(tqdm(pairs(), total=len(new) + 1, disable=True), in_place=in_place, transport="grpc")
    assert client.checksums() == stored_checksums(new, device)


def test_tied_weights_must_be_equal_however_far_apart(client, device, old, new, small_batches):
    embedding = new.pop(EMBEDDING)
    for pairs in ({EMBEDDING: embedding, HEAD: -embedding}, {EMBEDDING: embedding, **new, HEAD: -embedding}):
        with pytest.raises(moiety.Error, match="lm_head.weight.*tie_word_embeddings"):
            client.push_weights(pairs, partial=True)
    assert client.checksums() == stored_checksums(old, device)


def test_a_client_reuses_its_upload_channels_unless_an_upload_fails(client, old, monkeypatch):
    norm = {"model.norm.weight": old["model.norm.weight"]}
    with moiety.Client(client.address) as pusher:
        spares = pusher.connection.spare_channels[""]
        pusher.push_weights(norm, partial=True, transport="grpc")
        [channel] = spares
        pusher.push_weights(norm, partial=True, transport="grpc")
        assert spares == [channel]
        monkeypatch.setattr("moiety.push.chunks.Chunk.pack", lambda *_: 0)
        with pytest.raises(moiety.Error, match="does not match its checksum"):
            pusher.push_weights(norm, partial=True, transport="grpc")
        assert not spares


def test_a_partial_push_changes_only_what_it_names(client, device, old, new):
    some = {name: new[name] for name in (NORM, "model.layers.1.mlp.experts.9.down_proj.weight")}
    assert client.push_weights(some, partial=True, version=700) == 700
    assert client.checksums() == stored_checksums(old | some, device)
    assert client.checksums(some) == stored_checksums(some, device)
    assert client.push_weights(some, partial=True, version=3, if_version=700) == 3
    assert client.status().base_version == 3
    with pytest.raises(moiety.Error, match="did you mean"):
        client.checksums(["model.nrom.weight"])


def nudge(tensors, share, seed):
    generator = torch.Generator().manual_seed(seed)
    for tensor in {tensor.data_ptr(): tensor for tensor in tensors.values()}.values():
        tensor[torch.rand(tensor.shape, generator=generator) < share] *= 1.05


@pytest.mark.parametrize("lazy", [False, True])
def test_deltas_send_little_and_give_the_same_weights(client, device, small_batches, lazy, show):
    stored = torch.float32 if device == "cpu" else torch.bfloat16
    state = load_model(tiny_model("qwen3_moe-released", seed=1), stored).state_dict()
    client.push_weights(state, delta=True)
    dense = client.last_push.sent_bytes
    for step, share in enumerate([0, 0.9, 0.02]):
        nudge(state, share, step)
        client.push_weights(iter(state.items()) if lazy else state, delta=True)
        assert client.last_push.sent_bytes <= {0: 0, 0.9: 1, 0.02: 0.08}[share] * dense
    show(f"2% of the elements took {client.last_push.sent_bytes / dense:.1%} of the bytes")
    by_delta = client.checksums(), answers(client)
    client.push_weights(state)
    assert (client.checksums(), answers(client)) == by_delta


def test_a_delta_on_other_weights_is_refused(client, device, old, new):
    version = client.push_weights(new, delta=True)
    with moiety.Client(client.address) as other:
        other.push_weights(old)
        with pytest.raises(moiety.Error, match=f"builds on version {version}, but"):
            client.push_weights(new, delta=True)
        version = client.push_weights(new, delta=True)  # It starts again from whole tensors.

        other.push_weights({NORM: old[NORM]}, partial=True, version=version)
        with pytest.raises(moiety.Error, match=f"{NORM}.* does not match its checksum"):
            client.push_weights(new, delta=True)
    assert client.checksums() == stored_checksums(new | {NORM: old[NORM]}, device)


def test_a_failed_push_in_place_stops_generation_until_a_whole_one(client, device, old, new, small_batches):
    # What can be known beforehand costs nothing.
    with pytest.raises(moiety.Error, match="unknown tensor"):
        client.push_weights(new | {"late.weight": new[NORM]}, in_place=True)
    assert client.checksums() == stored_checksums(old, device)

    with pytest.raises(moiety.Error, match="NaN.*will not generate"):
        client.push_weights(new | {NORM: new[NORM] * float("nan")}, in_place=True)
    with pytest.raises(moiety.Error, match="half written"):
        answers(client)
    with pytest.raises(moiety.Error, match="push all of them"):
        client.push_weights({NORM: new[NORM]}, partial=True)


def test_weights_come_back_after_the_deepest_sleep(client, old):
    client.push_weights(old, delta=True)
    client.sleep(2)
    with pytest.raises(moiety.Error, match="asleep"):
        client.checksums()
    client.wake_up(["weights"])
    client.push_weights(old, delta=True)
    client.wake_up(["kv_cache"])
    assert not client.status().refusal


def test_calls_in_any_order_commit_all_that_was_declared_or_nothing(client, device, old, new):
    rng, live, outcomes = random.Random(0), old, set()

    def declare(push, given, source):
        more = {name: source[name] for name in rng.sample(sorted(source), rng.randint(1, 3))}
        specs = [dict(name=name, dtype=DTYPE_NAMES[t.dtype], shape=t.shape) for name, t in more.items()]
        push.call(push.weights.DeclareTensors, weights_pb2.DeclareTensorsRequest(push_id=push.id, tensors=specs))
        push.tensors += more.values()
        given |= more

    for _ in range(150):
        given, source, sent = {}, rng.choice([old, new]), 0
        options = dict(partial=rng.random() < 0.9, in_place=rng.random() < 0.2, running=rng.randrange(5))
        push = BarePush(client, {}, more_tensors=True, **options)
        try:
            for call in rng.choices(["declare", "send", "flush"], [2, 3, 1], k=rng.randint(1, 6)):
                if call == "declare":
                    declare(push, given, source)
                elif call == "send":
                    push.send(*map(push.chunk, range(sent, len(push.tensors))))  # With nothing new, all again.
                    sent = len(push.tensors)
                else:
                    push.call(push.weights.FlushPush, weights_pb2.FlushPushRequest(push_id=push.id))
            push.commit()
            live = live | given
            outcomes.add("OK")
        except moiety.Error as error:
            outcomes.add(error.code.name)
            push.abort()
        if client.status().refusal:
            assert options["in_place"]
            client.push_weights(live)
        assert client.checksums(given or [NORM]) == stored_checksums({n: live[n] for n in given or [NORM]}, device)

    assert outcomes == {"OK", "INVALID_ARGUMENT", "FAILED_PRECONDITION"}
    assert client.checksums() == stored_checksums(live, device)
    eventually(lambda: not staging_files(client))


def test_a_cancelled_async_push_has_ended_when_it_returns(client, device, new):
    def slowly():
        time.sleep(0.3)
        yield from new.items()

    async def push():
        async with moiety.AsyncClient(client.address) as pusher:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(pusher.push_weights(slowly()), 0.05)
            assert client.checksums() == stored_checksums(new, device)

    asyncio.run(push())


@pytest.mark.skipif(not os.environ.get("MOIETY_TEST_LARGE"), reason="takes 10 GB of memory; set MOIETY_TEST_LARGE=1")
def test_a_tensor_of_more_than_four_gibibytes():
    shape = (270_000, 8192)
    sizes = dict(vocab_size=shape[0], hidden_size=shape[1], num_hidden_layers=1, tie_word_embeddings=True)
    flags = ["--load-format", "dummy", "--dtype", "bfloat16", "--hf-overrides", json.dumps(sizes)]
    bits, rng = np.zeros(shape[0] * shape[1], np.uint16), np.random.default_rng(0)
    tensors = {EMBEDDING: bits.view(ml_dtypes.bfloat16).reshape(shape)}
    changed = np.unique([0, 2**31 - 1, 2**31, len(bits) - 1, *rng.integers(len(bits), size=200)])
    with serve(tiny_model("qwen3_moe"), "tp2", *flags, "--max-loras", 0, "--max-num-seqs", 1) as client:
        client.push_weights(tensors, partial=True, in_place=True, transport="shared_memory")
        zeros = client.checksums([EMBEDDING])[EMBEDDING]
        bits[changed] = rng.integers(1, 0x7F00, len(changed))
        client.push_weights(tensors, partial=True, in_place=True, transport="grpc")
        assert client.last_push.sent_bytes > 4 << 30
        gain = hash_elements(bits[changed], changed) - hash_elements(bits[changed] * 0, changed)
        assert client.checksums([EMBEDDING])[EMBEDDING] == (zeros + gain) % MODULUS
