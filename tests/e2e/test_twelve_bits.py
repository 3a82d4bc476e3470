"""BF16 weights in 12 bits give the bits that they give in 16, however they get there and whatever their values."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from push_tools import answers, read_tensors, stored_checksums
from rig.engine import generate, random_requests, serve
from rig.models import tiny_model

pytestmark = pytest.mark.gpu

PLAIN = "--disable-weight-compression"


def model(seed):
    """The experts and the head are whole blocks, also on two ranks."""
    sizes = dict(hidden_size=256, intermediate_size=256, vocab_size=272, num_hidden_layers=2)
    return tiny_model("mixtral", seed=seed, **sizes)


def packing_badly(tensors, seed):
    """Each matrix gets many zeros, dead rows and columns, a wide range or denormals, or stays as it is."""
    generator = torch.Generator().manual_seed(seed)

    def spoil(tensor, kind):
        draws = torch.rand(tensor.shape, generator=generator)
        if kind == 0:
            return tensor * (draws < 0.5)
        if kind == 1:
            return tensor * (draws[:, :1] < 0.8) * torch.where(draws[:1] < 0.9, 1, 1e-20)
        if kind == 2:
            return tensor * 2 ** (-60 * draws**4)
        return torch.where(draws < 0.002, draws * 1e-36, tensor) if kind == 3 else tensor

    return {
        name: (spoil(tensor.float(), (at + seed) % 5) if tensor.dim() == 2 else tensor).bfloat16()
        for at, (name, tensor) in enumerate(tensors.items())
    }


@pytest.mark.parametrize(
    ("layout", "flags"), [("single", []), ("ep2-alltoall", ["--enable-eplb", "--num-redundant-experts", "2"])]
)
def test_loads_pushes_deltas_moves_and_sleep_change_no_bit(layout, flags):
    def state(client):
        return answers(client), client.checksums()

    def push(tensors, **options):
        plain.push_weights(tensors)
        packed.push_weights(tensors, **options)
        expected = state(plain)
        assert expected[1] == stored_checksums(tensors, "cuda")
        assert state(packed) == expected
        return expected

    other = read_tensors(model(1))
    with (
        serve(model(0), layout, "--deterministic", *flags, device="cuda") as packed,
        serve(model(0), layout, "--deterministic", PLAIN, device="cuda") as plain,
    ):
        assert state(packed) == state(plain)
        expected = push(packing_badly(other, 0), delta=True)
        if flags:
            assert packed.rebalance() > 0
        packed.sleep(1)
        packed.wake_up()
        assert state(packed) == expected
        few = next(name for name in other if "experts.3" in name)
        push(packing_badly(other, 0) | {few: other[few].bfloat16()}, delta=True)
        push(packing_badly(other, 1), in_place=True)
        packed.sleep(2)
        packed.wake_up()
        push({name: tensor.cuda() for name, tensor in packing_badly(other, 2).items()})
        push({name: tensor.cuda() for name, tensor in other.items()})


def test_they_take_about_three_quarters_of_the_memory():
    runs = [generate(model(0), random_requests(1), "single", *flags, device="cuda") for flags in ([], [PLAIN])]
    packed, plain = (run.report["ranks"][0]["weight_bytes"] for run in runs)
    tensors = read_tensors(model(0)).items()
    compressible = sum(2 * tensor.numel() for name, tensor in tensors if "experts" in name or "lm_head" in name)
    assert plain - packed == compressible * (16 - 12.125) / 16


def test_the_report_counts_the_extensions_of_weights_that_pack_badly(tmp_path):
    shutil.copy(model(0) / "config.json", tmp_path)
    save_file(packing_badly(read_tensors(model(0)), 0), tmp_path / "model.safetensors")
    [rank] = generate(tmp_path, random_requests(1), "single", device="cuda").report["ranks"]
    assert 0 < rank["extension_bytes"] < rank["allocated_bytes"] - rank["weight_bytes"]
