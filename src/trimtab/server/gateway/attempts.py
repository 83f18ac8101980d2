"""What is sent for one choice, and what is sent instead if the upstream refuses something that need not be."""

from __future__ import annotations

import re
from dataclasses import replace

from trimtab.apis.body import Json
from trimtab.apis.upstream import UpstreamModel, with_limit
from trimtab.apis.vllm import wire
from trimtab.apis.writing import Translation
from trimtab.core.request import Chat
from trimtab.errors import UpstreamError
from trimtab.knobs import KNOBS, Knobs
from trimtab.sampling.noise import stream_key
from trimtab.server.gateway import lessons
from trimtab.server.gateway.failures import LIMIT_TOO_HIGH, REFUSED, TOO_LONG
from trimtab.server.gateway.plan import UpstreamPlan, UpstreamPlanner

_DONE_HERE = ("stop", "parallel_tool_calls")


class Attempts:
    """`remote` gains what the refusals teach. Only a success shows that they were read rightly."""

    def __init__(self, planner: UpstreamPlanner, plan: UpstreamPlan, remote: UpstreamModel, choice: int) -> None:
        self.remote = remote
        self._planner = planner
        self._upstream = planner.upstream
        self._plan = plan
        self._choice = choice
        self._request = plan.sent
        self._last = plan.first
        self._left_out: set[str] = set()
        for name in remote.refused:
            self._leave_out(name)
        if choice and plan.sent.knobs.seed is not None and not remote.has_plugin:
            # Unrelated to the request's neighbours, which a client may well send next.
            seed = stream_key(plan.sent.knobs.seed, choice, "") >> 1
            self._request = replace(plan.sent, knobs=Knobs(seed=seed).over(plan.sent.knobs))

    @property
    def knobs(self) -> Knobs:
        """Those to report: with a seed only if the upstream gets one, and with no higher limit than it takes."""
        knobs = self._plan.knobs
        is_lost = "seed" in self._left_out or any(loss.knob == "seed" for loss in self._last.losses)
        if is_lost or self._request.knobs.seed is None:
            knobs = knobs.replace(seed=None)
        return self.remote.within_limit(knobs)

    async def first(self) -> Translation:
        if self._request.knobs.max_output_tokens is None:
            self._request = await self._upstream.filling_context(self._request, self.remote)
        return self._send(self._plan.first if self._request is self._plan.sent else self._written())

    async def after(self, error: UpstreamError) -> Translation | None:
        """None if nothing else would help."""
        refused = self._last
        before = (self._request, self.remote, {*self._left_out})
        if error.code in (TOO_LONG, LIMIT_TOO_HIGH):
            await self._lower_limit(error)
        elif not (error.code == REFUSED and self._leave_out_what_is_named(str(error))):
            self.remote = lessons.after_refusal(self.remote, str(error))
        if before == (self._request, self.remote, self._left_out):
            return None
        outgoing = self._send(self._written())
        return None if outgoing.body == refused.body else outgoing

    async def _lower_limit(self, error: UpstreamError) -> None:
        """Where a limit that fits the context does not help either, the error is the prompt's."""
        said = str(error)
        if self._upstream.refuses_long_limits and self.remote.context:
            self._request = await self._upstream.filling_context(self._request, self.remote)
            error.code = TOO_LONG
        elif (room := lessons.room_left(said)) is not None:
            error.code = TOO_LONG
            if room > 0:
                self._request = with_limit(self._request, room)
        elif error.code == LIMIT_TOO_HIGH and (most := lessons.most_output(said)):
            self.remote = replace(self.remote, most_output=most)
        elif error.code == LIMIT_TOO_HIGH and isinstance(self._request.prompt, Chat):
            self._request = with_limit(self._request, None)

    def _leave_out_what_is_named(self, said: str) -> bool:
        words = re.findall(r"\w+", said)
        for path in (*self._upstream.may_refuse, *self._upstream.hints):
            if path.rpartition(".")[2] in words and self._leave_out(path):
                if path in self._upstream.may_refuse:
                    self.remote = replace(self.remote, refused=self.remote.refused | {path})
                return True
        return False

    def _leave_out(self, path: str) -> bool:
        """Leave out a field, unless the client would miss it. Returns whether that is a change."""
        plan = self._plan
        if _without(self._last.body, path) == self._last.body:
            return False
        if path in self._upstream.hints and path not in _DONE_HERE:
            self._planner.warn(plan, f"{path} is left out, since the model refuses it")
        elif path in KNOBS and path not in _DONE_HERE and not plan.knobs.is_off(path):
            if self._planner.is_asked(plan.request, path):
                return False
            if path != "seed":
                default = f"{path}={getattr(plan.knobs, path)}"
                self._planner.warn(plan, f"the default {default} cannot be done: the model refuses it")
        self._left_out.add(path)
        return True

    def _written(self) -> Translation:
        return self._planner.write(self._plan, self._request, self.remote)

    def _send(self, outgoing: Translation) -> Translation:
        body = outgoing.body
        for path in self._left_out:
            body = _without(body, path)
        if self._choice and self.remote.has_plugin:
            body = body | {"vllm_xargs": {**body["vllm_xargs"], wire.FIRST_CHOICE: self._choice}}
        self._last = outgoing._replace(body=body)
        return self._last


def _without(fields: Json, path: str) -> Json:
    """An object that this leaves empty goes too."""
    name, _, inner = path.partition(".")
    others = {key: value for key, value in fields.items() if key != name}
    left = _without(fields.get(name, {}), inner) if inner else None
    return others | {name: left} if left else others
