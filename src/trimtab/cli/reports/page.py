"""A report's file, which takes the place of nothing but an earlier report of the same work."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from trimtab.cli.writing import hidden_beside, replacing
from trimtab.errors import RequestError

_HEAD_BYTES = 2**13
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("trimtab.cli", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class ReportFile:
    """`kind` and `identity` are plain words, which the page holds so that a later run knows it."""

    path: Path
    kind: str
    identity: str = ""

    def check(self) -> None:
        """Raises unless the report can be written. Call it before the work."""
        try:
            if self.path.exists() and not (self.path.is_file() and self._is_replaceable()):
                raise self.refusal()
            trial = hidden_beside(self.path, "new")
            trial.touch()
            trial.unlink()
        except OSError as error:
            raise RequestError(f"cannot write {self.path}: {error.strerror}") from None

    def write(self, template: str, **values: Any) -> None:
        """`template` is a path within trimtab/cli, and extends reports/frame.html."""
        self.check()  # The work may have taken days.
        page = _TEMPLATES.get_template(template).generate(report=self, **values)
        with replacing(self.path) as file:
            file.writelines(piece.encode(errors="replace") for piece in page)

    def refusal(self) -> RequestError:
        return RequestError(f"the report would replace {self.path}; delete that, or name another file with --report")

    def is_own(self, head: str) -> bool:
        return f'<meta name="{self.kind}" content="{self.identity}">' in head

    def _is_replaceable(self) -> bool:
        with self.path.open("rb") as file:
            head = file.read(_HEAD_BYTES).decode(errors="replace")
        return not head or self.is_own(head)
