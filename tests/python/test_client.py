"""Both clients against a real engine on the bundled model."""

import asyncio
import inspect
import json
import pickle
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

import moiety
from moiety import bundled
from moiety.bundled import task
from moiety.connection import API_FIELDS
from moiety.v1 import engine_pb2, engine_pb2_grpc

ADAPTERS = ["--lora-modules", f"french={bundled.FRENCH_ADAPTER}", f"shout={bundled.SHOUT_ADAPTER}"]
ENDLESS = dict(ignore_eos=True, max_tokens=500)


@pytest.fixture(scope="module")
def engine():
    args = ["--device", "cpu", "--enable-expert-parallel", "--enable-eplb", "--max-num-seqs", "32", *ADAPTERS]
    with moiety.launch(bundled.MODEL, ranks=2, args=args, api_key="reader", admin_key="writer") as client:
        yield client


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_cancelled(engine, before):
    wait_until(lambda: engine.status().running + engine.status().waiting == 0)
    assert engine.status().generated_tokens - before < 8 * 500


@pytest.mark.parametrize("style", task.STYLES)
def test_the_bundled_model_answers_held_out_questions(engine, style):
    rng = random.Random(0)
    problems = [task.draw(rng, held_out=True) for _ in range(50)]
    adapter = None if style == "plain" else style
    samples = engine.generate([p.question for p in problems], adapter=adapter, temperature=0, max_tokens=32)
    assert sum(s.text == p.answer(style) for s, p in zip(samples, problems, strict=True)) >= 49
    assert samples[0].versions == [dict(start=0, end=len(samples[0].token_ids), base=0, adapter=adapter and 0)]


def test_samples_come_prompt_by_prompt(engine):
    samples = engine.generate([np.array([1, 9, 8]), "Sort", (1, 7)], n=2, max_tokens=3, id=["a", "b", "c"])
    assert [(s.id, s.index) for s in samples] == [(name, index) for name in "abc" for index in (0, 1)]
    assert [s.text is not None for s in samples[::2]] == [False, True, False]
    assert pickle.loads(pickle.dumps(samples[0])).to_dict() == json.loads(json.dumps(samples[0].to_dict()))
    assert engine.generate([]) == []


def test_a_stream_grows_into_what_generate_returns(engine):
    fields = dict(seed=3, max_tokens=40, ignore_eos=True, prompt_logprobs=2, return_routed_experts=True)
    snapshots = list(engine.stream(["Count from one to twelve."], **fields))
    [whole] = engine.generate(["Count from one to twelve."], **fields)

    last = snapshots[-1]
    assert [s.finish_reason for s in snapshots] == [None] * (len(snapshots) - 1) + ["length"]
    assert all(whole.text.startswith(s.text) and s.versions[-1].end == len(s.token_ids) for s in snapshots)
    assert (last.token_ids, last.text, last.versions) == (whole.token_ids, whole.text, whole.versions)
    assert last.prompt_top_token_ids == whole.prompt_top_token_ids
    assert last.routed_experts.shape == (len(whole.prompt_token_ids) + 39, 2, 3)
    assert (last.routed_experts == whole.routed_experts).all()


def test_closing_a_stream_cancels_its_requests(engine):
    before = engine.status().generated_tokens
    stream = engine.stream([[1, 5]] * 8, **ENDLESS)
    next(stream)
    stream.close()
    assert_cancelled(engine, before)


def test_pause_holds_requests_and_abort_keeps_their_tokens(engine):
    stream = engine.stream([[1, 5]] * 8, id="doomed", **ENDLESS)
    next(stream)
    engine.pause()
    try:
        steps = engine.status().steps
        time.sleep(0.1)
        assert (engine.status().paused, engine.status().steps) == (True, steps)
        assert engine.abort([]) == engine.abort("other") == 0
        assert engine.abort("doomed") == 8
    finally:
        engine.resume()
    ended = [sample for sample in stream if sample.finish_reason]
    assert [sample.finish_reason for sample in ended] == ["abort"] * 8
    assert any(sample.token_ids for sample in ended)


