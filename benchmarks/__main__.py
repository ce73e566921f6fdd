"""Run benchmarks and rewrite their parts of the performance page.

A benchmark is a module ``bench_<name>`` with ``run(settings) -> list[Section]``.
"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import platform
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import Settings

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
PACKAGES = [
    "numpy",
    "dask",
    "h5py",
    "tables",
    "zarr",
    "tensorstore",
    "blosc2",
    "pandas",
    "polars",
    "duckdb",
    "pyarrow",
    "anndata",
    "rasterio",
]


def machine() -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return (
        f"Every figure was measured on {os.cpu_count()} cores of {platform.system()} "
        f"{platform.machine()}, with Python {platform.python_version()}, {versions}."
    )


def rewrite(name: str, parts: list[str]) -> None:
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    part = "\n".join([opening, *parts, closing])
    page = PAGE.read_text(encoding="utf-8")
    page, found = re.subn(f"{opening}.*{closing}", lambda _: part, page, flags=re.DOTALL)
    PAGE.write_text(page if found else f"{page}\n{part}\n", encoding="utf-8")


def main() -> None:
    modules = [module.name for module in pkgutil.iter_modules([str(HERE)])]
    known = [name.removeprefix("bench_") for name in modules if name.startswith("bench_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--quick", action="store_true", help="small arrays; write nothing")
    parser.add_argument("--no-write", action="store_true", help="leave the page as it is")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(tempfile.gettempdir()) / "dask-sampling-bench",
        help="where the arrays are built and kept",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no benchmark called {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) if options.quick else options.folder
        docs = None if options.quick or options.no_write else PAGE.parent
        settings = Settings(folder, options.quick, docs)
        for name in options.names or known:
            sections = importlib.import_module(f"benchmarks.bench_{name}").run(settings)
            print("\n".join(section.markdown() for section in sections), flush=True)
            if docs:
                rewrite(name, [each.markdown() for each in sections if not each.printed_only])
                rewrite("machine", [machine()])


if __name__ == "__main__":
    main()
