"""What tests need of the package's private names, because no public call can stand in for it.

The names are looked up at use, so that renaming one breaks only the tests that rest on it.
"""

from dataclasses import replace
from pkgutil import resolve_name

from click.testing import CliRunner


def run_command(arguments):
    """Run the command line in this process. The program itself would take over its signals."""
    return CliRunner().invoke(resolve_name("dask_sampling.cli.main:cli"), arguments)


def shorten_waits(patch):
    """Keep the number of attempts at a request, and all but drop the waits between them."""
    failures = resolve_name("dask_sampling.storage.remote.failures")
    patch.setattr(failures, "BACKOFF", [0.001] * len(failures.BACKOFF))


def shrink_sparse_scans(patch, *, values, lines):
    """Scan a small sparse matrix in many pieces, as one of millions of values is."""
    patch.setattr("dask_sampling.formats.sparse._SCAN_VALUES", values)
    patch.setattr("dask_sampling.formats.sparse._SCAN_LINES", lines)


def shrink_label_blocks(patch, *, rows, most_grown):
    """Read a few labels in many blocks and keep none, as tens of millions of labels are read."""
    patch.setattr("dask_sampling.labels.blocks.BLOCK_ROWS", rows)
    patch.setattr("dask_sampling.labels.blocks._MOST_KEPT", 0)
    patch.setattr("dask_sampling.labels.blocks._MOST_GROWN", most_grown)


def between_sparse_members(patch, action):
    """Call ``action`` once, after a sparse matrix's ``indptr`` is read and before its values."""
    source = resolve_name("dask_sampling.formats.sparse:SparseSource")
    read_values = source._lines

    def act_first(*arguments):
        patch.setattr(source, "_lines", read_values)
        action()
        return read_values(*arguments)

    patch.setattr(source, "_lines", act_first)


def has_io_submit():
    io_submit = resolve_name("dask_sampling.storage.io_submit")
    numbers = io_submit._call_numbers()
    return numbers is not None and io_submit._take_context(numbers) is not None


def refuse_system_call(patch, name):
    """Make the kernel refuse ``io_setup`` or ``io_submit``, by calling a number that it lacks."""
    io_submit = resolve_name("dask_sampling.storage.io_submit")
    numbers = io_submit._call_numbers()
    refused = numbers and replace(numbers, **{name.removeprefix("io_"): -1})
    patch.setattr(io_submit, "_idle_contexts", [])
    patch.setattr(io_submit, "_call_numbers", lambda: refused)
