import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ROOT
from torch_cutlass_tune.offline import shapes
from torch_cutlass_tune.offline.shapes import Shape
from torch_cutlass_tune.offline.workloads import load_cases
from torch_cutlass_tune.system.documents import FileError

CLEAN = (ROOT / "tests" / "data" / "shapes.csv").read_text()
EXPECTED = [
    Shape(8192, 2304, 768, bias=True),
    Shape(16, 4096, 14336, dtype="float16"),
    Shape(512, 512, 64, b=96, op="bmm"),
    Shape(2048, 14336, 4096, op="swiglu"),
]


def read(text, **defaults):
    return shapes.read(text if isinstance(text, bytes) else text.encode(), "f", **defaults).shapes


@given(
    delimiter=st.sampled_from([",", ";", "\t", ", ", "|"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "Größen, März; v2", "sep=;", '"unclosed']),
    blank=st.sampled_from([None, "", "  ", ",,,,,,", "# a comment", "#8,8,8", "#QKV,8,8"]),
    case=st.sampled_from([str, str.upper, str.title]),
    quote=st.sampled_from(["{}", '"{}"', " {} "]),
)
def test_a_table_reads_the_same_however_it_was_saved(
    delimiter, newline, encoding, title, blank, case, quote
):
    lines = [title] * bool(title)
    for line in CLEAN.splitlines():
        lines.append(delimiter.join(quote.format(case(cell)) for cell in line.split(",")))
        lines += [] if blank is None else [blank.replace(",", delimiter)]
    assert read(newline.join(lines).encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    "head",
    [
        "GEMM shapes: b, m, n, k\nm;n;k",
        "Shapes: b, k, n, m\nof the H100\n\nm;n;k",
        "# columns: dtype, m, n, k\nm;n;k",
        "# k, n, m\n# 2026\nm;n;k",
        "Shapes: b, k, n, m\nRun on March 3, 2026\nm;n;k",
        "Shapes: b, k, n, m\n# m;n;k",
        "m;n;k\n# k;n;m",
        "# m;n;k",
        "m;n;k\n# not: b, k, n, m",
    ],
)
def test_a_title_or_a_comment_may_name_the_columns_too(head):
    assert read(f"{head}\n16;32;64") == [Shape(16, 32, 64)]


@pytest.mark.parametrize(
    "text",
    [
        "m;n;k;note\n1;2;3;sizes as b, m, n, k\n4;5;6;x",
        "m,n,k,loop1,loop2,loop3\n1,2,3,k,n,m\n4,5,6,m,n,k",
        "m,n,k\n\xa01,\xa02,\xa03\nm,n,k\n4,5,6",
    ],
)
def test_a_row_is_neither_a_header_nor_a_title(text):
    assert read(text) == [Shape(1, 2, 3), Shape(4, 5, 6)]


def test_bad_rows_above_a_repeated_header_are_reported():
    with pytest.raises(FileError, match="line 2: K is missing"):
        read("op,m,n,k\nlinear,1,2\nop,m,n,k\nlinear,4,5,6")
    with pytest.raises(FileError, match="line 2: M must be"):
        read("m,n,k\n#REF!,#REF!,#REF!\nm,n,k\n4,5,6")


@pytest.mark.parametrize("size", ["4096", '"4,096"', "4 096", "4.096", "4096.0", "4_096", "04096"])
def test_a_size_may_be_written_as_a_spreadsheet_shows_it(size):
    assert read(f"k,n,m\n8,16,{size}") == [Shape(4096, 16, 8)]


def test_the_benchmarks_table_is_one_and_other_columns_are_named():
    table = shapes.read((ROOT / "configs" / "workloads.csv").read_bytes(), "f")
    assert [s.case.shape for s in table.shapes] == [case.shape for case in load_cases()]
    assert table.ignored_columns == ["class"]


def test_the_options_are_for_rows_that_do_not_say():
    found = read("m,n,k,dtype,bias\n1,2,3\n1,2,3,bf16,no", dtype="float16", bias=True)
    assert found == [Shape(1, 2, 3, dtype="float16", bias=True), Shape(1, 2, 3)]


def sample(name):
    return (ROOT / "tests" / "data" / name).read_bytes()


