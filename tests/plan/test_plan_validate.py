"""`helixkv plan validate`, and the script that fits its constants."""

import importlib.util
import re
from html import unescape
from pathlib import Path

import pytest
from support.public_data import public_data

ROOT = Path(__file__).parents[2]
ROWS = {"attention": 9973, "mla": 4440, "gemm": 2989, "collective": 711}
HEADER = "gpu,dtype,m,n,k,ms\n"
GEMM = HEADER + "h100,bf16,1024,4096,16384,0.1717\ngb200,fp8,16,8192,4096,0.0188\n"
# 1 GB of weights at 1 TB/s, and 2e15 FLOP at 1 PFLOPS.
ROOFLINE = (
    "name: <b>Mine</b>\nkernels: ideal\nhbm: 80GB\nhbm-bandwidth: 1TB/s\nbf16: 1PFLOPS\ngpus-per-node: 1\ndomain: 1"
)


@pytest.fixture(scope="module")
def timings():
    return public_data("gpu-timings")


@pytest.fixture(scope="module")
def fitting():
    spec = importlib.util.spec_from_file_location("fit_kernels", ROOT / "bench/fit_kernels.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_each_table_is_predicted_within_a_tenth(helixkv, timings, tmp_path):
    answer = helixkv.json("plan", "validate", timings, "--report", "errors.html")
    assert {name: table["rows"] for name, table in answer["tables"].items()} == ROWS
    for name, table in answer["tables"].items():
        assert 0 < answer["mean_error"][name] <= 0.10
        assert len(table["by_gpu"]) == 5 and all(gpu["mean_error"] <= 0.10 for gpu in table["by_gpu"])
        assert table["rows_beyond_measured_range"] == 0
    assert (tmp_path / "errors.html").read_text().count("<svg") >= 4


@pytest.mark.plain_only
def test_the_script_gives_the_committed_constants(fitting, build_dir, timings):
    def constants(source):
        return [(name, float(value)) for name, value in re.findall(r"^    (\S+) = (\S+),$", source, re.MULTILINE)]

    committed = constants((ROOT / "plan/hardware/fitted.c").read_text())
    assert len(committed) == 2 * len(fitting.NAMES)
    assert constants(fitting.fitted_source(build_dir, timings)) == [
        (n, pytest.approx(v, rel=0.1)) for n, v in committed
    ]


@pytest.mark.plain_only
@pytest.mark.parametrize(
    ("table", "column"), [("attention", "kv_heads"), ("mla", "context"), ("gemm", "k"), ("collective", "ranks")]
)
def test_shapes_that_the_fit_never_saw_are_within_a_tenth(fitting, build_dir, timings, table, column):
    assert fitting.mean_held_out(build_dir, timings, table, column) <= 0.10


def test_errors_are_relative_to_the_measured_time(helixkv, tmp_path):
    (tmp_path / "mine.yaml").write_text(ROOFLINE)
    (tmp_path / "gemm.csv").write_text(HEADER + "x,bf16,1,20000,25000,2\nx,bf16,100000,100000,100000,1600\n")
    assert "line 2: gpu: 'x' is not one of h100" in helixkv.error("plan", "validate", ".")
    answer = helixkv.json("plan", "validate", ".", "--hardware", "mine.yaml", "--report", "errors.html")
    assert answer["mean_error"] == {"attention": None, "mla": None, "collective": None} | {
        "gemm": pytest.approx((0.5 + 0.25) / 2, abs=1e-3)
    }
    table = answer["tables"]["gemm"]
    assert (table["worst_line"], table["rows_beyond_measured_range"]) == (2, 2)
    assert table["bias"] == pytest.approx((-0.5 + 0.25) / 2, abs=1e-3)
    page = (tmp_path / "errors.html").read_text()
    assert "<b>Mine" in unescape(page) and "<b>Mine" not in page
    assert "no mla.csv" in helixkv.run("plan", "validate", ".", "--hardware", "mine.yaml").stdout


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + GEMM.replace("\n", "\r\n"),
        "sep=;\nOur timings;;\n\n" + GEMM.replace(",", ";").replace("0.", "0,").replace("16384", "16.384") + ";;;;;\n",
        GEMM.replace(",", "\t").upper().replace("\n", "\r"),
        'ms, Note ,k,n,m,dtype,GPU\n1.717E-01,"a, b","16,384",4096.0,1024,bf16,H100 SXM\n.0188,,4096,8192,16,fp8,gb200',
    ],
)
def test_tables_read_as_spreadsheets_save_them(helixkv, tmp_path, text):
    def mean_error(table):
        (tmp_path / "gemm.csv").write_bytes(table.encode())
        return helixkv.json("plan", "validate", ".")["mean_error"]

    assert mean_error(text) == mean_error(GEMM)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("gemm", GEMM + "h100,bf16,1,2,3,NaN", "gemm.csv line 4: ms: 'NaN' is not a number"),
        ("gemm", GEMM + "h100,bf16,1,2,3,0", "line 4: ms: '0'"),
        ("gemm", GEMM + "h100,bf16,1,2,3,0,5", "line 4: 7 fields, but the header has 6"),
        ("gemm", GEMM + "h100,bf16,1,2,3", "line 4: no value for 'ms'"),
        ("gemm", GEMM + "h100,bf16,1.5,2,3,1", "line 4: m: '1.5' is not a whole number"),
        ("gemm", GEMM + "h100,bf16,16.000,2,3,1", "may be 16 or 16000"),
        ("gemm", GEMM + 'h100,bf16,1,2,3,"1,234"', "may be 1.234 or 1234"),
        ("gemm", GEMM + "h100,fp64,1,2,3,1", "dtype: 'fp64' is not one of"),
        ("gemm", GEMM.replace(",k,", ",depth,"), "no header with a column 'k'"),
        ("gemm", "m," + HEADER, "two columns are named 'm'"),
        ("gemm", "\0".join(GEMM), "UTF-16"),
        ("gemm", HEADER, "has no rows"),
        ("attention", "gpu,dtype,batch,context,heads,kv_heads,head_dim,ms\nh100,fp8,1,9,2,4,128,1", "multiple"),
        ("collective", "gpu,dtype,collective,ranks,elements,ms\nh100,fp16,scan,2,8,1", "'scan' is not one of"),
        ("other", GEMM, "has no attention.csv"),
    ],
    ids=range(15),
)
def test_bad_tables_are_named(helixkv, tmp_path, name, content, words):
    (tmp_path / f"{name}.csv").write_text(content)
    assert words in helixkv.error("plan", "validate", ".")
