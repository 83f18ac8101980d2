"""The probe before a sweep, whose table would otherwise credit a knob with what chance did."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from trimtab.apis import api_named
from trimtab.cli.batch.lines import COMPLETIONS
from trimtab.cli.batch.tasks import MODEL, Batch
from trimtab.cli.endpoints import RemoteEndpoint
from trimtab.cli.probe.client import ProbeBudget, ProbeClient
from trimtab.cli.probe.experiments import KNOB_EXPERIMENTS
from trimtab.cli.probe.run import ProbeRun
from trimtab.errors import TrimtabError

_REMARKS = {"other_meaning": "{} has another meaning on this server", "refused": "{} may be refused by this server"}


@asynccontextmanager
async def probing(
    opening: AbstractAsyncContextManager[RemoteEndpoint], job: Batch, model: str | None, remarks: list[str]
) -> AsyncIterator[RemoteEndpoint]:
    """Raises if the server ignores a swept knob, and adds to `remarks` what else was found."""
    knobs = [name for name in job.sweep if name != MODEL]
    async with opening as endpoint:
        found = await check_swept(endpoint, knobs, model=model, raw=next(iter(job.lines)).path == COMPLETIONS)
        remarks += [f"{model}: {remark}." if MODEL in job.sweep else f"{remark}." for remark in found]
        yield endpoint


async def check_swept(
    endpoint: RemoteEndpoint, knobs: Iterable[str], *, model: str | None, raw: bool = False
) -> list[str]:
    """Raises if the server ignores one of the knobs, as a batch spells them. Returns what else a reader should know."""
    knobs = list(knobs)
    names = [knob for knob in KNOB_EXPERIMENTS if knob in knobs]
    remarks = [f"{knob} was not probed, since it has no experiment" for knob in knobs if knob not in names]
    if not names:
        return remarks
    client = ProbeClient(endpoint, api_named("openai"), ProbeBudget(), raw=raw)
    try:
        await client.begin(model)
    except TrimtabError as error:  # The batch has its own ways with a server's faults.
        return [*remarks, f"the server could not be probed: {error}"]
    found = await ProbeRun(client).find(names, lambda name, finding: None)
    ignored = [f"{name} ({found[name].evidence})" for name in names if found[name].verdict == "ignored"]
    if ignored:
        raise TrimtabError(f"the server ignores {' and '.join(ignored)}. To sweep anyway, give --no-probe")
    for name in names:
        if found[name].verdict != "honoured":
            remark = _REMARKS.get(found[name].verdict, "{} was not shown to work on this server")
            remarks.append(f"{remark.format(name)}: {found[name].evidence}")
    return remarks
