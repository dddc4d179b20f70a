"""Small data sets on disk."""

import struct
import zlib

import numpy as np
from PIL import Image
from scipy.io import savemat

COLOURS = {"blue": (30, 40, 200), "red": (200, 40, 30)}


def save(image, file, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file, **options)
    return file


def noisy(colour, size, seed):
    noise = np.random.default_rng(seed).integers(-30, 30, (size[1], size[0], 3))
    return Image.fromarray((noise + colour).astype(np.uint8))


def photos(folder, count=10, size=(12, 12), colours=COLOURS, suffix="png"):
    for name, colour in colours.items():
        for index in range(count):
            save(noisy(colour, size, index), folder / name / f"{index}.{suffix}")
    return folder


def png_that_claims(file, width, height):
    """A tiny file whose header gives another size."""
    data = bytearray(save(Image.new("L", (1, 1)), file).read_bytes())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    file.write_bytes(data)


def arrays(file, shape=(20, 8, 8), dtype=np.uint8, **members):
    """Two classes. A member that is None is left out."""
    x = np.random.default_rng(0).integers(0, 128, shape).astype(dtype)
    members = {"x_train": x, "y_train": np.arange(shape[0]) % 2} | members
    np.savez(file, **{name: array for name, array in members.items() if array is not None})
    return file


def ecg_records(folder, count=40):
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for index in range(count):
        lead = random.normal(50, 200, (1, 2000 + 150 * index)).astype(np.int16)
        savemat(folder / f"A{index:02}.mat", {"val": lead}, format="4")
    lines = [f"A{index:02},{'NAO~'[index % 4]}\r\n" for index in range(count)]
    (folder / "REFERENCE.csv").write_text("".join(lines))
    return folder


def table(file, rows=200):
    """Six columns on very different scales. The first two decide the class."""
    plain = np.random.default_rng(0).normal(size=(rows, 6))
    x = plain * [0.01, 1, 1, 20, 1e4, 1] + [0, 0, 0, 50, 5e4, 0]
    np.savez(file, x_train=x, y_train=(plain[:, 0] + plain[:, 1] > 0).astype(np.int64))
    return file


def uneven_photos(folder):
    """A class of 4, and a file whose kind was once skipped. Stored runs were made on these."""
    photos(folder, 24, (4, 4), suffix="bmp")
    photos(folder, 4, (4, 4), {"green": (40, 200, 40)}, suffix="bmp")
    save(noisy(COLOURS["red"], (4, 4), 99), folder / "red/late.jpe", format="JPEG")
    return folder


def scenes(folder, count, size=(24, 16), labels=(0, 1, 2, 3)):
    """Images of four stripes, whose colours say their labels, and the masks."""
    colours = np.array([(220, 30, 30), (30, 220, 30), (30, 30, 220), (128, 128, 128)], np.uint8)
    for index in range(count):
        stripes = np.random.default_rng(index).permutation(4).repeat(size[0] // 4)
        kinds = np.tile(stripes, (size[1], 1))
        save(Image.fromarray(colours[kinds]), folder / f"images/{index}.png")
        save(Image.fromarray(np.array(labels, np.uint8)[kinds]), folder / f"masks/{index}.png")
    return folder
