"""`moiety generate`: its files, its signals and its command line."""

import codecs
import gzip
import json
import os
import random
import re
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

from moiety.bundled import MODEL
from moiety.launcher import engine_command, engine_environment
from rig.engine import random_requests, run_engine

FLAGS = ["--model", MODEL, "--device", "cpu", "--deterministic", "--num-gpu-blocks-override", 64, "--max-num-seqs", 4]
FLAGS += ["--threads", 1]


def as_text(requests):
    return "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests)


def rows(path):
    return sorted(path.read_text().splitlines())


def run(folder, *flags, ranks=1, output="out.jsonl"):
    return run_engine(
        "generate", *FLAGS, "--input", folder / "in.jsonl", "--output", folder / output, *flags, ranks=ranks
    )


def start(source, output, *flags, ranks=1, stderr=subprocess.PIPE, **options):
    arguments = map(str, ["generate", *FLAGS, "--input", source, "--output", output, *flags])
    command = engine_command(list(arguments), ranks=ranks)
    return subprocess.Popen(command, env=engine_environment(), stderr=stderr, text=True, **options)


def wait_for_lines(path, count, pause=0.005):
    deadline = time.monotonic() + 120
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert time.monotonic() < deadline
        time.sleep(pause)


@pytest.fixture
def folder(tmp_path):
    """Holds in.jsonl and its results, whole.jsonl."""
    folder = tmp_path / "odd 'name' é $x"
    folder.mkdir()
    (folder / "in.jsonl").write_text(as_text(random_requests(6, n=3)))
    assert run(folder, output="whole.jsonl")[0] == 0
    return folder


def test_saved_forms_give_the_clean_result(tmp_path):
    # Long enough that characters and line ends straddle the reader's blocks.
    requests = [dict(id=f"{i}" + "😀é" * 150, prompt_token_ids=[5, i], max_tokens=1, seed=i) for i in range(120)]
    text = as_text(requests)
    crlf = text.replace("\n", "\r\n")
    forms = [
        text.encode(),
        codecs.BOM_UTF8 + crlf.encode(),
        text.replace("\n", "\r").encode(),
        ("\n" + text.replace("\n", " \n\t\n\ufeff")).encode(),
        text.rstrip().encode(),
        as_text(request | dict(adapter=None, top_k=-1.0) for request in requests).encode(),
    ]
    for number, form in enumerate(forms):
        (tmp_path / "in.jsonl").write_bytes(form)
        status, output = run(tmp_path, output=f"{number}.jsonl")
        assert status == 0, output
        assert rows(tmp_path / f"{number}.jsonl") == rows(tmp_path / "0.jsonl"), number
    assert {json.loads(row)["id"] for row in rows(tmp_path / "0.jsonl")} == {request["id"] for request in requests}


TEXT = as_text([dict(id="a", prompt_token_ids=[5], max_tokens=1), dict(id="é", prompt_token_ids=[5], max_tokens=1)])
WIDE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]


@pytest.mark.parametrize(
    "content, line",
    [pytest.param(TEXT.encode(encoding), 1, id=encoding) for encoding in WIDE]
    + [
        pytest.param(TEXT.encode("cp1252"), 2, id="cp1252"),
        pytest.param(TEXT.encode() + TEXT.encode("utf-16"), 3, id="joined"),
        pytest.param(gzip.compress(TEXT.encode(), mtime=0), 1, id="gzip"),
    ],
)
def test_an_input_that_is_not_utf8_is_refused_with_the_cure(tmp_path, content, line):
    (tmp_path / "in.jsonl").write_bytes(content)
    (tmp_path / "out.jsonl").write_text("earlier")
    status, output = run(tmp_path, "--overwrite")
    assert status == 1 and all(part in output for part in (f"line {line}:", "not UTF-8", "iconv", "unpack")), output
    assert (tmp_path / "out.jsonl").read_text() == "earlier"


