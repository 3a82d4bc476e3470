"""The parts of a push that need no engine."""

import json
import math
import random
import subprocess
import sys
from unittest import mock

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import xxhash
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import moiety
import moiety.trl
from moiety.push import checksum, chunks, sources
from moiety.push.checksum import stored_bits
from moiety.push.manifest import Part
from moiety.push.tensors import Box, Shard, describe
from moiety.v1 import weights_pb2
from rig.adapters import random_peft_model
from rig.models import load_model, tiny_model


def test_any_block_of_a_tensor_lands_in_its_place():
    rng = random.Random(0)
    for _ in range(300):
        shape = tuple(rng.randint(1, 6) for _ in range(rng.randint(1, 4)))
        bounds = [sorted(rng.sample(range(size + 1), 2)) if rng.random() < 0.6 else (0, size) for size in shape]
        block = tuple(slice(*pair) for pair in bounds)
        expected = np.zeros(shape, np.float32)
        expected[block] = np.arange(1, math.prod(shape) + 1).reshape(shape)[block]
        box = Box(tuple(start for start, _ in bounds), expected[block].shape)
        shard = Shard("w", "F32", shape, box, describe("w", expected[block]).data)

        received, limit = bytearray(expected.nbytes), rng.randint(1, 200)
        for pieces in chunks.cut([Part(2, shard.runs(4), shard.data)], limit):
            chunk = weights_pb2.Chunk.FromString(chunks.encode("id", 5, pieces))
            data = chunk.data
            assert 0 < len(data) <= limit and chunk.checksum == xxhash.xxh3_64_intdigest(data)
            for extent in chunk.extents:
                assert extent.tensor == 7
                for start in (extent.offset + i * extent.stride for i in range(extent.repeats + 1)):
                    received[start : start + extent.size], data = data[: extent.size], data[extent.size :]
            assert not data
        assert received == expected.tobytes()


def test_rounds_to_bfloat16_as_pytorch_does():
    bits = np.random.default_rng(0).integers(0, 1 << 32, 200_000, np.uint32)
    bits[::2] = bits[::2] & 0xFFFF0000 | 0x8000  # Ties.
    values = bits.view(np.float32)[np.isfinite(bits.view(np.float32))]
    expected = torch.from_numpy(values).bfloat16()
    assert np.array_equal(stored_bits(describe("w", values), "BF16"), expected.view(torch.uint16).numpy())
    assert checksum(values, "BF16") == checksum(expected) != checksum(expected.roll(1))


def test_damaged_folders_are_refused_by_name(tmp_path):
    with pytest.raises(moiety.Error, match="not a folder with model.safetensors"):
        sources.weight_pairs(tmp_path)
    (tmp_path / "adapter_model.bin").touch()
    with pytest.raises(moiety.Error, match="save it as safetensors"):
        sources.adapter_pairs(tmp_path, "default")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "../other.safetensors"}}))
    with pytest.raises(moiety.Error, match="in the same folder"):
        sources.weight_pairs(tmp_path)

    good = safetensors.numpy.save({"a": np.ones((2, 3), np.float32), "b": np.ones(4, np.float16)})
    for contents in [*(good[:size] for size in range(len(good))), good.replace(b"F16", b"X16"), b"version https://"]:
        (tmp_path / "model.safetensors").write_bytes(contents)
        with pytest.raises(moiety.Error, match="cannot read .*model.safetensors"):
            sources.weight_pairs(tmp_path)


def test_needs_no_pytorch():
    code = (
        "import sys; sys.modules['torch'] = None; import moiety.push, numpy; moiety.push.checksum(numpy.ones(3), 'F32')"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_the_trl_helper_refuses_trained_weights_that_it_would_not_push():
    model, client = load_model(tiny_model("llama")), mock.Mock()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))  # Without a PeftModel around it.
    moiety.trl.rollout_func(client)._push(model, "policy", 3, 1)
    client.push_adapter.assert_called_once_with("policy", model, None, "default", version=3, group=None)
    assert len(sources.adapter_pairs(model, "default")) == 4

    model.model.norm.weight.requires_grad_(True)
    with pytest.raises(moiety.Error, match="model.norm.weight is trained"):
        moiety.trl.rollout_func(client)._push(model, "policy", 4, 1)
    with pytest.warns(match="model.norm.weight is trained"):
        sources.adapter_pairs(model, "default")


