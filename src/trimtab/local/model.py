"""`Model`: a model that completes, chats and fills in, for any number of threads at once."""

from __future__ import annotations

import inspect
import logging
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeAlias, overload

import numpy as np

from trimtab.apis.model_defaults import model_defaults
from trimtab.constraints import COMPILE_SECONDS
from trimtab.core.adapters import adapted, adapter_named
from trimtab.core.events import Choice, Result
from trimtab.core.fingerprint import digest, fingerprint_of
from trimtab.core.messages import checked_messages
from trimtab.core.pictures import Picture
from trimtab.core.request import Chat, Request
from trimtab.errors import TrimtabWarning, bad_field
from trimtab.knobs import Knobs
from trimtab.local.aio import AsyncStream, async_results_of
from trimtab.local.drafts.drafter import Drafter
from trimtab.local.engines.protocol import Engine
from trimtab.local.engines.turns import EngineThread
from trimtab.local.fingerprint import engine_setup
from trimtab.local.job import Job
from trimtab.local.planner import Planner
from trimtab.local.scheduler import Scheduler
from trimtab.local.snapshots import SnapshotStore
from trimtab.local.stream import Stream, results_of
from trimtab.local.worker import Worker
from trimtab.sampling.sampler import Sampler
from trimtab.text.chat import ChatTemplate
from trimtab.text.chat_builder import ChatBuilder
from trimtab.text.formats.description import ChatFormat
from trimtab.text.infill.builder import InfillBuilder
from trimtab.text.infill.prompt import File, Infill
from trimtab.text.infill.registry import detect_template
from trimtab.text.infill.template import InfillTemplate
from trimtab.text.tools import Toolset

Text: TypeAlias = str | Sequence[int]  # Raw text, or token ids.
Texts: TypeAlias = Sequence[str] | Sequence[Sequence[int]]
Conversation: TypeAlias = str | Sequence[Mapping[str, Any] | Result | Choice]  # A string is one message from the user.
Conversations: TypeAlias = Sequence[Conversation]

_log = logging.getLogger(__name__)
_NO_KNOBS = Knobs()


