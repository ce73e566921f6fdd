import bz2
import csv
import gzip
import io
import lzma
import pickle
import sys
import warnings
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dask_sampling import SamplingError, balanced_indices, read_labels
from dask_sampling.tables.csv.body import Body

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LABELS = ["T cell", "Müller glia", "NA", None, "007", "CD4, naive; old", "None", "T cell"]
ROWS = [[f"c{row}", f"{row}.5", label or ""] for row, label in enumerate(LABELS)]
HEADER = ["cell", "score", "kind"]


def table(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, column=None):
        path = tmp_path / "labels.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_labels(path, column).tolist()

    return read


SAVED = {
    "plain": table(),
    "semicolons": table(delimiter=";"),
    "decimal commas": table(delimiter=";").replace(".5", ",5"),
    "tabs": table(delimiter="\t"),
    "bars": table(delimiter="|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "declared delimiter": "sep=;\n" + table(delimiter=";"),
    "CRLF": table(lineterminator="\r\n"),
    "CR": table(lineterminator="\r"),
    "CRCRLF": table(lineterminator="\r\r\n"),
    "no last line end": table().rstrip(),
    "BOM": table().encode("utf-8-sig"),
    "UTF-16": table(delimiter="\t").encode("utf-16"),
    "UTF-16 LE without BOM": table().encode("utf-16-le"),
    "UTF-16 BE without BOM": table().encode("utf-16-be"),
    "UTF-32": table().encode("utf-32"),
    "Windows-1252": table().encode("cp1252"),
    "decomposed accents": table().replace("ü", "u\u0308"),
    "no-break space": table().replace("T cell", "T\xa0cell", 1),
    "padded with NUL": table().replace("T cell", "T cell\0", 1),
    "title": "Kinds of cell, by hand\n\n" + table(),
    "padded title": "Kinds,,\n,,\n" + table(),
    "title that is the column's name": "kind\n" + table(),
    "notes": "Exported,2024-01-01\nBy,me\n\n" + table(),
    "padded notes": "Exported,2024-01-01,\n" + table(),
    "comments": "# made by a, b, c\n# version 2\n" + table() + "# end\n",
    "commented header": "# " + table(),
    "trailing blank lines": table() + "\n \n\n",
    "trailing empty rows": table() + ",,\n" * 600,
    "footnote": table() + "\nSource: a survey\n",
    "trailing delimiters": table().replace("\n", ",\n"),
    "header in capitals": table([["CELL", " Score", " Kind "], *ROWS]),
    "spaces round cells": table(delimiter="\t").replace("\t", " \t "),
    "R row names": table([HEADER[1:], *ROWS], quoting=csv.QUOTE_ALL),
    "gzip": gzip.compress(table().encode("utf-16"), mtime=0),
    "bzip2": bz2.compress(table().encode()),
    "xz": lzma.compress(table().encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_gives_the_same_labels_however_it_was_saved(read, way):
    assert [read(SAVED[way], column) for column in ("kind", -1, 2)] == [LABELS] * 3


@pytest.mark.parametrize(
    ("content", "column", "labels"),
    [
        (table(ROWS), -1, LABELS),
        ("Kinds,,\n,,\n" + table(ROWS), -1, LABELS),
        (table(ROWS).replace("\n", ",\n"), -1, LABELS),
        ("3\n1\n2\n", None, [3, 1, 2]),
        ("7", None, [7]),
        ("cat\ndog\ncat\n", None, ["cat", "dog", "cat"]),
        ("cat\n" + "dog\n" * 1000 + "cat\n", 0, ["cat", *["dog"] * 1000, "cat"]),
        ("cluster_9\ncluster_1\ncluster_1\n", None, ["cluster_9", "cluster_1", "cluster_1"]),
        ("\n1\n2\n", None, [None, 1, 2]),
        ("1,\n2,a\n3,b\n", 1, [None, "a", "b"]),
        ("0,1\n1,0\n2,0\n", 1, [1, 0, 0]),
        ("#f00\n#0f0\n#f00\n", None, ["#f00", "#0f0", "#f00"]),
        ("1.5 2\n2.5 3\n", -1, [2, 3]),
        ("1,5;a\n2,5;b\n", 1, ["a", "b"]),
    ],
)
def test_a_file_with_no_header_loses_no_row(read, content, column, labels):
    assert read(content, column) == labels


@pytest.mark.parametrize(
    ("content", "column", "labels"),
    [
        ("y\n1\n\n2\n\n\n", None, [1, None, 2]),
        ("label\ncat\ndog\n", None, ["cat", "dog"]),
        ("My report\n\nlabel\ncat\ndog\n", None, ["cat", "dog"]),
        ("My report\nanimal\ncat\ndog\n", "animal", ["cat", "dog"]),
        ("label\n\nnoun\n1\n", "label", [None, "noun", "1"]),
        ("type\ntype\nother\n", "type", ["type", "other"]),
        ("label\nT cell\nB cell\n", None, ["T cell", "B cell"]),
        ('a,b\n"x\ny",1\n"say ""z""",2\n', "a", ["x\ny", 'say "z"']),
        ('a\tb\n5" disk\t1\n3" disk\t2\n', "a", ['5" disk', '3" disk']),
        ("a,b\n1,x\n,\n3,y\n", "b", ["x", None, "y"]),
        ("Label,label\n1,2\n", "label", [2]),
        ("id,Cell Type\n1,a\n", "cell_type", ["a"]),
        ('"x"\n"1" "a b"\n"2" "c"\n', "x", ["a b", "c"]),
        ("id,label\n", "label", []),
    ],
)
def test_a_header_is_no_label_and_an_empty_cell_keeps_its_row(read, content, column, labels):
    assert read(content, column) == labels


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ("10 -1 2", [10, -1, 2]),
        ("3 −1", [3, -1]),
        (f"{2**64} {2**64 + 1}", [2**64, 2**64 + 1]),
        ("1.0 1 2.5 1e-05", [1.0, 1.0, 2.5, 1e-5]),
        ("7 007", ["7", "007"]),
        ("1 NA None nan", ["1", "NA", "None", "nan"]),
        ("1.1 1.10", ["1.1", "1.10"]),
        ("1 1.200", ["1", "1.200"]),
        ("1E3 2E3", ["1E3", "2E3"]),
        (f"0.5 {2**53 + 1}", ["0.5", str(2**53 + 1)]),
    ],
)
def test_only_plainly_written_numbers_become_numbers(read, cells, labels):
    found = read("\n".join(["y", *cells.split()]), "y")
    assert (found, list(map(type, found))) == (labels, list(map(type, labels)))


def test_integers_give_the_sample_that_they_give_in_memory(tmp_path):
    labels = np.random.default_rng(0).integers(-1, 25, 3000)
    np.savetxt(tmp_path / "plain.csv", labels, "%d")
    np.savetxt(tmp_path / "floats.txt", labels, header="label")
    pd.Series(labels).to_csv(tmp_path / "indexed.csv")
    expected = balanced_indices(labels, 111, order="cluster", rng=1).indices
    for path in tmp_path.iterdir():
        found = balanced_indices(read_labels(path), 111, order="cluster", rng=1).indices
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("index", [True, False])
def test_a_series_without_a_name_keeps_its_last_missing_label(read, index):
    labels = ["a", None, "b", "a", None]
    assert read(pd.Series(labels).to_csv(index=index)) == labels


@given(
    labels=st.lists(st.text("ab ,;\t|\"'#\né", max_size=5).map(str.strip), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t"),
    repeats=st.sampled_from([1, 100]),
)
def test_what_the_csv_module_writes_is_read_back(read, labels, delimiter, repeats):
    rows = [["id", "y"], *enumerate(labels * repeats)]
    assert read(table(rows, delimiter=delimiter), "y") == [x or None for x in labels] * repeats


def test_faults_that_cancel_out_in_a_long_file_are_still_seen(read):
    rows = "1,x\n" * 2000
    with pytest.raises(SamplingError, match=r"Line 2002 .* 3 cells"):
        read(f"a,b\n{rows}1,x,y\n1\n{rows}", "b")


def test_a_blank_line_in_a_table_is_no_row(read):
    with pytest.warns(UserWarning, match="Line 3 .* blank"):
        assert read("a,b\n1,x\n\n2,y\n", "b") == ["x", "y"]


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("a,b\n1,x\n# a note, here\n2,y\n# the end\n", ["x", "y"]),
        ('"a","b"\n"r",1\n"s",NA\n"t",2\n', [1, None, 2]),
        ('"a","b"\n1,"x"\n2,NA\n3,"NA"\n', ["x", None, "NA"]),
        ("a,b\n1,x\n2,#N/A\n3,NA\n", ["x", None, "NA"]),
    ],
)
def test_comments_are_no_rows_and_marks_of_a_missing_value_are_no_labels(read, content, labels):
    assert read(content, "b") == labels


