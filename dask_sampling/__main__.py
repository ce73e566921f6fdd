"""Runs the command line as a program. Nothing slow is imported before Ctrl-C is in hand."""

from __future__ import annotations

import os
import signal
import sys
from types import FrameType

from dask_sampling.cli import INTERRUPTED

_RETRY_SECONDS = 0.01
_signalled = False


def main() -> None:
    # A batch system stops a job with SIGTERM, which must also remove a half-written output.
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt)
    sys.unraisablehook = _on_swallowed
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        from dask_sampling.cli.main import cli

        cli(prog_name="dask-sampling")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    except SystemExit:
        # While click parses, it turns Ctrl-C into an exit that looks like any failure.
        if not _signalled:
            raise
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Nothing is left to tidy as Python ends.
    # Python would wait for the threads that are still reading.
    sys.stderr.flush()
    os._exit(INTERRUPTED)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Wait out an import: it may swallow the interrupt, or turn it into an error of its own."""
    global _signalled
    _signalled = True
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if frame is None or not _interrupt_in(_RETRY_SECONDS):
        _interrupt_in(0)  # An earlier press must not break into the tidying.
        raise KeyboardInterrupt


def _on_swallowed(swallowed: sys.UnraisableHookArgs) -> None:
    """Python prints and drops an interrupt that meets a finaliser."""
    if swallowed.exc_type is not KeyboardInterrupt or not _interrupt_in(_RETRY_SECONDS):
        sys.__unraisablehook__(swallowed)


def _interrupt_in(seconds: float) -> bool:
    """Set the process's one timer, if the system has it. Zero cancels it."""
    if not hasattr(signal, "setitimer"):
        return False
    signal.signal(signal.SIGALRM, _interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    return True


if __name__ == "__main__":
    main()
