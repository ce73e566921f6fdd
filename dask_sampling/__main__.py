"""Runs the command line as a program. Nothing slow is imported before Ctrl-C is in hand."""

from __future__ import annotations

import os
import signal
import sys
import threading
from types import FrameType

from dask_sampling.cli import INTERRUPTED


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
    except SystemExit as stop:
        # While click still parses, it turns Ctrl-C into an exit of its own.
        cause = getattr(stop.__context__, "__cause__", None)
        if stop.code != INTERRUPTED and not isinstance(cause, KeyboardInterrupt):
            raise
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Nothing is left to tidy as Python ends.
    # Python would wait for the threads that are still reading.
    sys.stderr.flush()
    os._exit(INTERRUPTED)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Wait out an import: it may swallow the interrupt, or turn it into an error of its own."""
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if frame is None or not _interrupt_again(number):
        raise KeyboardInterrupt


def _on_swallowed(swallowed: sys.UnraisableHookArgs) -> None:
    """Python prints and drops an interrupt that meets a finaliser."""
    if swallowed.exc_type is not KeyboardInterrupt or not _interrupt_again(signal.SIGTERM):
        sys.__unraisablehook__(swallowed)


def _interrupt_again(number: int) -> bool:
    """Signal this thread in a moment, if the system can."""
    if not hasattr(signal, "pthread_kill"):
        return False
    again = threading.Timer(0.01, signal.pthread_kill, [threading.get_ident(), number])
    again.daemon = True
    again.start()
    return True


if __name__ == "__main__":
    main()