def workbook():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo("xl/worksheets/sheet1.xml"), "<worksheet/>")
    return content.getvalue()


REFUSED = [
    ("rare\ncat\ndog\ncat\n", None, "may be a header.* by its name.* add a header"),
    ("noise\n1\n2\n", 0, "may be a header"),
    (table(), "kin", "no column 'kin'. It has 'kind', "),
    (table(), "NA", "no column 'NA'"),
    (table(), None, "3 columns.*'kind'"),
    (table(ROWS), None, "3 columns.* position"),
    (table(), 3, "none at position 3"),
    (table(), 1.0, "column must be"),
    (table(), [], "one or more"),
    ("y,y\n1,2\n", "y", r"positions \[0, 1\]"),
    ('a,b\n"1\n",x\n' + "1,x\n" * 700 + "2,y,z\n", "b", "Line 704 .* 3 cells"),
    ('a,b\n1,x\n2,"y\n3,z\n4,z\n', "b", "Line 3 .* quote"),
    ("a,b\n1,x\n" * 2, "b", "Line 3 .* repeats the header"),
    ("a,b\n1,x\n2\n3,y\n", "b", "1 of 2 cells in line 3"),
    ("a,b,c\n1,oak,3\n2,fir,4\n3,fi", "b", "line 4, so it may be cut short"),
    ("a,b\nc,1\nd,2\nTotal,3\n", "b", "Line 4 .* totals"),
    ("a,b\nmm,-\n1,2\n3,4\n", "b", "Line 2 .* units"),
    ("a,b\nx,p\nx,q\n,\n", "b", "Line 4 .* only empty cells"),
    ("", None, "empty"),
    (gzip.compress(table().encode())[:-12], "kind", "truncated"),
    (lzma.compress(table().encode())[:12] + bytes(range(99)), "kind", "corrupt"),
    (table().encode("utf-16")[:-1], -1, "truncated data"),
    (bytes(range(256)), None, "not HDF5"),
    (pickle.dumps([1, 2, 3]), None, "pickle"),
    (workbook(), "kind", "Excel"),
]