def test_a_value_of_the_wrong_type_is_never_converted(tmp_path):
    wrong = {
        "prompt_token_ids entry 0 must be a whole number, not an array": dict(prompt_token_ids=[[5, 6], [7]]),
        "prompt_token_ids entry 1 must be a whole number, not null": dict(prompt_token_ids=[5, None]),
        "prompt_token_ids must be a list, not 5": dict(prompt_token_ids=5),
        "prompt_token_ids is missing": dict(prompt_token_ids=None),
        'max_tokens must be a whole number, not "8"': dict(max_tokens="8"),
        "max_tokens must be a whole number, not 1.5": dict(max_tokens=1.5),
        "n must be a whole number, not true": dict(n=True),
        'temperature must be a number, not "0,7"': dict(temperature="0,7"),
        "temperature must be below": dict(temperature=1e300),
        'ignore_eos must be true or false, not "false"': dict(ignore_eos="false"),
        "seed must be a whole number of 64 bits": dict(seed=2**64),
        "adapter must be a string, not 1": dict(adapter=1),
        'unknown field "maxTokens"; did you mean "max_tokens"': dict(maxTokens=1),
        'unknown field "stream"': dict(stream=True),
        "the engine takes prompt_token_ids": dict(prompts=[dict(token_ids=[5])]),
    }
    lines = [dict(id=cause, prompt_token_ids=[5], max_tokens=1) | fields for cause, fields in wrong.items()]
    (tmp_path / "in.jsonl").write_text(as_text(lines))
    assert run(tmp_path)[0] == 1
    errors = {row["id"]: row.get("error", "") for row in map(json.loads, rows(tmp_path / "out.jsonl"))}
    assert errors.keys() == wrong.keys() and not {cause: said for cause, said in errors.items() if cause not in said}


def test_ids_come_back_exactly_as_given_and_resume(tmp_path):
    rng = random.Random(0)
    ids = ["7", '"7"', "-7", "1.50", "1e3", "0.1000000000000000055", '""', r'"a\"b\\c\n"', '"😀"']
    ids += [str(2**bits + step) for bits in (53, 63, 64) for step in (-1, 0, 1)]
    ids += [str(rng.choice([-1, 1]) * rng.getrandbits(bits)) for bits in range(65, 900, 90)]
    (tmp_path / "in.jsonl").write_text(
        "".join(f'{{"top_p": 0.5, "id": {id}, "prompt_token_ids": [5], "max_tokens": 1, "seed": 1}}\n' for id in ids)
    )
    assert run(tmp_path)[0] == 0
    whole = rows(tmp_path / "out.jsonl")
    assert sorted(re.match(r'{"id":(.*?),"index"', row)[1] for row in whole) == sorted(ids)
    (tmp_path / "out.jsonl").write_text("".join(row + "\n" for row in whole[::2]))
    assert run(tmp_path, "--resume")[0] == 0
    assert rows(tmp_path / "out.jsonl") == whole


@pytest.mark.parametrize("first, second", [('"a"', r'"\u0061"'), (2**70, 2**70), ("1.5", "1.50"), (3, "null")])
def test_a_repeated_id_is_refused_before_anything_runs(tmp_path, first, second):
    lines = (f'{{"id": {id}, "prompt_token_ids": [5], "max_tokens": 1}}\n' for id in (first, '"other"', second))
    (tmp_path / "in.jsonl").write_text("".join(lines))
    status, output = run(tmp_path)
    assert status == 1 and re.search("line 3 repeats the id .* of line 1", output), output
    assert not (tmp_path / "out.jsonl").exists()


def test_a_repeated_id_in_a_pipe_stops_the_job_and_leaves_it_resumable(folder):
    text = (folder / "in.jsonl").read_text()
    with start("/dev/stdin", folder / "out.jsonl", stdin=subprocess.PIPE) as job:
        output = job.communicate(text + text, timeout=120)[1]
    assert job.returncode == 1 and 'line 7 repeats the id "0" of line 1' in output, output
    assert run(folder, "--resume")[0] == 0
    assert rows(folder / "out.jsonl") == rows(folder / "whole.jsonl")


