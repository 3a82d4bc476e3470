"""Batch jobs of `python -m moiety generate`, against real engines on the bundled model."""

import asyncio
import fcntl
import json
import random
import signal

import pytest

import moiety
from moiety import bundled, cli
from moiety.batch.formats import MoietyFormat

ADAPTER = f"fr={bundled.FRENCH_ADAPTER}"
SORT, SORTED = "Sort two one six.", "Sorted: one two six."
CHAT = [{"role": "user", "content": SORT}]


def launch(*args):
    return moiety.launch(bundled.MODEL, args=["--device", "cpu", "--deterministic", *args], api_key="k", admin_key="a")


@pytest.fixture(scope="module")
def engine():
    with launch("--lora-modules", ADAPTER) as client:
        yield client


class Job:
    def __init__(self, folder, engine, capsys):
        self.input, self.output, self.engine, self._capsys = folder / "in.jsonl", folder / "out.jsonl", engine, capsys
        self._key = folder / "key"
        self._key.write_text("k")

    def write(self, requests):
        self.input.write_text("".join(json.dumps(request) + "\n" for request in requests))

    def words(self, *flags):
        files = ["--input", self.input, "--output", self.output, "--api-key-file", self._key]
        return ["generate", "--address", self.engine.address, *map(str, [*files, *flags])]

    def run(self, *flags, status=0):
        """The results, sorted. `said` is what the job printed."""
        returned = cli.main(self.words(*flags))
        self.said = self._capsys.readouterr().err
        assert returned == status, self.said
        return self.results()

    def refuses(self, cause, *flags):
        before = self.output.read_bytes() if self.output.exists() else b""
        assert cli.main(self.words(*flags)) == 1
        assert cause in self._capsys.readouterr().err
        assert (self.output.read_bytes() if self.output.exists() else b"") == before

    def results(self):
        lines = [json.loads(line) | {"cached_tokens": 0} for line in self.output.read_text().splitlines()]
        return sorted(lines, key=lambda line: (str(line.get("custom_id", line["id"])), line.get("index", 0)))


@pytest.fixture
def job(tmp_path, engine, capsys):
    return Job(tmp_path, engine, capsys)


def test_a_line_holds_text_a_chat_or_token_ids_and_flags_are_its_defaults(job, engine):
    job.write(
        [
            {"prompt": SORT},
            {"prompt": SORT, "adapter": "fr", "stop": " six"},
            {"messages": CHAT},
            {"prompt": [{"role": "user", "content": [{"type": "text", "text": SORT}], "tool_calls": None}]},
            {"prompt_token_ids": engine.tokenizer.encode(SORT), "max_tokens": 2},
            {"id": 2**70, "prompt": SORT, "seed": -1, "logit_bias": {"5": -1}, "n": 2},
        ]
    )
    results = job.run("--temperature", 0, "--max-tokens", 20)
    texts = {(result["id"], result["index"]): result.get("text") for result in results}
    expected = {1: SORTED, 2: "Triés: un deux", 3: SORTED, 4: SORTED, 5: None, 2**70: SORTED}
    assert texts == {(name, 0): text for name, text in expected.items()} | {(2**70, 1): SORTED}
    assert results[-1]["token_ids"] == results[0]["token_ids"][:2]


def test_an_id_is_never_rounded(job):
    ids = ["0.1", "8.0", "1e2", "1700000000.123456789"]
    lines = [f'{{"id": {each}, "prompt_token_ids": [5], "max_tokens": 1}}\n' for each in ids]
    job.input.write_text(lines[-1])
    job.refuses("line 1: the id would come back rounded")
    job.input.write_text("".join(lines))
    errors = {result["id"]: result.get("error") for result in job.run(status=1)}
    assert "write it as a string" in errors.pop(4) and errors == dict.fromkeys([0.1, 8, 100])


def test_a_bad_request_fails_alone_and_stays_failed(job):
    bad = {
        "did you mean max_tokens": {"prompt": SORT, "max_token": 3},
        "exactly one of": {"prompt": SORT, "messages": CHAT},
        "must be a list": {"prompt_token_ids": SORT},
        "must be text": {"prompt": 7},
        "only for a request with messages": {"prompt": SORT, "tools": []},
        "unknown field 'from'": {"messages": [{"from": "human", "value": SORT}]},
        "max_tokens has the wrong type": {"prompt": SORT, "max_tokens": "8"},
        "must be token ids, not '05'": {"prompt": SORT, "logit_bias": {"5": 1, "05": -1}},
        "no room": {"prompt": "six " * 600},
        "nobody": {"prompt": SORT, "adapter": "nobody"},
    }
    job.write([{"id": "good", "prompt": SORT}, *({"id": cause} | request for cause, request in bad.items())])
    with job.input.open("a") as file:
        file.write('{"prompt": "cut sh')
    results = job.run(status=1)
    assert "11 of 12 requests failed" in job.said and "the first is line 2" in job.said
    errors = {result["id"]: result.get("error") for result in results}
    assert errors.pop("good") is None and "not JSON" in errors.pop(12)
    assert all(cause in errors[cause] for cause in bad), errors
    assert job.run("--resume", status=1) == results


