"""Images: decoding them upright in RGB, their stored form, and their hashes."""

import base64
import hashlib
import io
import os
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pi_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from mmicl.io.errors import UserError
from mmicl.io.images.deep import to_eight_bits
from mmicl.io.images.pages import check_one_page

MAX_IMAGE_BYTES = 128 << 20
MAX_IMAGE_PIXELS = 64_000_000
# Only formats that are decoded in this process; EPS, for one, would run Ghostscript on users' data.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF")
_SUFFIXES = "jpg jpeg jpe jfif png webp gif bmp tif tiff ppm pgm avif heic heif"
IMAGE_SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())
_EXTENSIONS = {"JPEG": "jpg", "PNG": "png", "WEBP": "webp"}
_SIGNATURES = {b"\xff\xd8\xff": "jpg", b"\x89PN": "png", b"RIF": "webp"}
_ORIENTATION = 0x0112
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error)

pi_heif.register_heif_opener()

ImageInput = Path | bytes | Image.Image | np.ndarray
ImageLoader = Callable[[str], Image.Image]
"""Gives the image that has a content hash."""


def content_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def pixel_hash(image: Image.Image) -> str:
    """What an image is known by, whatever file or object held it. Give what `load_image` gives."""
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()


def read_image_file(path: Path | str) -> bytes:
    try:
        if not os.path.isfile(path):  # noqa: PTH113 - pathlib doubles the cost of a small file
            raise UserError(f"image {path} does not exist")
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            if os.fstat(file.fileno()).st_size > MAX_IMAGE_BYTES:
                raise UserError(f"image {path} is larger than {MAX_IMAGE_BYTES >> 20} MB")
            return file.readall()
    except (OSError, ValueError) as error:
        raise UserError(f"image {path} cannot be read: {error}") from None


@contextmanager
def _opened(data: bytes, name: object) -> Iterator[Image.Image]:
    too_large = f"image {name} has more than {MAX_IMAGE_PIXELS:,} pixels"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise UserError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except UnidentifiedImageError:
        raise UserError(f"image {name} is not one of {', '.join(FORMATS)}") from None
    except _DAMAGE as error:
        raise UserError(f"image {name} is damaged: {error}") from None


def to_rgb(image: Image.Image, name: object = "given in memory") -> Image.Image:
    """The image as a viewer shows it: upright, 8-bit RGB, transparency on white."""
    check_one_page(image, name)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = to_eight_bits(image, name)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            image = converted or image
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image


def _from_pil(image: Image.Image) -> Image.Image:
    """`Image.open` reads no pixels, so a file's damage shows only now."""
    name = getattr(image, "filename", "") or "given in memory"
    try:
        return to_rgb(image, name)
    except (AssertionError, AttributeError):  # How Pillow fails when its file is gone.
        raise UserError(f"image {name} was closed before it was read. Give its path") from None
    except _DAMAGE as error:
        raise UserError(f"image {name} is damaged or closed: {error}") from None


def from_array(array: np.ndarray) -> Image.Image:
    """An image from rows, columns and any channels: whole numbers to 255, or fractions to 1."""
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise UserError(
            "An image's array must have the shape (height, width), or (height, width, channels) "
            f"with 1, 3 or 4 channels, but got {array.shape}."
        )
    most = {"b": 1, "f": 1, "u": 255, "i": 255}.get(array.dtype.kind)
    if not most or not 0 <= array.min() <= array.max() <= most:
        span = f" from {array.min():g} to {array.max():g}" if most else ""
        raise UserError(
            "An image's array must hold whole numbers from 0 to 255, or fractions from 0 to 1, "
            f"but got {array.dtype}{span}."
        )
    levels = (array * (255 / most)).round().astype(np.uint8)
    return Image.fromarray(levels[..., 0] if array.shape[2:] == (1,) else levels)


def load_image(source: ImageInput, name: object = "given as bytes") -> Image.Image:
    """Decode a path, bytes, PIL image or array. Of an animation, this is the first frame."""
    if isinstance(source, Image.Image):
        return _from_pil(source)
    if isinstance(source, np.ndarray):
        return to_rgb(from_array(source))
    if isinstance(source, Path):
        source, name = read_image_file(source), source
    with _opened(source, name) as image:
        return to_rgb(image, name)


def encode_image(image: Image.Image, *, lossless: bool) -> tuple[bytes, str]:
    """The bytes and extension of an image that we made."""
    buffer = io.BytesIO()
    if lossless:
        image.save(buffer, "PNG")
    else:
        image.save(buffer, "JPEG", quality=92)
    return buffer.getvalue(), "png" if lossless else "jpg"


def stored_form(data: bytes, name: object, *, check: bool = True) -> tuple[bytes, str]:
    """The bytes and extension that a data set keeps for an image.

    A plain JPEG, PNG or WebP is kept byte for byte. Any other is converted once, so that every
    reader of the shards sees it upright. `check` decodes it to the end, to find damage.
    """
    with _opened(data, name) as image:
        if not _is_plain(image):
            return encode_image(to_rgb(image, name), lossless=not _is_photograph(image))
        if check:
            image.draft("L", (1, 1))  # A JPEG is then read to its end at an eighth of the size.
            image.load()
        return data, _EXTENSIONS[str(image.format)]


def stored_and_shown(data: bytes, name: object) -> tuple[bytes, Image.Image]:
    """The bytes that `stored_form` gives and the pixels that `load_image` gives, decoding once."""
    with _opened(data, name) as image:
        if _is_plain(image):
            image.load()
            return data, image if image.mode == "RGB" else image.convert("RGB")
        shown = to_rgb(image, name)
        return encode_image(shown, lossless=not _is_photograph(image))[0], shown


def _is_plain(image: Image.Image) -> bool:
    return (
        image.format in _EXTENSIONS
        and image.mode in ("RGB", "L")
        and not image.has_transparency_data
        and not getattr(image, "is_animated", False)
        and image.getexif().get(_ORIENTATION, 1) in (0, 1)
    )


def _is_photograph(image: Image.Image) -> bool:
    """CMYK is mostly print artwork, whose sharp colours a second JPEG would smear."""
    return image.format in ("JPEG", "MPO", "HEIF") and image.mode != "CMYK"


def stored_extension(data: bytes) -> str:
    """The extension of bytes that `stored_form` has given, without decoding them again."""
    return _SIGNATURES[data[:3]]


def is_whole(path: Path) -> bool:
    """Whether an image file exists, and decodes to its end."""
    try:
        stored_form(read_image_file(str(path)), path)
    except UserError:
        return False
    return True


def perceptual_hash(image: Image.Image) -> int:
    """64 bits that survive rescaling and recompression: signs of the lowest DCT terms."""
    grey = image.convert("L").resize((32, 32), Image.Resampling.BOX)
    basis = np.cos(np.pi / 32 * np.outer(np.arange(8), np.arange(32) + 0.5))
    terms = (basis @ np.asarray(grey, dtype=np.float64) @ basis.T).round(3)
    return int.from_bytes(np.packbits(terms > np.median(terms)).tobytes())


def thumbnail_uri(image: Image.Image, size: int = 128) -> str:
    """A small copy as a `data:` URI, for self-contained pages."""
    small = image.copy()
    small.thumbnail((size, size))
    return "data:image/jpeg;base64," + base64.b64encode(
        encode_image(small, lossless=False)[0]
    ).decode("ascii")