@pytest.mark.parametrize(("content", "column", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_a_file_that_cannot_be_trusted_is_refused_with_the_cause(read, content, column, message):
    with pytest.raises(SamplingError, match=message):
        read(content, column)


@pytest.mark.parametrize("column", [None, "label", 0, -1])
@pytest.mark.parametrize(
    "labels",
    [
        ["Bac;Firm", "Bac;Prot", "Arc;Eury"],
        ["Bac|Firm", "Euk|Fungi", "Arc|Eury"],
        ["T cell, CD4", "T cell, CD8", "B cell, naive"],
        ["1,5", "2,5", "1,5"],
        ["Bac;Firm;Bacilli", "Bac;Prot;Gamma", "Arc;Eury;Halo"],
        ["Virus", "Bac;Firm", "Bac;Prot", "Arc;Eury"],
    ],
    ids=lambda labels: labels[0],
)
def test_a_delimiter_that_the_header_lacks_is_part_of_the_labels(read, labels, column):
    assert read("\n".join(["label", *labels]), column) == labels


def test_an_unusual_name_above_labels_with_a_delimiter_must_be_given(read):
    text = "taxon\nBac;Firm\nBac;Prot\nArc;Eury\n"
    assert read(text, "taxon") == ["Bac;Firm", "Bac;Prot", "Arc;Eury"]
    with pytest.raises(SamplingError, match="may be a header"):
        read(text, -1)


@pytest.mark.parametrize("rows", ['"c1";"a"\n"c2";"b"', "1,a\n2,b", "c1\ta\nc2\tb"])
def test_row_names_are_quoted_counted_or_before_a_tab(read, rows):
    assert read(f"kind\n{rows}\n", "kind") == ["a", "b"]


def test_an_unquoted_delimiter_in_every_row_does_not_shift_the_columns(read):
    with pytest.raises(SamplingError, match="Put quotes round"):
        read("cell,kind\nc1,T cell, CD4\nc2,T cell, CD8\n", "kind")


@pytest.mark.parametrize("text", ["wild type\nmutant\nmutant\n", "outlier\n1\n2\n1\n"])
def test_the_first_cell_of_an_only_column_is_not_dropped_on_a_guess(read, text):
    with pytest.raises(SamplingError, match="give the column by its name"):
        read(text)
    first = text.splitlines()[0]
    assert read(text + first) == [*text.splitlines(), first]


@pytest.mark.parametrize("name", ["label", "Cell Type", "cluster_id", "seurat_clusters"])
def test_a_usual_name_heads_an_only_column(read, name):
    assert read(f"{name}\nwild type\nmutant\n") == ["wild type", "mutant"]


@pytest.mark.parametrize(
    ("encoding", "labels"), [("cp1251", ["дуб", "ель"]), ("shift_jis", ["表", "ソ"])]
)
def test_any_other_encoding_can_be_named(tmp_path, encoding, labels):
    path = tmp_path / "labels.csv"
    path.write_text(table([["id", "kind"], *enumerate(labels)]), encoding)
    assert read_labels(path, "kind", encoding=encoding).tolist() == labels


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-8", "not utf-8 text.*encoding"), ("klingon", "'klingon'"), ("hex", "'hex'"), (8, "8")],
)
def test_a_wrong_encoding_is_refused(tmp_path, encoding, message):
    (tmp_path / "a.csv").write_text("y\né\n", "cp1252")
    with pytest.raises(SamplingError, match=message):
        read_labels(tmp_path / "a.csv", "y", encoding=encoding)


def test_an_alphabet_that_cannot_be_decoded_asks_for_its_encoding(read):
    with pytest.raises(SamplingError, match="Name the right encoding"):
        read("y\nЃд\nЌд\nЃд\n".encode("cp1251"), "y")


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
WORDS = ["±5°", "ÄÖÜ", "“x”", "(+/-)", "ñ", "×", "CD4+", "B", "coding=utf-16", "ель", "上海", "😀"]


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=5), st.sampled_from(ENCODINGS))
def test_labels_that_look_like_no_language_are_decoded(read, labels, encoding):
    content = "\n".join(["y", *labels, ""]).encode(encoding, "replace")
    assert read(content, "y") == content.decode(encoding).split()[1:]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_letter_is_decoded_far_down_a_long_file(read, encoding):
    labels = [f"{row % 7}{'x' * 100}" for row in range(12_000)] + ["Müller"]
    assert read("\r\n".join(["y", *labels]).encode(encoding), "y") == labels


