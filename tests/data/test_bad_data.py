"""Each kind of bad data gets one line that names the cause, and leaves no file."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.commands.cli import TINY_SEARCH, refusal
from tests.data.files import COLOURS, arrays, ecg_records, photos, png_that_claims, save

DATA, NPZ = Path("data"), Path("data.npz")
SIZES = [setting for setting in TINY_SEARCH if not setting.startswith("dataset")]


def cut(file, length):
    file.write_bytes(file.read_bytes()[:length])


def claiming(shape, compression):
    """Labels, and an array that is only a header."""
    arrays(NPZ, x_train=None)
    with zipfile.ZipFile(NPZ, "a", compression) as archive, archive.open("x_train.npy", "w") as x:
        np.lib.format.write_array_header_1_0(
            x, {"descr": "<f4", "fortran_order": False, "shape": shape}
        )


def flip_a_byte():
    data = bytearray(arrays(NPZ, (200, 8, 8)).read_bytes())
    data[9000] ^= 1
    NPZ.write_bytes(data)


def with_nan():
    x = np.ones((20, 8, 8))
    x[7, 1, 1] = np.nan
    arrays(NPZ, x_train=x)


FOLDERS = {
    "data: No such file": lambda: None,
    "data: Not a directory": DATA.touch,
    "has no class folders": lambda: save(Image.new("L", (8, 8)), DATA / "loose.png"),
    "fewer than 2 classes": lambda: photos(DATA, colours={"red": COLOURS["red"]}),
    "green holds no images": lambda: (photos(DATA) / "green").mkdir(),
    "class 'pink', which": lambda: [
        photos(DATA / "train"),
        photos(DATA / "test", colours={"pink": COLOURS["red"]}),
    ],
    "both val and valid": lambda: [photos(DATA / name, 1) for name in ("train", "val", "valid")],
    "extra has class folders, but": lambda: [photos(DATA / name, 1) for name in ("train", "extra")],
    "red/3.png is damaged": lambda: (photos(DATA) / "red/3.png").write_text("<html>"),
    "red/4.png (image file is truncated": lambda: cut(photos(DATA) / "red/4.png", 200),
    "red/5.jpg (image file is truncated": lambda: cut(photos(DATA, suffix="jpg") / "red/5.jpg", -9),
    "red/gone.png (No such file": lambda: (photos(DATA) / "red/gone.png").symlink_to("nowhere"),
    "IMG.HEIC is damaged, or is none of": lambda: (photos(DATA) / "red/IMG.HEIC").write_bytes(b"?"),
    "huge.png is over the limit": lambda: png_that_claims(
        photos(DATA) / "red/huge.png", 2**14, 2**14
    ),
    "nan.tif has pixels that are NaN": lambda: save(
        Image.new("F", (8, 8), np.nan), photos(DATA, 2) / "red/nan.tif"
    ),
}
ARRAYS = {
    "data.npz: No such file": lambda: None,
    "numpy.savez did not write it": lambda: cut(arrays(NPZ), 500),
    "Bad CRC": flip_a_byte,
    "only [images]": lambda: np.savez(NPZ, images=np.zeros(3)),
    "both x_test and y_test": lambda: arrays(NPZ, x_test=np.zeros((2, 8, 8))),
    "unpickling them could run code": lambda: arrays(NPZ, y_train=np.array([*"ab"] * 10, object)),
    "one label for each of 20": lambda: arrays(NPZ, y_train=np.arange(19)),
    "label 0.5 at index 1": lambda: arrays(NPZ, y_train=np.arange(20) / 2),
    "look like quantities": lambda: arrays(
        NPZ, (500, 8, 8), y_train=np.random.default_rng(0).normal(45, 12, 500).round()
    ),
    "is not one-hot": lambda: arrays(NPZ, y_train=np.ones((20, 3))),
    "class '9', which": lambda: arrays(NPZ, x_test=np.zeros((1, 8, 8), np.uint8), y_test=[9]),
    "one shape and type": lambda: arrays(NPZ, x_test=np.zeros((1, 8, 8)), y_test=[0]),
    "infinite value in sample 7": with_nan,
    "holds complex64": lambda: arrays(NPZ, dtype=np.complex64),
    "is empty": lambda: arrays(NPZ, (0, 8, 8)),
    "give 2 to 4 axes": lambda: arrays(NPZ, (20, 2, 3, 8, 8)),
    "set dataset.layout to NCHW or NHWC": lambda: arrays(NPZ, (20, 8, 8, 8)),
    "1-D signals of shape [1, 50]": lambda: arrays(NPZ, (20, 50)),
    "over the limit of 16 GB": lambda: claiming((20, 1, 15_000, 15_000), zipfile.ZIP_DEFLATED),
    "values a sample": lambda: claiming((20, 3, 10**5, 10**5), zipfile.ZIP_STORED),
    "not as long as its shape says": lambda: claiming((20, 8, 8), zipfile.ZIP_STORED),
}
ECG = {
    "has no REFERENCE.csv": lambda: None,
    "A01.mat is missing, or": lambda: cut(ecg_records(DATA, 4) / "A01.mat", 100),
    "the line 'A00;N'": lambda: (ecg_records(DATA, 1) / "REFERENCE.csv").write_text("A00;N"),
}
CASES = {
    **{cause: (make, "dataset=folder dataset.path=data") for cause, make in FOLDERS.items()},
    **{cause: (make, "dataset=arrays dataset.path=data.npz") for cause, make in ARRAYS.items()},
    **{cause: (make, "dataset=ecg dataset.path=data") for cause, make in ECG.items()},
    "needs dataset.path=DIR": (lambda: None, "dataset=folder"),
    "goes with dataset=folder": (lambda: None, "dataset=digits dataset.path=data"),
    "does not fit dataset.layout=NHWC": (
        lambda: arrays(NPZ),
        "dataset=arrays dataset.path=data.npz dataset.layout=NHWC",
    ),
    "red/9.png (image file is truncated": (
        lambda: cut(photos(DATA) / "red/9.png", 200),
        "dataset=folder dataset.path=data dataset.memory=0 dataset.limit=4",
    ),
}


@pytest.mark.parametrize("cause", CASES)
def test_bad_data_are_named_before_any_file_is_written(cause, tmp_path, monkeypatch, capsys):
    make, arguments = CASES[cause]
    monkeypatch.chdir(tmp_path)
    make()
    before = set(tmp_path.rglob("*"))
    assert cause in refusal(capsys, "search", *SIZES, *arguments.split())
    assert set(tmp_path.rglob("*")) == before
