"""Sending an upstream texts to embed or to rank."""

from __future__ import annotations

from trimtab.apis.body import Json
from trimtab.apis.upstream import is_error
from trimtab.core.embeddings import EmbeddingRequest
from trimtab.errors import UpstreamError
from trimtab.server.gateway.failures import TOO_LONG, refusal
from trimtab.server.gateway.transport import Transport

_PAST_BATCH = "is too large to process"  # llama-server says so with a 500.


async def post_texts(
    transport: Transport, path: str, body: Json, model: str | None, request: EmbeddingRequest
) -> bytes:
    try:
        payload = await transport.post(path, {**body, "model": model} if model else body)
    except UpstreamError as error:
        if error.code != TOO_LONG and _PAST_BATCH not in str(error):
            raise
        advice = " (this upstream cannot be asked to truncate)" if request.truncate else ""
        raise UpstreamError(f"{error}{advice}", TOO_LONG, 400) from None
    if is_error(payload):
        raise refusal(None, payload, transport.address.redacted)
    return payload
