"""`LogEntry`: one request's line in the log, and its part in the metrics."""

from __future__ import annotations

import json
import logging
import re
import secrets
import time
from collections import defaultdict
from urllib.parse import quote

from trimtab.apis.body import Json
from trimtab.apis.dialect import Dialect
from trimtab.apis.route import Route
from trimtab.core.embeddings import Embeddings
from trimtab.core.events import Delta, Event, Finish, Start
from trimtab.errors import ContextLengthError, KnobError, RequestError, TrimtabError
from trimtab.knobs.names import likely_knob, parse_key
from trimtab.server.metrics import Family, Metrics
from trimtab.server.redaction import without_secrets

CLIENT_GONE = 499  # As nginx logs it.
_MOST_SEEDS = 8  # In a log line.
_LONGEST_PATH = 200
_MOST_FAULTS = 32  # That are counted for one request, since finding a misspelt knob is slow.
_IGNORED_VALUE = re.compile(r"=.*(?=: was ignored)")  # A warning quotes it, and it may be a prompt or a key.
_log = logging.getLogger("trimtab.requests")


class LogEntry:
    """It keeps no text of the prompt or the reply."""

    def __init__(self, metrics: Metrics, method: str, path: str, route: str, given_id: str) -> None:
        self.id = given_id if re.fullmatch(r"[\w.:-]{1,128}", given_id, re.ASCII) else secrets.token_hex(8)
        self.status = 200
        self.model = ""  # Only ever one that is served, so that a client cannot make up labels.
        self._embedded_tokens = 0
        self._metrics = metrics
        self._method = method
        self._path = path
        self._route = route
        self._began = time.monotonic()
        self._first_token = 0.0  # Seconds after it began.
        self._starts: dict[int, Start] = {}
        self._finishes: list[Finish] = []  # They are counted at the end, when no client waits for that.
        # For each prompt's choice that has not finished, how many tokens each of its deltas had.
        self._unfinished: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        self._notes: list[str] = []

    def see(self, index: int, event: Event) -> None:
        if isinstance(event, Delta):
            self._unfinished[index, event.choice].append(len(event.tokens))
        elif isinstance(event, Start):
            self._first_token = self._first_token or time.monotonic() - self._began
            self._starts[index] = event
        else:
            self._unfinished.pop((index, event.choice), None)
            self._starts[index] = event.start or self._starts[index]
            self._finishes.append(event)

    def see_embeddings(self, embeddings: Embeddings) -> None:
        self._embedded_tokens = embeddings.prompt_tokens

    def fail(self, error: TrimtabError, dialect: Dialect | None) -> None:
        self.status = error.status
        for knob in filter(None, _refused_knobs(error, dialect)):
            self._series(self._metrics.refusals, knob).inc()
        self._notes.append(f"error={_loggable_cause(error)!r}")

    def end(self, *, routine: bool = False) -> None:
        """A `routine` request, such as a probe or a move of a slider, is logged only if it fails or debugging is on."""
        self._series(self._metrics.requests, self._route, self.status).inc()
        # A refused path may be no route's. It is escaped, so that a client cannot forge a line or a field.
        place = quote(self._path[:_LONGEST_PATH], safe="/:@") if 400 <= self.status < 500 else self._route
        words = [self._method, place, str(self.status), f"{time.monotonic() - self._began:.3f}s", f"id={self.id}"]
        if self.model and self._metrics.by_model:
            words.append(f"model={self.model}")
        if self._embedded_tokens:
            self._series(self._metrics.prompt_tokens).inc(self._embedded_tokens)
            words.append(f"prompt={self._embedded_tokens}")
        if self._starts:
            words += self._count_generation()
        level = logging.INFO
        if self.status >= 500:
            level = logging.ERROR
        elif routine and self.status == 200:
            level = logging.DEBUG
        _log.log(level, " ".join(words + self._notes))

    def _count_generation(self) -> list[str]:
        """Add the tokens to the metrics. Returns the words for the log."""
        starts = [self._starts[index] for index in sorted(self._starts)]
        prompt = sum(start.prompt_tokens for start in starts)
        cached = sum(start.cached_tokens for start in starts)
        self._series(self._metrics.prompt_tokens).inc(prompt)
        self._series(self._metrics.cached_tokens).inc(cached)
        output = sum(finish.tokens for finish in self._finishes)
        for counts in self._unfinished.values():
            output += sum(counts) or len(counts)  # Where an upstream lists no tokens, a delta is at least one.
        self._series(self._metrics.output_tokens).inc(output)
        if output:
            self._series(self._metrics.first_token).observe(self._first_token)
        for finish in self._finishes:
            self._series(self._metrics.drafted_tokens).inc(finish.drafts.drafted)
            self._series(self._metrics.accepted_draft_tokens).inc(finish.drafts.accepted)
            if finish.tokens > 1:
                self._series(self._metrics.per_token).observe(finish.seconds / (finish.tokens - 1))
        words = [f"prompt={prompt}"] if prompt else []  # An upstream may not have counted these,
        if prompt and not any("cached" in start.uncounted for start in starts):  # or these.
            words.append(f"cached={cached}")
        warnings = dict.fromkeys(_IGNORED_VALUE.sub("", warning) for start in starts for warning in start.warnings)
        return [*words, f"output={output}", *_seed_words(starts), *(f"warning={warning!r}" for warning in warnings)]

    def log_body(self, body: Json, route: Route) -> None:
        _log.info("id=%s body=%r", self.id, json.dumps(without_secrets(body, route), ensure_ascii=False))

    def _series(self, metric: Family, *labels: object) -> Family:
        return self._metrics.series(metric, self.model, *labels)


def _seed_words(starts: list[Start]) -> list[str]:
    """None, if an upstream was sent no seed."""
    seeds = [str(start.seed) for start in starts if start.seed is not None]
    if len(seeds) > _MOST_SEEDS:
        seeds[_MOST_SEEDS:] = ["…"]
    return [f"seed={','.join(seeds)}"] if seeds else []


def _loggable_cause(error: TrimtabError) -> str:
    """Not the message of a refusal, which may quote the prompt. That of a missing model has only names."""
    if error.status >= 500 or error.code == "model_not_found":
        return str(error)
    return f"{error.code or ''} {(error.param or '')[:100]}".strip() or "invalid_request"


def _refused_knobs(error: TrimtabError, dialect: Dialect | None) -> list[str | None]:
    """Only a fault in a knob can be a misspelling of one."""
    if isinstance(error, KnobError):
        keys = [fault.key for fault in error.faults[:_MOST_FAULTS]]
        return [_knob_for(key, dialect) or _knob_for(likely_knob(key.rpartition(".")[2]) or "", None) for key in keys]
    if isinstance(error, RequestError) and not isinstance(error, ContextLengthError):
        return [_knob_for(error.param or "", dialect)]
    return []


def _knob_for(path: str, dialect: Dialect | None) -> str | None:
    """Only ever a known name, so that a client cannot make up labels."""
    key = path.rpartition(".")[2]
    for name in (path, key):
        if dialect and name in dialect.fields:
            return dialect.fields[name].knob
        if dialect and name in dialect.unsupported:
            return name
    parsed = parse_key(key)
    return parsed.knob if parsed else None