def test_a_prompt_aborted_before_it_ran_has_no_logprobs(engine):
    engine.pause()
    with ThreadPoolExecutor() as pool:
        try:
            call = pool.submit(engine.generate, [[1, 5, 6]], prompt_logprobs=1)
            wait_until(engine.abort)
        finally:
            engine.resume()
    [sample] = call.result()
    assert (sample.finish_reason, sample.token_ids, sample.prompt_logprobs) == ("abort", [], None)


def test_sleep_refuses_requests_until_all_is_awake(engine):
    engine.sleep(1)
    try:
        engine.wake_up(["weights"])
        with pytest.raises(moiety.Error, match="(?i)sleep|wake"):
            engine.generate([[1]])
    finally:
        engine.wake_up()
    assert engine.generate(["Sort two one six."], temperature=0)[0].text == "Sorted: one two six."


def test_rebalance_moves_experts_of_the_skewed_model(engine, tmp_path):
    engine.generate(["Count from one to twelve."] * 16, temperature=0)
    before, loads = engine.expert_map(), engine.expert_loads(tmp_path / "loads.csv")
    assert np.shape(loads) == (2, 16) and (tmp_path / "loads.csv").read_text()
    moved = engine.rebalance()
    assert moved == (np.array(before) != engine.expert_map(tmp_path / "map.json")).sum() > 0
    assert json.loads((tmp_path / "map.json").read_text())


@pytest.mark.parametrize(
    ("prompts", "fields", "cause"),
    [
        ("one prompt", {}, "list"),
        ({"input_ids": [[1]]}, {}, "input_ids"),
        ([1, 2, 3], {}, "prompt 0 has the type int"),
        ([b"hello"], {}, "bytes"),
        ([{5: 1}], {}, "dict"),
        ([[1.5]], {}, "prompt 0"),
        ([[1], [10**6]], {}, "prompt 1"),
        ([[1]], {"temprature": 0}, "temprature"),
        ([[1]], {"temperature": "hot"}, "temperature"),
        ([[1]], {"temperature": float("nan")}, "temperature"),
        ([[1]], {"seed": [1, 2]}, "seed"),
        ([[1]], {"n": 0}, "n "),
        ([[1]], {"max_tokens": [1, 2]}, "max_tokens has 2 values for 1 prompts"),
        ([[1], [1]], {"adapter": ["shout", 3]}, "adapter of prompt 1"),
        ([[1]], {"stop": [13]}, "stop_token_ids"),
        ([[1]], {"stop": ""}, "none empty"),
        (["a"], {"add_special_tokens": "no"}, "true or false"),
        ([[1] * 500], {"max_tokens": 20}, "exceed the context.*fit_context"),
        ([[1]], {"adapter": "nobody"}, "nobody"),
    ],
)
def test_a_refusal_names_its_cause(engine, prompts, fields, cause):
    with pytest.raises(moiety.Error, match=cause) as refusal:
        engine.generate(prompts, **fields)
    assert pickle.loads(pickle.dumps(refusal.value)).code == refusal.value.code


def test_a_bad_prompt_can_fail_alone(engine):
    samples = engine.generate([[1], [], [1]], n=2, max_tokens=2, ignore_eos=True, raise_errors=False)
    assert [len(sample.token_ids) for sample in samples] == [2, 2, 0, 0, 2, 2]
    assert samples[2].error.code == grpc.StatusCode.INVALID_ARGUMENT


def in_each_client(engine, method, *args, **fields):
    """The results of the blocking client's method and of the async client's."""

    async def run():
        async with moiety.AsyncClient(engine.address, api_key="reader") as client:
            return await getattr(client, method)(*args, **fields)

    return getattr(engine, method)(*args, **fields), asyncio.run(run())


