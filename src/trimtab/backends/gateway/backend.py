"""`Gateway`: a server's backend that has another server generate."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace

from trimtab.apis import UPSTREAM_NAMES
from trimtab.apis.registry import DIALECTS
from trimtab.apis.route import Call, ServedModel
from trimtab.apis.upstream import NOT_FOUND, ErrorFrame, Outgoing, Remote
from trimtab.backends.gateway.address import KEY_VARIABLE, Address
from trimtab.backends.gateway.failures import TOO_LONG, UNREACHABLE, refusal
from trimtab.backends.gateway.merging import merged
from trimtab.backends.gateway.plan import Plan, Planner
from trimtab.backends.gateway.relay import Relay
from trimtab.backends.gateway.transport import Transport
from trimtab.core.embeddings import EmbeddingRequest, Embeddings
from trimtab.core.events import Event, Start
from trimtab.errors import ModelError, OverloadedError, UpstreamError, bad_field
from trimtab.knobs import Knobs
from trimtab.text.infill.template import InfillTemplate
from trimtab.version import VERSION

_UNNAMED = "upstream"
_log = logging.getLogger(__name__)


class Gateway:
    """`timeout` is the longest silence, in seconds. `most_running` bounds the streams, one for each choice."""

    def __init__(
        self,
        url: str,
        dialect: str,
        *,
        model: str | None = None,
        name: str | None = None,
        preset: Knobs | None = None,
        infill_template: InfillTemplate | None = None,
        strict: bool = False,
        timeout: float = 600,
        most_running: int = 1024,
    ) -> None:
        if dialect not in UPSTREAM_NAMES:
            raise bad_field("upstream_dialect", dialect, f"must be one of {', '.join(UPSTREAM_NAMES)}")
        for option, value in (("timeout", timeout), ("most_running", most_running)):
            if not 0 < value < float("inf"):
                raise bad_field(option, value, "must be a number > 0")
        preset = preset or Knobs()
        api = DIALECTS[dialect]
        assert api.upstream is not None
        self._address = Address(url, os.environ.get(KEY_VARIABLE, ""), api.upstream.key_header)
        self._address.headers.update(api.upstream.headers)
        self._transport = Transport(self._address, timeout)
        self._upstream = api.upstream(api, self._transport.fetch)
        self._planner = Planner(self._upstream, preset, infill_template, strict)
        self._model, self._most_running = model, most_running
        self._name = name or model  # As the gateway's own clients know it.
        self._remote: Remote | None = None  # None until the upstream has answered, and again once it is lost.
        self._admitted = self._running = 0
        self._trouble: str | None = None
        self.served = ServedModel(
            self._name or _UNNAMED,
            slots=most_running,
            engine=dialect,
            defaults=preset,
            infill_template=infill_template.name if infill_template else None,
            created=int(time.time()),
            setup={"engine": dialect, "trimtab": VERSION, "defaults": preset.to_dict()},
            strict=strict,
        )

    async def start(self) -> None:
        """An upstream that is down may yet come up; one that lacks the model is a mistake, and raises ModelError."""
        try:
            await self._describe()
        except UpstreamError as error:
            self._note(str(error))
        except ModelError as error:
            await self.close()
            raise ModelError(self._address.redacted(str(error))) from None

    async def ready(self) -> bool:
        try:
            with self._watching():
                await self._upstream.check_health()
                self._remote or await self._describe()
        except UpstreamError as error:
            self._note(str(error))
            return False
        self._note(None)
        return True

    def gauges(self) -> Mapping[str, float]:
        """A stream is waiting until the upstream's first event."""
        return {"waiting": self._admitted - self._running, "running": self._running}

    async def close(self) -> None:
        await self._transport.close()

    async def generate(self, call: Call) -> AsyncGenerator[list[tuple[int, Event]], None]:
        with self._watching():
            remote = self._remote or await self._describe_for(call)
            plans = [self._planner.plan(request, remote) for request in call.requests]
            jobs = [(index, choice) for index, plan in enumerate(plans) for choice in range(plan.knobs.n)]
            streams = (self._choice(index, plans[index], remote, choice) for index, choice in jobs)
            lanes = min(len(jobs), self._most_running)
            with self._admitting(lanes):
                started: set[int] = set()
                async with aclosing(next(streams) if len(jobs) == 1 else merged(streams, lanes)) as batches:
                    async for index, events in batches:
                        if isinstance(events[0], Start):  # Each choice has one, and the request needs only the first.
                            events = events[index in started :]
                            started.add(index)
                        if events:
                            yield [(index, event) for event in events]

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        from trimtab.backends.gateway.embeddings import embed  # It alone needs NumPy.

        with self._watching(), self._admitting(1):
            remote = self._remote or await self._describe()
            return await embed(self._transport, self.served.engine, remote.name, request)

    async def _choice(
        self, index: int, plan: Plan, remote: Remote, choice: int
    ) -> AsyncGenerator[tuple[int, list[Event]], None]:
        for outgoing in self._planner.attempts(plan, remote, choice):
            begun = False
            try:
                async with aclosing(self._stream(outgoing, Relay(plan, choice))) as stream:
                    async for events in stream:
                        self._running, begun = self._running + (not begun), True
                        yield index, events
                return
            except UpstreamError as error:
                if begun or error.code != TOO_LONG:
                    raise
                too_long = error
            finally:
                self._running -= begun
        raise too_long

    async def _stream(self, outgoing: Outgoing, relay: Relay) -> AsyncGenerator[list[Event], None]:
        try:
            async with self._transport.stream(outgoing.path, outgoing.body) as stream:
                async with aclosing(stream.payloads()) as arrivals:
                    async for payloads in arrivals:
                        self._feed(relay, outgoing, payloads)
                        if relay.done:
                            break
                        if events := relay.take():
                            yield events
                relay.flush()
                if relay.closed:
                    await stream.finish()
            if not relay.prompt_tokens:
                if events := relay.take():
                    yield events
                with suppress(UpstreamError):  # The text is whole, and the reply will say that it lacks the count.
                    relay.prompt_tokens = await self._upstream.count_prompt(outgoing)
            relay.finish()
        except UpstreamError:
            if events := relay.take():  # What came before the failure is not lost.
                yield events
            raise
        yield relay.take()

    def _feed(self, relay: Relay, outgoing: Outgoing, payloads: Iterable[bytes]) -> None:
        for payload in payloads:
            try:
                relay.feed(self._upstream.read(outgoing, payload))
            except ErrorFrame:
                raise refusal(None, payload, self._address.redacted) from None
            if relay.done:
                return

    async def _describe_for(self, call: Call) -> Remote:
        try:
            return await self._describe()
        except UpstreamError:
            for request in call.requests:  # A fault in the request comes first, since trying again would not help.
                self._planner.plan(request, Remote())
            raise

    async def _describe(self) -> Remote:
        self._remote = remote = await self._upstream.describe(self._model)
        name, slots = self._address.redacted(remote.name or _UNNAMED), remote.slots or self._most_running
        described = {"upstream_model": name, "context": remote.context, "quantization": remote.info.quantization}
        setup = {**self.served.setup, **described}
        self.served = replace(
            self.served, name=self._name or name, setup=setup, context=remote.context, slots=slots, info=remote.info
        )
        return remote

    @contextmanager
    def _admitting(self, streams: int) -> Iterator[None]:
        if self._admitted + streams > self._most_running:
            raise OverloadedError(f"the gateway holds {self._admitted} of the {self._most_running} streams that it may")
        self._admitted += streams
        try:
            yield
        finally:
            self._admitted -= streams

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Every failure leaves through here, without the key. A lost upstream may come back with another model."""
        try:
            yield
        except UpstreamError as error:
            error.args = (self._address.redacted(str(error)),)
            if error.code in (UNREACHABLE, NOT_FOUND):
                self._remote = None
            raise
        except ModelError as error:
            raise UpstreamError(self._address.redacted(str(error)), NOT_FOUND) from None

    def _note(self, trouble: str | None) -> None:
        """Only a change is logged, since readiness is asked for all the time."""
        if trouble != self._trouble:
            if trouble:
                _log.warning("Not ready, at %s: %s", self._address.origin, trouble)
            else:
                _log.info("The upstream at %s is ready", self._address.origin)
        self._trouble = trouble
