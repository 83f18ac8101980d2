"""What an editor sends to have the middle filled in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trimtab.errors import bad_field


class File(NamedTuple):
    path: str
    text: str


@dataclass(frozen=True)
class Infill:
    """The text before and after a cursor, and other files for context, the most relevant last."""

    prefix: str
    suffix: str
    files: Sequence[File] = ()
    path: str = ""
    repository: str = ""

    def __post_init__(self) -> None:
        texts = {name: getattr(self, name) for name in ("prefix", "suffix", "path", "repository")}
        for index, file in enumerate(self.files):
            texts |= {f"files[{index}].path": file[0], f"files[{index}].text": file[1]}
        for name, text in texts.items():
            if not isinstance(text, str):
                raise bad_field(name, text, "must be a string")

    @property
    def names(self) -> dict[str, str]:
        """For a layout that needs them, whether or not they were given."""
        return {"path": self.path or "file", "repository": self.repository or "project"}