def test_each_prompt_has_its_own_adapter_and_length(engine):
    fields = dict(adapter=["shout", None, "french", "french"], max_tokens=[None, 30, 30, 2], temperature=0)
    for *whole, short in in_each_client(engine, "generate", ["Sort two one six."] * 4, **fields):
        assert [s.text for s in whole] == ["SORTED: ONE TWO SIX!", "Sorted: one two six.", "Triés: un deux six."]
        assert (short.token_ids, short.finish_reason) == (whole[2].token_ids[:2], "length")


def test_a_stop_string_ends_a_sample_where_it_stood(engine):
    prompt = engine.tokenizer.encode("Count from two to nine.")
    fields = dict(temperature=0, logprobs=2, return_routed_experts=True)
    [whole] = engine.generate([prompt], **fields)
    for [cut] in in_each_client(engine, "generate", [prompt], stop=["never", "ee fo"], **fields):
        length = len(cut.token_ids)
        assert (cut.text, cut.finish_reason, cut.stop_reason) == ("Counting: two thr", "stop", "ee fo")
        assert engine.tokenizer.decode(cut.token_ids) == "Counting: two three four"
        assert cut.logprobs == pytest.approx(whole.logprobs[:length], abs=1e-3)
        assert (cut.versions[-1].end, len(cut.top_token_ids)) == (length, length)
        assert (cut.routed_experts == whole.routed_experts[: len(prompt) + length - 1]).all()


def test_a_stop_token_is_left_out_of_the_text_only_by_the_gateways_keywords(engine):
    [token] = engine.tokenizer.encode(" two", add_special_tokens=False)
    for fields, text in [({}, " two"), ({"stop": "never"}, ""), ({"include_stop_str_in_output": False}, "")]:
        [sample] = engine.generate(["Sort two one six."], temperature=0, stop_token_ids=[token], **fields)
        assert (sample.text, sample.token_ids[-1], sample.stop_reason) == ("Sorted: one" + text, token, token)


def test_the_engine_drops_a_stopped_sample_while_its_siblings_go_on(engine):
    fields = dict(n=8, seed=1, id="shared", stop="Counting", **ENDLESS)  # Some answers are in French.
    before = engine.status().generated_tokens
    for samples in in_each_client(engine, "generate", ["Count from two to nine."], **fields):
        assert {sample.finish_reason for sample in samples} == {"stop", "length"}
    wait_until(lambda: engine.status().running == 0)
    kept, stopped = sum(len(s.token_ids) for s in samples), sum(s.finish_reason == "stop" for s in samples)
    assert engine.status().generated_tokens - before < 2 * (kept + 100 * stopped)


def test_special_tokens_can_be_left_off_the_prompt_and_kept_in_the_text(engine):
    [plain] = engine.generate(["Sort two one six."], temperature=0, skip_special_tokens=False)
    [bare] = engine.generate(["Sort two one six."], max_tokens=1, add_special_tokens=False)
    assert bare.prompt_token_ids == plain.prompt_token_ids[1:]
    assert plain.text == engine.tokenizer.decode(plain.token_ids, skip_special_tokens=False) != "Sorted: one two six."


def test_score_gives_the_logprobs_of_sampling_and_may_fill_the_context(engine):
    [sample] = engine.generate(["Sort two one six."], adapter="french", logprobs_mode="raw_logprobs", seed=0)
    prompts = [sample.prompt_token_ids + sample.token_ids, [5] * engine.status().max_model_len]
    for scored, full in in_each_client(engine, "score", prompts, adapter=["french", None], prompt_logprobs=3):
        assert scored.prompt_logprobs[len(sample.prompt_token_ids) :] == pytest.approx(sample.logprobs, abs=1e-3)
        assert (scored.token_ids, len(scored.prompt_top_token_ids[1])) == ([], 3)
        assert len(full.prompt_logprobs) == len(prompts[1])
    with pytest.raises(moiety.Error, match="unknown keyword of score 'temperature'"):
        engine.score(prompts, temperature=0.5)


