"""Pushes into quantised models: packed tensors, floats for the engine to pack, and deltas."""

import json

import pytest
import torch

import moiety
from push_tools import BarePush, answers, bytes_of, stored_checksums
from rig.adapters import load_adapter, random_adapter
from rig.engine import ask, random_requests, serve
from rig.models import load_model, tiny_model
from rig.oracle import assert_matches
from rig.quantised import load_tensors, pack_fp8, pack_int4, pack_mxfp4, quantised_model, save_checkpoint

FLAGS = ["--deterministic", "--enable-eplb", "--eplb-step-interval", 10**6, "--num-redundant-experts", 4]
EXPERT = "model.layers.1.mlp.experts.7.down_proj"
CODES, SCALES = f"{EXPERT}.weight", f"{EXPERT}.weight_scale_inv"
# Every matrix has a partial block, and heads, fused parts and shares begin inside blocks.
SIZES = dict(hidden_size=160, num_hidden_layers=2, q_lora_rank=144, kv_lora_rank=160, qk_nope_head_dim=32)
SIZES |= dict(v_head_dim=64, intermediate_size=416, moe_intermediate_size=288, n_routed_experts=8)
FP8, MXFP4, INT4 = {}, dict(scales="e8m0", experts="mxfp4"), dict(dense=None, experts="int4")


def source(seed):
    return tiny_model("deepseek_v3", seed=seed, **SIZES)


def packed_tightly(seed, packing, folder):
    """A checkpoint in which each block has the least scale that clips nothing."""
    like = quantised_model(source(seed), **packing).folder
    tensors, floats = load_tensors(like), load_tensors(source(seed))
    for name, weight in floats.items():
        if name not in tensors:
            tensors |= pack_int4(name.removesuffix(".weight"), weight)
        elif tensors[name].itemsize == 1:
            fp8 = tensors[name].is_floating_point()
            packed = pack_fp8(weight, packing.get("scales", "float32")) if fp8 else pack_mxfp4(weight)
            tensors[name], tensors[f"{name}_scale_inv"] = packed
    return save_checkpoint(folder, tensors, json.loads((like / "config.json").read_text()))


