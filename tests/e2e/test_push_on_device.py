"""Base weights that go from GPU to GPU, and pushes into weights that sleep has discarded.

The engine converts them with other code than it uses on the host, so the two are compared bit for bit.
"""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

import moiety
from moiety.push import cuda_ipc, plan
from moiety.v1 import weights_pb2
from pretend_gpu import pretend_to_have_a_gpu
from push_tools import BarePush, answers, bytes_of, eventually, rank_processes, read_tensors, stored_checksums
from rig.engine import serve
from rig.models import tiny_model
from rig.quantised import load_tensors, quantised_model
from test_push_packed import FLAGS, INT4, MXFP4, source

NORM, HEAD, EMBEDDING = "model.norm.weight", "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture(autouse=True)
def small_batches(device, monkeypatch):
    monkeypatch.setattr(plan, "BATCH_BYTES", 1_000_000)
    if device == "cpu":
        pretend_to_have_a_gpu(monkeypatch)
        monkeypatch.setattr(cuda_ipc, "engine_reaches", lambda link, gpu: True)


def from_gpu(client, tensors, device, **options):
    """With the default transport, from an iterator."""
    client.push_weights(((name, tensor.to(device)) for name, tensor in tensors.items()), **options)
    report = client.last_push
    assert report.device_bytes == sum(tensor.nbytes for tensor in tensors.values())
    assert report.handed_bytes == report.sent_bytes
    return report


def in_turn(tensors, *types):
    """With values that need rounding."""
    scaled = {name: tensor.double() * 1.001 for name, tensor in tensors.items()}
    return {name: tensor.to(types[at % len(types)]) for at, (name, tensor) in enumerate(scaled.items())}


def gpt_oss(seed):
    return tiny_model("gpt_oss", seed=seed)


CASES = {
    "fp8-on-load-tp4": (source, None, "tp4", ["--deterministic", "--quantization", "fp8"]),
    "mxfp4-ep2-replicas": (source, MXFP4, "ep2-alltoall", [*FLAGS, "--mix-placement"]),
    "int4-ep2-replicas": (source, INT4, "ep2-alltoall", [*FLAGS, "--mix-placement"]),
    "transposed-mxfp4-tp2": (gpt_oss, dict(dense=None, experts="mxfp4"), "tp2", ["--deterministic"]),
}


@pytest.mark.parametrize(("floats", "packing", "layout", "flags"), CASES.values(), ids=CASES)
def test_the_device_converts_as_the_host_does(device, floats, packing, layout, flags):
    folder = floats(0) if packing is None else quantised_model(floats(0), **packing).folder
    start = load_tensors(folder)
    mixed = in_turn(load_tensors(floats(1)), torch.bfloat16, torch.float32, torch.float16, torch.float64, torch.float32)
    with serve(folder, layout, *flags, device=device) as client:
        cold, cold_sums = answers(client), client.checksums()
        assert "--enable-eplb" not in flags or client.rebalance() > 0
        client.push_weights(mixed, transport="grpc")
        by_host, expected = client.last_push, client.checksums()
        assert by_host.device_bytes == 0 < by_host.changed_codes

        client.sleep(2)
        client.wake_up(["weights"])
        from_gpu(client, start, device)
        client.wake_up(["kv_cache"])
        assert (answers(client), client.checksums()) == (cold, cold_sums)

        report = from_gpu(client, mixed, device, in_place=layout == "tp2")
        assert client.checksums() == expected != cold_sums
        assert (report.quantised_elements, report.changed_codes) == (by_host.quantised_elements, by_host.changed_codes)


def test_the_device_keeps_the_int4_codes_of_expanded_weights(device):
    model = quantised_model(source(0), **INT4)
    with serve(model.folder, device=device) as client:
        report = from_gpu(client, load_tensors(model.oracle), device)
        assert report.changed_codes == 0 < report.quantised_elements


def assert_refused_alike(client, tensors, device, message):
    errors = []
    for transport in ("grpc", "auto"):
        with pytest.raises(moiety.Error, match=message) as refusal:
            client.push_weights({n: t.to(device) for n, t in tensors.items()}, partial=True, transport=transport)
        errors.append((refusal.value.code, refusal.value.message))
    assert errors[0] == errors[1]


def with_last(tensor, value, bits=None):
    spoiled = tensor.clone()
    spoiled.view(bits or tensor.dtype).view(-1)[-1] = value
    return spoiled


def test_the_device_refuses_the_values_that_the_host_does(device):
    folder = quantised_model(source(0), **MXFP4).folder
    old, floats = load_tensors(folder), load_tensors(source(1))
    cases = [({NORM: with_last(floats[NORM].half(), value)}, "NaN") for value in (torch.nan, -torch.inf)]
    cases += [({NORM: with_last(floats[NORM].double(), 1e39)}, "too large")]
    for module in ("model.layers.1.mlp.experts.7.down_proj", "model.layers.0.mlp.up_proj"):
        codes, scales = f"{module}.weight", f"{module}.weight_scale_inv"
        cases += [({codes: with_last(floats[codes], torch.nan)}, "holds NaN")]
        cases += [({codes: with_last(floats[codes].float(), 1e30)}, "above 2")]
        cases += [({codes: old[codes], scales: with_last(old[scales], b, torch.uint8)}, "above 2") for b in (160, 255)]
    cases += [({codes: with_last(old[codes], 0xFF, torch.uint8), scales: old[scales]}, "FP8 code")]
    with serve(folder, "tp2", device=device) as client:
        sums = client.checksums()
        for tensors, message in cases:
            assert_refused_alike(client, tensors, device, message)
        assert client.checksums() == sums


