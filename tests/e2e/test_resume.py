"""`moiety generate --resume` completes an output only with the model, adapters and flags that began it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from moiety.bundled import FRENCH_ADAPTER, MODEL, SHOUT_ADAPTER
from rig.engine import run_engine

RELEASED = Path(__file__).parent / "data" / "results-0.1.0"
FLAGS = ["--device", "cpu", "--threads", 1, "--num-gpu-blocks-override", 64, "--max-model-len", 24]
REQUESTS = [
    dict(id="base", prompt_token_ids=[5, 6, 7], seed=1, n=2),
    dict(id="adapted", prompt_token_ids=[5, 6, 7], adapter="policy", max_tokens=6, seed=2, n=2),
]


def run(folder, *flags, model=MODEL, adapter=SHOUT_ADAPTER, deterministic=True, ranks=1):
    files = ["--model", model, "--input", folder / "in.jsonl", "--output", folder / "out.jsonl", "--resume"]
    files += ["--lora-modules", f"policy={adapter}"] if adapter else []
    return run_engine("generate", *files, *FLAGS, *["--deterministic"] * deterministic, *flags, ranks=ranks)


def results(folder):
    return sorted(map(json.loads, (folder / "out.jsonl").read_text().splitlines()), key=lambda row: str(row["id"]))


def by_sample(rows):
    return {(row["id"], row.get("index")): row for row in rows}


def begin(folder, *flags, **options):
    """Leaves an output with the first sample of each request, and returns all the results."""
    (folder / "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in REQUESTS))
    status, output = run(folder, *flags, **options)
    assert status == 0, output
    whole = results(folder)
    lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in whole if row["index"] == 0)
    (folder / "out.jsonl").write_text("".join(lines))
    return whole


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    return folder, begin(folder)


@pytest.fixture
def folder(begun, tmp_path):
    return shutil.copytree(begun[0], tmp_path / "job")


def assert_refused(folder, cause, *flags, **options):
    before = (folder / "out.jsonl").read_bytes()
    status, output = run(folder, *flags, **options)
    assert status == 1 and output.count("cannot resume") == 1 and cause in output, output
    assert (folder / "out.jsonl").read_bytes() == before


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensor(path, name, elements):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name].view(-1)[elements] += 1
    save_file(tensors, path)


@pytest.mark.parametrize(
    "flags, options, cause",
    [
        (["--load-format", "dummy"], {}, "other base weights"),
        (["--hf-overrides", '{"rms_norm_eps": 0.01}'], {}, "--hf-overrides"),
        (["--dtype", "float32"], {}, "--dtype"),
        (["--quantization", "fp8"], {}, "--quantization"),
        (["--max-model-len", 32], {}, "24 then, 32 now"),
        ([], dict(deterministic=False), "--deterministic"),
        ([], dict(adapter=FRENCH_ADAPTER), "another adapter"),
        ([], dict(adapter=None), "--lora-modules lacks"),
        ([], dict(adapter=FRENCH_ADAPTER, ranks=2), "another adapter"),
    ],
    ids=["dummy", "overrides", "dtype", "fp8", "context", "deterministic", "adapter", "no-adapter", "two-ranks"],
)
def test_other_flags_are_refused(folder, flags, options, cause):
    assert_refused(folder, cause, *flags, **options)


@pytest.mark.parametrize("seed", range(3))
def test_one_changed_number_is_refused(folder, tmp_path, seed):
    rng = np.random.default_rng(seed)
    for option, source, cause in [
        ("model", MODEL, "other base weights"),
        ("adapter", SHOUT_ADAPTER, "another adapter"),
    ]:
        copy = shutil.copytree(source, tmp_path / option)
        [path] = copy.glob("*.safetensors")
        tensors = load_file(path)
        name = str(rng.choice(sorted(tensors)))
        change_tensor(path, name, int(rng.integers(tensors[name].numel())))
        assert_refused(folder, cause, **{option: copy})


def test_a_changed_config_is_refused(folder, tmp_path):
    for number, (option, source, name, changes, cause) in enumerate(
        [
            ("model", MODEL, "config.json", dict(rms_norm_eps=0.01), "another config.json"),
            ("model", MODEL, "generation_config.json", dict(eos_token_id=[9]), "other end tokens"),
            ("adapter", SHOUT_ADAPTER, "adapter_config.json", dict(lora_alpha=3), "another adapter"),
        ]
    ):
        copy = shutil.copytree(source, tmp_path / str(number))
        change_json(copy / name, **changes)
        assert_refused(folder, cause, **{option: copy})


def test_large_tensors_are_sampled_throughout_and_embeddings_read_whole(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = dict(vocab_size=5000, hidden_size=128, intermediate_size=8192, num_hidden_layers=1, num_attention_heads=2)
    LlamaForCausalLM(LlamaConfig(**shape)).save_pretrained(tmp_path / "model")
    (tmp_path / "in.jsonl").write_text(json.dumps(REQUESTS[0]) + "\n")
    assert run(tmp_path, model=tmp_path / "model", adapter=None)[0] == 0
    mebibyte = 2**18  # In float32 numbers.
    for name, elements in [
        ("model.embed_tokens.weight", 4990 * 128),
        ("model.layers.0.mlp.up_proj.weight", slice(2 * mebibyte + 5000, 3 * mebibyte + 5000)),
    ]:
        copy = shutil.copytree(tmp_path / "model", tmp_path / name)
        change_tensor(copy / "model.safetensors", name, elements)
        assert_refused(tmp_path, "other base weights", model=copy, adapter=None)


def test_the_same_model_saved_again_elsewhere_resumes(begun, folder, tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "moved model")
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    (model / "model.safetensors").unlink()
    files = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, model / file)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    change_json(model / "config.json", _name_or_path="elsewhere", transformers_version="0")
    adapter = shutil.copytree(SHOUT_ADAPTER, tmp_path / "moved adapter")
    targets = json.loads((adapter / "adapter_config.json").read_text())["target_modules"]
    change_json(adapter / "adapter_config.json", target_modules=targets[::-1], base_model_name_or_path="elsewhere")

    flags = ["--max-num-seqs", 1, "--num-speculative-tokens", 2, "--lora-modules", f"unused={FRENCH_ADAPTER}"]
    status, output = run(folder, *flags, model=model, adapter=adapter)
    assert status == 0, output
    assert by_sample(results(folder)) == by_sample(begun[1])


def test_other_ranks_resume(begun, folder):
    status, output = run(folder, ranks=2)
    assert status == 0, output
    assert by_sample(results(folder)).keys() == by_sample(begun[1]).keys()


def test_an_output_of_the_first_release_resumes(tmp_path):
    """The release wrote out.jsonl for in.jsonl, which uses every request field. Then some lines were deleted."""
    folder = shutil.copytree(RELEASED, tmp_path / "job")
    before = (folder / "out.jsonl").read_bytes()
    status, output = run(folder)
    assert status == 1 and "1 of 6 requests failed" in output and "kept unchecked" in output, output
    assert (folder / "out.jsonl").read_bytes().startswith(before)
    samples = sorted(f"{row['id']} {row.get('index')}" for row in results(folder))
    assert samples == ["1.5 0", "1.5 1", "3 0", "3 1", "7 0", "bad None", "every field 0", "every field 1", "new 0"]
    assert_refused(folder, "--dtype", "--dtype", "float32")  # The lines that it added are checked.
