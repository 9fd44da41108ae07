"""Reads images as people save them, and refuses those that are damaged or too large."""

import hashlib
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from os.path import expanduser
from typing import TYPE_CHECKING, NamedTuple, Union

import numpy as np

from ..errors import MTPError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource = Union[str, PathLike[str], bytes, "Image", "ImageFile"]

FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"
MAX_BYTES = 256 * 2**20  # of a file
MAX_PIXELS = 80_000_000  # of an image
MAX_IMAGES, MAX_TOTAL_PIXELS = 1000, 1_000_000_000  # of a prompt

_SHRINK = f"shrink it to {MAX_PIXELS:,} pixels or fewer"
# By the EXIF orientation.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}

# The sizes of the files that have been decoded, by digest. An agent sends them all in every turn.
_whole: dict[bytes, tuple[int, int]] = {}


class ImageFile(NamedTuple):
    """An image that is known to be whole. It stays compressed, as a prompt may have hundreds."""

    name: str  # for messages
    data: bytes
    digest: bytes
    width: int  # when it is upright
    height: int

    def pixels(self) -> "Image":
        """As a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
        from PIL import Image

        image = _decoded(self.name, self.data)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def read_images(sources: Sequence[ImageSource]) -> list[ImageFile]:
    """All the headers are checked before any image is decoded."""
    if len(sources) > MAX_IMAGES:
        raise MTPError(f"the prompt has {len(sources):,} images; give it {MAX_IMAGES:,} or fewer")
    files = [_read(source, f"image {number}") for number, source in enumerate(sources, 1)]
    if (total := sum(_pixel_count(*file) for file in files)) > MAX_TOTAL_PIXELS:
        raise MTPError(
            f"the images have {total:,} pixels in all, and the limit is {MAX_TOTAL_PIXELS:,}; "
            "shrink them, or leave some out"
        )
    return [_checked(*file) for file in files]


def read_newest(sources: Sequence[bytes]) -> Iterator[tuple[int, ImageFile]]:
    """The whole images with their indices, from the last one back until a prompt is full."""
    room = MAX_TOTAL_PIXELS
    for index in range(len(sources))[::-1][:MAX_IMAGES]:
        with suppress(MTPError):
            if (room := room - _pixel_count("", sources[index])) < 0:
                return
            yield index, _checked("", sources[index])


def _checked(name: str, data: bytes) -> ImageFile:
    digest = hashlib.sha256(data).digest()
    size = _whole.get(digest) or _decoded(name, data).size
    if len(_whole) > 4 * MAX_IMAGES:
        _whole.clear()
    _whole[digest] = size
    return ImageFile(name, data, digest, *size)


def _read(source: ImageSource, name: str) -> tuple[str, bytes]:
    from PIL import Image

    if isinstance(source, ImageFile):
        return source.name, source.data
    if isinstance(source, bytes):
        return name, source
    if isinstance(source, Image.Image):
        with _explained(name):
            image, file = _in_8_bits(_upright(source)), io.BytesIO()
            fits_png = image.mode in ("RGB", "RGBA", "L", "P")
            (image if fits_png else image.convert("RGBA")).save(file, "PNG", compress_level=1)
        return name, file.getvalue()
    if not isinstance(source, str | PathLike):
        raise MTPError(f"{name} is a {type(source).__name__}; give a path, bytes or a PIL image")
    try:
        with open(expanduser(source), "rb") as stream:  # noqa: PTH111, PTH123 (for unknown users)
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        why = error.strerror
        raise MTPError(f"cannot read {source!s:.200} ({why}); name an image file") from None
    if len(data) > MAX_BYTES:
        raise MTPError(f"{source} is larger than {MAX_BYTES >> 20} MiB; name a smaller image")
    return str(source), data


def _pixel_count(name: str, data: bytes) -> int:
    from PIL import Image

    with _explained(name):
        width, height = Image.open(io.BytesIO(data), formats=FORMATS).size
    if width * height > MAX_PIXELS:
        raise MTPError(f"{name} has {width:,} by {height:,} pixels; {_SHRINK}")
    return width * height


def _decoded(name: str, data: bytes) -> "Image":
    from PIL import Image

    with _explained(name):
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.format == "PNG" and (clear := image.info.get("transparency")) is not None:
            # Pillow brings these pixels to 8 bits, but not the colour that is transparent.
            bits = data[24]
            if image.mode == "L":
                image.info["transparency"] = clear * 255 // (2**bits - 1)
            elif image.mode == "RGB":
                image.info["transparency"] = tuple(value >> (bits - 8) for value in clear)
        return _in_8_bits(_upright(image))


def _upright(image: "Image") -> "Image":
    """Pillow's own `exif_transpose` writes the other tags back, and fails on an odd one."""
    from PIL import ExifTags, Image

    image.load()
    with suppress(Exception):  # viewers show a picture whose tags are unreadable
        turn = _TURNS[image.getexif()[ExifTags.Base.Orientation]]
        return image.transpose(Image.Transpose[turn])
    return image


def _in_8_bits(image: "Image") -> "Image":
    """Pillow's `convert` would clip a deeper grey, not scale it."""
    from PIL import Image

    if not image.mode.startswith(("I", "F")):
        return image
    grey = np.asarray(image)
    # 32 bits say nothing of the range, so white is the first usual one that holds every value.
    whites = {"F": (1, 255), "I": (255,)}.get(image.mode, ())
    white = next((each for each in whites if grey.max() <= each), 65535)
    scaled = Image.fromarray((grey * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        scaled.putalpha(Image.fromarray(grey != clear))
    return scaled


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except Image.DecompressionBombError:
        raise MTPError(f"{name} has too many pixels; {_SHRINK}") from None
    except UnidentifiedImageError:
        raise MTPError(
            f"{name} is not a PNG, JPEG, WebP, GIF or BMP image; save it as one of those"
        ) from None
    except Exception as error:  # each decoder raises kinds of its own
        raise MTPError(f"{name} is damaged ({first_line(error)}); save it again") from None