@pytest.mark.parametrize("rslora", [False, True])
def test_a_config_that_does_not_give_the_models_scales_is_refused(rslora):
    ranks = {"q_proj": 2, r"layers\.2\..*gate_up_proj": 11, "gate.weight": 9}
    alphas = {"^model.layers.0.self_attn.o_proj": 40, "experts.gate_up_proj": 5, "down_proj": 3}
    base, targets = load_model(tiny_model("qwen3_moe")), ("attention", "mlp", "experts", "router")
    model = random_peft_model(base, targets, rank_pattern=ranks, alpha_pattern=alphas, use_rslora=rslora)
    base.model.layers[0] = checkpoint_wrapper(base.model.layers[0])
    true = json.loads(sources.adapter_config(model, None, "default"))

    for field, value in dict(lora_alpha=32, alpha_pattern={}, use_rslora=not rslora).items():
        with pytest.raises(moiety.Error, match="but its config gives"):
            sources.adapter_config(model, true | {field: value}, "default")
        with mock.patch.object(model.peft_config["default"], field, value):
            with pytest.raises(moiety.Error, match="but its config gives"):
                sources.adapter_config(model, None, "default")
            assert json.loads(sources.adapter_config(model, true, "default")) == true
    base.model.layers[1].self_attn.q_proj.set_scale("default", 2)
    with pytest.raises(moiety.Error, match="^model.layers.1.self_attn.q_proj scales"):
        sources.adapter_config(model, None, "default")


def test_peft_adapter_picks_the_subfolder(tmp_path):
    def rank_in(folder, adapter):
        (_, first), *_ = sources.adapter_pairs(folder, adapter)
        assert json.loads(sources.adapter_config(folder, None, adapter))["r"] == min(first.shape)
        return min(first.shape)

    model = peft.get_peft_model(load_model(tiny_model("llama")), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.add_adapter("actor", peft.LoraConfig(r=3, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    assert [rank_in(tmp_path, "default"), rank_in(tmp_path, "actor"), rank_in(tmp_path / "actor", "actor")] == [2, 3, 3]
    with pytest.raises(moiety.Error, match=r"no adapter 'critic'.*\['actor'\]"):
        rank_in(tmp_path, "critic")
    with pytest.warns(match="no subfolder 'critic'"):
        assert rank_in(tmp_path / "actor", "critic") == 3


@pytest.mark.filterwarnings("error:pushing the adapter")
def test_a_model_that_computes_with_something_else_warns():
    model = peft.get_peft_model(load_model(tiny_model("llama")), peft.LoraConfig(target_modules=["q_proj"]))
    model.add_adapter("sft", peft.LoraConfig(target_modules=["q_proj"]))
    sources.adapter_pairs(model, "default")
    with model.disable_adapter(), pytest.warns(match="adapters are disabled"):
        sources.adapter_pairs(model, "default")
    for active in (["sft"], ["sft", "default"]):
        model.base_model.set_adapter(active)
        with pytest.warns(match="the model uses .'sft'"):
            sources.adapter_pairs(model, "default")
    model.set_adapter("default")
    model.merge_adapter(["sft"])
    with pytest.warns(match="'sft'. merged"):
        sources.adapter_pairs(model, "default")


def test_negative_views_are_read_and_wrapper_subclasses_refused_by_name():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            raise NotImplementedError(function)

    values = torch.arange(6.0)
    assert checksum(values._neg_view()) == checksum(-values)
    with pytest.raises(moiety.Error, match="tensor 'w', a Wrapper"):
        describe("w", torch.Tensor._make_wrapper_subclass(Wrapper, (2, 3)))