def test_nothing_is_overwritten_unasked(folder):
    (folder / "notes").write_text("mine")
    (folder / "request").write_text('{"id":1,"prompt_token_ids":[1]}')
    (folder / "link").symlink_to("in.jsonl")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for output, flags, cause in [
        ("whole.jsonl", [], "--overwrite"),
        ("link", ["--overwrite"], "is the input"),
        ("notes", ["--resume"], "not a result"),
        ("request", ["--resume"], "not a result"),
        ("new", ["--report", folder / "notes"], "not a report"),
        ("new", ["--report", folder / "new"], "of its own"),
        ("new", ["--report", folder / "missing/report"], "cannot write"),
        ("whole.jsonl", ["--overwrite", "--model", folder / "missing"], "missing"),
    ]:
        status, said = run(folder, *flags, output=output)
        assert status == 1 and cause in said, said
        assert {path: path.read_bytes() for path in folder.iterdir()} == before
    for flag in ("--overwrite", "--resume"):
        assert run(folder, flag, "--report", folder / "report", output="notes")[0] == 0
        assert rows(folder / "notes") == rows(folder / "whole.jsonl")


def test_resume_from_any_byte_loses_and_repeats_nothing(folder):
    whole = (folder / "whole.jsonl").read_bytes()
    first = whole.index(b"\n")
    cuts = [whole[:size] for size in (0, 3, first, first + 1, len(whole) // 2, len(whole) - 1, len(whole))]
    for cut in [*cuts, whole[: first + 1] + bytes(100)]:
        (folder / "out.jsonl").write_bytes(cut)
        status, output = run(folder, "--resume")
        assert status == 0, output
        assert rows(folder / "out.jsonl") == rows(folder / "whole.jsonl")


def test_resume_remembers_failures(tmp_path):
    (tmp_path / "in.jsonl").write_text(
        '{"prompt_token_ids": []}\n{"id": "a", "prompt_token_ids": [1], "max_tokens": 1}\n'
    )
    for _ in range(2):
        status, output = run(tmp_path, "--resume")
        assert status == 1 and "1 of 2 requests failed" in output and len(rows(tmp_path / "out.jsonl")) == 2


def test_resume_refuses_a_changed_request_but_not_a_respelt_one(folder):
    before = (folder / "whole.jsonl").read_bytes()
    requests = random_requests(6, n=3)
    (folder / "in.jsonl").write_text(
        as_text(dict(reversed(request.items()), temperature=1.0) for request in requests[1:])
    )
    status, output = run(folder, "--resume", output="whole.jsonl")
    assert status == 0 and "1 ids that the input lacks" in output
    requests[3]["prompt_token_ids"][0] ^= 1
    (folder / "in.jsonl").write_text(as_text(requests))
    status, output = run(folder, "--resume", output="whole.jsonl")
    assert status == 1 and "another request than line 4" in output
    assert (folder / "whole.jsonl").read_bytes() == before


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_results_can_share_a_file_with_the_log(folder, name):
    command = engine_command([*map(str, ["generate", *FLAGS, "--input", "in.jsonl", "--output", name])])
    with open(folder / "log", "w") as log:
        print("earlier", file=log, flush=True)
        for flags, status in (([], 0), (["--resume"], 1)):
            done = subprocess.run(command + flags, cwd=folder, stdout=log, stderr=log, timeout=120)
            assert done.returncode == status
    lines = rows(folder / "log")
    assert "earlier" in lines and [line for line in lines if line.startswith("{")] == rows(folder / "whole.jsonl")


@pytest.mark.parametrize(
    "count, message",
    [("099999999", "not 99999999"), ("1e8", "not 100000000"), ("25.6m", "not 25600000"), ("32M", "not 33554432")]
    + [("2.5", "not a whole number"), ("k", "not a number"), ("nan", "not a number")],
)
def test_counts_are_decimal_and_take_suffixes(count, message):
    status, output = run_engine("inspect", "--model", MODEL, "--max-model-len", count)
    assert status == 2 and message in output


@pytest.mark.parametrize("number, ranks", [(signal.SIGTERM, 1), (signal.SIGKILL, 1), (signal.SIGUSR1, 2)])
def test_a_signalled_job_resumes(tmp_path, number, ranks):
    text = as_text(random_requests(24, n=2, lengths=(3, 9)))
    (tmp_path / "in.jsonl").write_text(text)
    assert run(tmp_path, ranks=ranks, output="whole.jsonl")[0] == 0
    os.mkfifo(tmp_path / "pipe")  # Held open, so the job cannot end before the signal.
    with start(tmp_path / "pipe", tmp_path / "out.jsonl", ranks=ranks) as job, open(tmp_path / "pipe", "w") as pipe:
        pipe.write(text)
        pipe.flush()
        wait_for_lines(tmp_path / "out.jsonl", 3)
        job.send_signal(signal.SIGSTOP)
        rival = run(tmp_path, "--resume")
        job.send_signal(signal.SIGCONT)
        job.send_signal(number)
        output = job.communicate(timeout=120)[1]
    assert "another job is writing" in rival[1]
    if number != signal.SIGKILL:
        assert job.returncode == 75 and output.count("--resume continues") == 1, output
    assert run(tmp_path, "--resume", ranks=ranks)[0] == 0
    assert rows(tmp_path / "out.jsonl") == rows(tmp_path / "whole.jsonl")


def test_a_full_disk_is_an_error_that_resume_recovers_from(folder):
    status, output = run(folder, output="/dev/full")
    assert status == 1 and "No space left" in output
    limit = (folder / "whole.jsonl").stat().st_size // 2

    def set_quota():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    with start(folder / "in.jsonl", folder / "out.jsonl", preexec_fn=set_quota) as job:
        assert "File too large" in job.communicate(timeout=120)[1] and job.returncode == 1
    assert run(folder, "--resume")[0] == 0
    assert rows(folder / "out.jsonl") == rows(folder / "whole.jsonl")


def test_a_log_gets_lines_of_progress(tmp_path):
    (tmp_path / "in.jsonl").write_text(as_text(random_requests(5000, max_tokens=100)))
    with start(tmp_path / "in.jsonl", tmp_path / "out.jsonl") as job:
        told = any(re.search(r"\d+ requests done \(\d+%\), \d+ tokens/s", line) for line in job.stderr)
        job.kill()
    assert told


def test_ten_times_the_requests_take_no_more_memory(tmp_path):
    narrow = json.dumps(dict(hidden_size=16, intermediate_size=16, moe_intermediate_size=16, num_hidden_layers=1))
    flags = ["--max-num-seqs", 64, "--load-format", "dummy", "--hf-overrides", narrow]

    def peak_kilobytes(count):
        """Of anonymous memory. How much of the libraries is resident varies from run to run."""
        source, output = (tmp_path / f"{count}.{name}" for name in ("in", "out"))
        source.write_text(as_text(dict(id=f"{i:0900}", prompt_token_ids=[5], max_tokens=1) for i in range(count)))
        peak = 0
        with start(source, output, *flags) as job:
            while job.poll() is None:
                found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())
                peak = max(peak, int(found[1]) if found else 0)
                time.sleep(0.002)
        assert job.returncode == 0 and len(rows(output)) == count
        return peak

    # Their ids alone are 22,000 more. The table of their hashes takes 1,600, and twice that from 28,672 ids.
    assert peak_kilobytes(28_000) < peak_kilobytes(2800) + 4096


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["generate", "--modle", "x"], 'did you mean "--model"'),
        (["genrate"], 'did you mean "generate"'),
        (["serve", "--model", "x", "--dtype", "bfloat6"], 'did you mean "bfloat16"'),
        (["serve", "--model", "x", "--max_num_seqs=0"], "--max-num-seqs: must be between 1"),
        (["serve", "--model", "x", "--lora-modules", "folder"], "NAME=DIR"),
        (["generate", "--model", "x", "--input", "y"], "--output is required"),
    ],
)
def test_a_bad_command_line_is_explained(arguments, cause):
    status, output = run_engine(*arguments)
    assert status == 2 and cause in output, output


def test_ranks_speak_once_and_must_have_the_same_flags():
    status, output = run_engine("serve", "--prot", 1, ranks=2)
    assert status == 2 and output.count('did you mean "--port"') == 1, output
    second = [":", "-n", 1, engine_command([])[0], "serve", "--model", "x", "--threads", 2]
    status, output = run_engine("serve", "--model", "x", "--threads", 1, *second, ranks=2)
    assert status == 2 and output.count('rank 2 was started with "--threads 2"') == 1, output
