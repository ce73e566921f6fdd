"""Damages small files at random, and holds what we read of them against their own libraries.

We may give the original rows, our own error, or just what the format's library gives. All reads run
in forked processes, under a cap on memory and time. For a longer run than the tests make:

    python -m tests.fuzz FOLDER TRIALS [FIRST_SEED [PATTERN]]
"""

import faulthandler
import json
import os
import pickle
import re
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from dask_sampling import SamplingError, take
from tests.specimens import LONGEST_ROW, SPECIMENS, Specimen

SPARE_MEMORY, CPU_SECONDS, SECONDS = 1 << 30, 3, 60


@dataclass(frozen=True)
class Trial:
    specimen: Specimen
    path: Path
    values: np.ndarray
    seed: int

    @property
    def rows(self):
        """All the rows, or a few and the last."""
        count = len(self.values)
        few = np.random.default_rng(self.seed).integers(count, size=3)
        return np.arange(count) if self.seed % 2 else np.append(few, -1)

    @contextmanager
    def damage(self):
        rng = np.random.default_rng([self.seed, 1])
        files = [self.path] if self.path.is_file() else sorted(self.path.rglob("*"))
        files = [file for file in files if file.is_file() and self.specimen.damages(file)]
        file = files[rng.integers(len(files))]
        whole = file.read_bytes()
        how, content = self.specimen.damaged(whole, rng)
        self._write(file, content, 2 * self.seed)
        try:
            yield f"{file.name}: {how}"
        finally:
            self._write(file, whole, 2 * self.seed + 1)

    @staticmethod
    def _write(file, content, time):
        file.write_bytes(content)
        os.utime(file, (time, time))  # a version of its own, and no wait for the clock

    def ours(self):
        try:
            darr = self.specimen.open(self.path)
            if max(darr.shape[1:], default=0) > LONGEST_ROW:
                darr = darr[:, *[slice(LONGEST_ROW)] * (darr.ndim - 1)]
            found = facts(take(darr, self.rows).compute(scheduler="sync"))
        except SamplingError:
            return "refused"
        except Exception as error:
            *_, frame = (at for at in traceback.extract_tb(error.__traceback__) if is_ours(at))
            return f"bare {error!r:.100} at {Path(frame.filename).name}:{frame.lineno}"
        return "original" if found == facts(self.values[self.rows]) else found

    def theirs(self):
        try:
            return facts(self.specimen.library(self.path, self.rows))
        except Exception as error:
            return f"{error!r:.100}"


def is_ours(frame):
    return "dask_sampling" in frame.filename or frame.filename == __file__


def facts(values):
    values = values.toarray() if hasattr(values, "toarray") else values
    values = values[:, *[slice(LONGEST_ROW)] * (values.ndim - 1)]
    content = repr(values.tolist()) if values.dtype.hasobject else values.tobytes()
    return values.shape, values.dtype.str, content


class Worker:
    """A forked process that runs methods of trials, and is replaced when it dies."""

    def __init__(self, log):
        self.log, self.pid = log, None

    def run(self, trial, method):
        if self.pid is None:
            self._start()
        pickle.dump((trial, method), self.requests)
        self.requests.flush()
        try:
            return pickle.load(self.answers)
        except EOFError:
            ending = self.stop()
            where = re.search(r'most recent call first.*\n *File "(.*)', self.log.read_text())
            return f"died with {ending} in {where and where[1]}"

    def stop(self):
        if self.pid is None:
            return None
        os.kill(self.pid, signal.SIGKILL)
        self.requests.close()
        self.answers.close()
        status, self.pid = os.waitpid(self.pid, 0)[1], None
        return os.waitstatus_to_exitcode(status)

    def _start(self):
        (asked, ask), (answered, answer) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.close(ask)
                self._serve(os.fdopen(asked, "rb"), os.fdopen(answer, "wb"))
            finally:
                os._exit(1)
        os.close(asked)
        os.close(answer)
        self.requests, self.answers = os.fdopen(ask, "wb"), os.fdopen(answered, "rb")

    def _serve(self, requests, answers):
        cap = psutil.Process().memory_info().vms + SPARE_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        log = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable(all_threads=False)
        faulthandler.register(signal.SIGPROF, all_threads=False, chain=True)
        while True:
            trial, method = pickle.load(requests)
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            signal.alarm(SECONDS)
            pickle.dump(getattr(trial, method)(), answers)
            answers.flush()
            signal.alarm(0)


def verdict(trial, worker, oracle):
    """Return how a trial ended. One that begins with "FAULT" breaks the rule."""
    ours = worker.run(trial, "ours")
    if ours in ("original", "refused"):
        return ours
    if isinstance(ours, str):
        worker.stop()
        # h5py opens every HDF5 file, and HDF5 itself does not survive all damage.
        is_hdf5s = ours.startswith("died") and "/h5py/" in ours
        if is_hdf5s and str(oracle.run(trial, "theirs")).startswith("died"):
            return "as the library"
        return f"FAULT {ours}"
    theirs = oracle.run(trial, "theirs")
    if isinstance(theirs, str):
        oracle.stop()
        return f"FAULT other rows, where the library gives {theirs}"
    return "as the library" if ours == theirs else "FAULT other rows than the library's"


def main(folder, trials, first_seed=0, pattern=""):
    """Print a line of JSON for each specimen: its verdicts by count, and its faults."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    chosen = {name: each for name, each in SPECIMENS.items() if re.search(pattern, name)}
    written = {name: each.write(folder / name) for name, each in chosen.items()}
    worker, oracle = Worker(folder / "ours.log"), Worker(folder / "theirs.log")
    for name, specimen in chosen.items():
        whole = Trial(specimen, folder / name, written[name], 1)
        assert whole.ours() == "original", (name, whole.ours())
        assert whole.theirs() == facts(whole.values), (name, whole.theirs())
    for name, specimen in chosen.items():
        counts, faults = Counter(), []
        for seed in range(int(first_seed), int(first_seed) + int(trials)):
            trial = Trial(specimen, folder / name, written[name], seed)
            with trial.damage() as how:
                ending = verdict(trial, worker, oracle)
            counts[ending.partition(" ")[0] if ending.startswith("FAULT") else ending] += 1
            if ending.startswith("FAULT"):
                faults.append(f"seed {seed}, {how}: {ending}")
        print(json.dumps({"name": name, "counts": counts, "faults": faults}), flush=True)
    worker.stop()
    oracle.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
