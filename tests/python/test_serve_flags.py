"""How `python -m moiety serve` reads a `vllm serve` command line. No engine is started."""

import shlex
import socket

import pytest

from moiety import Error, bundled, cli
from moiety.serve import command_line

DEFAULTS = "--tensor-parallel-size 1 --port 0 --data-parallel-size 1"


@pytest.fixture(autouse=True)
def no_key_in_the_environment(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def parse(line):
    return command_line.parse(shlex.split(line))


@pytest.mark.parametrize(
    ("given", "for_engine"),
    [
        ("", ""),
        ("--max_model_len=32K --gpu_memory_utilization 0.8", "--max-model-len 32K --gpu-memory-utilization 0.8"),
        ("--max-model-len -1 --load-format safetensors", ""),
        ("--dtype float --load-format dummy -ep", "--dtype float32 --load-format dummy --enable-expert-parallel"),
        ("--enable-lora --max-loras 6 --max-lora-rank 64", "--max-loras 6 --max-lora-rank 64"),
        ("--no-enable-lora", "--max-loras 0"),
        ("""--lora-modules a=/x '{"name": "b", "path": "/y"}'""", "--lora-modules a=/x b=/y"),
        ("--enable-prefix-caching --no-enable-prefix-caching", "--no-enable-prefix-caching"),
        ("--enforce-eager --no-enforce-eager", ""),
        (
            "-sc.method mtp --speculative-config.num_speculative_tokens=3",
            """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'""",
        ),
        ("--enable-eplb --eplb-config.window_size 50", "--enable-eplb --eplb-window-size 50"),
        ("--hf-overrides.rope.factor 4", """--hf-overrides '{"rope": {"factor": 4}}'"""),
        ("--deterministic --threads 2", "--deterministic --threads 2"),
    ],
)
def test_the_engine_gets_its_own_flags(given, for_engine):
    assert parse(f"owner/name {given}").engine_flags == shlex.split(f"{for_engine} {DEFAULTS}")


def test_a_lower_bound_stands_for_a_tokens_rank_only_on_request():
    assert not parse("owner/name").args.numeric_ranks
    assert parse("owner/name --numeric-ranks").args.numeric_ranks


def test_the_gateway_gets_the_address_and_the_engine_a_port_of_its_own():
    line = parse("--model m -tp 2 -dp=4 --host 0.0.0.0 --port 8001 --served-model-name=-x --grpc-port 50052")
    assert (line.args.model, line.args.host, line.args.port, line.args.served_model_name) == (
        "m",
        "0.0.0.0",
        8001,
        "-x",
    )
    assert line.engine_flags == "--tensor-parallel-size 2 --port 50052 --data-parallel-size 4".split()


def test_the_kv_cache_dtype_is_translated():
    assert parse("m --kv-cache-dtype bfloat16").engine_flags == DEFAULTS.split()
    assert "--kv-cache-dtype fp8 " in " ".join(parse("m --kv-cache-dtype fp8_e4m3").engine_flags) + " "
    with pytest.raises(Error, match="E4M3"):
        parse("m --kv-cache-dtype fp8_e5m2")


def test_flags_that_change_nothing_are_accepted_and_listed():
    flags = "--trust-remote-code --enable-sleep-mode --no-enable-chunked-prefill --tool-call-parser hermes -O3 -pp 1"
    line = parse(f"m {flags} --logprobs-mode processed_logprobs -cc.mode=3 --lora-dtype bfloat16")
    assert line.engine_flags == DEFAULTS.split() and len(line.without_effect) == 9


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("m -pp 2", "no pipeline parallelism; use --tensor-parallel-size"),
        ("m --dtype half", "bfloat16"),
        ("m --logprobs-mode raw_logprobs", "send logprobs_mode with each request"),
        ("m --generation-config auto", "send sampling fields with each request"),
        ("m --tool-parser-plugin p.py", "response_template in tokenizer_config.json"),
        ("m --load-root . --no-admin-endpoints", "off without --load-root"),
        ("m --nnodes 2", "under mpirun or srun"),
        ("m --weight-transfer-config.backend nccl", "--load-root"),
        ("m --ssl-ca-certs ca.pem", "mutual TLS"),
        ("m --speculative-model x", "takes the methods suffix and mtp"),
        ("m --served-model-name a b", "--served-model-name takes one value, not 2"),
        ("m --api-key secret --admin-hosts 10.0.0.1", "for an engine without keys"),
        ("m --max-num-partial-prefills 2", "Moiety has no such flag"),
        ("--trust-remote-code m", "name the model first"),
        ("m --cpu-offload-gb 4 --chat-template t.jinja", "quantised checkpoint\n--chat-template: "),
    ],
)
def test_other_flags_are_refused_with_the_way(given, message):
    with pytest.raises(Error, match=message) as refusal:
        parse(given)
    assert "did you mean" not in str(refusal.value) and "secret" not in str(refusal.value)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_gives_way_to_the_command_line(tmp_path, encoding, newline):
    text = "model: m\nport: 1\ntensor_parallel_size: 2\nenforce-eager: true\nenable-prefix-caching: false\n"
    text += "lora-modules: [a=/x, b=/y]\neplb-config: {step_interval: 9}\n"
    (tmp_path / "c.yaml").write_text(text, encoding, newline=newline)
    line = parse(f"--config {tmp_path}/c.yaml --port 2 --no-enforce-eager")
    assert (line.args.model, line.args.port, line.args.tensor_parallel_size) == ("m", 2, 2)
    assert line.engine_flags[:6] == "--no-enable-prefix-caching --lora-modules a=/x b=/y --eplb-step-interval 9".split()


def test_a_broken_config_file_is_not_quoted(tmp_path):
    (tmp_path / "c.yaml").write_text("port: 1\napi-key: secret: x\n")
    with pytest.raises(Error, match=r"c.yaml is not YAML at line 2$"):
        parse(f"m --config {tmp_path}/c.yaml")


def test_vllms_variable_gives_the_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert parse("m").args.api_key == "secret"


def test_the_address_is_checked_before_an_engine_starts(monkeypatch, capsys):
    pytest.importorskip("pydantic")
    monkeypatch.setattr("moiety.serve.launch", lambda *args, **options: pytest.fail("it started an engine"))
    monkeypatch.setattr("signal.signal", lambda *args: None)
    assert cli.main(["serve", str(bundled.MODEL), "--host", "0.0.0.0"]) == 1
    assert "asks for no key" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.main(["serve", str(bundled.MODEL), "--port", str(taken.getsockname()[1])]) == 1
    assert "Address already in use" in capsys.readouterr().err
