"""TIFF files of several pages, such as a scanned document or a microscope's stack."""

import os

from PIL import Image, ImageSequence

from mmicl.io.errors import UserError

FIRST_PAGE_VARIABLE = "MMICL_FIRST_PAGE"
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101


def first_page_suffices() -> bool:
    """Whether the user has said so. Workers and servers inherit it."""
    return os.environ.get(FIRST_PAGE_VARIABLE, "") not in ("", "0")


def check_one_page(image: Image.Image, name: object) -> None:
    """Refuse an image that would lose its other pages. One that was moved to a page is that."""
    if image.format != "TIFF" or image.tell() or first_page_suffices():
        return
    if getattr(image, "is_animated", False) and (count := _count_pages(image)) > 1:
        raise UserError(
            f"image {name} has {count:,} pages. Save each as an image, or set the environment "
            f"variable {FIRST_PAGE_VARIABLE}=1 to use only the first"
        )


def _count_pages(image: Image.Image) -> int:
    kinds = [page.getexif().get(_SUBFILE_TYPE, 0) for page in ImageSequence.Iterator(image)]
    image.seek(0)
    return sum(not kind & _PREVIEW_OR_MASK for kind in kinds)