def flip_bits(tensors, seed):
    """The lowest bit of 2% of the elements, if that gives no NaN."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors.values():
        low = tensor.view(-1).view(torch.uint8)[:: tensor.itemsize]
        low ^= ((torch.rand(len(low), generator=generator) < 0.02) & (low & 0x7F != 0x7E)).to(torch.uint8)


def assert_deltas_work(client, tensors, **options):
    client.push_weights(tensors, delta=True, **options)
    whole, before = client.last_push.sent_bytes, client.checksums()
    flip_bits(tensors, 0)
    client.push_weights(tensors, delta=True, **options)
    assert 0 < client.last_push.sent_bytes < 0.11 * whole  # A code takes five bytes.
    by_delta = client.checksums()
    client.push_weights(tensors, **options)
    assert client.checksums() == by_delta != before


@pytest.mark.parametrize(
    ("packing", "layout", "flags"),
    [
        (FP8, "tp4", ["--deterministic"]),
        (FP8, "ep2-alltoall", [*FLAGS, "--mix-placement"]),
        (MXFP4, "tp2", ["--deterministic"]),
        (MXFP4, "dp2-tp2-ep-allgather", [*FLAGS, "--mix-placement"]),
        (INT4, "tp2", ["--deterministic"]),
    ],
    ids=["fp8-tp4", "fp8-ep2", "mxfp4-tp2", "mxfp4-dp2-tp2-ep", "int4-tp2"],
)
def test_packed_tensors_floats_and_deltas_equal_a_cold_start(device, packing, layout, flags, tmp_path):
    first, second = packed_tightly(0, packing, tmp_path / "first"), quantised_model(source(1), **packing)
    requests = random_requests(4 if device == "cpu" else 16)
    with serve(first, layout, *flags, device=device) as client:
        cold, cold_sums = answers(client, requests), client.checksums()
        assert cold_sums == stored_checksums(load_tensors(first), device)
        assert "--enable-eplb" not in flags or client.rebalance() > 0

        tensors = load_tensors(second.folder)
        client.push_weights({name: tensor.to(device) for name, tensor in tensors.items()}, transport="grpc")
        assert client.checksums() == stored_checksums(tensors, device)
        assert_matches(second.oracle, requests, ask(client, requests), device=device)
        assert_deltas_work(client, tensors)
        assert client.checksums() == stored_checksums(tensors, device)

        client.push_weights(load_model(source(0), torch.bfloat16), in_place=layout == "tp2")
        assert client.checksums() == cold_sums
        assert answers(client, requests) == cold


@pytest.mark.parametrize(("layout", "flags"), [("tp4", []), ("ep2-alltoall", [*FLAGS, "--mix-placement"])])
def test_floats_that_are_quantised_on_loading_equal_a_packed_checkpoint(layout, flags, tmp_path):
    packed, requests = packed_tightly(0, FP8, tmp_path / "packed"), random_requests(4)
    with serve(packed, layout, *flags, "--quantization", "fp8") as client:  # Here the flag changes nothing.
        expected = answers(client, requests)
    with serve(source(0), layout, *flags, "--quantization", "fp8", "--lora-target-modules", "all-linear") as client:
        assert client.checksums() == stored_checksums(load_tensors(packed), "cpu")
        assert answers(client, requests) == expected
        trainer = load_adapter(load_model(source(0)), random_adapter(source(0)))
        assert client.push_adapter("policy", trainer) == 1  # Its base of floats counts as the engine's.


@pytest.fixture(scope="module")
def running():
    with serve(quantised_model(source(0), **MXFP4).folder, "ep2-alltoall", *FLAGS) as client:
        yield client, client.checksums()


@pytest.fixture
def client(running):
    client, sums = running
    yield client
    assert client.checksums() == sums


@pytest.fixture
def old():
    return load_tensors(quantised_model(source(0), **MXFP4).folder)


@pytest.mark.parametrize("module", [EXPERT, "model.layers.0.mlp.up_proj"])
def test_refusals(client, old, module):
    codes, scales = f"{module}.weight", f"{module}.weight_scale_inv"
    floats = {codes: load_tensors(source(1))[codes]}
    no_scale = torch.full_like(old[scales].view(torch.uint8), 255).view(old[scales].dtype)
    for tensors, options, message in [
        ({codes: old[codes]}, {}, f"{scales}.*needs its scales"),
        (iter([(codes, old[codes])]), {}, "needs its scales"),
        ({codes: old[codes]}, dict(in_place=True), "needs its scales"),
        ({scales: old[scales]}, {}, "need their packed weight"),
        (floats | {scales: old[scales]}, {}, "duplicate"),
        ({codes: old[codes], scales: no_scale}, {}, "NaN"),
        ({codes: floats[codes] / 0}, {}, "NaN"),
        (floats, dict(delta=True), "would have to quantise"),
    ]:
        with pytest.raises(moiety.Error, match=message):
            client.push_weights(tensors, partial=True, **options)

    spec = dict(name=codes, dtype="BF16", shape=floats[codes].shape, delta=dict(changed=1))
    with pytest.raises(moiety.Error, match="would have to quantise"):
        BarePush(client, {}, partial=True, specs=[spec], if_version=client.status().base_version)

    pair = {codes: old[codes], scales: old[scales].clone()}
    client.push_weights(pair, partial=True, delta=True)
    pair[scales].view(torch.uint8)[0, 0] = 255
    with pytest.raises(moiety.Error, match="NaN"):
        client.push_weights(pair, partial=True, delta=True)


def test_slices_may_cut_through_blocks(client, old):
    name = "model.layers.0.mlp.up_proj.weight"
    weight = load_tensors(source(1))[name]
    push = BarePush(client, {name: weight}, partial=True)
    for columns in (slice(75, 160), slice(0, 75)):
        chunk = push.chunk(0, data=bytes_of(weight[:, columns]))
        size = len(chunk.data) // len(weight)
        chunk.extents[0].MergeFrom(type(chunk.extents[0])(offset=2 * columns.start, size=size, repeats=415, stride=320))
        push.send(chunk)
    push.commit()
    expected = dict(zip([name, f"{name}_scale_inv"], pack_fp8(weight, "e8m0"), strict=True))
    assert client.checksums(expected) == stored_checksums(expected, "cpu")
    client.push_weights({name: old[name] for name in expected}, partial=True)


def test_mxfp4_takes_every_type_that_holds_its_bytes(client, old):
    for codes in (old[CODES].view(torch.float4_e2m1fn_x2), old[CODES].view(torch.uint8).numpy()):
        client.push_weights({CODES: codes, SCALES: old[SCALES].view(torch.uint8)}, partial=True, delta=True)
    assert client.last_push.sent_bytes == 0


@pytest.mark.parametrize(("packed", "layout"), [(True, "tp2"), (False, "tp2"), (True, "ep2-alltoall")])
def test_deltas_of_interleaved_and_transposed_experts(packed, layout):
    first, second = (tiny_model("gpt_oss", seed=seed) for seed in (0, 1))
    if packed:
        first, second = (quantised_model(model, dense=None, experts="mxfp4").folder for model in (first, second))
    with serve(first, layout, *(FLAGS if "ep" in layout else [])) as client:
        if "ep" in layout:
            answers(client)
            assert client.rebalance() > 0
        assert_deltas_work(client, {n: t.float() if t.itemsize > 1 else t for n, t in load_tensors(second).items()})


@pytest.mark.parametrize(
    ("packing", "layout"), [(FP8, "tp2"), (MXFP4, "ep2-alltoall"), (INT4, "single")], ids=["fp8", "mxfp4", "int4"]
)
def test_a_float_push_reports_how_many_codes_it_changed(packing, layout, tmp_path):
    def codes(weight):
        if packing is FP8:
            return pack_fp8(weight, "float32")[0].view(torch.uint8)
        packed = (pack_mxfp4(weight)[0] if packing is MXFP4 else pack_int4("", weight)[".weight_packed"]).view(
            torch.uint8
        )
        return torch.stack([packed & 15, packed >> 4])

    weight = load_tensors(source(0))[CODES].float()
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) * weight.std()
    with serve(packed_tightly(0, packing, tmp_path / "model"), layout) as client:
        live, changed = weight, []
        for size, in_place in ((0, False), (1e-3, False), (0.5, True)):
            pushed = weight + size * noise
            client.push_weights({CODES: pushed}, partial=True, in_place=in_place)
            assert client.last_push.quantised_elements == weight.numel()
            assert client.last_push.changed_codes == (codes(pushed) != codes(live)).sum()
            live = pushed
            changed.append(client.last_push.changed_codes / weight.numel())
        assert changed[0] == 0 < changed[1] < 0.2 < changed[2]
