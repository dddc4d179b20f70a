"""The arrays in an `.npz` file, measured before they are read. Nothing is ever unpickled."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bayesnas.errors import UserError

MAX_UNPACKED_BYTES = 16e9
LOCAL_HEADER = struct.Struct("<26xHH")  # a zip member's: the lengths of its name and extra field


@dataclass(frozen=True)
class Member:
    file: Path
    entry: zipfile.ZipInfo
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    header_bytes: int

    def __str__(self) -> str:
        return f"{self.entry.filename.removesuffix('.npy')} in {self.file}"

    @property
    def compressed(self) -> bool:
        return self.entry.compress_type != zipfile.ZIP_STORED

    def load(self) -> np.ndarray:
        self._check_readable()
        with _opened(self.file) as archive, archive.open(self.entry) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    def mapped(self) -> np.ndarray:
        """An uncompressed array, left on disk."""
        self._check_readable()
        with _opened(self.file), self.file.open("rb") as raw:
            raw.seek(self.entry.header_offset)
            lengths = LOCAL_HEADER.unpack(raw.read(LOCAL_HEADER.size))
            start = raw.tell() + sum(lengths) + self.header_bytes
            order = "F" if self.fortran else "C"
            return np.memmap(self.file, self.dtype, "r", start, self.shape, order)  # type: ignore[call-overload]

    def _check_readable(self) -> None:
        if self.dtype.hasobject:
            raise UserError(
                f"{self} holds Python objects, and unpickling them could run code: save it with "
                "a plain type, as by .astype(str) or .astype('float32')."
            )
        size = math.prod(self.shape) * self.dtype.itemsize
        if self.compressed and size > MAX_UNPACKED_BYTES:
            raise UserError(
                f"{self} unpacks to {size / 1e9:,.0f} GB, over the limit of "
                f"{MAX_UNPACKED_BYTES / 1e9:.0f} GB: save it with numpy.savez, and it streams."
            )
        if self.header_bytes + size != self.entry.file_size:
            raise UserError(f"{self} is damaged: it is not as long as its shape says.")


def read_members(file: Path) -> dict[str, Member]:
    """By name, in lower case."""
    members = {}
    with _opened(file) as archive:
        for entry in archive.infolist():
            if not entry.filename.endswith(".npy"):
                continue
            with archive.open(entry) as stream:
                if np.lib.format.read_magic(stream) == (1, 0):
                    header = np.lib.format.read_array_header_1_0(stream)
                else:
                    header = np.lib.format.read_array_header_2_0(stream)
                name = entry.filename.removesuffix(".npy").lower()
                members[name] = Member(file, entry, *header, stream.tell())
    return members


@contextmanager
def _opened(file: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Give an .npz file.") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise UserError(f"{file} is damaged, or numpy.savez did not write it ({error}).") from error
