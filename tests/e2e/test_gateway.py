"""The gateway through the official `openai` client, and `status --watch`, on a real engine with the bundled model."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import grpc
import pytest

import moiety
from moiety import bundled, cli, watch
from rig.engine import serve

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # OpenAI's view of /v1/completions.

KEY, ADMIN_KEY = "key-to-generate", "key-to-push"
QUESTION, ANSWER = "Count from two to four.", "Counting: two three four."
CHAT = [{"role": "user", "content": QUESTION}]
GREEDY = dict(model="tiny", prompt=QUESTION, temperature=0, max_tokens=30)
# Hot enough to draw any byte, so that characters span tokens.
NOISE = dict(temperature=50, seed=5, max_tokens=60, n=3)
LONG = dict(model="tiny", prompt=QUESTION, temperature=0, max_tokens=480, n=16, extra_body={"ignore_eos": True})


@contextlib.contextmanager
def command(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(moiety.__file__).parents[1])}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-m", "moiety", *map(str, arguments)], env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def gateway(*flags, verify=True, quiet=True):
    """Yields a client. The gateway must end cleanly and, if `quiet`, log nothing: no key and no traceback."""
    with command("gateway", "--port", 0, "--served-model-name", "tiny", *flags) as process:
        url = re.search(r"https?://127\.0\.0\.1:\d+/v1", process.stdout.readline())
        assert url, process.stderr.read()
        direct = openai.DefaultHttpxClient(trust_env=False, verify=verify)
        with openai.OpenAI(base_url=url[0], api_key=KEY, max_retries=0, timeout=60, http_client=direct) as client:
            yield client
        process.terminate()
        log = "".join(process.communicate(timeout=30))
        assert process.returncode == 0 and not (quiet and log), log


@pytest.fixture(scope="module")
def engine():
    flags = ["--deterministic", "--enable-eplb", "--num-redundant-experts", 2, "--max-queued-requests", 200]
    flags += ["--max-lora-rank", 8]
    adapters = {"french": bundled.FRENCH_ADAPTER}
    with serve(bundled.MODEL, "ep2-allgather", *flags, adapters=adapters, api_key=KEY, admin_key=ADMIN_KEY) as client:
        yield client


@pytest.fixture(scope="module")
def reach(engine, tmp_path_factory):
    path = tmp_path_factory.mktemp("gateway") / "key"
    path.write_text(KEY)
    return ["--address", engine.address, "--api-key-file", str(path)]


@pytest.fixture(scope="module")
def api(reach):
    with gateway(*reach, "--max-body-bytes", 100_000) as client:
        yield client


def raw(api, method, path, body=None, **headers):
    """Returns the status and the JSON. A header that is None is left out."""
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"} | headers
    with contextlib.closing(http.client.HTTPConnection(api.base_url.host, api.base_url.port, timeout=60)) as connection:
        connection.request(method, path, body, {name: value for name, value in headers.items() if value})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_until(engine, condition):
    deadline = time.monotonic() + 60
    while not condition(status := engine.status()):
        assert time.monotonic() < deadline, status
        time.sleep(0.01)
    return status


def tokens_spent(engine, action):
    before = engine.status().generated_tokens
    action()
    return wait_until(engine, lambda s: s.running + s.waiting + s.used_pages == 0).generated_tokens - before


def test_by_default_not_even_the_admin_key_changes_the_engine(api, engine):
    for path in ("/pause", "/sleep?level=2", "/v1/unload_lora_adapter"):
        status, reply = raw(api, "POST", path, Authorization=f"Bearer {ADMIN_KEY}")
        assert status == 403 and "--admin-endpoints" in reply["error"]["message"]
    assert not (engine.status().paused or engine.status().asleep)


def test_a_completion_has_text_usage_and_a_finish_reason(api, engine):
    [sample] = engine.generate([QUESTION], temperature=0)
    reply = api.completions.create(**GREEDY, logprobs=1)
    openai.types.CompletionUsage.model_validate(reply.usage.to_dict())
    [choice] = reply.choices
    assert (reply.object, reply.model, choice.finish_reason) == ("text_completion", "tiny", "stop")
    assert choice.text == sample.text and choice.text.strip() == ANSWER
    assert "".join(choice.logprobs.tokens) == choice.text + "</s>"
    counts = len(sample.prompt_token_ids), len(sample.token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        *counts,
        sum(counts),
    )

    short = api.completions.create(model="tiny", prompt=QUESTION, extra_body={"ignore_eos": True})
    assert (short.choices[0].finish_reason, short.usage.completion_tokens) == ("length", 16)
    special = api.completions.create(**GREEDY, extra_body={"ignore_eos": True, "skip_special_tokens": False})
    assert special.choices[0].text.startswith(choice.text + "</s>")


def test_sampling_fields_and_token_ids_reach_the_engine_and_come_back(api, engine):
    prompts = [[1, 40, 300], [1, 77]]
    theirs = dict(top_k=90, min_p=0.01, repetition_penalty=1.3, ignore_eos=True, stop_token_ids=list(range(300, 310)))
    theirs |= dict(logprobs_mode="temperature_logprobs", return_routed_experts=True)
    standard = dict(temperature=4, top_p=0.9, n=3, max_tokens=12)
    samples = engine.generate(prompts, seed=2**64 - 7, **standard, **theirs)
    theirs |= dict(return_token_ids=True, return_tokens_as_token_ids=True)
    reply = api.completions.create(model="tiny", prompt=prompts, seed=-7, logprobs=0, **standard, extra_body=theirs)
    assert [choice.index for choice in reply.choices] == list(range(6)) and reply.usage.prompt_tokens == 5
    for choice, sample in zip(reply.choices, samples, strict=True):
        assert (choice.prompt_token_ids, choice.token_ids) == (sample.prompt_token_ids, sample.token_ids)
        assert choice.logprobs.token_logprobs == sample.logprobs
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in sample.token_ids]
        assert (choice.versions, choice.routed_experts) == (sample.versions, sample.routed_experts.tolist())
        assert choice.stop_reason == (sample.token_ids[-1] if sample.finish_reason == "stop" else None)


@pytest.mark.parametrize(
    "fields",
    [{"logit_bias": {40: 100.0}}, {"presence_penalty": -2.0}, {"frequency_penalty": -2.0}, {"min_tokens": 12}],
    ids=lambda fields: min(fields),
)
def test_bias_penalties_and_min_tokens_are_applied(api, engine, fields):
    sampling = dict(temperature=3, seed=0, max_tokens=12)
    [plain], [sample] = (engine.generate([QUESTION], **sampling, **each) for each in ({}, fields))
    extra = fields | dict(priority=-1, cache_salt=min(fields))
    reply = api.completions.create(model="tiny", prompt=QUESTION, logprobs=0, **sampling, extra_body=extra)
    assert reply.choices[0].logprobs.token_logprobs == sample.logprobs != plain.logprobs


def test_alternatives_are_the_engines_streamed_or_not(api, engine):
    sampling = dict(temperature=3, seed=0, max_tokens=12)
    [sample] = engine.generate([engine.tokenizer.encode_chat(CHAT)], logprobs=4, top_k=3, **sampling)
    request = dict(model="tiny", messages=CHAT, logprobs=True, top_logprobs=4, extra_body={"top_k": 3}, **sampling)
    reply = api.chat.completions.create(**request)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    entries = reply.choices[0].logprobs.content
    assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == [
        [*row[:3], -9999] for row in sample.top_logprobs
    ]
    assert all(entry.token in [top.token for top in entry.top_logprobs] for entry in entries)
    chunks = api.chat.completions.create(**request, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


def test_a_prompt_that_is_only_scored_may_fill_the_context(api, engine):
    prompts = [[5] * 512, [1, 77]]

    def score():
        reply = api.completions.create(model="tiny", prompt=prompts, echo=True, max_tokens=0, logprobs=0, n=2)
        expected = [sample.prompt_logprobs for sample in engine.score(prompts) for _ in range(2)]
        assert [choice.logprobs.token_logprobs for choice in reply.choices] == expected

    assert tokens_spent(engine, score) == 0
    assert api.completions.create(model="tiny", prompt=QUESTION, echo=True, max_tokens=0).choices[0].text == QUESTION


def test_chunks_add_up_to_the_whole_and_split_no_character(api, engine):
    request = dict(model="tiny", prompt=QUESTION, logprobs=0, echo=True, **NOISE)
    request["extra_body"] = dict(return_token_ids=True, ignore_eos=True)
    whole = api.completions.create(**request)
    *chunks, last = api.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert (
            "".join(part.text for part in parts) == choice.text == QUESTION + engine.tokenizer.decode(choice.token_ids)
        )
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [offset for part in parts for offset in part.logprobs.text_offset] == choice.logprobs.text_offset
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert (parts[0].prompt_token_ids, parts[-1].versions) == (choice.prompt_token_ids, choice.versions)
    assert any(re.search(r"[^\x00-\x7f\ufffd]", choice.text) for choice in whole.choices)


def test_chat_uses_the_template_and_model_picks_the_adapter(api, engine):
    parts = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [dict(type="text", text=QUESTION)]},
    ]
    request = dict(model="french", messages=parts, temperature=0, logprobs=True, top_logprobs=1)
    reply = api.chat.completions.create(**request, extra_body={"return_token_ids": True})
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    [choice] = reply.choices
    assert choice.message.content.strip() == "Comptons: deux trois quatre."
    assert reply.prompt_token_ids == engine.tokenizer.encode_chat(CHAT)
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == choice.message.content
    with api.chat.completions.stream(**request) as stream:
        [streamed] = stream.get_final_completion().choices
    assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)
    assert streamed.logprobs.content == choice.logprobs.content
    again = api.chat.completions.create(model="tiny", messages=[*CHAT, choice.message, *CHAT], max_completion_tokens=2)
    assert (again.choices[0].finish_reason, again.usage.completion_tokens) == ("length", 2)


def test_a_pushed_adapter_is_a_model_and_labels_its_tokens(api, engine):
    for stream in (False, True):
        with pytest.raises(openai.NotFoundError, match="policy") as refusal:
            api.chat.completions.create(model="policy", messages=CHAT, stream=stream)
        assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError):
        api.models.retrieve("policy")
    engine.push_adapter("policy", bundled.SHOUT_ADAPTER, version=7)
    assert {model.id for model in api.models.list()} == {"tiny", "french", "policy"}
    assert api.models.retrieve("policy").version == 7
    reply = api.chat.completions.create(model="policy", messages=CHAT, temperature=0)
    assert reply.choices[0].message.content.strip() == "COUNTING: TWO THREE FOUR!"
    assert reply.choices[0].versions == [dict(start=0, end=reply.usage.completion_tokens, base=0, adapter=7)]


def test_the_served_name_is_refused_while_an_adapter_has_it_too(api, engine):
    engine.push_adapter("tiny", bundled.SHOUT_ADAPTER)
    try:
        with pytest.raises(openai.BadRequestError, match="both the base model and an adapter"):
            api.completions.create(**GREEDY)
        assert api.chat.completions.create(model="french", messages=CHAT, max_tokens=1).choices
    finally:
        engine.unload_adapter("tiny")
    assert api.completions.create(**GREEDY).choices[0].versions[0]["adapter"] is None


def test_echo_scores_a_prompt(api, engine):
    text = "Sort two é one."
    [sample] = engine.generate([text], max_tokens=1, prompt_logprobs=2)
    extra = {"prompt_logprobs": 1}
    reply = api.completions.create(model="tiny", prompt=text, echo=True, max_tokens=0, logprobs=2, extra_body=extra)
    [choice] = reply.choices
    assert (choice.text, reply.usage.completion_tokens) == (text, 0)
    assert choice.logprobs.token_logprobs == sample.prompt_logprobs
    assert choice.logprobs.top_logprobs[0] is None and choice.prompt_logprobs[0] is None
    for i, token in list(enumerate(sample.prompt_token_ids))[1:]:
        best, label = sample.prompt_top_logprobs[i][0], choice.logprobs.tokens[i]
        assert max(choice.logprobs.top_logprobs[i].values()) == best
        assert label == "\ufffd" or text.startswith(label, choice.logprobs.text_offset[i])
        assert choice.prompt_logprobs[i][str(token)]["logprob"] == sample.prompt_logprobs[i]
        assert [entry["logprob"] for entry in choice.prompt_logprobs[i].values() if entry["rank"]] == [best]


def test_stop_strings_hold_across_chunks(api):
    text = api.completions.create(**GREEDY).choices[0].text
    for stop, expected in [("o three f", text[: text.index("o three f")]), ("four.!", text), (text[:2], "")]:
        assert "".join(c.choices[0].text for c in api.completions.create(**GREEDY, stop=stop, stream=True)) == expected
    extra = dict(include_stop_str_in_output=True, return_token_ids=True)
    reply = api.completions.create(**GREEDY, stop=["four", "o th"], logprobs=0, extra_body=extra)
    [choice] = reply.choices
    assert choice.text.endswith("two th") and (choice.finish_reason, choice.stop_reason) == ("stop", "o th")
    assert choice.logprobs.tokens[-1] == " three"
    assert len(choice.token_ids) == choice.versions[-1]["end"] == reply.usage.completion_tokens


def test_a_stop_string_ends_the_work(api, engine):
    assert tokens_spent(engine, lambda: api.completions.create(**LONG, stop="three")) < 16 * 480 / 2
    # Only the first prompt meets it, and the call stays open for the second.
    request = LONG | dict(prompt=[QUESTION, "Reverse cat dog owl."], n=2, stop="Counting: two three four", stream=True)
    with api.completions.create(**request) as stream:
        assert next(c for [c] in (chunk.choices for chunk in stream) if c.finish_reason).index < 2
        assert wait_until(engine, lambda status: status.running <= 2).running == 2


def test_a_client_that_leaves_frees_its_request(api, engine):
    def leave_a_stream():
        with api.completions.create(**LONG, stream=True) as stream:
            next(stream)

    def leave_a_whole_reply():
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        with contextlib.closing(http.client.HTTPConnection(api.base_url.host, api.base_url.port)) as connection:
            body = json.dumps(LONG | LONG["extra_body"] | {"extra_body": None})
            connection.request("POST", "/v1/completions", body, headers)
            wait_until(engine, lambda status: status.running)

    for leave in (leave_a_stream, leave_a_whole_reply):
        assert 0 < tokens_spent(engine, leave) < 16 * 480 / 2


def test_an_abort_is_a_finish_reason(api, engine):
    with api.completions.create(**LONG | {"n": 1}, stream=True) as stream:
        next(stream)
        assert engine.abort() == 1
        assert list(stream)[-1].choices[0].finish_reason == "abort"


def test_concurrent_streams_stay_apart(api):
    words = "zero one two three four five six seven".split()

    async def count(client, start):
        messages = [{"role": "user", "content": f"Count from {words[start]} to {words[start + 2]}."}]
        stream = await client.chat.completions.create(model="tiny", messages=messages, temperature=0, stream=True)
        text = "".join([chunk.choices[0].delta.content async for chunk in stream])
        assert text.strip() == f"Counting: {' '.join(words[start : start + 3])}."

    async def run():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=api.base_url, api_key=KEY, max_retries=0, http_client=direct) as client:
            await asyncio.gather(*(count(client, 1 + i % 5) for i in range(60)))

    asyncio.run(run())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"best_of": 2}, "best_of is not supported"),
        ({"logit_bias": {"five": 1}}, "keys of logit_bias"),
        ({"logit_bias": {"576": 1}}, "logit_bias"),
        ({"temprature": 1}, "did you mean temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": 2**40}, "top_k"),
        ({"logprobs": 129}, "logprobs"),
        ({"logprobs": 128, "n": 4096, "max_tokens": 400}, "alternatives, over the limit"),
        ({"max_tokens": 0}, "except with echo"),
        ({"max_tokens": 512}, "maximum context length is 512"),
        ({"model": ""}, "model"),
        ({"stop": [""]}, "stop.0"),
        ({"n": 4096, "prompt": ["a", "b"]}, "at most 4096"),
        ({"n": 4096, "prompt": [5] * 400, "prompt_logprobs": 5}, "split the request"),
        ({"prompt": []}, "no tokens"),
        ({"prompt": [1, "a"]}, "list of token ids"),
        ({"prompt": [576], "echo": True}, "from 0 to 575"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "each part"),
        ({"messages": CHAT, "tools": [{"type": "function", "function": {"name": "f"}}]}, "no place for tools"),
        ({"messages": CHAT, "chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ({"messages": CHAT, "chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ({"messages": CHAT, "chat_template_kwargs": {"tokenize": False}}, "tokenize cannot be set"),
        ({"messages": CHAT, "top_logprobs": 5}, "needs logprobs"),
    ],
)
def test_a_bad_field_is_refused_by_name(api, fields, message):
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        if "messages" in fields:
            api.chat.completions.create(model="tiny", messages=CHAT, stream=True, extra_body=fields)
        else:
            api.completions.create(**GREEDY, extra_body=fields)
    assert refusal.value.type == "invalid_request_error"


def test_values_that_ask_for_nothing_are_accepted(api):
    idle = dict(presence_penalty=0.0, logit_bias={}, best_of=1, suffix=None, stop=None, user="someone")
    assert api.completions.create(**GREEDY, **idle).choices[0].text.strip() == ANSWER


def test_bad_http_gets_an_error_in_json(api):
    for expected, method, path, body, headers in [
        *((400, "POST", "/v1/completions", body, {}) for body in (b"", b"[]", b"\xff", b"[" * 50_000, b'"\\ud800"')),
        (413, "POST", "/v1/completions", b" " * 100_001, {}),
        (413, "POST", "/v1/completions", iter([b" " * 60_000] * 2), {}),
        (415, "POST", "/v1/completions", json.dumps(GREEDY), {"Content-Type": "text/plain"}),
        (429, "POST", "/v1/completions", json.dumps(GREEDY | {"n": 201}), {}),
        (404, "POST", "/v1/embeddings", b"{}", {}),
        (405, "GET", "/v1/completions", None, {}),
    ]:
        status, reply = raw(api, method, path, body, **headers)
        assert (status, reply["error"].keys()) == (expected, {"message", "type", "param", "code"})


def test_every_call_needs_the_callers_own_key(api):
    calls = ["GET /v1/models", "GET /v1/models/tiny", "POST /v1/completions", "POST /v1/chat/completions"]
    calls += ["POST /tokenize", "POST /detokenize", "GET /tokenizer_info"]
    for call in calls:
        for authorization in (None, "Bearer guess", f"Basic {KEY}", "Bearer é", "Bearer " + "guess" * 500):
            status, reply = raw(api, *call.split(), Authorization=authorization)
            assert (status, reply["error"]["code"]) == (401, "invalid_api_key") and "guess" not in str(reply)
    assert api.with_options(api_key=ADMIN_KEY).completions.create(**GREEDY).choices[0].text.strip() == ANSWER
    assert raw(api, "GET", "/health", Authorization=None)[0] == 200
    with socket.create_connection((api.base_url.host, api.base_url.port)) as malformed:  # It must stay out of the log.
        malformed.sendall(f"GET /v1/models HTTP/1.1\r\nAuthorization : Bearer {KEY}\r\n\r\n".encode())
        assert b" 400 " in malformed.recv(100)


def test_an_open_engine_stays_on_loopback_and_its_end_is_an_error(reach, certificate, capsys):
    def refusal(*flags):
        with socket.create_server(("127.0.0.1", 0)) as taken:  # So that no gateway gets to listen beyond loopback.
            assert cli.main(["gateway", "--host", "0.0.0.0", "--port", str(taken.getsockname()[1]), *flags]) == 1
        return capsys.readouterr().err

    cert, key = certificate
    tls, trust = ["--ssl-certfile", cert, "--ssl-keyfile", key], ssl.create_default_context(cafile=cert)
    with serve(bundled.MODEL) as first, gateway("--address", first.address, *tls, verify=trust) as api:
        assert "the engine asks for no key" in refusal("--address", first.address)
        assert "already in use" in refusal("--address", first.address, "--insecure")
        assert "already in use" in refusal(*reach)
        assert "an adapter is called 'french'" in refusal(*reach, "--served-model-name", "french")

        first.sleep()
        with pytest.raises(openai.InternalServerError, match="asleep"):
            api.completions.create(**GREEDY)
        first.wake_up()
        with api.completions.create(**LONG, stream=True) as stream, pytest.raises(openai.APIError, match="engine"):
            next(stream)
            first.close()
            list(stream)
        with serve(bundled.MODEL, 1, "--port", first.address.rpartition(":")[2]):
            for _ in range(100):  # Until the gateway has reconnected.
                with pytest.raises(openai.InternalServerError) as failure:
                    api.completions.create(**GREEDY)
                if failure.value.code == "engine_restarted":
                    break
                time.sleep(0.05)
            assert (failure.value.status_code, failure.value.code) == (503, "engine_restarted")


def test_mutual_tls_reaches_the_gateways_callers(certificate, capsys):
    cert, key = certificate
    served = ["--ssl-certfile", cert, "--ssl-keyfile", key]
    mutual = grpc.ssl_channel_credentials(cert.read_bytes(), key.read_bytes(), cert.read_bytes())
    stranger, member = (ssl.create_default_context(cafile=cert) for _ in range(2))
    member.load_cert_chain(cert, key)
    with serve(bundled.MODEL, 1, *served, "--ssl-ca-certs", cert, credentials=mutual) as engine:
        reach = ["--address", engine.address, "--ssl-ca-certs", cert]
        shown = ["--ssl-client-certfile", cert, "--ssl-client-keyfile", key]
        for flags, cause in [
            (shown, "asks its callers for certificates"),
            (shown[:2], "needs all of"),
            ([], "unavail"),
        ]:
            assert cli.main(["gateway", "--port", "0", *map(str, reach + flags)]) == 1
            assert cause in capsys.readouterr().err
        with gateway(*reach, *shown, *served, verify=member) as api:
            assert api.completions.create(**GREEDY).choices[0].text
            with openai.DefaultHttpxClient(trust_env=False, verify=stranger) as direct:
                with pytest.raises(openai.APIConnectionError):
                    api.with_options(http_client=direct).models.list()


def test_an_engines_tls_is_not_undone_beyond_loopback(certificate, capsys):
    cert, key = certificate
    trust = grpc.ssl_channel_credentials(cert.read_bytes())
    with serve(bundled.MODEL, 1, "--ssl-certfile", cert, "--ssl-keyfile", key, credentials=trust) as engine:
        with socket.create_server(("127.0.0.1", 0)) as taken:  # So that no gateway gets to listen beyond loopback.
            where = ["--host", "0.0.0.0", "--port", str(taken.getsockname()[1])]
            assert cli.main(["gateway", *where, "--address", engine.address, "--ssl-ca-certs", str(cert)]) == 1
    assert "in the clear" in capsys.readouterr().err


def test_a_template_gets_its_variables_and_stays_in_the_sandbox(tmp_path):
    shutil.copy(bundled.MODEL / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}{{ count + 1 }}"
        "{% if add_generation_prompt %}>{% endif %}{% if peek %}{{ messages.__class__.__name__ }}{% endif %}"
    )
    launch = ["--model", bundled.MODEL, "--engine-args=--device cpu --num-gpu-blocks-override 64"]
    with gateway(*launch, "--tokenizer", tmp_path, quiet=False) as api:

        def prompt(variables, **extra):
            extra |= dict(chat_template_kwargs=variables, return_token_ids=True)
            messages = [{"role": "developer", "content": "{{ 6 * 7 }}"}]
            reply = api.chat.completions.create(model="tiny", messages=messages, max_tokens=1, extra_body=extra)
            return moiety.Tokenizer(tmp_path).decode(reply.prompt_token_ids)

        assert prompt({"count": 1}) == "system={{ 6 * 7 }};2>"
        assert prompt({"count": 2}, add_generation_prompt=False) == "system={{ 6 * 7 }};3"
        for variables, message in [({"count": "a"}, "template failed"), ({"count": 1, "peek": True}, "unsafe")]:
            with pytest.raises(openai.BadRequestError, match=message):
                prompt(variables)


def test_watch_shows_the_load_of_each_rank(engine, reach):
    assert watch.rank_loads([[6, 1, 2]], [[0, 1, 2, 0]], 2).tolist() == [[4, 5]]
    engine.generate([QUESTION], max_tokens=40, ignore_eos=True)
    with command("status", *reach, "--watch", 0.05) as process:
        frames = "".join(process.stdout.readline() for _ in range(2 * 13))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    table = watch.rank_loads(engine.expert_loads(), engine.expert_map(), 2)
    shown = [int(tokens.replace(",", "")) for tokens in re.findall(r"^ +\d +([\d,]+)  #", frames, re.MULTILINE)]
    assert shown[-2:] == pytest.approx(table.sum(axis=0), abs=0.5) and "(0/s)" in frames
    imbalance = float(re.findall(r"imbalance ([\d.]+)", frames)[-1])  # The engine's own figure.
    assert imbalance == pytest.approx((table.max(axis=1) / table.mean(axis=1)).mean(), abs=0.006)
