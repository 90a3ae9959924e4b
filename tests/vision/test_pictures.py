"""An image as people save it gives what they see, and a bad one is refused by its cause."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

import kvext
from kvext.text.chat_images import GivenImage
from kvext.vision import pictures
from kvext.vision.pictures import MOST_IMAGES, Picture
from tests.vision.models import data_url, file_of, picture

SEEN = picture(48, 32)
GREY = SEEN.convert("L")


def decoded(value):
    image = Picture(GivenImage("it", value)).rgb()
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def with_size(width, height):
    """Return a PNG whose header claims that size."""
    file = file_of(SEEN)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("kind", "saved", "seen", "mean_error"),
    [
        ("PNG", SEEN, SEEN, 0),
        ("PNG", GREY, GREY, 0),
        ("PNG", GREY.convert("1"), GREY.convert("1"), 0),
        ("PNG", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), GREY, 0),
        ("PNG", SEEN.quantize(), SEEN, 8),
        ("GIF", SEEN, SEEN, 8),
        ("WEBP", SEEN, SEEN, 8),
        ("JPEG", SEEN, SEEN, 8),
        ("JPEG", SEEN.convert("CMYK"), SEEN, 8),
    ],
)
def test_each_format_and_mode_gives_its_colours(kind, saved, seen, mean_error):
    file = file_of(saved, kind, quality=95)
    for given in file, Image.open(io.BytesIO(file)):
        assert abs(decoded(given) - np.asarray(seen.convert("RGB"))).mean() <= mean_error


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize(("orientation", "n_turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_turns_an_image_upright(kind, orientation, n_turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = file_of(
        Image.fromarray(np.rot90(np.asarray(SEEN), n_turns)), kind, exif=exif, quality=95
    )
    assert abs(decoded(file) - np.asarray(SEEN)).mean() < 8


@pytest.mark.parametrize(
    ("kind", "image", "options", "colour"),
    [
        ("PNG", Image.new("RGBA", (4, 4), (0, 0, 0, 0)), {}, (255, 255, 255)),
        ("PNG", Image.new("RGBA", (4, 4), (255, 0, 0, 128)), {}, (255, 127, 127)),
        ("WEBP", Image.new("RGBA", (4, 4), (0, 0, 0, 0)), {}, (255, 255, 255)),
        ("PNG", Image.new("LA", (4, 4), (0, 51)), {}, (204, 204, 204)),
        ("PNG", Image.new("RGB", (4, 4)), {"transparency": (0, 0, 0)}, (255, 255, 255)),
        ("PNG", Image.new("I;16", (4, 4), 300), {"transparency": 300}, (255, 255, 255)),
        ("GIF", Image.new("P", (4, 4)), {"transparency": 0}, (255, 255, 255)),
    ],
)
def test_what_is_transparent_lies_on_white(kind, image, options, colour):
    assert (decoded(file_of(image, kind, **options)) == colour).all()


def test_an_animation_gives_its_first_frame():
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    assert (
        decoded(file_of(first, "GIF", save_all=True, append_images=[second])) == (255, 0, 0)
    ).all()


def test_a_path_and_a_data_url_give_the_same(tmp_path):
    SEEN.save(path := tmp_path / "a.png")
    url = data_url(SEEN)
    for given in path, str(path), url, f"{url[:50]}\r\n{url[50:]}\n":
        assert (decoded(given) == np.asarray(SEEN)).all()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (b"", "it is not a JPEG, PNG, WebP or GIF image"),
        (file_of(SEEN, "TIFF"), "it is not a JPEG"),
        (file_of(SEEN)[:200], "it is damaged or cut short"),
        (file_of(SEEN, "JPEG")[:700], "it is damaged or cut short"),
        ("no such file.png", "cannot read the image no such file.png: No such file"),
        (".", "cannot read the image"),
        ("https://example.invalid/a.png", "kvext fetches nothing"),
        ("data:image/png,abc", "must start like 'data:image/png;base64,'"),
        ("data:image/png;base64,a?é=", "not valid base64"),
        (Image.new("RGB", (0, 0)), "has 0 by 0 pixels"),
        (Image.new("F", (2, 2)), "the mode F"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_cause(value, message):
    with pytest.raises(ValueError, match=message):
        decoded(value)


def test_the_limits_hold_before_anything_is_decoded(monkeypatch):
    good = file_of(SEEN)
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    kvext.Images.open_bytes(with_size(8000, 8000), with_size(200, 1))
    for files, message in [
        ([good, with_size(8001, 8000)], "image 2 has 8001 by 8000 pixels, but .* to 64000000"),
        ([with_size(60000, 60000)], "over the limit of 64000000 pixels"),
        ([with_size(1, 201)], "one side may be at most 200 times the other"),
        ([good] * (MOST_IMAGES + 1), "there are 65 images, but the limit is 64"),
        ([file_of(SEEN, "JPEG") + b"\xff\xda" * 1000], "over the limit of 1000 scans"),
        ([], "no image is given"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            kvext.Images.open_bytes(*files)
    monkeypatch.setattr(pictures, "MOST_FILE_BYTES", len(good) - 1)
    with pytest.raises(RuntimeError, match=f"over the limit of {len(good) - 1} bytes"):
        kvext.Images.open_bytes(good)


def test_a_wrong_type_is_named():
    for call in kvext.Images.open, kvext.Images.open_bytes, decoded:
        with pytest.raises(TypeError, match="not int"):
            call(5)
