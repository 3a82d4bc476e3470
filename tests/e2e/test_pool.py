"""A pool whose engines all keep running gives what one engine would."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import moiety
from moiety import bundled
from moiety.push import plan
from pool_tools import FAMILY, FIELDS, PROMPTS, Engine, contents, left_out, serving, start
from push_tools import eventually, read_tensors, stored_checksums
from rig.adapters import random_adapter, random_peft_model
from rig.families import VOCABULARY
from rig.models import load_model, tiny_model


@pytest.fixture
def engines():
    pair = [Engine(), Engine()]
    with pair[0].client, pair[1].client:
        yield pair


@pytest.fixture
def pool(engines):
    with moiety.Pool([engines[0].address, engines[1].client]) as pool:
        yield pool


@pytest.fixture
def alone():
    with start() as client:
        yield client


def test_every_kind_of_request_gives_one_engines_samples(pool, engines, alone):
    for client in (pool, alone):
        client.push_adapter("a", random_adapter(tiny_model(FAMILY)))
    assert serving(pool, engines, alone, n=3, prompt_logprobs=0, logprobs=2) == [True, True]
    lists = dict(seed=list(range(8)), adapter=["a", None] * 4, max_tokens=list(range(1, 9)), id=list("abcdefgh"))
    assert serving(pool, engines, alone, **lists) == [True, True]
    assert contents(pool.score(PROMPTS, adapter="a")) == contents(alone.score(PROMPTS, adapter="a"))
    streamed = [sample for sample in pool.stream(PROMPTS, n=2, **FIELDS) if sample.finish_reason]
    assert sorted(contents(streamed)) == contents(alone.generate(PROMPTS, n=2, **FIELDS))
    assert len({tuple(sample.token_ids) for sample in pool.generate(PROMPTS[:1] * 4, **FIELDS | dict(seed=None))}) == 4
    assert pool.generate([]) == []


def test_text_and_stop_strings():
    prompts, fields = [f"{number} + {number}" for number in range(6)], dict(FIELDS, n=3, max_tokens=40, temperature=2)
    with (
        start(model=bundled.MODEL) as first,
        start(model=bundled.MODEL) as second,
        moiety.Pool([first, second]) as pool,
    ):
        samples = pool.generate(prompts, stop=["e", " a"], **fields)
        assert second.status().steps and sum(isinstance(sample.stop_reason, str) for sample in samples) > 6
        assert contents(samples) == contents(first.generate(prompts, stop=["e", " a"], **fields))


def test_a_refused_prompt_keeps_its_place(pool):
    prompts = [*PROMPTS[:3], [VOCABULARY], [], *PROMPTS[3:]]
    samples = pool.generate(prompts, n=2, raise_errors=False, **FIELDS)
    assert [sample.id for sample in samples if sample.error] == [3, 3, 4, 4] and len(samples) == 20
    with pytest.raises(moiety.Error, match="prompt 3: "):
        pool.generate(prompts[:4], **FIELDS)
    with pytest.raises(moiety.Error, match="nobody"):
        pool.generate(PROMPTS, adapter="nobody")
    assert left_out(pool) == ["", ""]


def test_episodes_stay_with_their_cache_and_share_the_load(pool, engines):
    rng = random.Random(0)
    system = rng.choices(range(VOCABULARY), k=64)
    chats = [system + rng.choices(range(VOCABULARY), k=32) for _ in range(8)]
    samples = pool.generate(chats, n=2, **FIELDS)
    assert [engine.finished() for engine in engines] == [8, 8]
    for _ in range(2):
        rng.shuffle(samples)
        chats = [s.prompt_token_ids + s.token_ids + rng.choices(range(VOCABULARY), k=26) for s in samples]
        with ThreadPoolExecutor(4) as threads:
            samples = list(threads.map(lambda chat: pool.generate([chat], **FIELDS)[0], chats))
        assert all(sample.cached_tokens >= len(sample.prompt_token_ids) - 32 for sample in samples)


@pytest.mark.parametrize("transport", ["grpc", "shared_memory"])
def test_an_iterator_is_read_once_for_all_engines(pool, engines, transport, monkeypatch):
    monkeypatch.setattr(plan, "BATCH_BYTES", 100_000)
    for seed, options in [(1, {}), (0, dict(in_place=True))]:
        tensors = read_tensors(tiny_model(FAMILY, seed=seed))
        pool.push_weights(iter(tensors.items()), transport=transport, **options)
        assert pool.last_push.sent_bytes == 2 * sum(tensor.nbytes for tensor in tensors.values())
        assert (
            [e.client.checksums() for e in engines] == [pool.checksums()] * 2 == [stored_checksums(tensors, "cpu")] * 2
        )


def test_commit_ids_are_the_pools_own(pool, engines):
    engines[1].client.push_adapter("unrelated", random_adapter(tiny_model(FAMILY)))
    engines[1].client.unload_adapter("unrelated")  # The engines' own ids now differ.
    model = random_peft_model(load_model(tiny_model(FAMILY)), ("attention",))
    seen = set()
    for push_base in (False, True, False):
        if push_base:
            pool.push_weights(tiny_model(FAMILY), version=0)
            assert pool.last_push.commit_id == pool.last_push.base_id == pool.status().base_commit_id
        pool.push_adapter("policy", model, version=7)
        spans = [span for sample in pool.generate(PROMPTS, adapter="policy", **FIELDS) for span in sample.versions]
        ids = {(span.base_commit_id, span.adapter_commit_id) for span in spans}
        assert ids == {(pool.last_push.base_id, pool.last_push.commit_id)}
        seen |= ids
    assert len(seen) == 3
    engines[0].client.push_adapter("policy", random_adapter(tiny_model(FAMILY)), version=7)
    with pytest.raises(moiety.Error, match="another client has also pushed version 7"):
        pool.generate(PROMPTS, adapter="policy", **FIELDS)


def test_a_refusal_by_one_engine_changes_none(engines, alone):
    small, large = (random_adapter(tiny_model(FAMILY), rank=rank) for rank in (2, 8))
    engines[1].restart("--max-lora-rank", 4)
    with engines[1].client, moiety.Pool(engine.address for engine in engines) as pool:
        assert pool.push_adapter("a", small) == alone.push_adapter("a", small) == 1
        with pytest.raises(moiety.Error, match=f"{engines[1].address}.*--max-lora-rank"):
            pool.push_adapter("a", large)
        with pytest.raises(moiety.Error, match="builds on version 4 of the adapter 'a', but the pool has version 1"):
            pool.push_adapter("a", small, if_version=4)
        tensors = read_tensors(tiny_model(FAMILY))
        with pytest.raises(moiety.Error, match="NaN"):
            pool.push_weights(tensors | {"model.norm.weight": tensors["model.norm.weight"] * float("nan")})
        with pytest.raises(moiety.Error, match="base weights are not the engine's"):
            pool.push_adapter("a", random_peft_model(load_model(tiny_model(FAMILY, seed=1)), ("attention",), rank=2))
        assert serving(pool, engines, alone, adapter="a") == [True, True]
        assert not pool.status().open_pushes


def test_control_calls_reach_every_engine(pool, engines):
    pool.load_adapter("a", random_adapter(tiny_model(FAMILY)), pinned=True)
    assert pool.copy_adapter("a", "b") == 1
    assert [(a.name, a.version, a.pinned) for a in pool.list_adapters()] == [("a", 1, True), ("b", 1, False)]
    pool.unload_adapter("a")
    assert [[a.name for a in engine.client.list_adapters()] for engine in engines] == [["b"], ["b"]]
    for call in (pool.unload_adapter, pool.pin_adapter, pool.abort_push):
        with pytest.raises(moiety.Error, match="['\"]a['\"]"):
            call("a")

    pool.pause()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(pool.generate, PROMPTS, adapter="b", id=list("xxxyyyyy"), **FIELDS)
        eventually(lambda: pool.status().waiting == 8)
        assert pool.abort("x") == 3
        pool.resume()
        assert [sample.finish_reason for sample in waiting.result()] == ["abort"] * 3 + ["length"] * 5
    with contextlib.closing(pool.stream(PROMPTS, ignore_eos=True, n=4)) as stream:
        next(stream)
    eventually(lambda: pool.status().running == pool.status().waiting == 0)

    pool.push_weights(tiny_model(FAMILY), delta=True)
    pool.sleep(2)
    assert all(engine.client.status().asleep for engine in engines)
    pool.wake_up(["weights"])
    pool.push_weights(tiny_model(FAMILY, seed=1), delta=True)
    pool.wake_up()
    assert {sample.versions[0].base for sample in pool.generate(PROMPTS, **FIELDS)} == {2}


def test_expert_loads_add_up(tmp_path):
    with (
        start("--enable-eplb", "--enable-expert-parallel") as a,
        start("--enable-eplb", "--enable-expert-parallel") as b,
    ):
        with moiety.Pool([a, b]) as pool:
            pool.generate(PROMPTS, **FIELDS)
            total = pool.expert_loads(tmp_path / "loads.csv")
            assert total[0] == [x + y for x, y in zip(a.expert_loads()[0], b.expert_loads()[0], strict=True)]
            assert (tmp_path / "loads.csv").read_text().splitlines() == [",".join(map(str, row)) for row in total]
            assert pool.rebalance() == 0  # One rank has nowhere to move them.


def test_different_models_are_refused(alone):
    for flags, model, key in [
        ([], tiny_model(FAMILY, seed=1), "weights"),
        (["--hf-overrides", '{"rms_norm_eps": 0.01}'], None, "hf_overrides"),
        (["--max-model-len", 64], None, "max_model_len"),
        (["--lora-modules", f"a={random_adapter(tiny_model(FAMILY))}"], None, "adapter a"),
    ]:
        with start(*flags, model=model) as other, pytest.raises(moiety.Error, match=f"different models: {key} is"):
            moiety.Pool([alone, other])


def test_mistakes_are_named(alone):
    with start() as ended:
        pass
    for engines, message in [
        ([], "at least one"),
        (alone.address, "must be a list"),
        (alone, "must be a list"),
        ([50051], "an address or a moiety.Client, not int"),
        ([alone, alone.address], "the same engine"),
        ([alone, ended.address], f"{ended.address} is unavailable"),
    ]:
        with pytest.raises(moiety.Error, match=message):
            moiety.Pool(engines)
    with moiety.Pool([alone]) as pool:
        pass
    for call in (lambda: pool.generate(PROMPTS), pool.status, lambda: pool.push_weights(tiny_model(FAMILY))):
        with pytest.raises(moiety.Error, match="closed", check=lambda e: e.code == grpc.StatusCode.FAILED_PRECONDITION):
            call()
    assert alone.generate(PROMPTS, **FIELDS)
