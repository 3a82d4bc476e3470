"""Every field of engine.proto's GenerateRequest can be given in every form of a request, and means the same in each."""

import json
import subprocess
import sys

import pytest

from moiety.bundled import MODEL, SHOUT_ADAPTER
from moiety.gateway.body import parse
from moiety.gateway.schema import CompletionRequest
from moiety.launcher import engine_environment
from moiety.request_schema import FIELDS, fields_set_on
from rig.engine import generate, serve

VALUES = dict(
    adapter="shout",
    max_tokens=9,
    temperature=3.5,
    top_p=0.95,
    top_k=60,
    min_p=0.001,
    repetition_penalty=1.25,
    seed=2**64 - 3,
    n=2,
    stop_token_ids=[300, 301],
    ignore_eos=True,
    prompt_logprobs=2,
    logprobs_mode="temperature_logprobs",
    return_routed_experts=True,
    logprobs=70,
    min_tokens=4,
    logit_bias={17: 2.5, 5: -1},
    presence_penalty=0.5,
    frequency_penalty=-0.25,
    cache_salt="team é",
    priority=-(2**40),
)
TEXT = "Count from two to five."


@pytest.fixture(scope="module")
def engine():
    with serve(MODEL, "single", "--deterministic", adapters={"shout": SHOUT_ADAPTER}) as client:
        yield client


def command(engine, *arguments, stdin=b""):
    words = [sys.executable, "-m", "moiety", "generate", "--address", engine.address, "--json", *arguments]
    return subprocess.run(words, input=stdin, capture_output=True, timeout=120, env=engine_environment())


def test_a_line_a_client_call_and_the_command_line_give_the_same_samples(engine):
    samples = [sample.to_dict() for sample in engine.generate([TEXT], **VALUES)]

    # A field that VALUES lacks must still be known to a line, where null stands for the default.
    line = {field.name: None for field in FIELDS} | VALUES | dict(prompt_token_ids=samples[0]["prompt_token_ids"])
    run = generate(MODEL, [line], "single", "--deterministic", adapters={"shout": SHOUT_ADAPTER})
    for sample, result in zip(samples, sorted(run.results, key=lambda result: result["index"]), strict=True):
        shared = result.keys() - {"id", "request_hash"}
        assert {key: result[key] for key in shared} == {key: sample[key] for key in shared}

    flags = []
    for name, value in VALUES.items():
        value = json.dumps(value) if isinstance(value, dict) else value
        values = [] if value is True else value if isinstance(value, list) else [value]
        flags += ["-n" if name == "n" else "--" + name.replace("_", "-"), *map(str, values)]
    printed = [json.loads(row) for row in command(engine, TEXT, *flags).stdout.splitlines()]
    assert [row | {"cached_tokens": 0} for row in printed] == [sample | {"cached_tokens": 0} for sample in samples]


def test_the_gateway_passes_on_every_field_and_adds_no_sampling_default():
    given = {name: value for name, value in VALUES.items() if name != "adapter"}
    assert fields_set_on(parse(CompletionRequest, json.dumps(dict(given, model="m", prompt=TEXT)).encode())) == given
    assert {field.name for field in FIELDS} - CompletionRequest.model_fields.keys() == {"adapter"}
    assert "temperature" not in fields_set_on(parse(CompletionRequest, b'{"model": "m", "prompt": "a"}'))


def test_prompts_on_standard_input_are_utf8_lines(engine):
    prompts = ["one\u2028two", "é"]
    done = command(engine, "--max-tokens", "1", stdin=("\ufeff" + "\r\n \r".join(prompts)).encode())
    sent = [json.loads(row)["prompt_token_ids"] for row in done.stdout.splitlines()]
    assert sent == [engine.tokenizer.encode(prompt) for prompt in prompts], done.stderr
    for encoding in ("utf-16-le", "cp1252"):
        done = command(engine, stdin=("caf" + "é" * (encoding == "cp1252")).encode(encoding))
        assert done.returncode == 1 and b"not UTF-8" in done.stderr


def test_samples_name_the_commits_of_their_weights(engine):
    def span():
        [sample] = engine.generate([[5]], adapter="again", max_tokens=2)
        [only] = sample.versions
        return only

    engine.push_adapter("again", SHOUT_ADAPTER, version=4)
    first = span()
    engine.unload_adapter("again")
    engine.push_adapter("again", SHOUT_ADAPTER, version=4)
    second = span()
    assert first == second and 0 != first.adapter_commit_id != second.adapter_commit_id
    assert first.base_commit_id == second.base_commit_id != 0
