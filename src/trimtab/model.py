"""`Model`: a model that completes, chats and fills in, for any number of threads at once."""

from __future__ import annotations

import inspect
import logging
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from trimtab.apis.transformers import model_defaults
from trimtab.backends.local.job import Job
from trimtab.backends.local.plan import Planner
from trimtab.backends.local.scheduler import Scheduler
from trimtab.backends.local.stream import Stream
from trimtab.backends.local.worker import Worker
from trimtab.core.events import Result
from trimtab.core.messages import checked_messages
from trimtab.core.request import Chat, Request
from trimtab.engines.protocol import Engine
from trimtab.errors import TrimtabWarning, bad_field
from trimtab.knobs import Knobs
from trimtab.sampling.sampler import Sampler
from trimtab.text.chat import ChatTemplate
from trimtab.text.infill.builder import InfillBuilder
from trimtab.text.infill.prompt import File, Infill
from trimtab.text.infill.registry import detect_template
from trimtab.text.infill.template import InfillTemplate
from trimtab.text.reasoning import Markers, markers_in
from trimtab.text.tools import Toolset

_log = logging.getLogger(__name__)
_NO_KNOBS = Knobs()


class Model:
    """Calls from several threads are batched together. Close it, or use it in a `with` block.

    `engine`, `planner` and `worker` are for Trimtab's own server, and may change in any release.
    """

    def __init__(
        self,
        engine: Engine,
        name: str,
        *,
        preset: Knobs = _NO_KNOBS,
        chat_template: str | None = None,
        infill_template: InfillTemplate | None = None,
        reasoning_markers: tuple[str, str] | None = None,
        strict: bool = False,
    ) -> None:
        self.name, self.engine, self.tokenizer, self.context = name, engine, engine.tokenizer, engine.context
        info, tokenizer = engine.info, engine.tokenizer
        source = chat_template or info.chat_template
        self.infill_template = infill_template or detect_template(tokenizer, f"{name} {info.title}")
        if self.infill_template:
            _log.info("Infill template: %s (%s)", self.infill_template.name, "given" if infill_template else "detected")
        self.planner = Planner(
            tokenizer,
            engine.context,
            preset.over(model_defaults(info.generation_config)),
            ChatTemplate(source, tokenizer, info.template_tokens) if source else None,
            InfillBuilder(self.infill_template, tokenizer) if self.infill_template else None,
            Markers(*reasoning_markers, always=True) if reasoning_markers else markers_in(source or ""),
            strict,
        )
        Sampler(Knobs(logprobs=1), len(tokenizer)).draw(np.zeros(len(tokenizer), np.float32))  # Loads the kernels.
        self.worker = Worker(Scheduler(engine))
        weakref.finalize(self, self.worker.stop, wait=False)  # The thread is all that holds a dropped model's engine.

    def complete(self, prompt: str | Sequence[int], knobs: Knobs = _NO_KNOBS, *, echo: bool = False) -> Result:
        """Continue raw text or token ids. `echo` reports the prompt's tokens, scored if `logprobs` is set."""
        return self.stream_complete(prompt, knobs, echo=echo).result()

    def chat(self, messages: Sequence[Mapping[str, Any]], knobs: Knobs = _NO_KNOBS, **options: Any) -> Result:
        """Reply to messages in OpenAI's form. The options are those of `stream_chat`."""
        return self.stream_chat(messages, knobs, **options).result()

    def infill(self, prefix: str, suffix: str, knobs: Knobs = _NO_KNOBS, **options: Any) -> Result:
        """Write what goes between two texts. The options are those of `stream_infill`."""
        return self.stream_infill(prefix, suffix, knobs, **options).result()

    def stream_complete(self, prompt: str | Sequence[int], knobs: Knobs = _NO_KNOBS, *, echo: bool = False) -> Stream:
        return self._start(Request(prompt, knobs, echo=echo))

    def stream_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        knobs: Knobs = _NO_KNOBS,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        variables: Mapping[str, Any] | None = None,
        continue_final: bool = False,
    ) -> Stream:
        """`variables` go to the chat template. `continue_final` writes more of the last message."""
        if not isinstance(variables, Mapping | None):
            raise bad_field("variables", variables, "must map names to values")
        toolset = Toolset.checked(tools, tool_choice, parallel_tool_calls)
        return self._start(Request(Chat(checked_messages(messages), toolset, variables or {}, continue_final), knobs))

    def stream_infill(
        self,
        prefix: str,
        suffix: str,
        knobs: Knobs = _NO_KNOBS,
        *,
        files: Mapping[str, str] | None = None,
        path: str = "",
        repository: str = "",
    ) -> Stream:
        """`files` maps other files' paths to their text, the most relevant last. `path` is this file's."""
        if not isinstance(files, Mapping | None):
            raise bad_field("files", files, "must map each path to its text")
        others = [File(*entry) for entry in (files or {}).items()]
        return self._start(Request(Infill(prefix, suffix, others, path, repository), knobs))

    def close(self) -> None:
        """Fail what is unfinished, and free the engine."""
        self.worker.stop()
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, request: Request) -> Stream:
        if not isinstance(request.knobs, Knobs):
            raise TypeError(f"knobs must be a Knobs, not {type(request.knobs).__name__}")
        self.worker.check_alive()
        plan = self.planner.plan(request)
        for warning in plan.warnings:
            warnings.warn(warning, TrimtabWarning, stacklevel=_callers_level())
        return Stream(plan, self._submit)

    def _submit(self, job: Job) -> None:
        self.worker.submit([job])


def _callers_level() -> int:
    """The `stacklevel` of the nearest code outside this file."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals is globals():
        level, frame = level + 1, frame.f_back
    return level
