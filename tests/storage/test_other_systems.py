"""Reads where Linux's calls are missing or forbidden, or answer as they do on Windows."""

import os
import platform
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from dask_sampling import open_array, take
from tests.arrays import assert_same
from tests.stores import ROWS, VALUES, WRITERS, sample, write


@pytest.fixture
def two_change_times(monkeypatch):
    fstat = os.fstat

    def later(descriptor):
        status = fstat(descriptor)
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_ctime_ns": status.st_ctime_ns + 1000})

    monkeypatch.setattr(os, "fstat", later)


@pytest.mark.parametrize("name", ["npy", "hdf5-scaleoffset", "blosc2", "zarr-shards"])
def test_stat_and_fstat_may_tell_different_change_times(name, tmp_path, two_change_times):
    assert_same(sample(write(tmp_path, name)), VALUES[ROWS])


def test_a_change_is_noticed_all_the_same(tmp_path, two_change_times):
    path = write(tmp_path, "hdf5-gzip")
    planned = take(open_array(path), ROWS)
    write(tmp_path, "hdf5-gzip", VALUES // 9)
    assert_same(planned.compute(), VALUES[ROWS] // 9)


def run(program, folder, **environment):
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)


WITHOUT_LINUX = """
import os, platform, sys
import blosc2, dask.array, distributed, h5py, numpy as np, zarr

def no_proc(event, arguments):
    if event in ("open", "os.scandir", "os.listdir") and str(arguments[0]).startswith("/proc"):
        raise FileNotFoundError(arguments[0])

sys.addaudithook(no_proc)
for name in "pread preadv posix_fadvise register_at_fork sched_getaffinity O_DIRECTORY".split():
    vars(os).pop(name, None)
# Python 3.13 defines this by sched_getaffinity where that exists, and as cpu_count elsewhere.
os.process_cpu_count = os.cpu_count
sys.modules["resource"] = sys.modules["fcntl"] = None
platform.machine = lambda: "AMD64"

from dask_sampling import explain, open_array, take

values, rows = np.load("npy"), np.arange(0, 8000, 97)
handles = [np.load("npy", mmap_mode="r"), h5py.File("hdf5")["x"], blosc2.open("blosc2", mode="r")]
for source in [*sorted(os.listdir()), *handles]:
    planned = take(open_array(source), rows)
    explain(planned, analyze=True)
    print(np.array_equal(planned.compute(), values[rows]))
"""


def test_every_format_reads_without_the_calls_of_linux(tmp_path):
    for name in WRITERS:
        write(tmp_path, name)
    done = run(WITHOUT_LINUX, tmp_path)
    assert done.stdout.split() == ["True"] * (len(WRITERS) + 3), done.stderr


# The process puts itself under a seccomp filter that kills it at io_setup, as a sandbox may.
IN_A_SANDBOX = """
import ctypes, resource, struct, sys
import numpy as np
from dask_sampling import take

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
load, if_equal, give, kill, allow = 0x20, 0x15, 0x06, 0x80000000, 0x7FFF0000
steps = [(load, 0, 0, 0), (if_equal, 0, 1, 206), (give, 0, 0, kill), (give, 0, 0, allow)]
rules = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, no_new_privileges, seccomp = ctypes.CDLL(None).prctl, 38, 22
program = struct.pack("HP", len(steps), ctypes.addressof(rules))
if prctl(no_new_privileges, 1, 0, 0, 0) or prctl(seccomp, 2, program, 0, 0):
    sys.exit(77)
rows = np.arange(0, 8000, 97)
assert np.array_equal(take("npy", rows, parallelism=1).compute(), np.load("npy")[rows])
"""


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the filter is for x86-64"
)
def test_the_switch_keeps_a_sandbox_from_killing_the_process(tmp_path):
    write(tmp_path, "npy")
    unswitched = run(IN_A_SANDBOX, tmp_path, DASK_SAMPLING_IO_SUBMIT="")
    if unswitched.returncode == 77:
        pytest.skip("this kernel takes no filter")
    assert unswitched.returncode == -signal.SIGSYS
    switched = run(IN_A_SANDBOX, tmp_path, DASK_SAMPLING_IO_SUBMIT="0")
    assert switched.returncode == 0, switched.stderr
