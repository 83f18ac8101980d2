"""`InfillTemplate`: how one family of models wants the text around a cursor."""

from __future__ import annotations

import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from trimtab.text.infill.prompt import Infill

# In a layout, <role> is a marker and {name} is text that the request supplies. All else is literal.
PART = re.compile(r"(<[a-z_]+>|\{[a-z_]+\})")
_FIELDS = {
    "layout": ({"prefix", "suffix"}, set[str]()),
    "project_layout": ({"prefix", "suffix", "files"}, {"path", "repository"}),
    "file_layout": ({"text"}, {"path"}),
}
_Text = Annotated[str, Field(min_length=1)]


class InfillTemplate(BaseModel):
    """docs/formats.md describes each field. `format` is the version of this shape, for files that users keep."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    name: _Text
    markers: dict[str, _Text]
    layout: str
    project_layout: str | None = None
    file_layout: str = "{path}\n{text}\n\n"
    end_tokens: tuple[_Text, ...] = ()
    prefix_space: bool = False
    model_names: tuple[_Text, ...] = ()
    detect: bool = True

    @model_validator(mode="after")
    def _check_layouts(self) -> Self:
        for key, (required, optional) in _FIELDS.items():
            if (layout := getattr(self, key)) is None:
                continue
            parts = PART.findall(layout)
            for name in sorted(required):
                if parts.count(f"{{{name}}}") != 1:
                    raise ValueError(f"{key} must hold {{{name}}} exactly once")
            for part in parts:
                known = self.markers if part[0] == "<" else required | optional
                if part[1:-1] not in known:
                    raise ValueError(f"{key} holds {part}, which is not one of {', '.join(sorted(known))}")
        return self

    def layout_for(self, infill: Infill) -> str:
        """Without a form for projects, other files go before the prefix, which is then headed as they are."""
        if self.project_layout and (infill.files or infill.path):
            return self.project_layout
        heading = self.file_layout.partition("{text}")[0]
        return self.layout.replace("{prefix}", f"{{files}}{heading}{{prefix}}") if infill.files else self.layout

    def markers_in(self, *layouts: str | None) -> list[str]:
        parts = (part for layout in layouts for part in PART.findall(layout or ""))
        return [self.markers[part[1:-1]] for part in parts if part[0] == "<"]
