import re

import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

from bayesnas.errors import UserError
from bayesnas.identify import read_table, table

CLEAN = "x,y\n1.5,-2\n0.25,3e-2\n"
VALUES = {"x": [1.5, 0.25], "y": [-2.0, 0.03]}


def read(folder, content, names=("x", "y")):
    file = folder / "table.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return {name: values.tolist() for name, values in read_table(file, names).items()}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n\n") + " \n,\n",
        "x,y\n1.5,-2,,\n0.25,3e-2,\n",
        '"x", "y"\n"1,5", -2\n"0,25", 3e-2',
        '"note; or none",y,x\nwet,\N{MINUS SIGN}2,1.5\n,0.03,0.25\nlonger than the others\n',
    ],
)
def test_spellings_read_as_the_clean_table(tmp_path, text):
    assert read(tmp_path, text) == VALUES


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5),
    st.sampled_from([".", ","]),
)
def test_every_digit_survives(tmp_path_factory, values, mark):
    text = "x;y\n" + "".join(f"{x:.17e};1\n".replace(".", mark) for x in values)
    assert read(tmp_path_factory.getbasetemp(), text)["x"] == values


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            "X,y\n1,2\n",
            "no column x. Line 1, which must be the header, has 'X', 'y'. Did you mean X",
        ),
        ("\nx,y\n1,2\n\n3,\n4,5\n", "line 5, column y: the value is missing"),
        ("x,y\n1,2\n3\n", "line 3, column y: the value is missing"),
        ("x,y\n1,NaN\n", "line 2, column y: 'NaN' is not a finite number"),
        ("x,y\n1,5,2,5\n", "decimal commas need semicolons"),
        ("x;y\n1.234,5;2\n", "may mark decimals or thousands"),
        ('x,y\n"1,234",2\n', "may mark decimals or thousands"),
        ("x,y,x\n1,2,3\n", "two columns named x"),
        ('x,y\n"1,2\n', "is not a table"),
        ("x,y\n", "no values"),
        ("\n\n", "is empty"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_fault_is_named(tmp_path, content, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        read(tmp_path, content)


def test_a_mat_file_gives_vectors_and_the_columns_of_matrices(tmp_path):
    file = tmp_path / "table.MAT"
    content = {"u": np.int16([1, 2]), "X": [[3.0, 4], [5, 6]], "gap": [0, np.nan], "z": [1j, 2]}
    scipy.io.savemat(file, content | {"long": [1.0, 2, 3]}, appendmat=False)
    columns = read_table(file, ["u", "X_2"])
    assert [values.tolist() for values in columns.values()] == [[1, 2], [4, 6]]
    assert columns["u"].dtype == float
    causes = {"gap": "row 2, column gap", "z": "real numbers", "long": "differ in length"}
    for name, cause in (causes | {"v": "no column v"}).items():
        with pytest.raises(UserError, match=cause):
            read_table(file, ["u", name])
    file.write_bytes(file.read_bytes()[:140])
    with pytest.raises(UserError, match="Cannot read"):
        read_table(file, ["u"])


def test_the_size_limit_holds_for_what_a_file_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_BYTES", 1000)
    scipy.io.savemat(tmp_path / "zeros.mat", {"x": np.zeros(1000)}, do_compression=True)
    assert (tmp_path / "zeros.mat").stat().st_size < 1000
    with pytest.raises(UserError, match="the limit is"):
        read_table(tmp_path / "zeros.mat", ["x"])
    with pytest.raises(UserError, match="the limit is"):
        read(tmp_path, CLEAN + "1,2\n" * 300)


@pytest.mark.parametrize(
    ("text", "matlab", "names"),
    [
        ("dataBenchmark.csv", "dataBenchmark.mat", ["uEst", "yVal"]),
        ("DATAPRBS.csv", "DATAPRBS.MAT", ["u1", "z3"]),
        ("DATAUNIF.csv", "DATAUNIF.MAT", ["u11", "z12"]),
    ],
)
def test_published_records_read_alike_in_both_formats(data_root, text, matlab, names):
    if not (folder := data_root / "sysid").is_dir():
        pytest.skip("BAYESNAS_DATA has no sysid")
    rounded, exact = read_table(folder / text, names), read_table(folder / matlab, names)
    for name in names:
        np.testing.assert_allclose(rounded[name], exact[name], rtol=1e-4)