def test_saved_forms_give_the_clean_result(job):
    requests = [{"id": "é", "prompt": "one\u2028two", "max_tokens": 3}, {"id": "b", "messages": CHAT, "seed": 1}]
    job.write(requests)
    clean = job.run("--seed", 0)
    lines = [json.dumps(request, ensure_ascii=False) for request in requests]
    gaps = {"prompt": None, "messages": None, "max_tokens": None, "seed": None}
    framed = [json.dumps(gaps | request).replace(": 3,", ": 3.0,").replace(": 1,", ": 1.0,") for request in requests]
    for text in ("\ufeff" + "\r\n".join(lines), "\r \r".join(lines), "\n\ufeff".join(lines), "\n".join(framed)):
        job.input.write_bytes(text.encode())
        assert job.run("--seed", 0, "--overwrite") == clean
    job.input = job.input.rename(job.input.with_name("in.jsonl.txt"))
    assert job.run("--seed", 0, "--overwrite") == clean
    job.input.write_bytes(f"\ufeff{SORT}\r\n\r\nWhat is two plus one?".encode())
    results = job.run("--temperature", 0, "--overwrite")
    assert [(result["id"], result["text"]) for result in results] == [(1, SORTED), (3, "Well, two plus one is three.")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "a"}\n{"prompt": "é"}'.encode("cp1252"), "not UTF-8 text at line 2"),
        ('{"prompt": "a"}'.encode("utf-16-le"), "not UTF-8 text at line 1"),
        (json.dumps([{"prompt": "a"}], indent=1).encode(), "jq -c"),
        (json.dumps({"prompt": "a"}, indent=1).encode(), "on one line"),
        (b"id,prompt\n1,a\n", "line 1: it is not JSON"),
        (b'{"prompt": "a"}\n{"id": 1.0, "prompt": "b"}', "line 2 repeats the id 1.0 of line 1"),
        (b'{"custom_id": "a", "body": {}}\n{"body": {}}', "line 2: custom_id is missing"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_before_anything_runs(job, content, cause):
    job.input.write_bytes(content)
    job.refuses(cause)


def test_an_openai_batch_file_gets_the_gateways_replies(job):
    types = pytest.importorskip("openai.types")

    def line(name, url, **body):
        return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": body | {"temperature": 0}}

    job.write(
        [
            line("a", "chat/completions", model="tiny", messages=CHAT, n=2, stop=" six"),
            line("b", "completions", model="fr", prompt=[SORT, "What is two plus one?"]),
            line("c", "completions", model="gpt-4o", prompt=SORT),
            line("d", "completions", model="tiny", prompt=SORT, max_tokens=600),
            line("e", "embeddings", model="tiny", input=SORT),
        ]
    )
    job.refuses("put max_tokens in its bodies", "--max-tokens", 3)
    chat, completion, *refused = results = job.run("--served-model-name", "tiny", status=1)
    assert [result["response"]["status_code"] for result in results] == [200, 200, 404, 400, 400]
    choices = types.chat.ChatCompletion.model_validate(chat["response"]["body"]).choices
    assert [choice.message.content for choice in choices] == ["Sorted: one two"] * 2
    choices = types.Completion.model_validate(completion["response"]["body"]).choices
    assert [choice.text for choice in choices] == ["Triés: un deux six.", "Alors, deux et un font trois."]
    for result, cause in zip(refused, ["--served-model-name", "context length", "/v1/completions"], strict=True):
        assert cause in result["error"]["message"] == result["response"]["body"]["error"]["message"]

    job.output.write_text(json.dumps(chat) + "\n")
    again = job.run("--served-model-name", "tiny", "--resume", status=1)
    assert again[0] == chat and [result["custom_id"] for result in again] == list("abcde")


def test_resume_from_any_byte_loses_and_repeats_nothing(job):
    job.write({"prompt": SORT, "seed": i, "n": 1 + i % 3, "adapter": "fr" if i % 2 else None} for i in range(6))
    whole, written = job.run("--resume"), job.output.read_bytes()
    first_end = written.index(b"\n")
    for size in [3, first_end, first_end + 1, len(written), *random.Random(0).sample(range(len(written)), 6)]:
        job.output.write_bytes(written[:size] + b"\0" * (size % 2))
        assert job.run("--resume") == whole
        assert job.output.read_bytes().startswith(written[: written.rfind(b"\n", 0, size) + 1])


def test_nothing_is_overwritten_unasked(job):
    job.write([{"id": "a", "prompt": SORT}])
    job.run()
    job.refuses("--resume")
    job.refuses("answer another request than line 1", "--resume", "--max-tokens", 3)
    with job.output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        job.refuses("another job", "--overwrite")
    for foreign in (job.input.read_text().strip(), "notes"):
        job.output.write_text(foreign)
        job.refuses("line 1 of", "--resume")
    job.output = job.input
    job.refuses("is the input file", "--overwrite")


def test_resume_goes_on_after_a_restart_but_not_with_other_weights(job, tmp_path):
    job.write([{"prompt": SORT, "adapter": "fr"}])
    results = job.run()
    with launch("--lora-modules", f"other={bundled.SHOUT_ADAPTER}", ADAPTER) as job.engine:
        assert job.run("--resume") == results
        tokenizer = job.engine.tokenizer.backend
        tokenizer.chat_template += "!"
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        job.refuses("computed with tokenizer", "--resume", "--tokenizer", tmp_path / "tokenizer")
        job.engine.push_adapter("fr", bundled.SHOUT_ADAPTER, version=0)
        job.refuses("computed with adapter_hash", "--resume")
        assert job.run("--overwrite") == job.run("--resume")
        job.engine.push_weights(bundled.MODEL)
        job.refuses("computed with weights", "--resume")
        job.engine.unload_adapter("fr")
        job.refuses("which the engine lacks", "--resume")


def test_resume_knows_an_adapter_by_its_weights_when_names_are_swapped(job):
    job.write([{"prompt": SORT, "adapter": "fr"}])
    with launch("--lora-modules", f"other={bundled.SHOUT_ADAPTER}", ADAPTER) as job.engine:
        results = job.run()
        job.engine.copy_adapter("fr", "kept")
        job.engine.unload_adapter("fr")
        job.engine.copy_adapter("other", "fr")
        job.refuses("computed with adapter_hash", "--resume")
        job.engine.unload_adapter("fr")
        job.engine.copy_adapter("kept", "fr")
        assert job.run("--resume") == results


def test_resume_refuses_a_model_name_that_has_passed_from_the_base_to_an_adapter(job, engine):
    body = {"model": "tuned", "prompt": SORT}
    job.write([{"custom_id": "a", "url": "/v1/completions", "body": body}])
    job.run("--served-model-name", "tuned")
    engine.copy_adapter("fr", "tuned")
    job.refuses("the base model as 'tuned'", "--resume")
    engine.unload_adapter("tuned")


@pytest.mark.parametrize(
    ("event", "status", "cause"),
    [
        (lambda engine: signal.raise_signal(signal.SIGTERM), 75, "stopped by SIGTERM"),
        (lambda engine: engine.abort(), 1, "aborted the request of line 2"),
        (lambda engine: engine.push_adapter("live", bundled.FRENCH_ADAPTER), 1, "changed the weights"),
    ],
    ids=["signal", "abort", "push"],
)
def test_an_interrupted_job_writes_only_whole_results_of_its_weights(job, engine, monkeypatch, event, status, cause):
    engine.push_adapter("live", bundled.FRENCH_ADAPTER)
    request = {"prompt_token_ids": [1, 5], "adapter": "live", "ignore_eos": True}
    job.write([request | {"max_tokens": 1}, request | {"max_tokens": 50}])
    answer = MoietyFormat.answer

    async def answer_after_event(form, request):
        """The event comes once the first request has its result, and the second waits in the engine's queue."""
        if request.line == 1:
            return await answer(form, request)
        while not job.output.stat().st_size:
            await asyncio.sleep(0.01)
        engine.pause()
        try:
            results = asyncio.create_task(answer(form, request))
            while not engine.status().waiting:
                await asyncio.sleep(0.01)
            event(engine)
            await asyncio.sleep(0.01)
        finally:
            engine.resume()
        return await results

    with monkeypatch.context() as patch:
        patch.setattr(MoietyFormat, "answer", answer_after_event)
        assert [result["id"] for result in job.run(status=status)] == [1] and cause in job.said
    if "weights" in cause:
        job.refuses("computed with adapter_hash", "--resume")
    else:
        assert [len(result["token_ids"]) for result in job.run("--resume")] == [1, 50]
