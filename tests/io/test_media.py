import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers import image, image_bytes
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import load_image, perceptual_hash, stored_extension, stored_form
from mmicl.layouts.folders.class_folders import ClassFolders


def encoded(picture, kind, **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def as_stored(data):
    """The pixels that a reader with no knowledge of EXIF or modes would see."""
    return np.asarray(Image.open(io.BytesIO(stored_form(data, "x")[0])).convert("RGB"), float)


def test_a_plain_image_is_kept_byte_for_byte():
    data = image_bytes(1, "JPEG")
    assert stored_form(data, "x") == (data, "jpg")


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(image(1).rotate(90, expand=True), "PNG", exif=exif)
    assert (as_stored(data) == np.asarray(image(1))).all()


def test_transparency_lies_on_white():
    assert (as_stored(encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG")) == 255).all()


def deep_png(*values):
    return encoded(Image.fromarray(np.array([values], dtype=np.uint16)), "PNG")


def test_all_deep_images_have_one_scale():
    assert as_stored(deep_png(0, 2570, 5140))[0, :, 0].tolist() == [0, 10, 20]
    assert as_stored(deep_png(51400, 65535))[0, :, 0].tolist() == [200, 255]
    assert as_stored(deep_png(257, 514))[0, :, 0].tolist() == [1, 2]
    fractions = Image.fromarray(np.array([[0.2, 0.4]], dtype=np.float32))
    assert as_stored(encoded(fractions, "TIFF"))[0, :, 0].tolist() == [51, 102]


def test_a_deep_image_that_the_scale_would_lose_is_refused_with_advice_that_works(monkeypatch):
    with pytest.raises(UserError, match=r"nearly blank.*MMICL_IMAGE_RANGE=0:4095"):
        as_stored(deep_png(819, 4095))
    with pytest.raises(UserError, match=r"clip it.*MMICL_IMAGE_RANGE=-1000:3000"):
        load_image(Image.fromarray(np.array([[-1000, 3000]], dtype=np.float32)))
    monkeypatch.setenv("MMICL_IMAGE_RANGE", "0:4095")
    assert as_stored(deep_png(819, 4095))[0, :, 0].tolist() == [51, 255]
    monkeypatch.setenv("MMICL_IMAGE_RANGE", "4095")
    with pytest.raises(UserError, match="must be BLACK:WHITE"):
        as_stored(deep_png(819, 4095))


def test_an_image_is_known_by_its_pixels_whatever_holds_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "turned.jpg").write_bytes(encoded(image(1), "JPEG", exif=exif))
    upright = Image.open(tmp_path / "turned.jpg").rotate(-90, expand=True).convert("RGB")
    upright.info = {}
    copies = [tmp_path / "turned.jpg", upright, np.asarray(upright), upright.convert("RGBA")]
    copies += [encoded(upright, kind) for kind in ("PNG", "BMP", "TIFF")]
    bank = ImageBank()
    assert len({bank.pixel_hash(bank.add(copy)) for copy in copies}) == 1
    changed = np.array(upright)
    changed[0, 0, 0] ^= 1
    others = [upright, changed, np.asarray(upright).reshape(32, 48, 3)]
    assert len({bank.pixel_hash(bank.add(other)) for other in others}) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (image_bytes(1, "JPEG")[:-200], "damaged"),
        (image_bytes(1)[:-200], "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is not one of"),
        (b"P5 9000 9000 255 ", "more than 64,000,000 pixels"),
    ],
    ids=["cut JPEG", "cut PNG", "EPS", "huge"],
)
def test_bad_images_are_refused(data, message):
    with pytest.raises(UserError, match=message):
        stored_form(data, "x")


def test_the_perceptual_hash_survives_rescaling_but_tells_images_apart():
    original = perceptual_hash(image(1, (200, 150)))
    copy = load_image(encoded(image(1, (200, 150)).resize((90, 70)), "JPEG", quality=60))
    assert (original ^ perceptual_hash(copy)).bit_count() <= 6
    assert min((original ^ perceptual_hash(image(n))).bit_count() for n in range(2, 40)) > 6


def test_every_awkward_image_is_stored_as_it_is_shown(samples, monkeypatch):
    monkeypatch.setenv("MMICL_IMAGE_RANGE", "0:1023")
    monkeypatch.setenv("MMICL_FIRST_PAGE", "1")
    paths = sorted((samples / "awkward_images").iterdir())
    assert len(paths) == 27
    for path in paths:
        shown = np.asarray(load_image(path), float)
        assert shown.std() > 5, path
        assert np.abs(as_stored(path.read_bytes()) - shown).mean() < 4, path


# 64×32, red on the left and blue on the right, marked as a phone marks an image to be turned right.
HEIC = Path(__file__).with_name("turned.heic")


def test_heic_is_read_upright_and_stored_as_jpeg():
    data = HEIC.read_bytes()
    for pixels in (np.asarray(load_image(HEIC), float), as_stored(data)):
        assert pixels.shape == (64, 32, 3)
        assert np.abs(pixels[[8, 56], 16] - [(255, 0, 0), (0, 0, 255)]).max() < 12
    assert stored_form(data, "x")[1] == "jpg"
    with pytest.raises(UserError, match="image x is"):
        stored_form(data[:-20], "x")


def test_class_folders_take_heic(tmp_path):
    for name in ("a/1.HEIC", "b/2.heic"):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        (tmp_path / "in" / name).write_bytes(HEIC.read_bytes())
    rows = list(ClassFolders(path=str(tmp_path / "in")).rows())
    assert [load_image(Path(row.pictures[0].path)).size for row in rows] == [(32, 64)] * 2


@pytest.mark.parametrize(("kind", "extension"), [("JPEG", "jpg"), ("PNG", "png"), ("WEBP", "webp")])
def test_a_stored_images_extension_is_known_from_its_bytes(kind, extension):
    assert stored_extension(image_bytes(1, kind)) == extension


def test_further_pages_are_dropped_only_when_asked(monkeypatch):
    black, white = (Image.new("RGB", (4, 4), colour) for colour in ("black", "white"))
    data = encoded(black, "TIFF", save_all=True, append_images=[white])
    opened = Image.open(io.BytesIO(data))
    for given in (data, opened):
        with pytest.raises(UserError, match=r"has 2 pages.*MMICL_FIRST_PAGE=1"):
            ImageBank().add(given)
    opened.seek(1)
    assert load_image(opened).getpixel((0, 0)) == (255, 255, 255)
    monkeypatch.setenv("MMICL_FIRST_PAGE", "1")
    assert not as_stored(data).any()


def test_a_preview_is_no_further_page():
    preview = image(1).resize((6, 4))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    for kind in ("TIFF", "MPO"):
        data = encoded(image(1), kind, save_all=True, append_images=[preview])
        assert load_image(data).size == (48, 32)


def test_a_pil_image_that_cannot_be_read_is_named(tmp_path):
    (path := tmp_path / "half.png").write_bytes(image_bytes(1)[:200])
    with Image.open(path) as opened, pytest.raises(UserError, match=r"half\.png is damaged"):
        load_image(opened)
    path.write_bytes(image_bytes(1))
    with Image.open(path) as opened:
        pass
    with pytest.raises(UserError, match="closed"):
        load_image(opened)
