"""A picture that a request holds: its file, and its pixels as a viewer would show them."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes

from trimtab.errors import RequestError
from trimtab.text.picture_marks import new_mark

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow has dozens more, which strangers should not get to try.
_ADDRESS = re.compile(r"(?!data:)[^:.\\]{0,2048}[:.\\]")  # Base64 has none of these characters.
_ORIENTATION = 0x0112  # An EXIF tag.
_JPEG_QUALITY = 95


@dataclass(frozen=True, eq=False)
class Picture:
    """`source` is base64 or a data URL; or from Python, bytes, a path object or a Pillow image. It is read when needed.

    `where` is its place in the caller's body, and `mark` keeps its place in a text.
    """

    source: Any = field(repr=False)
    where: str
    low_detail: bool = False
    mark: str = field(default_factory=new_mark)

    @property
    def has_data(self) -> bool:
        """Nothing is fetched or read for a string, since that may be anyone's."""
        return self.source is not None and not (isinstance(self.source, str) and _ADDRESS.match(self.source))

    @cached_property
    def file(self) -> bytes:
        source = self.source
        if isinstance(source, str):
            return self._decoded(source)
        if isinstance(source, bytes | bytearray):
            return bytes(source)
        if isinstance(source, os.PathLike):
            try:
                return Path(source).expanduser().read_bytes()
            except OSError as error:
                raise self._fault(f"cannot be read from {source}: {error.strerror}") from None
        from PIL.Image import Image

        if not isinstance(source, Image):
            raise self._fault("must be base64 or a data URL")
        return _saved(_as_shown(source), "PNG")

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.file).hexdigest()

    @property
    def pixel_count(self) -> int:
        """From the file's header, so without decoding it."""
        with self._opened() as image:
            return image.width * image.height

    def pixels(self) -> Image:
        """In RGB. Of an animation, the first frame."""
        with self._opened() as image:
            return _as_shown(image)

    @cached_property
    def portable(self) -> tuple[str, str]:
        """A media type and base64 that any server reads alike, though it knows no WebP, rotation or transparency."""
        with self._opened() as image:
            kind = "JPEG" if image.format in ("JPEG", "MPO") else "PNG"
            is_opaque_rgb = image.mode == "RGB" and not image.has_transparency_data
            is_plain = image.format == kind and is_opaque_rgb and image.getexif().get(_ORIENTATION, 1) == 1
            file = self.file if is_plain else _saved(_as_shown(image), kind)
        return f"image/{kind.lower()}", base64.b64encode(file).decode()

    @property
    def url(self) -> str:
        return "data:{};base64,{}".format(*self.portable)

    def _decoded(self, text: str) -> bytes:
        head, _, data = text.partition(",") if text.startswith("data:") else (";base64", "", text)
        try:
            raw = unquote_to_bytes(data)
            if not head.endswith(";base64"):
                return raw
            return base64.b64decode(b"".join(raw.split()).rstrip(b"=") + b"==", altchars=b"-_")
        except ValueError:
            raise self._fault("is not valid base64") from None

    @contextmanager
    def _opened(self) -> Iterator[Image]:
        from PIL import Image, UnidentifiedImageError  # Here, so that commands start without it.

        file = io.BytesIO(self.file)
        try:
            with Image.open(file, formats=_FORMATS) as image:
                yield image
        except UnidentifiedImageError:
            raise self._fault("is not a PNG, JPEG, WebP or GIF file") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise self._fault("has too many pixels") from None
        except Exception as error:  # Each of its decoders has its own.
            raise self._fault(f"is damaged: {error}") from None

    def _fault(self, problem: str) -> RequestError:
        return RequestError(f"the picture at {self.where} {problem}", param=self.where, code="invalid_image")


def _as_shown(image: Image) -> Image:
    """Upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Converting would clip it at 255.
        image = image.point(lambda grey: grey / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _saved(image: Image, kind: str) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, quality=_JPEG_QUALITY, compress_level=1)
    return file.getvalue()
