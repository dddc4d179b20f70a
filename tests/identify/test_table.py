import re

import numpy as np
import pytest
import scipy.io
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from bayesnas.data.tables.column_names import with_names_quoted
from bayesnas.errors import UserError
from bayesnas.identify import read_table, table

CLEAN = "x,y\n1.5,-2\n0.25,3e-2\n"
VALUES = {"x": [1.5, 0.25], "y": [-2.0, 0.03]}


def read(folder, content, names=("x", "y"), **options):
    file = folder / "table.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return {name: values.tolist() for name, values in read_table(file, names, **options).items()}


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
        "  x     y\n1.5 \t -2 \n0.25  3e-2\n",
        "# x y\n1.5 -2\n# a pause\n0.25 3e-2\n",
        "# logger 7\n# x,y\n1.5,-2\n0.25,3e-2\n",
        "#,x,y\n1,1.5,-2\n2,0.25,3e-2\n",
        "sep=;\nx;y;a,b\n1,5;-2\n0,25;3e-2\n",
        "Run of x and y\nDate:,2024-05-06\n\n" + CLEAN,
        "Run of x and y\n" + CLEAN.replace(",", " "),
        'n,"a\nb",x,y\n1,"c\nd",1.5,-2\n2,,0.25,3e-2\n',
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
            "no column x. Line 1, taken as the header, has 'X', 'y'. Did you mean X",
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
        (CLEAN.encode("utf-16"), "not UTF-8 text: set dataset.encoding="),
        (CLEAN.encode("utf-16-le"), "not UTF-8 text: set dataset.encoding="),
        ("x,y,°C\n1,2,3\n".encode("cp1252"), "not UTF-8 text: set dataset.encoding="),
        ("x;y;z\n950;1;0,5\n1.200;2;1,5\n", "line 3, column x: a point or a comma may mark"),
        ("x;y\n1.250;1\n12.500;2\n", "Set dataset.decimal="),
        ("x;y\n950;1\n1,200;2\n", "Set dataset.decimal="),
        ("x\ty\n950\t1\n1.200\t2\n", "Set dataset.decimal="),
        ("x;y;z\n1,250;1;0.5\n", "Set dataset.decimal="),
        ("x;y\n1 200;2\n", "Set dataset.decimal="),
        ("x,y,note\n950,1,\n1,200,2,\n", "line 3: there are 4 cells, and the header has 3. 1,200"),
        ("x,y,note\n1,200,2,\n12,500,3,\n", "1,200 may be one number or two"),
        ("x,y,note\n950,1\n1,200.5,2\n", "1,200.5 may be one number or two"),
        ("x,y,note\n9,1,\n1,5,2,\n", "1,5 may be one number or two"),
        ("#\tx\ty\tz\n1\t2\t3\n", "Remove the comment mark"),
        ("x y z\n1 2 3\n4 5\n", "line 3: there are 2 cells, and the header has 3"),
        ("# x,y\n1,2\n#N/A,3\n", "line 3, column x: '#N/A' is not a finite number"),
        ('x,y,note\n1,2,"wet\n3,4,dry\n', "a quotation mark on line 2 is not closed"),
        ("A long title of many words\nu,v\n1,2\n", "Line 2, taken as the header, has 'u', 'v'"),
    ],
)
def test_a_fault_is_named(tmp_path, content, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("text", "decimal", "x"),
    [
        ("x;y;z\n950;1;0,5\n1.200;2;1,5\n1.012.500,5;3;2\n", "comma", [950, 1200, 1012500.5]),
        ('x,y\n950,1\n"1,200.5",2\n1 300,3\n', "point", [950, 1200.5, 1300]),
        ("x;y\n950;1\n1.200;2\n", "point", [950, 1.2]),
        ("x;y\n1.200;0.5\n", None, [1.2]),
        ("x;y\n1,200;1\n2,500;2\n", None, [1.2, 2.5]),
        ("x;y;day\n1,5;2;06.05.2024\n", None, [1.5]),
        ("x,y,note\n1,200,start\n2,210\n", None, [1, 2]),
        ("x,y,z\n1,200,3\n2,210,4\n", None, [1, 2]),
    ],
)
def test_thousands_and_decimals_are_told_apart(tmp_path, text, decimal, x):
    assert read(tmp_path, text, decimal=decimal)["x"] == x


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_named_encoding_is_read(tmp_path, encoding):
    content = "Temp\N{NO-BREAK SPACE}(°C)\tx\r\n1,5\t2\r\n".encode(encoding)
    assert read(tmp_path, content, ["Temp (°C)"], encoding=encoding) == {"Temp (°C)": [1.5]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"encoding": "ansi-7"}, "ansi-7 is unknown"), ({"decimal": "comma"}, "with a decimal comma")],
)
def test_a_wrong_setting_is_named(tmp_path, options, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, CLEAN, **options)


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("[Temp (°C), v [m/s],1.10]", ["Temp (°C)", "v [m/s]", "1.10"]),
        ("[x',v', f(a,b),null]", ["x'", "v'", "f(a,b)", "null"]),
        ("""['a,b', "c'd",=e]""", ["a,b", "c'd", "=e"]),
        ("[]", []),
    ],
)
def test_the_command_line_takes_names_as_they_are(typed, names):
    parse = OverridesParser.create().parse_override
    assert parse(with_names_quoted(f"inputs={typed}")).value() == names
    assert parse(with_names_quoted(f"inputs={typed},[x]")).is_sweep_override()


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
