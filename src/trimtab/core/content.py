"""What a message says, in any API's parts, as the text that a model is shown.

A part is shown, or refused, or replaced by a note that says what the model cannot see. None is passed over.
A picture is in the text as its mark.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeAlias, get_args
from urllib.parse import unquote_to_bytes

from trimtab.core.pictures import Picture
from trimtab.errors import bad_field

TextType: TypeAlias = Literal["text", "input_text", "output_text"]
_TEXTS = get_args(TextType)
IMAGE = "an image"
BY_ADDRESS = "an image that is given by its address (nothing is fetched or read, so send its data in base64)"
AUDIO = "audio"
_FILE = "a file that is not given as plain text"
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), IMAGE),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), AUDIO),
    **dict.fromkeys(("video", "video_url", "input_video", "input_video_reference"), "a video"),
}
_FILES = ("file", "input_file", "document_url", "container_upload")
_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)?(?P<options>(;[\w.=+-]+)*),")
_CHARSET = re.compile(r";charset=([\w.-]+)", re.IGNORECASE)
# The fields of an item or block that only tie it to others, or to the service that made it.
_BOOKKEEPING = {
    *("type", "id", "call_id", "tool_use_id", "approval_request_id", "container_id", "fingerprint"),
    *("status", "execution", "caller", "created_by", "cache_control"),
}


class Unseen(NamedTuple):
    """Something that a model which is text only cannot be shown: what it is, and the field that says so."""

    what: str
    where: str
    value: object
    picture: Picture | None = None


@dataclass
class Content:
    """Gathers a message's text. Each `where` is a place in the caller's own body."""

    texts: list[str] = field(default_factory=list)
    unseen: list[Unseen] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n".join(self.texts)

    def add(self, content: object, where: str) -> Self:
        """A string, a list of parts, or other `Content`."""
        if isinstance(content, Content):
            self.texts += content.texts
            self.unseen += content.unseen
        elif isinstance(content, list | tuple):
            for index, part in enumerate(content):
                self.add_part(part, f"{where}[{index}]")
        elif not isinstance(content, str | None):
            raise bad_field(where, content, "must be a string or a list of parts")
        elif content:
            self.texts.append(content)
        return self

    def add_part(self, part: Any, where: str) -> Self:
        match part.get("type") if isinstance(part, Mapping) else None:
            case kind if kind in _TEXTS:
                self.texts.append(_string(part, "text", where))
            case "refusal":
                self.texts.append(_string(part, "refusal", where))
            case "search_result":
                found = Content().add(part.get("content"), f"{where}.content")
                self._enclose("search_result", found, source=part.get("source"), title=part.get("title"))
            case "document":
                self._enclose("document", _document(part, where), title=part.get("title"), context=part.get("context"))
            case kind if kind in _FILES:
                file = part["file"] if isinstance(part.get("file"), Mapping) else part
                inner = _file(file.get("file_data"), file.get("file_url") or file.get("document_url"), where, kind)
                self._enclose("document", inner, title=file.get("filename") or file.get("document_name"))
            case "browser_state" | "reference":
                self.add_record(payload_of(part), where)
            case str(kind) if _MEDIA.get(kind) == IMAGE:
                self.add_picture(_picture_in(part, where), f"{where}.type", kind)
            case str(kind) if kind in _MEDIA:
                self.add_unseen(_MEDIA[kind], f"{where}.type", kind)
            case kind:
                raise bad_field(f"{where}.type", kind, "is not a kind of content that can be shown to the model")
        return self

    def add_record(self, record: object, where: str) -> Self:
        """Data of any shape, such as a hosted tool's result, as JSON."""
        legible = self._legible(record, where)
        self.texts.append(legible if isinstance(legible, str) else json.dumps(legible, ensure_ascii=False, default=str))
        return self

    def add_unseen(self, what: str, where: str, value: object) -> Self:
        self.unseen.append(Unseen(what, where, value))
        self.texts.append(note_for(what))
        return self

    def add_picture(self, picture: Picture, where: str, value: object) -> Self:
        self.unseen.append(Unseen(IMAGE, where, value, picture))
        self.texts.append(picture.mark)
        return self

    def _enclose(self, tag: str, inner: Content, **labels: object) -> None:
        heading = [f"{name}: {value}" for name, value in labels.items() if value]
        self.texts += [f"<{tag}>", *heading, *inner.texts, f"</{tag}>"]
        self.unseen += inner.unseen

    def _legible(self, value: object, where: str) -> object:
        """With each document as its text, and a note for whatever is encoded or encrypted."""
        inner = Content(unseen=self.unseen)
        if isinstance(value, list | tuple):
            return [self._legible(item, f"{where}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, Mapping) and value.get("type") in ("document", *_MEDIA):
            return inner.add_part(value, where).text
        if isinstance(value, Mapping):
            return {key: self._legible(item, f"{where}.{key}") for key, item in value.items() if item is not None}
        if value and where.rpartition(".")[2].startswith("encrypted_"):
            return inner.add_unseen("encrypted text", where, value).text
        if isinstance(value, str) and value.startswith(("data:image/", "data:audio/")):
            return inner.add_unseen(IMAGE if value.startswith("data:image/") else AUDIO, where, value).text
        return value


def note_for(what: str) -> str:
    return f"[Here was {what}, which you cannot read.]"


def payload_of(item: Mapping[str, Any]) -> dict[str, Any]:
    """What an item or block has to say."""
    return {key: value for key, value in item.items() if key not in _BOOKKEEPING and value is not None}


def holds_text(value: object) -> bool:
    if isinstance(value, Mapping):
        return holds_text(list(value.values()))
    return any(map(holds_text, value)) if isinstance(value, list | tuple) else isinstance(value, str) and value != ""


def _string(part: Mapping[str, Any], key: str, where: str) -> str:
    if not isinstance(text := part.get(key), str):
        raise bad_field(f"{where}.{key}", text, "must be a string")
    return text


def _picture_in(part: Mapping[str, Any], where: str) -> Picture:
    """OpenAI's parts have it under `image_url`, Anthropic's under `source`, and transformers' under `image`."""
    inner = next((part[key] for key in ("image_url", "source", "image") if part.get(key) is not None), part)
    fields = {**part, **inner} if isinstance(inner, Mapping) else {**part, "data": inner}
    source = next((fields[key] for key in ("data", "url", "path") if fields.get(key) is not None), None)
    return Picture(source, where, low_detail=fields.get("detail") == "low")


def _document(block: Mapping[str, Any], where: str) -> Content:
    source = block.get("source")
    if not isinstance(source, Mapping):
        raise bad_field(f"{where}.source", source, "must be an object")
    match source.get("type"):
        case "text":
            return Content([_string(source, "data", f"{where}.source")])
        case "content":
            return Content().add(source.get("content"), f"{where}.source.content")
    return _file(source.get("data"), source.get("url"), where, "document")


def _file(data: object, url: object, where: str, kind: object) -> Content:
    if (text := _file_text(data, url)) is not None:
        return Content([text])
    if isinstance(given := data or url, str) and given.startswith("data:image/"):
        return Content().add_picture(Picture(given, where), f"{where}.type", kind)
    return Content().add_unseen(_FILE, f"{where}.type", kind)


def _file_text(data: object, url: object) -> str | None:
    """From base64 or a data URL, or else None: nothing is fetched. The bytes decide, since clients mislabel files."""
    if isinstance(data, str):
        url = data if data.startswith("data:") else f"data:;base64,{data}"
    if not isinstance(url, str) or not (head := _DATA_URL.match(url)):
        return None
    charset = _CHARSET.search(head["options"])
    try:
        raw = unquote_to_bytes(url[head.end() :])
        if head["options"].endswith(";base64"):
            raw = base64.b64decode(b"".join(raw.split()), validate=True)
        text = raw.decode(charset[1] if charset else "utf-8-sig")
    except (ValueError, LookupError):
        return None
    return None if "\0" in text or text.startswith("%PDF-") else text
