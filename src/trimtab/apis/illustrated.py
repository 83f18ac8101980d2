"""Pictures beside a raw prompt, in which the caller has put a marker for each."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trimtab.apis.route import ServedModel
from trimtab.core.content import BY_ADDRESS
from trimtab.core.pictures import Picture
from trimtab.core.request import Illustrated
from trimtab.errors import bad_field


def illustrated(text: str, marker: str, sources: Sequence[object], where: str, served: ServedModel) -> Illustrated:
    """`marker` is a pattern, and `where` the field that lists the `sources`."""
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
