"""Starting, finding and ending engines, and the command line."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

import moiety
from moiety import bundled, cli
from moiety.launcher import engine_command, engine_environment

CPU = ["--device", "cpu"]


def python(*arguments, stdin="", launcher=()):
    command = [*launcher, sys.executable, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120, env=engine_environment())


def assert_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_failed_start_raises_the_engines_message(tmp_path, monkeypatch):
    with pytest.raises(moiety.Error, match=r"config\.json.*\Z"):
        moiety.launch(tmp_path, ranks=2, quiet=True)
    monkeypatch.setenv("MOIETY_BIN", str(tmp_path / "absent"))
    with pytest.raises(moiety.Error, match="MOIETY_BIN"):
        moiety.launch(bundled.MODEL)


def test_a_trainer_under_srun_can_launch(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    with moiety.launch(bundled.MODEL, args=CPU) as engine:
        assert engine.status().ranks == 1


def test_closing_lets_the_ranks_end_in_good_order():
    with moiety.launch(bundled.MODEL, ranks=2, args=CPU) as engine:
        ranks = psutil.Process(engine.process.pid).children()
        ranks[1].suspend()  # For longer than a signalled mpirun would wait.
        threading.Timer(2.5, ranks[1].resume).start()
    assert engine.process.returncode == 0
    assert_gone(ranks)


def test_the_ranks_end_with_a_killed_trainer():
    program = f"e = moiety.launch(bundled.MODEL, ranks=2, args={CPU}); print(e.process.pid, flush=True); input()"
    command = [sys.executable, "-c", f"import moiety; from moiety import bundled; {program}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        mpirun = psutil.Process(int(trainer.stdout.readline()))
        ranks = mpirun.children()
        trainer.send_signal(signal.SIGKILL)
    assert len(ranks) == 2
    assert_gone([mpirun, *ranks])


def test_a_trainer_under_mpirun_can_launch():
    program = (
        f"import moiety; from moiety import bundled; print(moiety.launch(bundled.MODEL, ranks=2, args={CPU}).status())"
    )
    done = python("-c", program, launcher=["mpirun", "-n", "1"])
    assert "ranks: 2" in done.stdout, done.stderr


def test_a_client_notices_a_restart_and_a_stale_ready_file_is_waited_out(tmp_path):
    with moiety.launch(bundled.MODEL, args=CPU) as first:
        client = moiety.Client(first.address)
        client.status()
    with pytest.raises(moiety.Error) as failure:
        client.status()
    assert failure.value.code == grpc.StatusCode.UNAVAILABLE

    ready = tmp_path / "ready"
    ready.write_text(first.address)
    with pytest.raises(moiety.Error, match="no engine"):
        moiety.Client.from_ready_file(ready, timeout=0.2)
    port = first.address.rpartition(":")[2]
    command = engine_command(["serve", "--model", str(bundled.MODEL), "--port", port, "--ready-file", str(ready), *CPU])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(moiety.Client.from_ready_file, ready, timeout=60)
        with subprocess.Popen(command, env=engine_environment()) as second:
            try:
                with waiting.result() as fresh:
                    assert fresh.generate([[1]], max_tokens=1)
                grpc.channel_ready_future(client.connection.channel).result(timeout=30)
                for call in (lambda: client.generate([[1]]), lambda: client.push_adapter("a", bundled.SHOUT_ADAPTER)):
                    with pytest.raises(moiety.Restarted):
                        call()
            finally:
                second.terminate()


def test_commands_push_generate_chat_and_report():
    with moiety.launch(bundled.MODEL, args=CPU) as engine:

        def command(*arguments, **options):
            return python("-m", "moiety", *arguments, "--address", engine.address, **options)

        assert "version 7" in command("push", bundled.FRENCH_ADAPTER, "--adapter", "fr", "--version", 7).stdout
        assert "version 1" in command("push", bundled.MODEL).stdout
        assert json.loads(command("status").stdout)["base_version"] == 1
        answer = command("generate", "Sort two one six.", "--adapter", "fr", "--temperature", 0)
        assert answer.stdout == "Triés: un deux six.\n"
        chat = command("chat", "--temperature", 0, stdin="Count from two to four.\n\nWhat is two plus one?\n")
        assert chat.stdout == "Counting: two three four.\nWell, two plus one is three.\n"
        refused = command("push", bundled.FRENCH_ADAPTER)
        assert refused.returncode == 1 and "--adapter NAME" in refused.stderr and "Traceback" not in refused.stderr


def test_the_push_command_takes_another_config_only_on_purpose():
    with moiety.launch(bundled.MODEL, args=[*CPU, "--hf-overrides", '{"rms_norm_eps": 0.125}']) as engine:
        push = "-m", "moiety", "push", bundled.MODEL, "--address", engine.address
        refused = python(*push)
        assert refused.returncode == 1 and "rms_norm_eps" in refused.stderr
        assert "version 1" in python(*push, "--allow-mismatch").stdout


def test_a_misspelt_flag_or_field_is_named_with_the_nearest(capsys):
    for arguments, hint in [(["status", "--wacth"], "--watch"), (["chat", "--api-key", "secret"], "--api-key-file")]:
        with pytest.raises(SystemExit, match="2"):
            cli.main(arguments)
        said = capsys.readouterr().err
        assert f"no flag {arguments[1]}; did you mean {hint}?" in said and "secret" not in said
    with moiety.launch(bundled.MODEL, args=CPU) as engine, pytest.raises(moiety.Error, match="mean max_tokens"):
        engine.generate([[1]], max_token=1)


def test_the_demo_runs_without_pytorch():
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('moiety', run_name='__main__')"
    done = python("-c", program, "demo")
    assert done.returncode == 0, done.stdout + done.stderr
    assert 0 < done.stdout.index("policy v1") < done.stdout.index("policy v2")
