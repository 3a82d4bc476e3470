"""A PEFT model is refused unless its base is the engine's, up to rounding."""

import contextlib
import importlib.util
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import moiety
from moiety.policy.check import PolicyCheck
from rig.adapters import random_peft_model
from rig.engine import ask, random_requests, serve
from rig.models import load_model, tiny_model
from rig.quantised import quantised_model

OTHER_BASE = "base weights are not the engine's"


def adapted(base, **config):
    return random_peft_model(base, ("attention",), rank=2, **config)


def refused(match=OTHER_BASE):
    return pytest.raises(moiety.Error, match=f"{match}.*allow_mismatch=True")


@contextlib.contextmanager
def changed(tensor, change):
    """Writes through `.data`, as PEFT's merges do, which leaves no trace in the tensor's version counter."""
    saved = tensor.data.clone()
    tensor.data.copy_(change(saved))
    yield
    tensor.data.copy_(saved)


def small_update(weight, size):
    """A rank-one update whose elements are about `size` times as large as the weight's."""
    generator = torch.Generator().manual_seed(0)
    outputs, inputs = (torch.randn(count, generator=generator) for count in weight.shape)
    return weight + (size * weight.float().std() * torch.outer(outputs, inputs).to(weight.device)).to(weight.dtype)


def assert_every_tensor_counts(client, model):
    """Changes one element of each vector, one row of each matrix and one expert of each stack, in turn."""
    rng = random.Random(0)
    client.push_adapter("policy", model)
    tensors = {name: tensor for name, tensor in model.state_dict().items() if "lora_" not in name}
    for name, tensor in tensors.items():
        with changed(tensor[rng.randrange(len(tensor))], lambda part: part + 1), refused() as refusal:
            client.push_adapter("policy", model)
        sharing = [other for other in tensors if tensors[other].data_ptr() == tensor.data_ptr()]
        assert f": {len(sharing)} of {len(tensors)} tensors" in refusal.value.message
        assert sharing[0] + "[" in refusal.value.message, name
    assert client.push_adapter("policy", model) == 2


@pytest.mark.parametrize(
    ("family", "layout", "flags"),
    [
        ("qwen3_moe", "tp2", []),
        ("mixtral", "dp2-tp2", []),
        ("granitemoe", "single", []),
        ("gpt_oss", "ep2-alltoall", []),
        ("deepseek_v2", "tp2", ["--mix-placement"]),
        ("deepseek_v3", "ep2-allgather", ["--mix-placement", "--num-redundant-experts", "3"]),
        ("glm_moe_dsa", "single", []),
        ("deepseek_v4", "tp2", []),
    ],
)
def test_a_change_to_any_tensor_is_refused_by_name(family, layout, flags):
    folder = tiny_model(family)
    with serve(folder, layout, *flags) as client:
        assert_every_tensor_counts(client, adapted(load_model(folder)))


def test_every_expert_counts_after_experts_have_moved(device):
    folder = tiny_model("qwen3_moe")
    model = adapted(load_model(folder, on=device))
    with serve(folder, "ep2-allgather", "--enable-eplb", "--num-redundant-experts", "2", device=device) as client:
        ask(client, random_requests(8))
        assert client.rebalance() > 0
        client.push_adapter("policy", model)
        stack = next(tensor for name, tensor in model.state_dict().items() if name.endswith("experts.gate_up_proj"))
        for number, expert in enumerate(stack):
            for half in expert.chunk(2):
                with changed(half, lambda weight: small_update(weight, 0.01)), refused(rf"gate_up_proj\[{number},"):
                    client.push_adapter("policy", model)


