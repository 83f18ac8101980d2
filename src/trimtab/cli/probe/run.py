"""One run of a probe: the experiments one after another, so that they are no load on each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from trimtab.apis import UPSTREAM_NAMES, api_named
from trimtab.apis.openai.routes import MODELS_PATH
from trimtab.apis.openai.upstream import server_of
from trimtab.apis.upstream import OLLAMA
from trimtab.cli.endpoints import NoReplyError, RemoteEndpoint, remote, server_root
from trimtab.cli.probe.client import ProbeBudget, ProbeClient, RefusedError
from trimtab.cli.probe.experiments import CHECK_EXPERIMENTS, KNOB_EXPERIMENTS, MEANING_EXPERIMENTS, check_long_prompt
from trimtab.cli.probe.findings import MAX_REQUESTS, MAX_TOKENS, Finding, ProbeResult
from trimtab.cli.probe.trials import judge, trials_for
from trimtab.cli.sending import run_blocking
from trimtab.errors import TrimtabError, bad_field
from trimtab.knobs.names import parse_key

CHECKS = (*CHECK_EXPERIMENTS, "long_prompt")
_LIMIT = "max_output_tokens"
_COMMON_EXTRAS = ("top_k", "min_p", "repetition_penalty")  # Clients send these to any server of OpenAI's API.


def probe(
    url: str,
    model: str | None = None,
    *,
    dialect: str | None = None,
    only: Sequence[str] = (),
    raw: bool = False,
    max_requests: int = MAX_REQUESTS,
    max_tokens: int = MAX_TOKENS,
    seed: int | None = None,
    progress: Callable[[str, Finding], None] = lambda name, finding: None,
) -> ProbeResult:
    """Find out which knobs the server at `url` honours. Its key is TRIMTAB_API_KEY.

    `only` names knobs and checks. `seed` picks the prompts. `progress` gets each finding as it is made.
    """
    parts = urlsplit(server_root(url, "url"))
    shown_url = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()
    if dialect is not None and dialect not in UPSTREAM_NAMES:
        raise bad_field("dialect", dialect, f"must be one of {', '.join(UPSTREAM_NAMES)}")
    names = _checked([only] if isinstance(only, str) else only)

    async def run() -> ProbeResult:
        async with remote(url, model, upstream=api_named(dialect or "openai").upstream) as endpoint:
            api = api_named(dialect or await _dialect_of(endpoint, url))
            client = ProbeClient(endpoint, api, ProbeBudget(max_requests, max_tokens), raw=raw)
            await client.begin(model)
            probing = ProbeRun(client, seed)
            found = await probing.find(names or _offered(client, is_trimtab=endpoint.is_trimtab), progress)
        return ProbeResult(
            shown_url,
            client.model,
            api.name,
            str(client.target.path),
            knobs={name: finding for name, finding in found.items() if name not in CHECKS},
            checks={name: finding for name, finding in found.items() if name in CHECKS},
            requests=client.budget.requests,
            tokens=client.budget.tokens,
            complete=probing.stopped_by is None,
        )

    return run_blocking(run())


def _checked(only: Sequence[str]) -> list[str]:
    """Under their own names, and in the order in which they run."""
    known = (*KNOB_EXPERIMENTS, *CHECKS)
    names = set()
    for given in only:
        key = parse_key(given)
        name = key.knob if key and not key.stage else given
        if name not in known:
            raise bad_field("only", given, f"must be one of {', '.join(known)}")
        names.add(name)
    return [name for name in known if name in names]


async def _dialect_of(endpoint: RemoteEndpoint, url: str) -> str:
    """The server's name chooses the spelling, and never a verdict. A URL with /v1 is for OpenAI's routes."""
    with suppress(NoReplyError, AttributeError, TypeError, LookupError):
        server = server_of((await endpoint.get(MODELS_PATH)).body["data"])
        if server == OLLAMA and not url.rstrip("/").endswith("/v1"):
            return "ollama"
        if server in UPSTREAM_NAMES:
            return server
    return "openai"


def _offered(client: ProbeClient, *, is_trimtab: bool) -> list[str]:
    offered = {knob for knob, row in client.target.knobs.items() if row.name}
    if client.api.name == "openai":
        offered.update(KNOB_EXPERIMENTS if is_trimtab else _COMMON_EXTRAS)
    return [*(knob for knob in KNOB_EXPERIMENTS if knob in offered), *CHECKS]


class ProbeRun:
    def __init__(self, client: ProbeClient, seed: int | None = None) -> None:
        self.stopped_by: str | None = None
        self._client = client
        self._trials = trials_for(client, seed)

    async def find(self, names: Sequence[str], progress: Callable[[str, Finding], None]) -> dict[str, Finding]:
        """The length limit comes first, asked for or not: without it no budget can be kept."""
        found = {}
        for name in dict.fromkeys((_LIMIT, *names)):
            finding = await self._unless_stopped(name)
            if name == _LIMIT and finding.verdict == "ignored":
                self.stopped_by = "the server ignores the length limit"
            found[name] = finding if name in CHECKS else replace(finding, field=self._client.field_of(name))
            progress(name, found[name])
        return found

    async def _unless_stopped(self, name: str) -> Finding:
        if self.stopped_by is None:
            try:
                return await self._finding(name)
            except NoReplyError as error:
                return Finding("unknown", str(error))
            except TrimtabError as error:  # What has been found, and paid for, is kept.
                self.stopped_by = str(error)
        return Finding("unknown", f"not tried, since {self.stopped_by}")

    async def _finding(self, name: str) -> Finding:
        try:
            if name == "long_prompt":
                return await check_long_prompt(self._client)
            finding = await judge((KNOB_EXPERIMENTS | CHECK_EXPERIMENTS)[name], self._trials)
        except RefusedError as error:
            return Finding("refused" if await self._is_cause(name, error) else "unknown", str(error))
        if finding.verdict != "honoured" or name not in MEANING_EXPERIMENTS:
            return finding
        try:
            meaning = await judge(MEANING_EXPERIMENTS[name], self._trials)
        except RefusedError as error:
            meaning = Finding("unknown", str(error))
        if meaning.verdict == "other_meaning":
            return meaning
        doubt = "its exact meaning is untested, since " * (meaning.verdict == "unknown")
        return replace(finding, evidence=f"{finding.evidence}; {doubt}{meaning.evidence}")

    async def _is_cause(self, knob: str, refusal: RefusedError) -> bool:
        """The control is the same request without the knob, and without those that tune it."""
        if knob not in refusal.knobs or knob in self._client.accepted:
            return False
        others = {name: value for name, value in refusal.knobs.items() if name != knob and name in KNOB_EXPERIMENTS}
        return await self._client.takes(**others)