class Model:
    """Calls from several threads are batched together. Close it, or use it in a `with` block.

    `engine`, `planner`, `setup`, `worker` and the constructor are for Trimtab itself, and may change in any release.
    """

    def __init__(
        self,
        engine: Engine,
        name: str,
        *,
        preset: Knobs = _NO_KNOBS,
        chat_template: str | None = None,
        chat_format: ChatFormat | None = None,
        infill_template: InfillTemplate | None = None,
        reasoning_markers: tuple[str, str] | None = None,
        strict: bool = False,
        draft: str | Engine | None = None,
        grammar_seconds: int = COMPILE_SECONDS,
        keeps_snapshots: bool = False,
        engine_thread: EngineThread | None = None,
    ) -> None:
        drafter = Drafter(engine, draft)
        self._draft_engine = None if isinstance(draft, str) else draft
        self.name = name
        self.engine = engine
        self.tokenizer = engine.tokenizer
        self.context = engine.context
        self.runtime = engine.runtime
        self.sees = engine.vision is not None
        self.adapters = tuple(engine.adapters)
        _log.info("%s runs on %s Its context is %d tokens.", name, self.runtime, self.context)
        info = engine.info
        tokenizer = engine.tokenizer
        source = chat_template or info.chat_template or info.tool_template
        tool_source = None if chat_template else info.tool_template
        self.infill_template = infill_template or detect_template(tokenizer, f"{name} {info.title}")
        if self.infill_template:
            _log.info("Infill template: %s (%s)", self.infill_template.name, "given" if infill_template else "detected")
        chat = None
        if source:
            template = ChatTemplate(source, tokenizer, info.template_tokens)
            chat = ChatBuilder(template, chat_format, reasoning_markers, tool_source)
        self.planner = Planner(
            tokenizer,
            engine.context,
            preset.over(model_defaults(info.generation_config, info.sampling)),
            chat,
            InfillBuilder(self.infill_template, tokenizer) if self.infill_template else None,
            strict,
            grammar_seconds=grammar_seconds,
            snapshots=SnapshotStore() if keeps_snapshots else None,
            why_no_drafts=drafter.why_off,
            runtime=engine.runtime,
            vision=engine.vision,
        )
        self.setup = engine_setup(info, self.runtime, engine.context) | {
            "repeatability": self.runtime.repeatability,
            "defaults": self.planner.defaults.to_dict(),
            "chat_template": digest([source, tool_source] if tool_source else source),
            "chat_format": digest(repr(chat_format)),
            "infill_template": digest(repr(self.infill_template)),
            "reasoning_markers": list(reasoning_markers) if reasoning_markers else None,
            **(engine.vision.setup if engine.vision else {}),
        }
        self.system_fingerprint = fingerprint_of(self.setup)
        Sampler(Knobs(logprobs=1), len(tokenizer)).draw(np.zeros(len(tokenizer), np.float32))  # Loads the kernels.
        self.worker = Worker(Scheduler(engine, drafter=drafter), engine_thread)
        weakref.finalize(self, self.worker.stop, wait=False)  # The thread is all that holds a dropped model's engine.

    @overload
    def complete(self, prompt: Text, knobs: Knobs = ..., *, echo: bool = ..., **values: Any) -> Result: ...
    @overload
    def complete(self, prompt: Texts, knobs: Knobs = ..., *, echo: bool = ..., **values: Any) -> list[Result]: ...
    def complete(self, prompt: Any, knobs: Knobs = _NO_KNOBS, *, echo: bool = False, **values: Any) -> Any:
        """Continue raw text or token ids, or each of a list of those. The options are those of `stream_complete`."""
        start: Callable[..., Stream] = partial(self.stream_complete, knobs=knobs, echo=echo, **values)
        return results_of(start, prompt) if _is_several(prompt) else start(prompt).result()

    @overload
    def chat(self, messages: Conversation, knobs: Knobs = ..., **options: Any) -> Result: ...
    @overload
    def chat(self, messages: Conversations, knobs: Knobs = ..., **options: Any) -> list[Result]: ...
    def chat(self, messages: Any, knobs: Knobs = _NO_KNOBS, **options: Any) -> Any:
        """Reply to a conversation, or to each of a list of them. The options are those of `stream_chat`."""
        start: Callable[..., Stream] = partial(self.stream_chat, knobs=knobs, **options)
        return results_of(start, messages) if _is_several(messages) else start(messages).result()

    def infill(self, prefix: str, suffix: str, knobs: Knobs = _NO_KNOBS, **options: Any) -> Result:
        """Write what goes between two texts. The options are those of `stream_infill`."""
        return self.stream_infill(prefix, suffix, knobs, **options).result()

    def stream_complete(
        self,
        prompt: Text,
        knobs: Knobs = _NO_KNOBS,
        *,
        echo: bool = False,
        prediction: str = "",
        lora: str | None = None,
        **values: Any,
    ) -> Stream:
        """`echo` reports the prompt's tokens, scored if `logprobs` is set. `values` are knobs."""
        return self._start(Request(prompt, _with_values(knobs, values), echo=echo, prediction=prediction), lora)

    def stream_chat(
        self,
        messages: Conversation,
        knobs: Knobs = _NO_KNOBS,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        variables: Mapping[str, Any] | None = None,
        continue_final: bool = False,
        prediction: str = "",
        lora: str | None = None,
        **values: Any,
    ) -> Stream:
        """`variables` go to the chat template. `continue_final` writes more of the last message. `values` are knobs."""
        if not isinstance(variables, Mapping | None):
            raise bad_field("variables", variables, "must map names to values")
        toolset = Toolset.checked(tools, tool_choice, parallel_tool_calls)
        noted: list[str] = []
        pictures: list[Picture] | None = [] if self.sees else None
        checked = checked_messages(_as_messages(messages), noted, pictures)
        chat = Chat(checked, toolset, variables or {}, continue_final, pictures or ())
        return self._start(
            Request(chat, _with_values(knobs, values), warnings=tuple(noted), prediction=prediction), lora
        )

    def stream_infill(
        self,
        prefix: str,
        suffix: str,
        knobs: Knobs = _NO_KNOBS,
        *,
        files: Mapping[str, str] | None = None,
        path: str = "",
        repository: str = "",
        lora: str | None = None,
        **values: Any,
    ) -> Stream:
        """`files` maps other files' paths to their text, the most relevant last. `path` is this file's."""
        if not isinstance(files, Mapping | None):
            raise bad_field("files", files, "must map each path to its text")
        others = [File(*entry) for entry in (files or {}).items()]
        return self._start(Request(Infill(prefix, suffix, others, path, repository), _with_values(knobs, values)), lora)

    @overload
    async def acomplete(self, prompt: Text, knobs: Knobs = ..., **options: Any) -> Result: ...
    @overload
    async def acomplete(self, prompt: Texts, knobs: Knobs = ..., **options: Any) -> list[Result]: ...
    async def acomplete(self, prompt: Any, knobs: Knobs = _NO_KNOBS, **options: Any) -> Any:
        """`complete`, for asyncio. Cancelling the task stops the work."""
        start: Callable[..., AsyncStream] = partial(self.astream_complete, knobs=knobs, **options)
        return await (async_results_of(start, prompt) if _is_several(prompt) else start(prompt).result())

    @overload
    async def achat(self, messages: Conversation, knobs: Knobs = ..., **options: Any) -> Result: ...
    @overload
    async def achat(self, messages: Conversations, knobs: Knobs = ..., **options: Any) -> list[Result]: ...
    async def achat(self, messages: Any, knobs: Knobs = _NO_KNOBS, **options: Any) -> Any:
        """`chat`, for asyncio. Cancelling the task stops the work."""
        start: Callable[..., AsyncStream] = partial(self.astream_chat, knobs=knobs, **options)
        return await (async_results_of(start, messages) if _is_several(messages) else start(messages).result())

    async def ainfill(self, prefix: str, suffix: str, knobs: Knobs = _NO_KNOBS, **options: Any) -> Result:
        """`infill`, for asyncio. Cancelling the task stops the work."""
        return await self.astream_infill(prefix, suffix, knobs, **options).result()

    def astream_complete(self, prompt: Text, knobs: Knobs = _NO_KNOBS, **options: Any) -> AsyncStream:
        return AsyncStream(partial(self.stream_complete, prompt, knobs, **options))

    def astream_chat(self, messages: Conversation, knobs: Knobs = _NO_KNOBS, **options: Any) -> AsyncStream:
        return AsyncStream(partial(self.stream_chat, messages, knobs, **options))

    def astream_infill(self, prefix: str, suffix: str, knobs: Knobs = _NO_KNOBS, **options: Any) -> AsyncStream:
        return AsyncStream(partial(self.stream_infill, prefix, suffix, knobs, **options))

    def close(self) -> None:
        """Fail what is unfinished, and free the engine."""
        self.worker.stop()
        self.engine.close()
        if self._draft_engine:
            self._draft_engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, request: Request, lora: str | None = None) -> Stream:
        self.worker.check_alive()
        fingerprint = self.system_fingerprint
        if lora is not None:
            request = replace(request, adapter=adapter_named(lora, self.adapters, "lora"))
            fingerprint = fingerprint_of(adapted(self.setup, request.adapter, self.engine.adapters))
        plan = self.planner.plan(request)
        for warning in plan.warnings:
            warnings.warn(warning, TrimtabWarning, stacklevel=_callers_level())
        return Stream(plan, self._submit, fingerprint)

    def _submit(self, job: Job) -> None:
        self.worker.submit([job])


def _with_values(knobs: Knobs, values: Mapping[str, Any]) -> Knobs:
    """A knob that is given as a keyword wins."""
    if not isinstance(knobs, Knobs):
        raise TypeError(f"knobs must be a Knobs, not {type(knobs).__name__}")
    return knobs.replace(**values) if values else knobs


def _is_several(prompts: object) -> bool:
    """One prompt's items are ids or messages, and never strings or lists."""
    if not isinstance(prompts, list | tuple) or not prompts:
        return False
    return all(isinstance(prompt, str | list | tuple) for prompt in prompts)


def _as_messages(conversation: object) -> object:
    if isinstance(conversation, str):
        return [{"role": "user", "content": conversation}]
    if isinstance(conversation, list | tuple):
        return [turn.message if isinstance(turn, Result | Choice) else turn for turn in conversation]
    return conversation


def _callers_level() -> int:
    """The `stacklevel` of the nearest code outside Trimtab."""
    level = 0
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("trimtab."):
        level += 1
        frame = frame.f_back
    return level