def test_experts_that_the_trainer_holds_one_by_one_are_compared():
    folder = tiny_model("olmoe")
    model = adapted(load_model(folder))
    for layer in model.base_model.model.model.layers:  # As transformers 4 has them.
        fused, layer.mlp.experts = layer.mlp.experts, torch.nn.ModuleList()
        for gate_up, down in zip(fused.gate_up_proj, fused.down_proj, strict=True):
            weights = dict(zip(("gate_proj", "up_proj"), gate_up.chunk(2), strict=True), down_proj=down)
            modules = {name: torch.nn.ParameterDict(dict(weight=weight)) for name, weight in weights.items()}
            layer.mlp.experts.append(torch.nn.ModuleDict(modules).requires_grad_(False))
    with serve(folder, "ep2-alltoall") as client:
        client.push_adapter("policy", model)
        with changed(layer.mlp.experts[5].up_proj.weight, torch.neg), refused(r"experts\.5\.up_proj"):
            client.push_adapter("policy", model)
        del layer.mlp.experts[-1]
        with refused("base lacks .*experts"):
            client.push_adapter("policy", model)


def in_bitsandbytes(folder, **fields):
    if importlib.util.find_spec("bitsandbytes") is None:
        pytest.skip("needs bitsandbytes")
    config = transformers.BitsAndBytesConfig(**fields)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map="cpu", quantization_config=config
    )


NF4 = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")
# How a trainer loads an FP32 checkpoint, and the size of an update that its format must not hide.
TRAINERS = {
    "fp32": (load_model, 1e-5),
    "fp16": (lambda folder: load_model(folder, torch.float16), 1e-3),
    "bf16": (lambda folder: load_model(folder, torch.bfloat16), 1e-3),
    "bf16-widened": (lambda folder: load_model(folder, torch.bfloat16).float(), 1e-3),
    "nf4": (lambda folder: in_bitsandbytes(folder, **NF4), 0.05),
    "nf4-double": (lambda folder: in_bitsandbytes(folder, **NF4, bnb_4bit_use_double_quant=True), 0.05),
    "nf4-for-fsdp": (lambda folder: in_bitsandbytes(folder, **NF4, bnb_4bit_quant_storage=torch.bfloat16), 0.05),
    "fp4": (lambda folder: in_bitsandbytes(folder, load_in_4bit=True, bnb_4bit_quant_type="fp4"), 0.05),
    "int8": (lambda folder: in_bitsandbytes(folder, load_in_8bit=True), 0.02),
}
ENGINES = {
    "fp32": None,
    "bf16": None,
    "fp8": dict(scales="bfloat16"),
    "mxfp4": dict(dense=None, experts="mxfp4"),
}
WIDE = dict(dtype="float32", hidden_size=256, moe_intermediate_size=64, num_hidden_layers=2, mlp_only_layers=[])


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    """An engine with the FP32 checkpoint in one of its formats."""
    folder = tiny_model("qwen3_moe", **WIDE)
    if packing := ENGINES[request.param]:
        folder = quantised_model(folder, **packing).folder
    with serve(folder, "ep2-allgather", "--dtype", "bfloat16" if request.param == "bf16" else "float32") as client:
        yield client


@pytest.mark.parametrize("trainer", TRAINERS)
def test_rounding_on_either_side_is_no_difference(engine, trainer):
    model = adapted(TRAINERS[trainer][0](tiny_model("qwen3_moe", **WIDE)))
    engine.push_adapter("policy", model)
    with refused():
        engine.push_adapter("policy", adapted(TRAINERS[trainer][0](tiny_model("qwen3_moe", seed=1, **WIDE))))


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_trainers_format_does_not_hide_a_small_update(trainer):
    folder, name = tiny_model("qwen3_moe", **WIDE), "model.layers.1.self_attn.o_proj.weight"
    load, size = TRAINERS[trainer]
    with serve(folder) as client:
        client.push_weights({name: small_update(load_model(folder).state_dict()[name], size)}, partial=True)
        with refused(r"1 of \d+ tensors.*layers\.1\.self_attn\.o_proj"):
            client.push_adapter("policy", adapted(load(folder)))


