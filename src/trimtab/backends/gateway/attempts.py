"""What is sent for one choice, and what is sent instead if the upstream refuses something that need not be."""

from __future__ import annotations

import re
from dataclasses import replace

from trimtab.apis.upstream import UpstreamModel
from trimtab.apis.writing import Translation
from trimtab.backends.gateway.failures import REFUSED, TOO_LONG
from trimtab.backends.gateway.plan import UpstreamPlan, UpstreamPlanner
from trimtab.errors import UpstreamError
from trimtab.knobs import Knobs
from trimtab.sampling.noise import stream_key
from trimtab.vllm import wire


class Attempts:
    """`refused` are the fields that the upstream is known not to take."""

    def __init__(
        self, planner: UpstreamPlanner, plan: UpstreamPlan, remote: UpstreamModel, choice: int, refused: frozenset[str]
    ) -> None:
        self._planner = planner
        self._upstream = planner.upstream
        self._plan = plan
        self._remote = remote
        self._choice = choice
        self._request = plan.sent
        self._was_cut_to_fit = False
        self.left_out: set[str] = set()
        for name in refused:
            self._leave_out(name)
        if choice and plan.sent.knobs.seed is not None and not remote.has_plugin:
            # Unrelated to the request's neighbours, which a client may well send next.
            seed = stream_key(plan.sent.knobs.seed, choice, "") >> 1
            self._request = replace(plan.sent, knobs=Knobs(seed=seed).over(plan.sent.knobs))

    @property
    def is_seeded(self) -> bool:
        """Whether the upstream gets a seed."""
        lost = {loss.knob for loss in self._plan.first.losses} | self.left_out
        return self._request.knobs.seed is not None and "seed" not in lost

    async def first(self) -> Translation:
        if self._request.knobs.max_output_tokens is None:
            self._was_cut_to_fit = True
            self._request = await self._upstream.filling_context(self._request, self._remote)
        return self._written()

    async def after(self, error: UpstreamError) -> Translation | None:
        """None if nothing else would help."""
        if error.code == TOO_LONG and self._upstream.refuses_long_limits and self._remote.context:
            if self._was_cut_to_fit:
                return None
            self._was_cut_to_fit = True
            self._request = await self._upstream.filling_context(self._request, self._remote)
            return self._written()
        if error.code == REFUSED:
            words = re.findall(r"\w+", str(error))
            if any(self._leave_out(name) for name in self._upstream.may_refuse if name in words):
                return self._written()
        return None

    def _leave_out(self, name: str) -> bool:
        """Leave out a field, unless the client would miss it. Returns whether that is a change."""
        plan = self._plan
        if name in self.left_out or name not in plan.first.body:
            return False
        if name != "stop" and not plan.knobs.is_off(name):  # The gateway matches stops itself.
            if self._planner.is_asked(plan.request, name):
                return False
            if name != "seed":
                default = f"{name}={getattr(plan.knobs, name)}"
                self._planner.warn(plan, f"the default {default} cannot be done: the model refuses it")
        self.left_out.add(name)
        return True

    def _written(self) -> Translation:
        plan = self._plan
        is_as_planned = self._request is plan.sent
        outgoing = plan.first if is_as_planned else self._upstream.write(self._request, self._remote, plan.markers)
        body = {name: value for name, value in outgoing.body.items() if name not in self.left_out}
        if self._choice and self._remote.has_plugin:
            body["vllm_xargs"] = {**body["vllm_xargs"], wire.FIRST_CHOICE: self._choice}
        return outgoing._replace(body=body)