def test_with_fit_context_no_prompt_is_too_long_and_none_is_cut(engine, caplog):
    context = engine.status().max_model_len
    prompts = [[5] * length for length in (3, context - 2, context, context + 40)]
    fields = dict(n=2, max_tokens=6, min_tokens=4, ignore_eos=True, fit_context=True)
    for samples in in_each_client(engine, "generate", prompts, **fields):
        assert [len(sample.token_ids) for sample in samples] == [6, 6, 2, 2, 0, 0, 0, 0]
        assert [sample.prompt_token_ids for sample in samples[::2]] == prompts
        assert {(sample.finish_reason, sample.error) for sample in samples} == {("length", None)}
    assert [record.getMessage()[:9] for record in caplog.records] == ["prompt 2:", "prompt 3:"] * 2
    with pytest.raises(moiety.Error, match="vocabulary"):
        engine.generate([[10**6] * (context - 2)], **fields)


def test_the_engine_and_the_client_count_every_field_of_the_api(engine):
    protos = "".join(path.read_text() for path in (Path(__file__).parents[2] / "proto").rglob("*.proto"))
    fields = re.findall(r"^ +\w.* \w+ = \d+", re.sub("//.*", "", protos), re.MULTILINE)
    assert engine.status().api_fields == API_FIELDS == len(fields)


@pytest.mark.parametrize("api_fields", [0, API_FIELDS - 1])
def test_an_older_engine_which_would_ignore_new_fields_is_refused(api_fields):
    class OlderEngine(engine_pb2_grpc.EngineServicer):
        def Status(self, request, context):
            return engine_pb2.StatusResponse(instance_id="older", api_fields=api_fields)

    server = grpc.server(ThreadPoolExecutor(1))
    engine_pb2_grpc.add_EngineServicer_to_server(OlderEngine(), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with moiety.Client(address) as client:
        for call in [lambda: client.generate([[1]], adapter=["shout"])] * 2 + [lambda: moiety.Pool([address])]:
            with pytest.raises(moiety.Error, match="older than this Python package"):
                call()
    server.stop(None)


def test_a_closed_client_says_so(engine):
    with moiety.Client(engine.address, api_key="reader") as client:
        client.status()
    for call in (client.status, client.list_adapters, lambda: client.generate([[1]])):
        with pytest.raises(moiety.Error, match="closed"):
            call()


def test_keys_open_what_they_should(engine):
    with moiety.Client(engine.address) as stranger, pytest.raises(moiety.Error) as refusal:
        stranger.status()
    assert refusal.value.code == grpc.StatusCode.UNAUTHENTICATED
    with moiety.Client(engine.address, api_key="reader") as reader:
        assert reader.generate([[1]], max_tokens=1)
        with pytest.raises(moiety.Error) as refusal:
            reader.pause()
    assert refusal.value.code == grpc.StatusCode.PERMISSION_DENIED


def test_the_async_client_generates_pushes_and_cancels(engine):
    async def run():
        async with moiety.AsyncClient(engine.address, admin_key="writer") as client:
            version = await client.push_adapter("pushed", bundled.SHOUT_ADAPTER)
            assert client.last_push.version == version
            calls = [client.generate(["Sort two one six."], adapter="pushed", temperature=0) for _ in range(40)]
            answers = {(sample.text, sample.versions[0].adapter) for [sample] in await asyncio.gather(*calls)}
            assert answers == {("SORTED: ONE TWO SIX!", version)}
            assert [s async for s in client.stream([[1]], max_tokens=3, ignore_eos=True)][-1].finish_reason == "length"
            with pytest.raises(moiety.Error, match="nobody"):
                await client.generate([[1]], adapter="nobody")

            before = (await client.status()).generated_tokens
            call = asyncio.create_task(client.generate([[1, 5]] * 8, **ENDLESS))
            while not (await client.status()).running:
                assert not call.done()
            call.cancel()
            await asyncio.to_thread(assert_cancelled, engine, before)

    asyncio.run(run())


def test_the_async_client_has_every_method():
    def methods(kind):
        return {name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")}

    assert methods(moiety.AsyncClient) == methods(moiety.Client)