@pytest.mark.parametrize(
    ("family", "packing", "layout", "size"),
    [
        ("deepseek_v3", dict(), "single", 0.02),
        ("qwen3_moe", dict(scales="e8m0"), "tp2", 0.02),
        ("gpt_oss", dict(dense=None, experts="mxfp4"), "ep2-alltoall", 0.1),
        ("deepseek_v3", dict(dense=None, experts="int4"), "single", 0.1),
    ],
)
def test_the_engines_format_does_not_hide_a_small_update(family, packing, layout, size, device):
    source = tiny_model(family)
    packed = quantised_model(source, **packing)
    with serve(packed.folder, layout, device=device) as client:
        client.push_adapter("policy", adapted(load_model(packed.oracle, torch.bfloat16)))  # Expanded again.
        model = adapted(load_model(source))
        client.push_adapter("policy", model)
        for name, tensor in model.state_dict().items():
            if "lora_" not in name and name.endswith(("_proj", "o_proj.base_layer.weight")):
                matrix = tensor[-1] if tensor.ndim == 3 else tensor
                with changed(matrix, lambda weight: small_update(weight, size)), refused(re.escape(name)):
                    client.push_adapter("policy", model)


def test_merged_and_resized_bases_are_refused_unless_on_purpose():
    folder = tiny_model("llama")
    with serve(folder) as client:
        client.push_adapter("policy", adapted(load_model(folder), modules_to_save=["lm_head"]))
        before = client.generate([[1, 2, 3]], adapter="policy", seed=0, max_tokens=4)[0]
        merged = adapted(adapted(load_model(folder), lora_alpha=0.01).merge_and_unload())
        with refused():
            client.push_adapter("policy", merged)
        resized = load_model(folder)
        resized.resize_token_embeddings(resized.config.vocab_size + 2, mean_resizing=False)
        with refused("vocab_size"):
            client.push_adapter("policy", adapted(resized))
        resized.config.vocab_size -= 2
        with refused("embed_tokens.* has the shape"):
            client.push_adapter("policy", adapted(resized))
        after = client.generate([[1, 2, 3]], adapter="policy", seed=0, max_tokens=4)[0]
        assert (after.logprobs, after.versions) == (before.logprobs, before.versions)
        assert client.push_adapter("policy", merged, allow_mismatch=True) == 2


def test_the_check_follows_the_engines_base_and_is_repeated_only_then():
    folder = tiny_model("olmoe")
    model = adapted(load_model(folder))
    with serve(folder, "tp2", "--load-format", "dummy") as client:
        with refused():
            client.push_adapter("policy", model)
        client.push_weights(folder, version=0)
        with mock.patch.object(client.connection, "call", wraps=client.connection.call) as call:
            for _ in range(3):
                client.push_adapter("policy", model)
        assert [type(each.args[1]).__name__ for each in call.call_args_list].count("SampleBaseRequest") == 1
        client.push_weights(tiny_model("olmoe", seed=1), version=0)
        with refused():
            client.push_adapter("policy", model)


def test_a_base_that_is_committed_after_the_check_stops_the_adapter():
    folder, check = tiny_model("llama"), PolicyCheck.check_adapter
    with serve(folder) as client, moiety.Client(client.address) as other:

        def overtaken(*arguments):
            commit_id = check(*arguments)
            other.push_weights(tiny_model("llama", seed=1), version=0)
            return commit_id

        with mock.patch.object(PolicyCheck, "check_adapter", overtaken), pytest.raises(moiety.Error, match="base"):
            client.push_adapter("policy", adapted(load_model(folder)))
        assert client.list_adapters() == []


def test_a_sleeping_engine_is_compared_too(device):
    folder = tiny_model("olmoe")
    model, other = adapted(load_model(folder)), adapted(load_model(tiny_model("olmoe", seed=1)))
    with serve(folder, device=device) as client:
        client.sleep(1)
        with refused():
            client.push_adapter("policy", other)
        client.push_adapter("policy", model)
        client.wake_up()
        client.sleep(2)
        client.wake_up()
        with pytest.raises(moiety.Error, match="discarded"):
            client.push_adapter("policy", model)
        client.push_weights(folder)
        assert client.push_adapter("policy", model) == 2


