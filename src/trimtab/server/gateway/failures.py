"""What an upstream's failure means for the gateway's own client."""

from __future__ import annotations

import json
import re
from collections.abc import Callable

from trimtab.apis.upstream import FORBIDDEN, NOT_FOUND
from trimtab.apis.vllm import wire
from trimtab.errors import UpstreamError
from trimtab.server.gateway.address import KEY_VARIABLE

UNREACHABLE = "upstream_unreachable"
REFUSED = "upstream_refused"
LOST_PLUGIN = "upstream_lost_plugin"
TOO_LONG = "context_length_exceeded"
LIMIT_TOO_HIGH = "upstream_refused_limit"
_LONGEST_QUOTE = 600
_PAST_CONTEXT = re.compile(
    r"context[ _](length|size|window)|maximum (model|allowed) length|max_model_len"
    r"|prompt is too long|context limit"
    r"|`inputs` (tokens|must have)"
)
_PAST_LIMIT = re.compile(
    r"max_\w*tokens'? is too large|maximum allowed number of output tokens|range of max_tokens"
    r"|max_\w*tokens.{0,60}(above maximum value|less than or equal to)"
)
_TGI_STATUS = {"validation": 400, "template_error": 400, "tool_error": 400, "overloaded": 429}


def refusal(status: int | None, body: bytes, redact: Callable[[str], str], wait: int | None = None) -> UpstreamError:
    """From an error reply; or, with no `status`, from an error in a stream."""
    message, own_status = _read(body)
    status = status or own_status
    if status in (401, 403, 407):  # Such a message may quote part of the key, which no search would find.
        code = FORBIDDEN if status == 403 else "upstream_denied"
        return UpstreamError(f"the upstream refused the gateway with {status}; check {KEY_VARIABLE}", code)
    if 300 <= status < 400:
        return UpstreamError(f"the upstream answered with a redirect ({status}), which is not followed; check its URL")
    said = " ".join(redact(message)[:_LONGEST_QUOTE].split()) or "it gave no reason"
    if status == 400 and said.startswith(wire.GUARD_FIELD):
        return UpstreamError(f"the upstream no longer has Trimtab's plug-in; start it with {wire.FLAG}", LOST_PLUGIN)
    if status in (400, 413, 422, 501):
        code = LIMIT_TOO_HIGH if _PAST_LIMIT.search(said) else TOO_LONG if _PAST_CONTEXT.search(said) else REFUSED
        return UpstreamError(f"the upstream refused the request: {said}", code, 400)
    if status == 529:  # Anthropic's 503.
        status = 503
    if status in (429, 503):
        code = "overloaded" if status == 429 else "unavailable"
        return UpstreamError(f"the upstream is {code}: {said}", code, status, 1 if wait is None else wait)
    if status in (404, 405):
        return UpstreamError(f"the upstream answered {status}; check its URL, dialect and model: {said}", NOT_FOUND)
    return UpstreamError(f"the upstream failed with {status}: {said}", retry_after=wait)


def _read(body: bytes) -> tuple[str, int]:
    """The message in any of the upstreams' error shapes, and the status that it names."""
    text = body.decode(errors="replace")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        return text, 500
    if isinstance(fields.get("error"), dict):
        fields = fields["error"]
    messages = (fields.get(key) for key in ("message", "error", "detail"))
    statuses = (fields.get(key) for key in ("code", "status", "http_status_code"))
    return (
        next((message for message in messages if isinstance(message, str)), text),
        next((s for s in statuses if type(s) is int), _TGI_STATUS.get(str(fields.get("error_type")), 500)),
    )
