"""`trimtab probe`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from trimtab.apis import UPSTREAM_NAMES
from trimtab.cli.flags import option
from trimtab.cli.probe.findings import ACQUITTALS, MAX_REQUESTS, MAX_TOKENS, Finding, ProbeResult
from trimtab.cli.tables import printable

_FAULTY = 3  # Exit statuses.
_UNDECIDED = 4
_DIALECT_HELP = f"One of {', '.join(UPSTREAM_NAMES)}. By default the server's own, if its list of models shows that."
_ONLY_HELP = "A knob or a check to try, which then must pass. It may be repeated."


def probe(
    url: Annotated[str, Argument(help="The server. Its key is TRIMTAB_API_KEY.", metavar="URL")],
    *,
    model: Annotated[str | None, option(help="The model's name there, if it has several.", metavar="NAME")] = None,
    dialect: Annotated[str | None, option(help=_DIALECT_HELP, metavar="API")] = None,
    only: Annotated[list[str] | None, option(help=_ONLY_HELP, metavar="NAME")] = None,
    raw: Annotated[bool, option("--raw", help="Probe /v1/completions, and not the chat route.")] = False,
    max_requests: Annotated[int, option(help="The most requests to send.", min=1)] = MAX_REQUESTS,
    max_tokens: Annotated[int, option(help="The most tokens to spend, prompts included.", min=1)] = MAX_TOKENS,
    as_json: Annotated[bool, option("--json", help="Print the result as JSON.")] = False,
    report: Annotated[Path | None, option(help="Also write a page with the evidence.", metavar="FILE")] = None,
) -> None:
    """Find out which knobs a server really honours.

    Exits with 3 if it finds a fault, and with 4 if it could not finish or what --only names was not shown to work.
    """
    from trimtab.cli.probe import run
    from trimtab.cli.reports.page import ReportFile

    page = report and ReportFile(report, "probe")
    if page:
        page.check()
    print(f"Probing with at most {max_requests} requests and {max_tokens} tokens.", file=sys.stderr)
    result = run.probe(
        url,
        model,
        dialect=dialect,
        only=[name.replace("-", "_") for name in only or ()],
        raw=raw,
        max_requests=max_requests,
        max_tokens=max_tokens,
        progress=_show_progress,
    )
    print(json.dumps(result.to_dict(), indent=2) if as_json else _table(result))
    if page:
        page.write("probe/report.html", result=result)
        print(f"The report is {report}", file=sys.stderr)
    if result.faults:
        raise Exit(_FAULTY)
    if not result.complete or (only and any(found.verdict not in ACQUITTALS for found in result.findings.values())):
        raise Exit(_UNDECIDED)


def _show_progress(name: str, finding: Finding) -> None:
    print(f"  {name}: {finding.verdict}", file=sys.stderr)


def _table(result: ProbeResult) -> str:
    lines = [f"{result.model or 'The model'} at {result.url}{result.route}, in the dialect {result.dialect}"]
    lines += [f"{name:22}{found.verdict:15}{found.evidence}" for name, found in result.findings.items()]
    lines.append(f"{result.requests} requests, {result.tokens} tokens")
    return "\n".join(map(printable, lines))