def test_indices(device):
    folder = tiny_model("deepseek_v4")
    name, table = next(pair for pair in read_tensors(folder).items() if "tid2eid" in pair[0])
    with serve(folder, device=device) as client:
        for index in (-1, 1 << 32, 10_000):
            assert_refused_alike(client, {name: with_last(table.long(), index)}, device, "holds an index")
        sums = client.checksums()
        from_gpu(client, {name: table.flip(0).long()}, device, partial=True)
        assert client.checksums() != sums
        from_gpu(client, {name: table.int()}, device, partial=True)
        assert client.checksums() == sums


@pytest.fixture(scope="module")
def tied(device):
    folder = tiny_model("olmoe", tie_word_embeddings=True)
    with serve(folder, "single", "--deterministic", device=device) as client:
        yield client, read_tensors(folder)


def test_tied_weights(tied, device):
    client, old = tied
    from_gpu(client, {EMBEDDING: old[EMBEDDING], HEAD: old[EMBEDDING]}, device, partial=True)
    with pytest.raises(moiety.Error, match="tie_word_embeddings"):
        from_gpu(client, {EMBEDDING: old[EMBEDDING], HEAD: with_last(old[EMBEDDING], 9)}, device, partial=True)
    assert client.checksums() == stored_checksums(old, device)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_a_failed_push_into_discarded_weights_loses_nothing(tied, device, transport):
    client, old = tied
    options = dict(max_tokens=200, ignore_eos=True, temperature=0)
    [expected] = client.generate([[1, 2, 3]], **options)
    client.pause()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.generate, [[1, 2, 3]], **options)
        eventually(lambda: client.status().waiting == 1)
        client.sleep(2)
        client.wake_up()
        client.resume()
        spoiled = {name: -tensor for name, tensor in old.items() if name != NORM} | {NORM: old[NORM] / 0}
        with pytest.raises(moiety.Error, match="NaN"):
            client.push_weights(((name, t.to(device)) for name, t in spoiled.items()), transport=transport)
        with pytest.raises(moiety.Error, match="discarded"):
            client.generate([[1]], max_tokens=1)

        first = BarePush(client, old)
        with pytest.raises(moiety.Error, match="to itself", check=lambda error: error.code == grpc.StatusCode.ABORTED):
            client.push_weights(old)
        first.abort()
        from_gpu(client, old, device)
        assert waiting.result(60)[0].token_ids == expected.token_ids


def test_a_pool(tied, device):
    client, old = tied
    new = {name: -tensor for name, tensor in old.items()}
    with serve(tiny_model("olmoe", tie_word_embeddings=True), "tp2", "--deterministic", device=device) as other:
        with moiety.Pool([client.address, other.address]) as pool:
            for tensors in (new, old):
                from_gpu(pool, tensors, device)
                assert client.checksums() == other.checksums() == stored_checksums(tensors, device)


def test_discarded_weights_get_no_second_copy(device):
    """The CPU's weights and their staged copy are both anonymous memory, and the batches are not."""
    if device != "cpu":
        pytest.skip("other tests share the GPU, so its free memory tells nothing")

    def anonymous_bytes():
        memory = rank.memory_info()
        return memory.rss - memory.shared

    def growth():
        before = anonymous_bytes()
        push = BarePush(client, tensors)
        for number, tensor in enumerate(push.tensors):
            data = bytes_of(tensor)
            push.send(*(push.chunk(number, at, at + (1 << 20), data) for at in range(0, len(data), 1 << 20)))
        push.call(push.weights.FlushPush, weights_pb2.FlushPushRequest(push_id=push.id))
        grown = anonymous_bytes() - before
        push.commit()
        return grown / tensors[EMBEDDING].nbytes

    folder, rows = tiny_model("olmoe", tie_word_embeddings=True), 300_000
    tensors = read_tensors(folder) | {EMBEDDING: torch.ones(rows, 96)}
    with serve(folder, "single", "--load-format", "dummy", "--hf-overrides", f'{{"vocab_size": {rows}}}') as client:
        [rank] = rank_processes(client)
        client.sleep(2)
        client.wake_up(["weights"])
        assert 0.8 < growth() < 1.3  # The weights themselves, whose pages sleep had given back.
        assert client.checksums([EMBEDDING]) == stored_checksums({EMBEDDING: tensors[EMBEDDING]}, "cpu")


def test_mistakes_in_the_protocol(tied, device):
    client, old = tied
    norm, embedding = (dict(name=name, dtype="F32", shape=old[name].shape) for name in (NORM, EMBEDDING))
    for calls, message in [
        ([dict(tensors=[norm]), dict(tensors=[embedding], on_device=True)], "batch of their own"),
        ([dict(tensors=[norm], on_device=True), dict(tensors=[embedding])], "batch of their own"),
        ([dict(tensors=[norm], on_device=True), dict(tensors=[embedding], flush=True)], "never arrived"),
        ([dict(tensors=[norm | dict(delta=dict(changed=0))], on_device=True)], "delta"),
    ]:
        push = BarePush(client, {}, partial=True, more_tensors=True, if_version=client.status().base_version)
        with pytest.raises(moiety.Error, match=message):
            for fields in calls:
                push.call(push.weights.DeclareTensors, weights_pb2.DeclareTensorsRequest(push_id=push.id, **fields))
    assert client.checksums() == stored_checksums(old, device)
