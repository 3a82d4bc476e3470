"""`moiety check` on one host. test_network.py and test_slurm.py run it on two."""

import pytest

from rig.check import Checked
from rig.engine import run_engine
from rig.faults import plant


def check(*flags, ranks, device="cpu"):
    return Checked(*run_engine("check", "--device", device, *flags, ranks=ranks, timeout=60))


def test_a_healthy_job_has_a_row_for_every_link_and_collective(device):
    checked = check("-tp", 2, "-dp", 2, ranks=4, device=device)
    library, small = ("MPI", "MPI") if device == "cpu" else ("NCCL", "peer memory")
    if device == "cpu":
        checked.assert_passed()
    else:
        checked.assert_intact()
        assert checked.row("Host to GPU").ok and checked.row("Links within a host").path.startswith("NCCL: ")
        assert (checked.status != 0) == bool(checked.warnings)  # Ranks that share a GPU get one.
    assert checked.row("Control messages").path == "MPI"
    assert checked.row("Pushes to").path == "TCP to 127.0.0.1 over lo"
    assert checked.row("Links within a host, median of 6").path.startswith(library)
    assert [row.path for what, row in checked.rows.items() if what.startswith("Token exchange")] == [small] * 2
    for operation in ("All-reduce", "All-gather"):
        for group in ("all ranks", "TP groups of 2"):
            paths = [row.path for what, row in checked.rows.items() if what.startswith(operation) and group in what]
            assert paths == [small, library], checked.output


@pytest.mark.parametrize("ranks_per_host", [1, 2])
def test_a_prefill_is_tried_with_packed_messages_and_in_a_graph(device, ranks_per_host, monkeypatch):
    monkeypatch.setenv("MOIETY_RANKS_PER_HOST", str(ranks_per_host))
    checked = check("-dp", 4, ranks=4, device=device)
    checked.assert_intact()
    assert [row.ok for what, row in checked.rows.items() if what.startswith("Token exchange")] == [True] * 2


def test_one_rank_needs_no_launcher():
    check(ranks=1).assert_passed()


def test_a_wrong_sum_is_a_fault(device, monkeypatch):
    plant("sum-is-wrong", monkeypatch)
    checked = check(ranks=2, device=device)
    assert checked.status != 0 and checked.row("All-gather").ok
    assert checked.faults and checked.faults[0].startswith("All-reduce"), checked.output


def test_a_link_that_corrupts_data_is_named(monkeypatch):
    plant("link-corrupts", monkeypatch)
    checked = check(ranks=3)
    assert checked.status != 0 and not checked.row("Links within a host").ok
    assert "rank 2: wrong data from rank 1, first at byte 1001" in checked.faults[0]


def test_tokens_that_come_back_wrong_are_a_fault(monkeypatch):
    plant("link-loses-data", monkeypatch)
    checked = check("-dp", 3, ranks=3)
    assert checked.row("All-reduce").ok and "came back wrong" in checked.faults[-1], checked.output


def test_a_slow_link_is_named(monkeypatch):
    plant("link-is-slow", monkeypatch)
    checked = check(ranks=4)
    checked.assert_intact()
    assert checked.status != 0 and checked.warnings[0].startswith("the link between ranks 1 and 2 carries")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--interface", "nosuch0"], 'has no address on --interface "nosuch0"; it has lo 127.0.0.1/8'),
        (["--interface", "127.0.0.1"], "or a subnet such as 192.0.2.0/24"),
        (["--interface", "127.0.0.0/33"], "or a subnet such as 192.0.2.0/24"),
        (["--interface", ""], "the name is empty"),
        (["--interface", "lo", "--host", "127.0.0.5"], "cannot go with --host 127.0.0.5"),
        (["-tp", 2], "needs 2 ranks, but the job has 1"),
        (["--model", "x"], 'moiety check has no flag "--model"'),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    checked = check(*flags, ranks=1)
    assert checked.status != 0 and message in checked.output
