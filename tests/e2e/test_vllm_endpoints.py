"""vLLM's endpoints for trainers, and `python -m moiety serve`, which starts them here."""

import base64
import contextlib
import http.client
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from moiety import bundled
from rig.served import serve_command, served

pytest.importorskip("pydantic")
from moiety.gateway.errors import ApiError  # noqa: E402
from moiety.gateway.vllm.load_root import LoadRoot  # noqa: E402

GENERATE = "/inference/v1/generate"
PROMPT = [40, 41, 42, 43, 44]
LONG = {"token_ids": PROMPT, "sampling_params": {"ignore_eos": True, "seed": 1, "logprobs": 2, "max_tokens": 400}}
ADMIN_CALLS = "/pause /resume /abort_requests /sleep /wake_up /v1/load_lora_adapter /v1/unload_lora_adapter "
ADMIN_CALLS += "/load_lora_adapter /update_weights /areal_pause_generation /areal_continue_generation "
ADMIN_CALLS += "/areal_update_weights"
# Becomes another user, and prints the status of a POST to each path.
OTHER_USER = """
import encodings.idna, http.client, os, sys

os.setuid(54321)
for path in sys.argv[2:]:
    connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
    body = '{"token_ids": [5]}' if path.endswith("/generate") else "{}"
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    print(connection.getresponse().status)
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("loading") / "root"
    for name, folder in dict(french=bundled.FRENCH_ADAPTER, shout=bundled.SHOUT_ADAPTER, base=bundled.MODEL).items():
        shutil.copytree(folder, root / name)
    return root


@pytest.fixture(scope="module")
def server(root):
    flags = ["--served-model-name", "tiny", "--deterministic", "--load-root", root, "--admin-hosts", "127.0.0.8/31"]
    with served(*flags, "--return-sampling-mask", "--enable-return-routed-experts", "--max-lora-rank", 8) as server:
        yield server


@pytest.fixture
def engine(server):
    with server.engine() as client:
        yield client


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def started(server, engine, pool):
    """A long request that has begun to generate."""
    before = engine.status().generated_tokens
    reply = pool.submit(server.ok, GENERATE, LONG | {"sampling_params": LONG["sampling_params"] | {"n": 16}})
    wait_until(lambda: engine.status().generated_tokens > before + 32)
    return reply


def greedy(server, model):
    body = {"token_ids": PROMPT, "model": model, "sampling_params": {"temperature": 0, "max_tokens": 6, "logprobs": 0}}
    [choice] = server.ok(GENERATE, body)["choices"]
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


def test_generate_gives_the_engines_tokens_alternatives_and_routes(server, engine):
    fields = dict(temperature=3.0, seed=7, n=2, max_tokens=12, logprobs=3, prompt_logprobs=0, ignore_eos=True)
    samples = engine.generate([PROMPT], return_routed_experts=True, **fields)
    body = {"token_ids": PROMPT, "request_id": "r", "cache_salt": "v1", "priority": 1, "return_token_ids": True}
    reply = server.ok(GENERATE, body | {"sampling_params": fields | {"routed_experts_prompt_start": 2}})
    assert (reply["request_id"], reply["prompt_token_ids"], reply["usage"]["completion_tokens"]) == ("r", PROMPT, 24)
    assert reply["prompt_logprobs"][1][str(PROMPT[1])]["logprob"] == samples[0].prompt_logprobs[1]
    for choice, sample in zip(reply["choices"], samples, strict=True):
        assert (choice["token_ids"], choice["versions"]) == (sample.token_ids, sample.versions)
        assert choice["sampling_mask"] is None and choice["finish_reason"] == "length"
        for i, entry in enumerate(choice["logprobs"]["content"]):
            token, best = sample.token_ids[i], dict(zip(sample.top_token_ids[i], sample.top_logprobs[i], strict=True))
            assert (entry["token"], entry["token_id"]) == (f"token_id:{token}", token)
            top = [(each["token_id"], each["logprob"]) for each in entry["top_logprobs"]]
            assert top == list(({token: sample.logprobs[i]} | best).items())
        routes = choice["routed_experts"]
        rows = np.frombuffer(base64.b64decode(routes["data"]), routes["dtype"]).reshape(routes["shape"])
        assert routes["start"] == 2 and np.array_equal(rows, sample.routed_experts[2:])


def test_generate_goes_to_the_end_of_the_context_by_default(server, engine):
    prompt = [5] * (engine.status().max_model_len - 20)
    [choice] = server.ok(GENERATE, {"token_ids": prompt, "sampling_params": {"ignore_eos": True}})["choices"]
    assert len(choice["token_ids"]) == 20 and choice["logprobs"] is None


def test_a_sampling_mask_is_what_transformers_truncation_keeps(server):
    import torch
    import transformers

    fields = dict(temperature=4.0, top_k=30, top_p=0.8, seed=3, max_tokens=10, ignore_eos=True, logprobs=0)
    [choice] = server.ok(GENERATE, {"token_ids": PROMPT, "sampling_params": fields})["choices"]
    model = transformers.AutoModelForCausalLM.from_pretrained(bundled.MODEL, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + choice["token_ids"]])).logits[0, len(PROMPT) - 1 : -1] / 4
    kept = transformers.TopPLogitsWarper(0.8)(None, transformers.TopKLogitsWarper(30)(None, logits))
    assert [sorted(row) for row in choice["sampling_mask"]] == [
        row.nonzero()[:, 0].tolist() for row in kept > -math.inf
    ]
    wanted = kept.log_softmax(-1)[range(10), choice["token_ids"]].tolist()
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (GENERATE, {"token_ids": []}, "token_ids"),
        (GENERATE, {"token_ids": [10**6]}, "token ids must be from 0"),
        (GENERATE, {"token_ids": [5] * 10**4}, "maximum context length"),
        (GENERATE, {"token_ids": [5], "stream": True}, "does not stream"),
        (GENERATE, {"token_ids": [5], "features": {}}, "unknown field 'features'"),
        (GENERATE, {"token_ids": [5], "sampling_params": {"temprature": 1}}, "did you mean temperature"),
        (GENERATE, {"token_ids": [5], "sampling_params": {"model": "x"}}, "cannot set model"),
        (GENERATE, {"token_ids": [5], "sampling_params": {"top_p": 0.5}}, "needs top_k from 1 to 127"),
        (GENERATE, {"token_ids": [5], "sampling_params": {"routed_experts_prompt_start": 1}}, "a position in"),
        ("/pause?mode=wait", None, "use mode=keep or mode=abort"),
        ("/pause?mod=keep", None, "unknown query parameter 'mod'"),
        ("/pause", {"mode": "keep"}, "reads no body; send mode"),
        ("/sleep", {"level": 2}, "reads no body; send level"),
        ("/abort_requests?request_ids=a", None, "unknown query parameter 'request_ids'"),
        ("/sleep?level=3", None, "level must be 1 or 2"),
        ("/wake_up?tags=all", None, "weights"),
        ("/abort_requests", {"request_ids": ["a"]}, "leave it out to abort all"),
        ("/init_weight_transfer_engine", {}, "load a folder with"),
        ("/update_weights", {"update_info": {}}, "NCCL"),
        ("/update_weights", {"weight_dir": "french"}, "root/french/adapter_config.json marks an adapter"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "base"}, "root/base is not a folder with"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "absent"}, "No such file or directory"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "a\0"}, "null character"),
        ("/v1/load_lora_adapter", {"lora_name": "tiny", "lora_path": "french"}, "the base model's name"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(server, engine, path, body, message):
    status, reply = server.call(path, body)
    assert status == 400 and message in reply, reply
    assert not (engine.status().paused or engine.status().asleep or engine.list_adapters())


@pytest.mark.parametrize(
    ("stop", "state", "go_on", "reason"),
    [
        ("/pause?mode=keep&clear_cache=false", "is_paused", "/resume", "length"),
        ("/pause", "is_paused", "/resume", "abort"),
        ("/areal_pause_generation", "is_paused", "/areal_continue_generation", "abort"),
        ("/sleep?mode=keep", "is_sleeping", "/wake_up?tags=weights&tags=kv_cache", "length"),
        ("/sleep?level=1", "is_sleeping", "/wake_up", "abort"),
    ],
)
def test_pause_and_sleep_keep_or_abort_requests(server, engine, stop, state, go_on, reason):
    with ThreadPoolExecutor() as pool:
        reply = started(server, engine, pool)
        server.ok(stop)
        assert server.ok(f"/{state}", method="GET") == {state: True}
        if reason == "abort":
            reply.result(60)  # It does not wait for the engine to go on.
        assert reply.done() == (reason == "abort")
        server.ok(go_on)
        choice = reply.result(60)["choices"][0]
    assert server.ok(f"/{state}", method="GET") == {state: False} and choice["finish_reason"] == reason
    assert choice["token_ids"] == server.ok(GENERATE, LONG)["choices"][0]["token_ids"][: len(choice["token_ids"])]


def test_a_request_that_is_aborted_before_its_first_token_gets_an_empty_choice(server, engine):
    server.ok("/pause")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.ok, GENERATE, {"token_ids": PROMPT, "sampling_params": {"top_k": 3, "logprobs": 1}})
        wait_until(lambda: engine.status().waiting)
        assert server.ok("/abort_requests", {})["aborted"] == 1
        [choice] = reply.result(60)["choices"]
    assert choice["finish_reason"] == "abort"
    assert choice["token_ids"] == choice["sampling_mask"] == choice["logprobs"]["content"] == []


def test_a_caller_that_leaves_during_a_load_leaves_no_push_open(server, engine):
    before = engine.checksums()
    for delay in (0, 0.02, 0.05, 0.1, 0.2):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request(
                "POST", "/update_weights", '{"weight_dir": "base"}', {"Content-Type": "application/json"}
            )
            time.sleep(delay)
    wait_until(lambda: not engine.status().open_pushes)
    assert engine.checksums() == before


def test_a_loaded_adapter_is_a_push(server, engine, root):
    engine.push_adapter("french", bundled.FRENCH_ADAPTER)
    engine.push_adapter("shout", bundled.SHOUT_ADAPTER)
    french, shout = ({"lora_name": "a", "lora_path": path} for path in (root / "french", "shout"))
    assert server.ok("/v1/load_lora_adapter", french)["version"] == 1
    assert "already loaded" in server.call("/v1/load_lora_adapter", shout)[1]
    assert greedy(server, "a") == greedy(server, "french") != greedy(server, "shout")
    assert server.ok("/v1/load_lora_adapter", shout | {"load_inplace": True})["version"] == 2
    assert greedy(server, "a") == greedy(server, "shout")
    assert server.ok("/load_lora_adapter", french)["version"] == 3
    server.ok("/v1/unload_lora_adapter", {"lora_name": "a"})
    assert server.call(GENERATE, {"token_ids": PROMPT, "model": "a"})[0] == 404


def test_a_refused_load_says_that_it_leaves_a_pause_in_force(server, engine):
    for path in ("absent", "base"):  # The gateway refuses the first, and the push the second.
        body = {"lora_name": "a", "lora_path": path}
        assert "paused" not in server.call("/v1/load_lora_adapter", body)[1]
        server.ok("/pause", {})
        assert "stays paused" in server.call("/v1/load_lora_adapter", body)[1] and engine.status().paused
        server.ok("/resume", {})


def test_loaded_weights_are_a_checked_push(server, engine, root):
    import safetensors.torch

    before, original = engine.checksums(), greedy(server, "tiny")
    changed = shutil.copytree(root / "base", root / "changed")
    tensors = safetensors.torch.load_file(root / "base" / "model.safetensors")
    name = "model.layers.0.input_layernorm.weight"
    tensors[name] = tensors[name] / 2
    safetensors.torch.save_file(tensors, changed / "model.safetensors")
    for folder, clear_cache in [(changed, False), (root / "base", True)]:
        with ThreadPoolExecutor() as pool:
            reply = started(server, engine, pool)
            server.ok(f"/pause?mode=keep&clear_cache={clear_cache}")
            version = server.ok("/update_weights", {"weight_dir": folder})["version"]
            server.ok("/resume")
            choice = reply.result(60)["choices"][0]
        old, new = choice["versions"]
        assert (old["base"], new["base"]) == (version - 1, version)
        [fresh] = engine.generate([PROMPT + choice["token_ids"][: new["start"]]], max_tokens=1, logprobs=2)
        first_new = choice["logprobs"]["content"][new["start"]]["top_logprobs"]
        assert ({entry["logprob"] for entry in first_new} >= set(fresh.top_logprobs[0])) == clear_cache
        differing = {each for each, value in engine.checksums().items() if value != before[each]}
        assert differing == ({name} if folder == changed else set())

    config = json.loads((changed / "config.json").read_text())
    (changed / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    status, message = server.call("/update_weights", {"weight_dir": changed})
    assert status == 409 and "rms_norm_eps" in message and "allow_mismatch" not in message

    server.ok("/sleep?level=2")
    server.ok("/wake_up")
    assert server.ok("/areal_update_weights", {"model_path": root / "base"})["version"] == version + 1
    assert greedy(server, "tiny") == original


def test_loading_never_leaves_the_root(server, engine, root):
    outside = shutil.copytree(root / "french", root.with_name("root-2"))
    (root / "to-folder").symlink_to(outside)
    (root / "to-nothing").symlink_to(outside / "absent")
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        linked = shutil.copytree(outside, root / f"to-{name}", ignore=shutil.ignore_patterns(name))
        (linked / name).symlink_to(outside / name)
    paths = [outside, outside / "absent", "../root-2", "french/../../root-2", *root.glob("to-*")]
    for path in paths:
        for call, body in [("/update_weights", "weight_dir"), ("/load_lora_adapter", "lora_path")]:
            status, message = server.call(call, {body: path} | ({"lora_name": "a"} if "lora" in call else {}))
            assert status == 403 and "outside the gateway's --load-root" in message, path

    (root / "nested").mkdir()  # A push would look for an adapter in the subfolder "default".
    (root / "nested" / "default").symlink_to(outside)
    (root / "pipe").mkdir()
    os.mkfifo(root / "pipe" / "adapter_config.json")
    for path, message in [("nested", "is not a folder with"), ("pipe", "not a regular file")]:
        assert message in server.call("/load_lora_adapter", {"lora_name": "a", "lora_path": path})[1]
    assert not engine.list_adapters()

    (root / "latest").symlink_to("french")
    server.ok("/load_lora_adapter", {"lora_name": "a", "lora_path": "latest"})


@pytest.mark.parametrize("seed", range(5))
def test_random_links_give_a_file_exactly_if_it_is_inside_the_root(tmp_path, seed):
    rng, root = random.Random(seed), tmp_path / "root"
    folders = [side / name for side in (root, tmp_path / "root-2") for name in "abcd"]
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "own").write_text(folder.parent.name)
        (folder / "link").symlink_to(os.path.relpath(rng.choice(folders), folder))
        (folder / "config.json").symlink_to(rng.choice([folder, *folders]) / rng.choice(["own", "link/own"]))
    for _ in range(50):
        path = "/".join([rng.choice("abcd"), *rng.choices(["link", "../a", "../../root/b"], k=rng.randrange(4))])
        inside = (root / path / "own").read_text() == (root / path / "config.json").read_text() == "root"
        with contextlib.nullcontext() if inside else pytest.raises(ApiError, match="outside"):
            with LoadRoot(root).opened(path) as opened:
                assert (opened / "config.json").read_text() == "root"


def test_a_link_that_is_swapped_in_during_a_push_is_not_followed(tmp_path):
    (tmp_path / "root").mkdir()
    config, secret = tmp_path / "root" / "config.json", tmp_path / "secret"
    config.write_text("inside")
    secret.write_text("outside")
    with LoadRoot(tmp_path / "root").opened(".") as folder:
        config.unlink()
        config.symlink_to(secret)
        assert (folder / "config.json").read_text() == "inside"


def test_web_pages_and_proxied_callers_are_no_admins(server, engine):
    for headers in ({"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}, {"X-Forwarded-For": "127.0.0.1"}):
        assert {server.call(path, **headers)[0] for path in ADMIN_CALLS.split()} == {403}
    assert not engine.status().paused


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become a second user")
def test_another_user_may_generate_and_no_more_unless_from_an_admin_host(server, engine):
    def statuses(script, *paths):
        return subprocess.check_output([sys.executable, "-c", script, str(server.port), *paths], text=True).split()

    assert statuses(OTHER_USER, GENERATE, *ADMIN_CALLS.split()) == ["200"] + ["403"] * 12
    for host, status in [("127.0.0.7", "403"), ("127.0.0.9", "200")]:
        assert not engine.status().paused
        assert statuses(OTHER_USER.replace("[1]))", f"[1]), source_address=({host!r}, 0))"), "/pause") == [status]
    assert engine.status().paused


def test_with_keys_only_the_admin_key_counts_and_loading_is_off_by_default(tmp_path):
    (tmp_path / "admin").write_text("admin-secret\n")
    api, admin = ({"Authorization": f"Bearer {key}"} for key in ("api-secret", "admin-secret"))
    variables = dict(VLLM_API_KEY="api-secret", VLLM_SERVER_DEV_MODE="1")
    with served("--admin-key-file", tmp_path / "admin", "-dp", 2, **variables) as server:
        for path in ADMIN_CALLS.split():
            assert (server.call(path)[0], server.call(path, **api)[0]) == (401, 403), path
        for path in ("/server_info", "/metrics", "/is_paused"):
            assert server.call(path, method="GET")[0] == 401
        assert server.call(GENERATE, {"token_ids": PROMPT})[0] == 401
        server.ok("/pause", **admin)
        assert server.ok("/is_paused", method="GET", **api)["is_paused"]
        status, message = server.call("/update_weights", {"weight_dir": bundled.MODEL}, **admin)
        assert status == 403 and "--load-root" in message
        assert server.ok("/server_info", method="GET", **api)["moiety"] == {"ranks": 2, "data_parallel_size": 2}

        processes = psutil.Process(server.process.pid).children(recursive=True)
        assert not any("secret" in word for process in processes for word in process.cmdline())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0 and not psutil.wait_procs(processes, 10)[1]


def engines_of(process):
    return [child for child in psutil.Process(process.pid).children() if "--ready-file" in child.cmdline()]


def test_a_signal_during_the_start_ends_everything(tmp_path):
    with serve_command(TMPDIR=str(tmp_path)) as process:
        wait_until(lambda: len(psutil.Process(process.pid).children()) == 2)  # The engine and its guard.
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 0 and not psutil.wait_procs(children, 10)[1]
    assert not list(tmp_path.glob("moiety-*"))


def test_by_default_not_even_the_owner_is_an_admin_and_the_command_fails_when_its_engine_dies():
    with served() as server:
        for path in [*ADMIN_CALLS.split(), "/sleep?level=2"]:
            status, message = server.call(path)
            assert status == 403 and "--admin-endpoints" in message, path
        server.ok(GENERATE, {"token_ids": PROMPT, "sampling_params": {"max_tokens": 1}})

        [engine] = engines_of(server.process)
        engine.kill()
        assert server.process.wait(60) == 1
        assert "the engine ended with status -9" in server.process.log.read_text()