def test_a_row_of_totals_is_skipped_with_a_note():
    table = shapes.read(b"name,m,n,k\nup,8,8,8\ntotal_proj,8,8,16\nTotal,16,16,24\n", "f")
    assert table.shapes == [Shape(8, 8, 8), Shape(8, 8, 16)]
    assert table.notes == ["f, line 4: a row of totals is no shape, and is skipped"]


def test_a_label_may_start_with_a_hash():
    assert read(sample("hash_label.csv")) == [Shape(8192, 2304, 768), Shape(8192, 768, 768)]


@pytest.mark.parametrize(
    ("text", "count", "note"),
    [
        ("#,m,n,k\n#1,8,8,8\n#2,16,8,8\n", 2, ""),
        ("dtype;layer;m;n;k\n;#12;8 192;8;8\n", 1, ""),
        ("name,m,n,k\n#qkv,8,8,8\n", 1, "line 2: '#qkv' is read as a label"),
        ('name,m,n,k\n"# heads",8,8,8\n', 1, "line 2: '# heads' is read as a label"),
        ("name,m,n,k\n# old,8,8,8\nnew,8,8,8\n", 1, "line 2: '# old' starts a comment"),
        ("name,m,n,k\n#1 is slow, 2 is not\n#try 8, 16, 32\n# a,,,\nx,8,8,8\n", 1, ""),
        ("m,n,k,name\n#16,8,8,old\n8,8,8,#1\n", 1, ""),
    ],
)
def test_no_row_with_a_hash_in_its_label_is_dropped_in_silence(text, count, note):
    table = shapes.read(text.encode(), "f")
    assert (len(table.shapes), len(table.notes)) == (count, bool(note))
    assert note in "".join(table.notes)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (sample("unquoted_thousands.csv"), 2, "1,024 looks like one number"),
        ("m,n,k,comment\n8,192,2304,768\n", 2, "write 8192, or 8, 192"),
        ("m,n,k,notes\n16,4096,14,336\n", 2, "write 14336"),
        ("m,n,k,layer\n16,4096,4096,out\n16,2,304,768\n", 3, "write 2304"),
        ("m,n,k,batch\n16,4096,1,024\n", 2, "write 1024"),
        ("m,n,k,batch\n16,4096,4096,\n8,192,2304,768,\n", 3, "write 8192"),
        ("m,n,k\n8,192,2304,768\n", 2, "write 8192"),
        ("m,n,k,dtype\n8,192,2304,768\n", 2, "write 8192"),
        ("m,n,k\n4,096,4096\n", 2, "write 4096"),
        (sample("cut_short.csv"), 3, "cut short: it ends after 3 of this row's 5 values"),
        ("m;n;k;dtype;bias\r\n8;8;8;fp16;1\r\n16;8;8;fp16", 3, "cut short"),
        ("m,n,k,note\n8,8,8,\n16,4096,14", 3, "cut short"),
        ("m,n,k,dtype\n16,4096,14", 2, "cut short"),
        ("name,m,n,k\n#1 qkv,8192,2304\nout,8,8,8\n", 2, "K is missing"),
    ],
)
def test_a_split_number_or_a_cut_row_is_refused_by_line_and_cause(text, line, cause):
    with pytest.raises(FileError, match=f"^f, line {line}: ") as error:
        read(text)
    assert cause in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k\n16,768,3072",
        "m,n,k,\n16,768,3072,\n16,768,3072,",
        "m,n,k,comment\n16,768,3072",
        "m,n,k,comment\n16,768,3072,up\n16,768,3072,",
        "m,n,k,comment\n16, 768, 3072, 2026\n",
        'm,n,k,comment\n"16","768",3072,2026\n',
        "m;n;k;comment\n16;768;3072;2026\n",
        "m,n,k,calls\n16,768,3072,1024\n",
        "m,n,k,calls\n16,768,3072,1024,\n",
        "m,n,k,calls\n16,4096,4096,96\n1,4096,4096,\n16,768,3072,96\n",
        "m,n,k,layer\n16,50304,768,head\n16,768,3072,11\n",
        "id,m,n,k\n1,016,768,3072\n",
        "m,n,k,dtype\n8,8,8,fp16\n16,768,3072\n",
        "m,n,k,dtype\n8,8,8,fp16\n8,8,8\n16,768,3072",
    ],
)
def test_a_good_table_that_resembles_those_is_read(text):
    table = shapes.read(text.encode(), "f")
    assert (table.shapes[-1], table.notes) == (Shape(16, 768, 3072), [])