def test_a_long_file_that_changes_its_encoding_is_refused(read):
    with pytest.raises(SamplingError, match="not utf-8 text throughout"):
        read(("y\n" + f"{'é' * 100}\n" * 12_000).encode() + "é\n".encode("cp1252"), "y")


@pytest.mark.parametrize("shift", range(4))
def test_a_letter_may_lie_across_two_blocks(read, shift):
    labels = [
        "x" * (1000 + shift),
        *["y" * 1023] * 1022,
        "z" * 1040 + "上海",
        *["上海" * 170] * 1100,
    ]
    assert read("\n".join(["label", *labels]).encode(), "label") == labels


def outcome(read, text):
    with warnings.catch_warnings(record=True, action="always") as seen:
        try:
            return read(text, "y"), [str(warning.message) for warning in seen]
        except SamplingError as error:
            return str(error)


CELLS = ["", " ", "a", " b ", '"c"', '""', '"d,e"', '"f""g"', '"h\ni"', ' "j"', '5"', '"k', '"l"m']
LINES = st.lists(st.sampled_from([*CELLS, "#", "x", "y", "é"]), max_size=3).map(",".join)


@settings(max_examples=60)
@example(header="y", lines=[], end="\r\r\n", block=8)
@example(header="x,y", lines=[None, "1,z\r1,z", "", None, None], end="\n", block=20)
@given(
    header=st.sampled_from(["y", "x,y"]),
    lines=st.lists(st.none() | LINES, max_size=8),
    end=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
    block=st.integers(4, 40),
)
def test_blocks_and_pyarrow_change_no_label_and_no_message(read, header, lines, end, block):
    plain = header.replace("x", "1").replace("y", "z")
    text = end.join([header, *[plain] * 4, *(plain if line is None else line for line in lines)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dask_sampling.tables.csv.head._HEAD_LINES", 3)
        expected = outcome(read, text)
        patch.setattr("dask_sampling.tables.csv.text._BLOCK_BYTES", block)
        patch.setattr("dask_sampling.tables.csv.body._LEAST_FOR_ARROW", 1)
        assert outcome(read, text) == expected


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_clean_file_is_read_by_pyarrow_and_equally_without_it(read, monkeypatch, quoting):
    text = table([HEADER, *ROWS * 2000], quoting=quoting, lineterminator="\r\n")
    rows, add = [], Body._add_rows
    monkeypatch.setattr(
        Body, "_add_rows", lambda body, batch, *more: (rows.extend(batch), add(body, batch, *more))
    )
    assert read(text, "kind") == LABELS * 2000
    assert len(rows) <= 300
    monkeypatch.setitem(sys.modules, "pyarrow.compute", None)
    assert read(text, "kind") == LABELS * 2000
    assert len(rows) > 16_000


def test_a_line_with_only_a_dash_for_its_units_is_refused(tmp_path):
    (path := tmp_path / "a.csv").write_text("cell,kind,score\n,,-\nc1,T,1.5\nc2,B,2\nc3,B,3\n")
    with pytest.raises(ValueError, match=r"Line 2 .* may hold units"):
        read_labels(path, "kind")
