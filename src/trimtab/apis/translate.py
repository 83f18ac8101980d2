"""`translate`: the request that means the same to another API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trimtab.apis import api_named
from trimtab.apis.writing import Translation, write_knobs, write_request
from trimtab.errors import RequestError
from trimtab.knobs import Knobs


def translate(request: Mapping[str, Any] | Knobs, source: str, target: str) -> Translation:
    """Rewrite a body of the dialect `source`, or `Knobs` with the source "trimtab", for the dialect `target`.

    The source's defaults are made explicit, and the target's are overridden. A body need not hold a prompt.
    Raises `KnobError` or `RequestError`, as a server would refuse the request.
    """
    reader = api_named(source, "source")
    writer = api_named(target, "target")
    route = writer.targets[0]
    if isinstance(request, Knobs):
        if source != "trimtab":
            raise RequestError(f'source={source!r}: must be "trimtab" for Knobs', param="source")
        body, losses = write_knobs(request, route)
        return Translation(route.path, body, tuple(losses), request.warnings)

    asked = reader.read(request)
    if asked.prompts > 1:
        raise RequestError(f"the request holds {asked.prompts} prompts; translate one at a time", param="prompt")
    if asked.prompts:
        route = writer.target_for(asked.request.prompt)
    body, losses = write_request(asked.request, route, with_prompt=bool(asked.prompts))
    if "model" in route.parts and request.get("model"):
        body = {"model": request["model"]} | body
    if (stream := route.parts.get("stream")) and (asked.stream or (stream.always and asked.prompts)):
        body["stream"] = asked.stream
    path = route.stream_path if asked.stream and route.stream_path else route.path
    return Translation(path, body, tuple(losses), asked.warnings)
