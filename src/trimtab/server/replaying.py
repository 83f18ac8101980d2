"""The headers by which `trimtab replay` asks for a request to be made again, and the server's answer to them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime

from trimtab.apis.body import Json
from trimtab.apis.reply import Reply
from trimtab.apis.route import Call, EmbeddingCall, ServedModel
from trimtab.core.events import Result
from trimtab.core.fingerprint import Setup, digest
from trimtab.core.request import Chat, Request
from trimtab.errors import bad_field
from trimtab.knobs import Knobs
from trimtab.server.transcript import RecordedModel, RecordedRequest
from trimtab.text.infill.prompt import Infill

REPLAY_HEADER = "x-trimtab-replay"  # Each prompt's seed, in order.
DATE_HEADER = "x-trimtab-replay-date"
_PARTS_FOR = {Chat: ("chat_template", "chat_format", "reasoning_markers"), Infill: ("infill_template",)}


def replay_headers(request: RecordedRequest) -> dict[str, str]:
    """A prompt has no seed if it never began, or if an upstream was sent none. Without a date, the time stands in."""
    seeds = {prompt.index: str(prompt.seed) for prompt in request.prompts if prompt.has_seed}
    dates = [prompt.knobs["template_date"] for prompt in request.prompts if "template_date" in prompt.knobs]
    listed = ",".join(seeds.get(index, "") for index in range(max(seeds, default=0) + 1))
    return {REPLAY_HEADER: listed or ",", DATE_HEADER: dates[0] if dates else request.time}


def public_setup(setup: Setup) -> Json:
    """What any client may know. An upstream's name for its model may be a path on that machine."""
    return {part: digest(value) if part == "upstream_model" else value for part, value in setup.items()}


def as_replay(
    call: Call | EmbeddingCall, headers: Mapping[str, str], transcript: RecordedRequest, served: ServedModel
) -> Call | EmbeddingCall:
    """The same work, with `transcript` as its reply."""
    transcript.is_replay = True
    if isinstance(call, EmbeddingCall):
        # A recorded text either fitted or was cut, whatever this server would do with it.
        request = replace(call.request, truncate=True) if call.request.truncate is None else call.request
        return EmbeddingCall(request, lambda embeddings: _TranscriptReply(transcript, served, ()).whole(()))
    requests = _with_seeds(call.requests, headers[REPLAY_HEADER])
    if DATE_HEADER in headers and served.local:  # An upstream renders its template by its own clock.
        date = Knobs(template_date=_local_time(headers[DATE_HEADER]))
        requests = [replace(request, defaults=date.over(request.defaults)) for request in requests]
    return Call(requests, _TranscriptReply(transcript, served, requests))


class _TranscriptReply(Reply):
    """Its model's setup lacks the templates that played no part, so that they are never taken for a cause."""

    def __init__(self, transcript: RecordedRequest, served: ServedModel, requests: Sequence[Request]) -> None:
        super().__init__()
        self._transcript = transcript
        kinds = {type(request.prompt) for request in requests}
        idle = [part for kind, parts in _PARTS_FOR.items() if kind not in kinds for part in parts]
        setup = {part: value for part, value in public_setup(served.setup).items() if part not in idle}
        self._model = RecordedModel(served.name, served.fingerprint, setup)

    def whole(self, results: Sequence[Result]) -> Json:
        return {"model": asdict(self._model), "request": asdict(replace(self._transcript, body={}))}


def _with_seeds(requests: Sequence[Request], header: str) -> list[Request]:
    """A recorded seed stands in for the one that would be drawn."""
    seeded = list(requests)
    for index, seed in enumerate(header.split(",")[: len(requests)]):
        if not re.fullmatch(r"(-?[0-9]{1,20})?", seed):
            raise bad_field(REPLAY_HEADER, header, "must be seeds, with commas between them")
        if seed:
            seeded[index] = replace(seeded[index], knobs=seeded[index].knobs.over(Knobs(seed=int(seed))))
    return seeded


def _local_time(header: str) -> str:
    """A template's clock shows the server's own time, and a request's recorded time is in UTC."""
    try:
        moment = datetime.fromisoformat(header)
        return moment.astimezone().replace(tzinfo=None, microsecond=0).isoformat() if moment.tzinfo else header
    except (ValueError, OverflowError):
        raise bad_field(DATE_HEADER, header, "must be an ISO date, or a date and time") from None