def test_a_base_that_cannot_be_read_is_refused():
    folder = tiny_model("llama")
    model = adapted(load_model(folder))
    with serve(folder) as client:
        for place, match in ((torch.float8_e4m3fn, "float8"), ("meta", "offloaded")):
            model.base_model.model.model.layers[0].mlp.to(place)
            with refused(f"cannot read .*{match}"):
                client.push_adapter("policy", model)


def test_trainer_ranks_compare_their_own_shards_and_raise_together(tmp_path):
    folder = tiny_model("qwen3_moe")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    with serve(folder) as client:
        command = [sys.executable, Path(__file__).with_name("policy_trainer.py"), tmp_path / "rendezvous"]
        trainers = [subprocess.Popen([*command, rank, client.address, folder], env=environment) for rank in "01"]
        try:
            assert [trainer.wait(300) for trainer in trainers] == [0, 0]
        finally:
            for trainer in trainers:
                trainer.kill()


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])  # With and without tied embeddings.
def test_the_usual_set_ups_of_a_trainer_pass(family):
    folder = tiny_model(family)

    def lora(base=None, **config):
        config.setdefault("target_modules", ["o_proj"])
        return peft.get_peft_model(base or load_model(folder), peft.LoraConfig(r=2, **config))

    with serve(folder) as client:
        for targets in ("all-linear", ["embed_tokens", "lm_head"]):
            client.push_adapter("policy", lora(target_modules=targets))
        for wrap in (checkpoint_wrapper, lambda layer: torch.compile(layer, backend="eager")):
            model = lora()
            layers = model.base_model.model.model.layers
            for number, layer in enumerate(layers):
                layers[number] = wrap(layer)
            client.push_adapter("policy", model)

        model = lora(modules_to_save=["lm_head"])
        with model.disable_adapter():  # TRL's two ways to compute the reference policy.
            pass
        model.add_adapter("ref", model.peft_config["default"])
        for name in ("ref", "default"):
            model.set_adapter(name)
        client.push_adapter("policy", model)

        base = peft.prepare_model_for_kbit_training(in_bitsandbytes(folder, **NF4))
        base.config.output_router_logits = True
        assert client.push_adapter("policy", lora(base, target_modules="all-linear")) == 6


def test_a_model_that_is_more_than_its_base_and_adapter_is_refused():
    folder = tiny_model("llama")
    model = peft.get_peft_model(load_model(folder), peft.LoraConfig(target_modules=["q_proj"]))
    model.add_adapter("sft", peft.LoraConfig(target_modules=["q_proj"]))
    with serve(folder) as client:
        client.push_adapter("policy", model)  # An inactive adapter, such as a reference policy, changes nothing.
        with model.disable_adapter(), refused("adapters are disabled"):
            client.push_adapter("policy", model)
        with pytest.raises(moiety.Error, match="no adapter 'actor'"):
            client.push_adapter("policy", model, peft_adapter="actor", allow_mismatch=True)
        for active in (["sft"], ["sft", "default"]):
            model.base_model.set_adapter(active)
            with refused("active adapters are .'sft'"):
                client.push_adapter("policy", model)
        model.set_adapter("default")
        for name in ("sft", "default"):
            model.merge_adapter([name])
            with refused(f"'{name}'. merged"):
                client.push_adapter("policy", model)
            model.unmerge_adapter()
        model.base_model.model.model.norm.weight.requires_grad_(True)
        with refused("model.norm.weight is trained"):
            client.push_adapter("policy", model)
        assert client.push_adapter("policy", model, allow_mismatch=True) == 2

        plain = load_model(folder)
        plain.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))  # Without a PeftModel around it.
        assert client.push_adapter("policy", torch.compile(plain, backend="eager")) == 3