@pytest.mark.parametrize("text", ["m,n,k\n8,8,8\n16,4096,143", "m,n,k,note\n8,8,8,a\n16,4096,40"])
def test_a_last_row_that_may_be_cut_or_whole_is_read_and_pointed_out(text):
    (note,) = shapes.read(text.encode(), "f").notes
    assert note.startswith("f, line 3: the file ends in ")


@pytest.mark.parametrize(
    "content",
    [
        sample("french_excel_cp1252.csv"),
        "m;n;k\r\n8\u2019192;2\u2019304;768".encode("cp1252"),
        "é\nm;n;k\n8\xa0192;2304;768".encode("cp1252"),
        "m;n;k\n8\u202f192;2\u202f304;768".encode(),
        "имя;m;n;k\nдля;8\xa0192;2304;768".encode("cp1251"),
        "名前,m,n,k\nモデル、層,8192,2304,768".encode("shift_jis"),
        codecs.BOM_UTF16_BE + "m\tn\tk\n8\xa0192\t2304\t768".encode("utf-16-be"),
    ],
)
def test_a_tiny_table_is_read_in_a_spreadsheets_encoding(content):
    assert read(content) == [Shape(8192, 2304, 768)]


SPREADSHEET_ERRORS = ["#REF!", "#DIV/0!", "#NAME?", "#N/A", "#GETTING_DATA"]
SPREADSHEET_ERRORS += ["#ÜBERLAUF!", "#NV", "#VÆRDI!", "#I/T", "#¿NOMBRE?", "#N/B", "#ЧИСЛО!"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("8,8", "K is missing"),
        ("8,eight,8", "N must be a whole number"),
        *((f"{error},8,8", repr(error)) for error in SPREADSHEET_ERRORS),
        ("8,8.5,8", "'8.5'"),
        ("8,4.10E+03,8", "'4.10E+03'"),
        ("8,4.000,8", "two readings"),
        ("0,8,8", "M must be from 1"),
        ("-8,8,8", "'-8'"),
        (f"8,8,{shapes.MAX_SIZE + 1}", f"K must be from 1 to {shapes.MAX_SIZE}"),
        ("9" * 5000 + ",8,8", "M must be a whole number"),
        ("1000000,1000000,8", f"may have {shapes.MAX_ELEMENTS} elements"),
        ("8,8,8,fp64", "dtype must be"),
        ("8,8,8,,maybe", "bias must be"),
        ("8,8,8,,,conv", "op must be one of"),
        ("8,8,8,,1,swiglu", "for linear layers"),
        ("8,8,8,,,linear,2", "only bmm and grouped have a batch"),
        ("8,8,8,,,,,8", "it has 8 values"),
        ('8,"8,8', "quotation mark"),
    ],
)
def test_a_bad_row_is_reported_by_line_and_cause(row, cause):
    with pytest.raises(FileError, match=r"^f, line 5: ") as error:
        read(f"Title\r\nm,n,k,dtype,bias,op,batch\r\n\r\n8,8,8\r\n{row}\r\n")
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "needs a header"),
        (b"8,8,8", "needs a header"),
        (b"\0\xff" * 100, "is not text"),
        (b"m,n,k\n16,4096,143\0\0\0", "it is damaged"),
        ("m,n,k\n8,8,8".encode("utf-16-le"), "without a byte-order mark"),
        (codecs.BOM_UTF8 + b"m,n,k\n", "no row below"),
        (b"m,n,k,M\n8,8,8,8", "two columns for m"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        (b"m,n,k\n" + b"8,8,8\n" * (shapes.MAX_ROWS + 1), "more than"),
        (b"m,n,k\n" + b"8,8\n" * 12, "line 11: K is missing\nand 2 more"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_file_that_is_no_table_says_why(content, cause):
    with pytest.raises(FileError, match=cause):
        read(content)
