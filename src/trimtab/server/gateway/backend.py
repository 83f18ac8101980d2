"""`Gateway`: a server's backend that has another server generate."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace

from trimtab.apis import UPSTREAM_NAMES, api_named
from trimtab.apis.ollama.upstream import Ollama
from trimtab.apis.route import Call, ServedModel
from trimtab.apis.upstream import NOT_FOUND, OLLAMA, UpstreamModel, is_error
from trimtab.apis.writing import Translation
from trimtab.core.embeddings import EmbeddingRequest, Embeddings
from trimtab.core.events import Event, Start
from trimtab.core.fingerprint import digest
from trimtab.core.request import Chat, Request
from trimtab.core.reranking import RerankRequest
from trimtab.errors import ModelError, OverloadedError, RequestError, UpstreamError, bad_field
from trimtab.knobs import Knobs
from trimtab.server.gateway.address import KEY_VARIABLE, Address
from trimtab.server.gateway.attempts import Attempts
from trimtab.server.gateway.failures import LOST_PLUGIN, UNREACHABLE, refusal
from trimtab.server.gateway.merging import merged
from trimtab.server.gateway.plan import UNSUPPORTED, UpstreamPlan, UpstreamPlanner
from trimtab.server.gateway.relay import Relay
from trimtab.server.gateway.transport import Transport
from trimtab.server.limits import Limits, is_past_share
from trimtab.text.formats.description import ChatFormat
from trimtab.text.infill.template import InfillTemplate
from trimtab.version import VERSION

_UNNAMED = "upstream"
_STALE_SECONDS = 10  # After so long, a refusal first asks again whether the upstream has the plug-in.
_TRIAL = Request(Chat([{"role": "user", "content": "Hi"}]), Knobs(max_output_tokens=1))
_log = logging.getLogger(__name__)


class Gateway:
    """`timeout` is the longest silence, in seconds. `most_running` bounds the streams, one for each choice.

    Without `fresh_seeds`, the upstream gets a seed only if the client or the preset gave one.
    With `truncate`, a text past an embedder's context is cut unless the request forbids that.
    """

    def __init__(
        self,
        url: str,
        dialect: str,
        *,
        model: str | None = None,
        name: str | None = None,
        preset: Knobs | None = None,
        infill_template: InfillTemplate | None = None,
        chat_format: ChatFormat | None = None,
        strict: bool = False,
        timeout: float = 600,
        most_running: int = Limits.queue,
        fresh_seeds: bool = True,
        grammar_seconds: int = Limits.grammar_seconds,
        truncate: bool = False,
    ) -> None:
        if dialect not in UPSTREAM_NAMES:
            raise bad_field("upstream_dialect", dialect, f"must be one of {', '.join(UPSTREAM_NAMES)}")
        for option, value in (("timeout", timeout), ("most_running", most_running)):
            if not 0 < value < float("inf"):
                raise bad_field(option, value, "must be a number > 0")
        preset = preset or Knobs()
        api = api_named(dialect)
        assert api.upstream is not None
        self._address = Address(url, os.environ.get(KEY_VARIABLE, ""), api.upstream.key_header)
        self._address.headers.update(api.upstream.headers)
        self._transport = Transport(self._address, timeout)
        self._upstream = api.upstream(api, self._transport.fetch)
        self._planner = UpstreamPlanner(self._upstream, preset, infill_template, strict, chat_format, fresh_seeds)
        self._planner.check_preset(self._upstream.at_best)
        self._model = model
        self._most_running = most_running
        self._grammar_seconds = grammar_seconds
        self._truncates = truncate
        self._name = name or model  # As the gateway's own clients know it.
        self._remote: UpstreamModel | None = None  # None until the upstream has answered, and again once it is lost.
        self._described_at = 0.0
        self._listed: UpstreamModel | None = None  # As it last described itself, before any probe or refusal.
        self._has_generated = False
        self._requests = 0  # In flight,
        self._admitted = 0  # with so many streams,
        self._running = 0  # of which so many have begun.
        self._trouble: str | None = None
        self.served = ServedModel(
            self._name or _UNNAMED,
            slots=most_running,
            engine=dialect,
            defaults=preset,
            infill_template=infill_template.name if infill_template else None,
            created=int(time.time()),
            setup={
                "engine": dialect,
                "trimtab": VERSION,
                "defaults": preset.to_dict(),
                "chat_format": digest(repr(chat_format)),
                "infill_template": digest(repr(infill_template)),
            },
            strict=strict,
        )

    async def start(self) -> None:
        """An upstream that is down may yet come up; one that lacks the model or a preset's knob is a mistake."""
        try:
            self._planner.check_preset(await self._describe())
        except UpstreamError as error:
            self._note(str(error))
        except RequestError:
            await self.close()
            raise
        except ModelError as error:
            await self.close()
            raise ModelError(self._address.redacted(str(error))) from None

    async def ready(self) -> bool:
        """It also notices another model in the upstream's place."""
        try:
            with self._watching():
                is_healthy = await self._upstream.answers_health_check()
                listed = await self._listing()
                remote = self._remote if self._remote and listed == self._listed else await self._adopt(listed)
                if not (is_healthy or self._has_generated):
                    await self._try_generating(remote)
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
        call.on_accepted()  # An upstream may take minutes to send its status, as Ollama does while it loads.
        with self._watching():
            remote, plans = await self._plans_for(call)
            jobs = [(index, choice) for index, plan in enumerate(plans) for choice in range(plan.knobs.n)]
            streams = (self._choice(index, plans[index], remote, choice) for index, choice in jobs)
            lanes = min(len(jobs), self._most_running)
            with self._admitting(lanes):
                for plan in plans:
                    if plan.needs_grammar:
                        await asyncio.to_thread(self._planner.compile_constraint, plan, self._grammar_seconds)
                started: set[int] = set()
                async with aclosing(next(streams) if len(jobs) == 1 else merged(streams, lanes)) as batches:
                    async for index, events in batches:
                        if isinstance(events[0], Start):  # Each choice has one, and the request needs only the first.
                            if index in started:
                                del events[0]
                            started.add(index)
                        if events:
                            yield [(index, event) for event in events]

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        from trimtab.server.gateway.embeddings import embed, rerank  # These alone need NumPy.

        if request.truncate is None:
            request = replace(request, truncate=self._truncates)
        with self._watching(), self._admitting(1):
            remote = self._remote or await self._describe()
            if isinstance(request, RerankRequest):
                return await rerank(self._transport, self.served.engine, remote.name, request)
            return await embed(self._transport, self._upstream, remote.name, request)

    async def _plans_for(self, call: Call) -> tuple[UpstreamModel, list[UpstreamPlan]]:
        remote = self._remote or await self._describe_for(call)
        try:
            return remote, [self._planner.plan(request, remote) for request in call.requests]
        except RequestError as error:
            may_have_gained_plugin = self._upstream.at_best.has_plugin and not remote.has_plugin
            is_stale = time.monotonic() - self._described_at > _STALE_SECONDS
            if not (error.code == UNSUPPORTED and may_have_gained_plugin and is_stale):
                raise
        remote = await self._describe_for(call)
        return remote, [self._planner.plan(request, remote) for request in call.requests]

    async def _choice(
        self, index: int, plan: UpstreamPlan, remote: UpstreamModel, choice: int
    ) -> AsyncGenerator[tuple[int, list[Event]], None]:
        attempts = Attempts(self._planner, plan, remote, choice)
        outgoing: Translation | None = await attempts.first()
        begun = False
        while outgoing:
            try:
                relay = Relay(plan, choice, attempts.knobs)
                async with aclosing(self._stream(outgoing, plan, relay)) as stream:
                    async for events in stream:
                        if not begun:
                            begun = True
                            self._running += 1
                            if self._remote is remote:
                                self._remote = attempts.remote
                        yield index, events
                return
            except UpstreamError as error:
                outgoing = None if begun else await attempts.after(error)
                if outgoing is None:
                    raise
            finally:
                if begun:
                    self._running -= 1

    async def _stream(
        self, outgoing: Translation, plan: UpstreamPlan, relay: Relay
    ) -> AsyncGenerator[list[Event], None]:
        try:
            async with self._transport.stream(str(outgoing.route), outgoing.body) as stream:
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
            if not relay.counts.prompt:
                if events := relay.take():
                    yield events
                with suppress(UpstreamError):  # The text is whole, and the reply will say that it lacks the count.
                    relay.counts.prompt = await self._upstream.count_prompt(outgoing)
            if plan.knobs.constraint or plan.tools:
                await asyncio.to_thread(relay.check)
            relay.finish()
        except UpstreamError:
            if events := relay.take():  # What came before the failure is not lost.
                yield events
            raise
        yield relay.take()

    def _feed(self, relay: Relay, outgoing: Translation, payloads: Iterable[bytes]) -> None:
        for payload in payloads:
            if is_error(payload):
                raise refusal(None, payload, self._address.redacted)
            relay.feed(self._upstream.read(outgoing, payload))
            if relay.done:
                return

    async def _describe_for(self, call: Call) -> UpstreamModel:
        try:
            return await self._describe()
        except UpstreamError:
            for request in call.requests:  # A fault in the request comes first, since trying again would not help.
                self._planner.plan(request, self._upstream.at_best)
            raise

    async def _try_generating(self, remote: UpstreamModel) -> None:
        """Only this tells a router that has no other routes from a wrong address. A refusal shows that it is there."""
        outgoing = self._upstream.write(_TRIAL, remote, ())
        try:
            await self._transport.fetch(str(outgoing.route), outgoing.body)
        except UpstreamError as error:
            if error.status != 400:
                raise
        self._has_generated = True

    async def _describe(self) -> UpstreamModel:
        return await self._adopt(await self._listing())

    async def _listing(self) -> UpstreamModel:
        """Ollama's imitations of other APIs cut a long prompt without a word, so its own routes are used instead."""
        listed = await self._upstream.describe(self._model)
        if listed.server != OLLAMA:
            return listed
        own = Ollama(api_named("ollama"), self._transport.fetch)
        if not await own.answers_health_check():
            return listed
        self._upstream = self._planner.upstream = own
        return await own.describe(self._model)

    async def _adopt(self, listed: UpstreamModel) -> UpstreamModel:
        self._remote = remote = await self._upstream.probe(listed)
        self._listed = listed
        self._has_generated = False
        self._described_at = time.monotonic()
        name = self._address.redacted(remote.name or _UNNAMED)
        described = {"upstream_model": name, "context": remote.context, "quantization": remote.info.quantization}
        self.served = replace(
            self.served,
            name=self._name or name,
            setup={**self.served.setup, **described, **remote.setup, "plugin": remote.has_plugin},
            context=remote.context,
            slots=remote.slots or self._most_running,
            stages=remote.stages,
            info=remote.info,
        )
        return remote

    @contextmanager
    def _admitting(self, streams: int) -> Iterator[None]:
        is_full = self._admitted + streams > self._most_running
        if is_full and is_past_share(streams, self._most_running, self._requests):
            raise OverloadedError(f"the gateway holds {self._admitted} of the {self._most_running} streams that it may")
        self._requests += 1
        self._admitted += streams
        try:
            yield
        finally:
            self._requests -= 1
            self._admitted -= streams

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Every failure leaves through here, without the key. A lost upstream may come back with another model."""
        try:
            yield
        except UpstreamError as error:
            error.args = (self._address.redacted(str(error)),)
            if error.code in (UNREACHABLE, NOT_FOUND, LOST_PLUGIN):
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
