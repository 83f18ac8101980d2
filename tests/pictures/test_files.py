"""Picture files as people save them."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.pictures.files import in_base64, noise, saved
from trimtab import RequestError
from trimtab.core.pictures import Picture

SHOWN = noise(48, 32)
GREY = SHOWN.convert("L")


def rotated(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(SHOWN.rotate(90, expand=True), kind, exif=exif, quality=95)


def with_a_hole(mode):
    """Its left half is transparent, over black."""
    image = SHOWN.convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 24, 32))
    return image.convert(mode)


def on_white(image):
    image = image.convert("RGB")
    image.paste("white", (0, 0, 24, 32))
    return image


FILES = {
    "PNG": (saved(SHOWN), SHOWN),
    "progressive JPEG": (saved(SHOWN, "JPEG", progressive=True, quality=95), SHOWN),
    "WebP": (saved(SHOWN, "WEBP", quality=95), SHOWN),
    "animated GIF": (saved(SHOWN, "GIF", save_all=True, append_images=[noise(48, 32, seed=1)]), SHOWN),
    "a camera's MPO": (saved(SHOWN, "MPO", save_all=True, append_images=[GREY], quality=95), SHOWN),
    **{f"rotated {kind}": (rotated(kind), SHOWN) for kind in ("JPEG", "PNG", "WEBP")},
    "CMYK": (saved(SHOWN.convert("CMYK"), "JPEG", quality=95), SHOWN),
    "grey": (saved(GREY), GREY),
    "16-bit grey": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "transparent": (saved(with_a_hole("RGBA")), on_white(SHOWN)),
    "transparent grey": (saved(with_a_hole("LA")), on_white(GREY)),
    "transparent GIF": (saved(with_a_hole("RGBA"), "GIF"), on_white(SHOWN)),
}


def distance(image, expected):
    return np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_seen_as_a_viewer_shows_it_here_and_upstream(name):
    file, expected = FILES[name]
    picture = Picture(file, "")
    assert distance(picture.pixels(), expected) < 7
    with Image.open(io.BytesIO(base64.b64decode(picture.portable[1]))) as sent:
        assert (sent.format in ("PNG", "JPEG"), sent.mode) == (True, "RGB")
        assert distance(sent, expected) < 7


def test_every_way_of_giving_a_file_gives_the_same_picture(tmp_path):
    file = saved(SHOWN)
    (tmp_path / "a.png").write_bytes(file)
    text = in_base64(file)
    wrapped = base64.encodebytes(file).decode().replace("\n", "\r\n")
    url_safe = base64.urlsafe_b64encode(file).decode().rstrip("=")
    sources = [tmp_path / "a.png", text, wrapped, url_safe, f"data:image/jpeg;base64,{text}"]
    assert {Picture(source, "").file for source in sources} == {file}
    assert Picture(SHOWN, "").pixels() == SHOWN


def claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return saved(SHOWN)[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(SHOWN)[33:]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (saved(SHOWN)[:200], "is damaged"),
        (saved(SHOWN, "JPEG")[:700], "is damaged"),
        (saved(SHOWN, "TIFF"), "is not a PNG, JPEG, WebP or GIF file"),
        ("", "is not a PNG, JPEG, WebP or GIF file"),
        ("data:image/png;base64,A", "is not valid base64"),
        (claiming(60_000, 60_000), "has too many pixels"),
        (7, "must be base64 or a data URL"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_by_its_place(source, problem):
    with pytest.raises(RequestError, match=rf"^the picture at images\[2\] {problem}"):
        Picture(source, "images[2]").pixels()


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, of what it reads past.
def test_any_damage_is_read_past_or_refused():
    random = np.random.default_rng(0)
    refused = 0
    for file, _ in FILES.values():
        for _ in range(30):
            damaged = bytearray(file)
            damaged[random.integers(min(len(file), 300))] = random.integers(256)
            try:
                assert Picture(damaged, "").pixels().mode == "RGB"
            except RequestError:
                refused += 1
    assert refused > 50
