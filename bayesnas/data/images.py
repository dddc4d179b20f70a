"""Image files, as cameras, scanners and editors write them."""

import math
import os
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from bayesnas.data.framing import Framing
from bayesnas.data.stream import Stream
from bayesnas.errors import UserError

MAX_PIXELS = 250_000_000
# Pillow would also open PostScript, by running an interpreter on it.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "DIB")
ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
TAIL_BYTES = max(map(len, ENDINGS.values()))
NEARLY_SQUARE = 1.5

# Pillow refuses twice this many, and only warns in between.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Header(NamedTuple):
    height: int
    width: int
    grey: bool
    deep: bool


def stream_images(files: Sequence[str]) -> Stream:
    """The images at their typical shape. Most are not decoded yet."""
    headers = [_header(file) for file in files]
    dtype = torch.float32 if any(header.deep for header in headers) else torch.uint8
    channels = 1 if all(header.grey for header in headers) else 3
    return Stream(
        lambda row, shape, framing: decode(files[row], shape, dtype, framing),
        torch.arange(len(files)),
        (*_typical_sides(headers), channels),
        dtype,
        converts_colours=True,
        files=files,
    )


def decode(file: str, shape: tuple[int, ...], dtype: torch.dtype, framing: Framing) -> Tensor:
    """Upright, on white, and cropped around the centre to `shape`, which is channels last."""
    height, width, channels = shape
    with _opened(file) as image:
        # A JPEG decodes faster when reduced.
        image.draft(None, (round(2 * max(height, width) / framing.crop_pct),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        deep, unit = _is_deep(image), 1 if image.mode == "F" else 65535
        if deep:
            image = Image.fromarray(np.asarray(image, np.float32) / unit)
        else:
            image = _on_white(image, "L" if channels == 1 else "RGB")
        pixels = np.array(_framed(image, (width, height), framing))
    sample = torch.from_numpy(pixels).view(height, width, -1).expand(shape)
    if deep and not sample.isfinite().all():
        raise UserError(f"{file} has pixels that are NaN or infinite: mend or remove it.")
    return sample if sample.dtype == dtype else sample / 255


def upright(file: str, mode: str) -> Image.Image:
    """The whole image, on white, in bytes."""
    with _opened(file) as image:
        if _is_deep(image):
            raise UserError(f"{file} has more than 8 bits a channel: use dataset=folder.")
        return _on_white(ImageOps.exif_transpose(image), mode)


def read_mask(file: str) -> np.ndarray:
    """Upright: each pixel's grey level, or its place in the palette."""
    with _opened(file) as image:
        lossy, image = image.format == "JPEG", ImageOps.exif_transpose(image)
        labels = np.asarray(image.convert(image.mode.removesuffix("A")))
    if lossy:
        raise UserError(f"The mask {file} is a JPEG, which blurs labels: save masks as PNG.")
    if labels.ndim == 3 and (labels != labels[..., :1]).any():
        raise UserError(
            f"The mask {file} has colours: save each pixel's class number, as grey or in a palette."
        )
    labels = labels[..., 0] if labels.ndim == 3 else labels
    if len(odd := labels[labels != labels.astype(np.uint8)]):
        raise UserError(f"The mask {file} has the label {odd[0]}: give whole numbers up to 255.")
    return labels.astype(np.uint8)


def sides_of(file: str) -> tuple[int, int]:
    """The height and the width of the upright image."""
    return _header(file)[:2]


def _framed(image: Image.Image, size: tuple[int, int], framing: Framing) -> Image.Image:
    method = Image.Resampling[framing.interpolation.upper()]
    if framing == Framing():
        return ImageOps.fit(image, size, method)
    width, height = framing.kept(image.size, size)
    left, top = (image.width - width) / 2, (image.height - height) / 2
    return image.resize(size, method, (left, top, image.width - left, image.height - top))


def _on_white(image: Image.Image, mode: str) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


@contextmanager
def _opened(file: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=FORMATS) as image:
            yield image
    except Image.DecompressionBombError as error:
        raise UserError(f"{file} is over the limit of {MAX_PIXELS:,} pixels: shrink it.") from error
    except UnidentifiedImageError as error:
        raise UserError(
            f"{file} is damaged, or is none of {', '.join(FORMATS)}: convert or remove it."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read the image {file} ({cause}): mend or remove it.") from error


def _header(file: str) -> Header:
    with _opened(file) as image, open(file, "rb") as raw:
        length = raw.seek(0, os.SEEK_END)
        raw.seek(max(0, length - TAIL_BYTES))
        tail = raw.read()
        width, height = image.size
        # The base method reads no pixels. Pillow gives a TIFF's size upright already.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in (5, 6, 7, 8) and image.format != "TIFF":
            width, height = height, width
        if not tail.endswith(ENDINGS.get(str(image.format), b"")):
            image.load()  # it may be cut short, which is better known before training
        grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
        return Header(height, width, grey, _is_deep(image))


def _is_deep(image: Image.Image) -> bool:
    """Bytes would leave few levels of a 12-bit sensor's values in a 16-bit file."""
    return image.mode.startswith(("I", "F"))


def _typical_sides(headers: Sequence[Header]) -> tuple[int, int]:
    if len({header[:2] for header in headers}) == 1:
        return headers[0][:2]
    shorter = statistics.median_low(min(header[:2]) for header in headers)
    ratio = statistics.geometric_mean(header.width / header.height for header in headers)
    if abs(math.log(ratio)) <= math.log(NEARLY_SQUARE):
        return shorter, shorter
    return (shorter, round(shorter * ratio)) if ratio > 1 else (round(shorter / ratio), shorter)
