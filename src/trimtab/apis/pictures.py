"""Pictures in a body: reading those beside a raw prompt, and writing a chat's as parts of its messages."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from trimtab.apis.body import Json
from trimtab.apis.route import ServedModel
from trimtab.core.content import BY_ADDRESS
from trimtab.core.pictures import Picture
from trimtab.core.request import Illustrated
from trimtab.errors import bad_field
from trimtab.text.messages import Message
from trimtab.text.picture_marks import parts_of_content

_MOVED = "[An image, which the user's next message shows.]"


def illustrated(text: str, marker: str, sources: Sequence[object], where: str, served: ServedModel) -> Illustrated:
    """The pattern `marker` stands in the text for each of the `sources`, which the field `where` lists."""
    if not served.info.sees or not served.local:
        why = "the model is text only" if served.local else "only a local model takes pictures beside a raw prompt"
        raise bad_field(where, sources, why)
    pictures = [Picture(source, f"{where}[{index}]") for index, source in enumerate(sources)]
    for picture in pictures:
        if not picture.has_data:
            raise bad_field(picture.where, picture.source, f"the model cannot be shown {BY_ADDRESS}")
    first, *texts = re.split(marker, text)
    if len(texts) != len(pictures):
        raise bad_field(where, sources, f"must have a picture for each of the prompt's {len(texts)} markers")
    return Illustrated(first + "".join(each.mark + text for each, text in zip(pictures, texts, strict=True)), pictures)


def with_picture_parts(messages: Sequence[Message], pictures: Sequence[Picture], roles: Collection[str]) -> list[Json]:
    """A content that has pictures becomes a list of texts and pictures.

    Where its role is not among `roles`, they follow in a message of the user's, after the results of any calls.
    """
    by_mark = {picture.mark: picture for picture in pictures}
    written: list[Json] = []
    moved: list[str | Picture] = []
    for message in messages:
        if moved and message["role"] not in ("tool", "system", "developer"):
            written.append({"role": "user", "content": moved})
            moved = []
        parts = [by_mark.get(part, part) for part in parts_of_content(by_mark, message["content"])]
        own = [part for part in parts if isinstance(part, Picture)]
        if not own:
            written.append(dict(message))
        elif message["role"] in roles:
            written.append({**message, "content": parts})
        else:
            written.append(
                {**message, "content": "\n".join(each if isinstance(each, str) else _MOVED for each in parts)}
            )
            moved += own
    return [*written, {"role": "user", "content": moved}] if moved else written


def written_content(content: str | Sequence[str | Picture], write: Callable[[Picture], Json]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [{"type": "text", "text": part} if isinstance(part, str) else write(part) for part in content]


def with_image_urls(message: Mapping[str, Any]) -> Json:
    """As OpenAI's chats have them."""
    return {**message, "content": written_content(message["content"], _image_url)}


def _image_url(picture: Picture) -> Json:
    return {"type": "image_url", "image_url": {"url": picture.url, **({"detail": "low"} if picture.low_detail else {})}}
