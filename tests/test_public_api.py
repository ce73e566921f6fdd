"""What programs rely on. A line here may be added, and never changed or removed."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest

import dask_sampling
from dask_sampling.cli import main

SIGNATURES = {
    "allocate": "(sizes, N=1000, *, strategy='blend')",
    "balanced_folds": (
        "(labels, k=5, *, groups=None, clusters=None, exclude=None, where=None, data=None, "
        "storage_options=None, rng=None)"
    ),
    "find_clusters": "(darr, k=300, *, rng=None)",
    "Selection.to_frame": "()",
    "balanced_indices": (
        "(labels, N=None, *, per_cluster=None, strategy='blend', clusters=None, exclude=None, "
        "where=None, order='row', rng=None, oversample=False, share_chunks=None)"
    ),
    "balanced_split": (
        "(labels, parts, *, groups=None, strategy='blend', clusters=None, exclude=None, "
        "where=None, order='row', rng=None)"
    ),
    "balanced_take": (
        "(darr, labels, N=None, *, axis=0, parallelism=None, per_cluster=None, "
        "strategy='blend', clusters=None, exclude=None, where=None, order='row', rng=None, "
        "oversample=False, share_chunks=None)"
    ),
    "explain": "(sample, *, analyze=False)",
    "hdf5_to_zarr": (
        "(source, target, *, dataset=None, layout='sampling', chunks=None, shards=None, "
        "compressors='auto', zarr_format=3, overwrite=False, verify=True, storage_options=None)"
    ),
    "iter_batches": (
        "(darr, labels, batch_size, *, n_batches=None, strategy='equal', clusters=None, "
        "exclude=None, where=None, format='numpy', rank=0, world_size=1, rng=None, axis=0, "
        "start_batch=0)"
    ),
    "open_array": "(source, dataset=None, *, chunks='auto', storage_options=None)",
    "open_frames": "(source, *, storage_options=None)",
    "range_array": "(n, *, row_shape=(), chunks='auto')",
    "read_labels": "(source, column=None, *, encoding=None, storage_options=None)",
    "save_sample": (
        "(target, data, rows, *, axis=0, columns=None, join=None, overwrite=False, "
        "storage_options=None)"
    ),
    "subset": "(data, rows, *, axis=0, dim=None, columns=None, join=None, storage_options=None)",
    "take": "(darr, indices, *, axis=0, parallelism=None)",
    "take_points": "(darr, *coords, parallelism=None)",
    "to_zarr": (
        "(source, target, *, dataset=None, layout='sampling', chunks=None, shards=None, "
        "compressors='auto', zarr_format=3, overwrite=False, verify=True, storage_options=None, "
        "skip_unsupported=False)"
    ),
    "window_view": "(darr, size, *, axis=0, before=None, fill=0)",
    "Strata": "(labels, *, exclude=None, where=None)",
    "Strata.draw": (
        "(N=None, *, per_cluster=None, strategy='blend', clusters=None, order='row', rng=None, "
        "oversample=False, share_chunks=None)"
    ),
    "Selection.estimate_mean": "(values)",
    "Selection.plot": "(*, ax=None)",
    "ReadPlan.plot": "(*, ax=None)",
    "Source.read": "(rows)",
    "Source.token": "()",
}
MEMBERS = {
    "ReadPlan": "chunks_total chunks_touched path plot reason tasks",
    "Selection": (
        "chunk_shape clusters coords counts estimate_mean indices labels plot seed shape sizes "
        "to_frame weights"
    ),
    "Source": "chunks dtype read shape token",
    "Strata": "clusters draw shape sizes",
}
FLAGS = {
    "demo": "--rows",
    "info": (
        "file --dataset -d --labels -l --column -c -n --json --storage-option --axis --encoding"
    ),
    "sample": (
        "file --dataset -d --labels -l --column -c -n -N --find-clusters --cluster-on "
        "--per-cluster --strategy --exclude --where --oversample --share-chunks --seed --output -o "
        "--columns --overwrite --dry-run --scheduler --storage-option --axis --join "
        "--skip-unsupported --encoding"
    ),
    "convert": (
        "source target --dataset -d --layout --chunks --shards --compressors --zarr-format "
        "--verify --no-verify --overwrite --scheduler --storage-option --skip-unsupported"
    ),
}


def without_types(function, released):
    """Spell a signature, less the keyword-only options with defaults that came after a release."""
    known = {"self", *re.findall(r"(\w+)=", released)}
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.kind != each.KEYWORD_ONLY or each.default is each.empty or each.name in known
    ]
    return str(inspect.Signature([each for each in parameters if each.name != "self"]))


def test_the_public_names_are_these():
    names = {name.partition(".")[0] for name in [*SIGNATURES, *MEMBERS]}
    assert sorted(dask_sampling.__all__) == sorted({*names, "SamplingError"})


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_is_as_released(name):
    released = SIGNATURES[name]
    assert without_types(attrgetter(name)(dask_sampling), released) == released


def test_the_dataset_for_pytorch_is_as_released():
    pytest.importorskip("torch")
    from dask_sampling.torch import BalancedBatches

    released = (
        "(darr, labels, batch_size, *, n_batches=None, rng=None, strategy='equal', clusters=None, "
        "exclude=None, where=None, format='torch', rank=None, world_size=None, axis=0, "
        "start_batch=0)"
    )
    assert without_types(BalancedBatches.__init__, released) == released
    members = sorted(name for name in vars(BalancedBatches) if not name.startswith("_"))
    assert members == ["classes", "load_state_dict", "set_epoch", "state_dict"]


@pytest.mark.parametrize(
    ("later", "keeps_working"),
    [
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, *, b=1, c: None, False),
        (lambda a, c=2, *, b=1: None, False),
        (lambda a, *, b=2: None, False),
        (lambda a, *, c=1: None, False),
    ],
)
def test_a_signature_may_grow_by_keyword_only_options_and_by_nothing_else(later, keeps_working):
    assert (without_types(later, "(a, *, b=1)") == "(a, *, b=1)") == keeps_working


@pytest.mark.parametrize("name", MEMBERS)
def test_a_class_has_its_released_members(name):
    kind = getattr(dask_sampling, name)
    members = {*dir(kind), *inspect.get_annotations(kind)}
    assert sorted(each for each in members if not each.startswith("_")) == MEMBERS[name].split()


@pytest.mark.parametrize("name", FLAGS)
def test_a_command_has_its_released_flags(name):
    parameters = main.cli.commands[name].params
    flags = [flag for each in parameters for flag in each.opts + each.secondary_opts]
    assert flags == FLAGS[name].split()


def test_importing_loads_no_heavy_library_that_dask_array_does_not():
    program = (
        "import sys, dask.array; before = set(sys.modules); from dask_sampling import *\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    root = Path(__file__).parents[1]
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=root).split()
    assert set(loaded) - sys.stdlib_module_names - {"dask"} == {"dask_sampling"}


def test_no_modules_import_each_other_not_even_inside_functions():
    root, imports = Path(dask_sampling.__file__).parent, {}
    for path in root.rglob("*.py"):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        found = [node for node in nodes if isinstance(node, ast.ImportFrom)]
        modules = {f"{node.module}.{alias.name}" for node in found for alias in node.names}
        imports[name.removesuffix(".__init__")] = modules | {node.module for node in found}
    assert set(imports) <= set(graphlib.TopologicalSorter(imports).static_order())
