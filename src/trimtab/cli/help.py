"""A command's help in pages. `--help` has the common flags, and the others come on request."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperOption


class _HelpPage(NamedTuple):
    summary: str
    panels: tuple[str, ...]  # How the titles of its panels begin.


_PAGES = {
    "--help-knobs": _HelpPage("Show every knob.", ("Knobs",)),
    "--help-limits": _HelpPage("Show the limits on requests.", ("Limits",)),
    "--help-model": _HelpPage("Show every option of a model.", ("Model",)),
}
_EVERYTHING = _HelpPage("Show every flag.", ("",))
_ON_REQUEST = ("Knobs", "Limits", "Model: ")  # The panels that `--help` leaves out,
_COMMON_KNOBS = ("temperature", "seed", "max_output_tokens", "json_schema")  # but for these flags.


class PagedCommand(TyperCommand):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        titles = {_panel_of(parameter) for parameter in self.params}
        pages = {flag: page for flag, page in _PAGES.items() if any(title.startswith(page.panels) for title in titles)}
        if pages:
            self.params += [self._page_flag(flag, page) for flag, page in (pages | {"--help-all": _EVERYTHING}).items()]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        page: _HelpPage | None = ctx.meta.get("help_page")
        panels = defaultdict(list)
        for parameter in self.get_params(ctx):
            title = _title_on(page, parameter)
            if title and (row := parameter.get_help_record(ctx)):
                panels[title].append(row)
        for title, rows in panels.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=22)

    def _page_flag(self, flag: str, page: _HelpPage) -> TyperOption:
        return TyperOption(
            param_decls=[flag],
            help=page.summary,
            callback=partial(self._show, page),
            is_flag=True,
            is_eager=True,
            expose_value=False,
            allow_from_autoenv=False,
        )

    def _show(self, page: _HelpPage, ctx: Any, parameter: object, wanted: bool) -> None:
        if wanted:
            ctx.meta["help_page"] = page
            print(self.get_help(ctx))
            raise typer.Exit


def _panel_of(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return "Arguments"
    return parameter.rich_help_panel or ("Options" if parameter.expose_value else "Help")


def _title_on(page: _HelpPage | None, parameter: Any) -> str | None:
    """The title under which a page shows a parameter, if it does. No page means `--help`."""
    panel = _panel_of(parameter)
    if page:
        return panel if panel.startswith(page.panels) else None
    if panel.startswith("Knobs") and parameter.name in _COMMON_KNOBS:
        return "Common knobs"
    return None if panel.startswith(_ON_REQUEST) else panel
