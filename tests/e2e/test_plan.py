"""`moiety plan`."""

import json
from xml.etree import ElementTree

import pytest

from rig.engine import run_engine


@pytest.fixture
def plan(tmp_path):
    """`plan(text of the loads, flags...)` returns the status, the output, and the map as [layer][rank][slot]."""

    def run(loads, *flags):
        source, target = tmp_path / "loads", tmp_path / "map.json"
        source.write_bytes(loads.encode())
        status, output = run_engine("plan", "--loads", source, "--output", target, *flags)
        layers = json.loads(target.read_text())["layer_list"] if target.exists() else []
        return status, output, [[device["device_expert"] for device in layer["device_list"]] for layer in layers]

    return run


def test_it_prints_figures_and_draws_them(plan, tmp_path):
    status, output, [layer] = plan("8,7,6,5,4,0\n", "--ranks", 2, "--slots", 6, "--heatmap", tmp_path / "loads.svg")
    assert status == 0 and sorted(map(sorted, layer)) == [[0, 1, 5], [2, 3, 4]]
    assert "imbalance before   1.4000" in output and "imbalance after    1.0000" in output
    cells = [title.text for title in ElementTree.parse(tmp_path / "loads.svg").iterfind(".//{*}title")]
    assert [cell.split(": ")[1] for cell in cells] == ["1.400", "0.600", "1.000", "1.000"]


def test_a_file_saved_on_windows_gives_the_clean_files_map(plan):
    flags = ["--ranks", 2, "--slots", 6]
    clean = plan("90,10,30,5\n1,50,2,70\n", *flags)
    saved = plan("\ufeffa,b,c,d\r\n90,10,30,5\r\n\r\n1,50,2,70\r\n\r\n", *flags)
    assert clean[0] == saved[0] == 0 and clean[2] == saved[2]


def test_it_improves_the_current_map_in_place_up_to_the_target(plan, tmp_path):
    flags = ["--ranks", 2, "--slots", 4]
    assert plan("0,0,0,0", *flags)[2] == [[[0, 1], [2, 3]]]
    flags += ["--current", tmp_path / "map.json"]
    assert plan("700,600,400,300", *flags, "--target", 1.5)[2] == [[[0, 1], [2, 3]]]
    assert plan("700,600,400,300", *flags)[2] in ([[[2, 1], [0, 3]]], [[[0, 3], [2, 1]]])


def test_groups_stay_on_a_node_and_shared_experts_need_not(plan):
    flags = ["--ranks", 4, "--slots", 12, "--nodes", 2, "--groups", 4, "--num-shared-experts", 1]
    _, _, [ranks] = plan("90,10,20,30,5,5,60,40,130", *flags)
    first, second = ({expert // 2 for rank in node for expert in rank} for node in (ranks[:2], ranks[2:]))
    assert first & second == {4}


@pytest.mark.parametrize(
    ("loads", "flags", "message"),
    [
        ("5,2,3", ["--ranks", 2, "--slots", 2], "2 expert slots cannot hold 3 experts"),
        ("5,2,3", ["--ranks", 2, "--slots", 5], "do not divide among 2 ranks"),
        ("5,2,3", ["--ranks", 1, "--slots", 2**30], "more than the limit"),
        ("5,2,3", ["--ranks", 2, "--slots", 4, "--target", 0.02], "--target"),
        ("5,2\n3,x", ["--ranks", 2, "--slots", 2], "line 2, column 2"),
        ("5;2\n3;4", ["--ranks", 2, "--slots", 2], "with commas between them"),
    ],
)
def test_bad_input_is_named_and_writes_no_map(plan, loads, flags, message):
    status, output, layers = plan(loads, *flags)
    assert status != 0 and message in output and not layers
