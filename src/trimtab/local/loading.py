"""`load`. It imports little at first, so that the rest can be imported while the engine makes its context."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.errors import ModelError, NoRoomError, RequestError, bad_field
from trimtab.knobs import Knobs
from trimtab.local.engines import open_engine
from trimtab.local.engines.account import ACCOUNT
from trimtab.local.engines.needs import language_need
from trimtab.local.engines.protocol import LOOKUP_DRAFTS, NO_DRAFTS, NO_PROJECTOR, Engine, EngineOptions

if TYPE_CHECKING:
    from trimtab.local.model import Model
    from trimtab.text.formats.description import ChatFormat
    from trimtab.text.infill.template import InfillTemplate

_DRAFT_RULE = f'must be "{LOOKUP_DRAFTS}", "{NO_DRAFTS}", or a model'
_log = logging.getLogger(__name__)


def load(
    model: str | os.PathLike[str],
    *,
    engine: str = "auto",
    slots: int = 4,
    context: int | None = None,
    threads: int | None = None,
    repeatable: bool = True,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    memory: int | str | None = None,
    preset: Knobs | str | Path | None = None,
    chat_template: str | None = None,
    chat_format: ChatFormat | str | Path | None = None,
    infill_template: InfillTemplate | str | Path | None = None,
    reasoning_markers: tuple[str, str] | None = None,
    strict: bool = False,
    draft: str | os.PathLike[str] | None = None,
    projector: str | os.PathLike[str] | None = None,
    picture_tokens: int | None = None,
    lora: Mapping[str, str | os.PathLike[str]] | None = None,
    gpu_layers: int | None = None,
) -> Model:
    """Load a Hub id, `repo:quant`, GGUF file or folder. docs/library.md describes each option."""
    options = EngineOptions(engine, slots, context, threads, repeatable, device, dtype, trust_remote_code, memory)
    options = replace(options, projector=projector, picture_tokens=picture_tokens, lora=lora, gpu_layers=gpu_layers)
    # Whatever else can be wrong is read first, since a model may take minutes to fetch.
    defaults = _read_preset(preset, strict)
    text_options = read_text_options(chat_template, chat_format, infill_template, reasoning_markers)
    return open_model(os.fspath(model), options, draft, preset=defaults, strict=strict, **text_options)


def open_model(source: str, options: EngineOptions, draft: str | os.PathLike[str] | None, **settings: Any) -> Model:
    """`settings` are for `Model`'s constructor."""
    if not isinstance(draft, str | os.PathLike | None):
        raise bad_field("draft", draft, _DRAFT_RULE)
    drafts: str | Engine | None = None if draft is None else os.fspath(draft)
    draft_model = draft_model_in(draft)
    with ExitStack() as engines:
        with ACCOUNT.claim(room_for_draft(draft_model, options), options.memory):  # Or the pool might take it.
            engine = open_engine(source, options, meanwhile=lambda: import_module("trimtab.local.model"))
        engines.callback(engine.close)
        if options.memory is not None and engine.runtime.device != "cpu":
            _log.warning("The limit on memory does not cover what %s takes of a GPU's.", source)
        if draft_model is not None:
            drafts = _open_draft_model(draft_model, options, engine.context)
            engines.callback(drafts.close)
        from trimtab.local.model import Model

        model = Model(engine, name_of(source), draft=drafts, **settings)
        engines.pop_all()
        return model


def draft_model_in(draft: str | os.PathLike[str] | None) -> str | None:
    return None if draft in (None, LOOKUP_DRAFTS, NO_DRAFTS) else os.fspath(draft or "")


def room_for_draft(source: str | None, options: EngineOptions) -> int:
    """Bytes, with the least context. It takes more only from what its target leaves."""
    if source is None:
        return 0
    try:
        return language_need(source, _for_drafts(options, None), share=0).size
    except NoRoomError:
        raise
    except ModelError as error:
        raise ModelError(f"draft {_DRAFT_RULE}: {error}") from None


def _for_drafts(options: EngineOptions, context: int | None) -> EngineOptions:
    """Its logits only make guesses, so they need not be repeatable. A number of layers is its target's."""
    options = replace(options, gpu_layers=0 if options.wants_cpu else None)
    return replace(options, repeatable=False, dtype="auto", context=context, projector=NO_PROJECTOR, lora=None)


def _open_draft_model(source: str, options: EngineOptions, context: int) -> Engine:
    options = _for_drafts(options, context)
    try:
        return open_engine(source, options)
    except (RequestError, NoRoomError) as error:
        if isinstance(error, RequestError) and error.param != "context":
            raise
        return open_engine(source, replace(options, context=None))  # It drafts as far as it can see.


def _read_preset(preset: Knobs | str | Path | None, strict: bool) -> Knobs:
    if preset is None or isinstance(preset, Knobs):
        return preset or Knobs()
    from trimtab.apis.settings import load_preset

    return load_preset(preset, strict=strict)


def read_text_options(
    chat_template: str | None = None,
    chat_format: ChatFormat | str | Path | None = None,
    infill_template: InfillTemplate | str | Path | None = None,
    reasoning_markers: tuple[str, str] | None = None,
) -> dict[str, Any]:
    """As `Model` takes them: checked, and with their files read."""
    if infill_template is not None:
        from trimtab.text.infill.registry import resolve_template

        infill_template = resolve_template(infill_template)
    if chat_format is not None:
        from trimtab.text.files import read_description
        from trimtab.text.formats.description import ChatFormat

        if not isinstance(chat_format, ChatFormat):
            chat_format = read_description(chat_format, ChatFormat)
    if chat_template is not None:
        from trimtab.text.chat import check_source

        check_source(chat_template)
    is_pair = isinstance(reasoning_markers, tuple | list) and len(reasoning_markers) == 2
    if reasoning_markers is not None and not is_pair:
        raise bad_field("reasoning_markers", reasoning_markers, "must be two strings: one opens, and one closes")
    return {
        "chat_template": chat_template,
        "chat_format": chat_format,
        "infill_template": infill_template,
        "reasoning_markers": reasoning_markers,
    }


def name_of(source: str) -> str:
    """A Hub id, or the last part of a path. Links are not followed, since those in the Hub's cache lead to a hash."""
    return Path(os.path.normpath(Path(source).absolute())).name if Path(source).exists() else source
