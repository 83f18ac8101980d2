"""Receiving a request's body and parsing it, within the limits."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from trimtab.errors import OverloadedError, RequestError, brief
from trimtab.server.limits import Limits, flag_for, nesting
from trimtab.text.files import RepeatedKeyError, without_duplicates

_INLINE_BYTES = 2**15
_INLINE_OBJECTS = 2**5  # Each may be a set of knobs.
_OBJECT = partial(without_duplicates, unless_equal=True)  # Nothing is lost then, so the client is served.


class Uploads:
    """A body counts against `held_bytes` until its request ends, since what was read from it lives that long."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._held = 0

    @asynccontextmanager
    async def receiving(self, headers: Mapping[str, str], chunks: AsyncIterator[bytes]) -> AsyncIterator[bytearray]:
        data = bytearray()
        try:
            await self._receive(headers, chunks, data)
            yield data
        finally:
            self._held -= len(data)

    async def _receive(self, headers: Mapping[str, str], chunks: AsyncIterator[bytes], data: bytearray) -> None:
        limits = self._limits
        if (encoding := headers.get("content-encoding", "identity")) != "identity":
            raise RequestError(f"a body in the encoding {brief(encoding)} is not supported", status=415)
        limits.enforce("body_bytes", int(headers.get("content-length", 0)), "the body has {} bytes", status=413)
        try:
            async with asyncio.timeout(limits.stall_seconds):
                async for chunk in chunks:
                    data += chunk
                    self._held += len(chunk)
                    limits.enforce("body_bytes", len(data), "the body has {} bytes or more", status=413)
                    if self._held > max(limits.held_bytes, len(data)):
                        raise OverloadedError(f"too many large requests are unfinished ({flag_for('held_bytes')})")
        except TimeoutError:
            message = f"the body did not arrive within {limits.stall_seconds} seconds ({flag_for('stall_seconds')})"
            raise RequestError(message, status=408) from None


class ParsedBody(NamedTuple):
    fields: dict[str, Any]
    not_finite: list[str]

    def check_finite(self) -> None:
        """For after the route has read the fields, so that a knob's own check can name the one at fault."""
        if self.not_finite:
            raise RequestError(f"the body holds {self.not_finite[0]:.40}, which is not a finite number")


def is_large(data: bytearray) -> bool:
    """Whether reading it would hold up the event loop."""
    return len(data) > _INLINE_BYTES or data.count(b"{") > _INLINE_OBJECTS


def parse(data: bytearray, limits: Limits) -> ParsedBody:
    """JSON in UTF-8, 16 or 32, with or without a BOM, whatever the Content-Type says."""
    not_finite: list[str] = []

    def number(text: str) -> float:
        if not math.isfinite(value := float(text)):
            not_finite.append(text)
        return value

    try:
        fields = json.loads(data, parse_float=number, parse_constant=number, object_pairs_hook=_OBJECT)
    except RecursionError:
        raise RequestError(f"the body is nested too deeply ({flag_for('json_depth')})", code="limit_exceeded") from None
    except UnicodeDecodeError as error:
        raise RequestError(f"the body is not valid {error.encoding.upper()}, at byte {error.start}") from None
    except json.JSONDecodeError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    except RepeatedKeyError as error:
        raise RequestError(f"the key {brief(error.key)} appears twice, with different values") from None
    except ValueError:
        raise RequestError("the body holds an integer of thousands of digits") from None
    if not isinstance(fields, dict):
        raise RequestError(f"the body must be a JSON object, not {brief(fields)}")
    if data.count(b"[") + data.count(b"{") > limits.json_depth:  # With fewer, it cannot be too deep.
        limits.enforce("json_depth", nesting(fields), "the body is nested {} levels deep")
    return ParsedBody(fields, not_finite)
