import json
import os
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import zarr

from tests.arrays import assert_same
from tests.labels.cells import write_cells

posix = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal and resource limits")


def test_info_lists_the_arrays(run, data):
    assert "x        (600, 4)  float32  9.6 kB" in run("info big.h5").stdout
    listed = json.loads(run("info big.h5 --json").stdout)["arrays"]
    assert [(each["dataset"], each["shape"]) for each in listed] == [("x", [600, 4]), ("y", [600])]


def test_info_shows_the_cost_of_a_sample_and_the_clusters(run, data):
    facts = json.loads(run("info big.h5 -d x -c y -n 1 --json").stdout)
    assert (facts["shape"], facts["dtype"], facts["layout"]["chunks"]) == (
        [600, 4],
        "float32",
        [10, 4],
    )
    assert facts["clusters"][0] == {"label": -1, "size": 30}
    text = run("info big.h5 -d x -c y -n 1").stdout
    assert "touch 1 of 60 chunks (160 B)" in text
    assert "2         560  93.33%" in text


def test_info_shows_the_only_array_even_if_it_is_empty(run):
    np.save("x.npy", np.empty((0, 3)))
    assert "shape    (0, 3)" in run("info x.npy").stdout


def test_info_names_the_obs_columns_and_counts_missing_labels(run, tmp_path):
    path = write_cells(tmp_path / "cells.h5ad", "current")
    assert "obs columns: kind, age, note" in run("info", path).stdout
    facts = json.loads(run("info --json -c kind", path).stdout)
    assert (facts["dataset"], facts["sparse"], facts["missing_labels"]) == ("X", True, 1)


def test_convert_passes_on_its_options(run, data):
    command = "convert big.h5 big.zarr -d x --chunks 7,-1 --zarr-format 2 --compressors none"
    assert "big.zarr" in run(command).stdout
    array = zarr.open_array("big.zarr", mode="r")
    assert (array.chunks, array.metadata.zarr_format, array.compressors) == ((7, 4), 2, ())
    assert_same(array[:], data)
    assert "--overwrite" in run("convert big.h5 big.zarr", status=1).stderr
    run("convert big.h5 big.zarr --overwrite --chunks 5 --shards 100")
    assert zarr.open_group("big.zarr", mode="r")["x"].shards == (100, 4)
    assert "100,-1" in run("convert big.h5 b.zarr --chunks many", status=2).stderr


def test_the_demo_prints_its_results_and_leaves_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    printed = run("demo --rows 20000").stdout
    for part in ("Selection of 1,000 rows from 20,000", "rare", "ReadPlan: direct", "stock dask"):
        assert part in printed
    assert not os.listdir()


def test_the_demo_fails_if_the_rows_differ(run, monkeypatch):
    from dask_sampling import take

    monkeypatch.setattr(
        "dask_sampling.cli.demo.take", lambda darr, rows: take(darr, [0] * len(rows))
    )
    assert "differs from stock dask" in run("demo --rows 10000", status=1).stderr


def program(setup, command):
    """The command line as a program with no extras, after some lines of Python."""
    script = (
        "import runpy, sys\n"
        "sys.modules.update(dict.fromkeys(['pandas', 'pyarrow', 'anndata', 'scipy']))\n"
        f"{setup}\nrunpy.run_module('dask_sampling', run_name='__main__')"
    )
    return [sys.executable, "-c", script, *command.split()]


def test_help_loads_no_format_library():
    setup = "sys.modules.update(dict.fromkeys(['h5py', 'zarr', 'blosc2', 'distributed', 'rich']))"
    done = subprocess.run(program(setup, "--help"), capture_output=True, text=True, check=True)
    assert "Usage: dask-sampling" in done.stdout


def test_rows_are_saved_without_extras_and_a_pipe_gets_no_bar(tmp_path):
    write_cells(tmp_path / "cells.h5ad", "linked")
    command = program("", "sample cells.h5ad -c kind --exclude= -o small.h5")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "Saved 11 rows to small.h5.\n")


@posix
def test_a_full_disk_gets_a_short_message_and_leaves_nothing(tmp_path, data):
    setup = (
        "import resource; sys.dont_write_bytecode = True\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    )
    command = program(setup, "sample big.h5 -d x -c y -o out.h5")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr == f"Error: {tmp_path / 'out.h5'} was not saved: File too large.\n"
    assert (done.returncode, os.listdir(tmp_path)) == (1, ["big.h5"])


@posix
def test_a_terminal_shows_a_bar_and_ctrl_c_ends_a_slow_read_at_once(tmp_path, data):
    setup = (
        "import signal, time, dask_sampling.graph.tasks as tasks\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "tasks.read_latest = lambda *args: time.sleep(60)"
    )
    screen, terminal = os.openpty()
    command = program(setup, "sample big.h5 -d x -c y -o out.h5")
    settings = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=tmp_path, stderr=terminal, env=settings) as process:
        os.close(terminal)
        try:
            shown = b""
            while shown.count(b"Saving") < 3:
                shown += os.read(screen, 4096)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
            while b"Interrupted." not in shown:
                shown += os.read(screen, 4096)
        finally:
            process.kill()
            os.close(screen)
    assert b"Traceback" not in shown
    assert os.listdir(tmp_path) == ["big.h5"]


def pressing_ctrl_c(module, times=1):
    """Lines of Python that press Ctrl-C as ``module`` is imported."""
    return (
        "import signal, time\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def press(event, arguments):\n"
        f"    if event == 'import' and arguments[0] == {module!r}:\n"
        f"        for _ in range({times}): signal.raise_signal(signal.SIGINT); time.sleep(0.002)\n"
        "sys.addaudithook(press)\n"
    )


@posix
@pytest.mark.parametrize("module", ["click", "numpy", "dask.array"])
def test_ctrl_c_while_the_command_starts_prints_no_traceback(tmp_path, module):
    command = program(pressing_ctrl_c(module), "demo")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 130
    assert done.stderr.strip() in ("Interrupted.", "Aborted!")


@posix
def test_ctrl_c_while_the_options_are_parsed_has_the_same_status():
    setup = (
        "import click, signal\n"
        "click.Group.parse_args = lambda *_: signal.raise_signal(signal.SIGTERM)"
    )
    done = subprocess.run(program(setup, "demo"), capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (130, "Aborted!")


@posix
def test_presses_that_wait_for_an_import_count_once_and_spare_the_tidying(tmp_path):
    (tmp_path / "slow.py").write_text("import later")
    (tmp_path / "later.py").touch()
    setup = pressing_ctrl_c("later", times=5) + (
        "import dask_sampling.cli.main as main\n"
        "def work(**_):\n"
        "    try: import slow; time.sleep(20)\n"
        "    finally: time.sleep(0.1); print('tidied', flush=True)\n"
        "main.cli = work"
    )
    done = subprocess.run(program(setup, "demo"), cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, "tidied\n", "Interrupted.\n")


@posix
def test_ctrl_c_inside_a_finaliser_is_not_lost(tmp_path):
    setup = (
        "import signal, time, dask_sampling.cli.main as main\n"
        "class Finalised:\n"
        "    def __del__(self): signal.raise_signal(signal.SIGTERM)\n"
        "main.cli = lambda **_: (bool(Finalised()), time.sleep(20))"
    )
    done = subprocess.run(program(setup, "demo"), cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")
