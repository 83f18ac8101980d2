"""`trimtab audit`."""

from __future__ import annotations

import hashlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

from trimtab.cli.batch.command import EXACT_HELP, RAW_HELP, SYSTEM_HELP
from trimtab.cli.flags import option, with_knob_flags
from trimtab.cli.loading import MODEL_HELP, PRESET_HELP, log_to_stderr, over_preset, with_model_flags
from trimtab.knobs import Knobs

_STATUSES = {"same": 0, "differs": 3, "unknown": 4}
_CANDIDATES_HELP = "Models, or the addresses of servers with OpenAI's API, whose key is TRIMTAB_API_KEY."
_PROMPTS_HELP = "The input of a batch, or a file of trimtab serve --record."


@with_knob_flags
@with_model_flags
def audit(
    candidates: Annotated[list[str], Argument(help=_CANDIDATES_HELP, metavar="CANDIDATE...")],
    *,
    reference: Annotated[str, option(help=MODEL_HELP, metavar="MODEL")],
    prompts: Annotated[Path, option(help=_PROMPTS_HELP, metavar="FILE")],
    model: Annotated[str | None, option(help="The model's name on the servers.")] = None,
    system: Annotated[str | None, option(help=SYSTEM_HELP)] = None,
    raw: Annotated[bool, option("--raw", help=RAW_HELP)] = False,
    exact: Annotated[bool, option("--exact", help=EXACT_HELP)] = False,
    preset: Annotated[str | None, option(help=PRESET_HELP, metavar="NAME|FILE")] = None,
    report: Annotated[Path | None, option(help="By default audit-….html, in this folder.", metavar="FILE")] = None,
    as_json: Annotated[bool, option("--json", help="Print the findings as JSON.")] = False,
    loading: dict[str, Any],
    knobs: Knobs,
) -> None:
    """Compare quantisations or endpoints with a reference model, on your own prompts and knobs.

    The exit status is 3 if a candidate differs, and otherwise 4 if that is unknown for one.
    """
    from trimtab.cli.audit import auditing
    from trimtab.cli.audit.report import print_findings

    log_to_stderr("%(message)s")
    knobs = over_preset(knobs, preset, strict=False)
    settings: dict[str, Any] = {"model": model, "system": system, "raw": raw, "exact": exact, **loading}
    work = repr([candidates, reference, prompts, knobs.to_dict(), settings])  # Other work gets another file.
    report = report or Path(f"audit-{hashlib.sha256(work.encode()).hexdigest()[:8]}.html")
    found = auditing.audit(candidates, reference=reference, prompts=prompts, knobs=knobs, report=report, **settings)
    if as_json:
        print(json.dumps(found.to_dict(), indent=2))
    else:
        print_findings(found)
    print(f"The report is {report}", file=sys.stderr)
    raise Exit(_STATUSES[found.verdict])
