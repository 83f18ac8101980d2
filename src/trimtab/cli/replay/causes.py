"""What has changed between a recording and its replay, and so could cause a difference."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from trimtab.server.replaying import public_setup
from trimtab.server.transcript import RecordedModel, RecordedPrompt

_TITLES = {
    "trimtab": "Trimtab's version",
    "engine": "the engine's build",
    "processor": "the kind of processor",
    "upstream_model": "the upstream's model",
}
_HASHED = ("weights", "projector", "recipe", "chat_template", "chat_format", "infill_template", "upstream_model")


def causes(old: RecordedModel, new: RecordedModel, prompts: tuple[RecordedPrompt, RecordedPrompt] | None) -> list[str]:
    """`prompts` are the one that differs, then and now. A default that the request overrides is no cause."""
    knobs = _knob_changes(*prompts) if prompts else {}
    found = list(setup_changes(old, new, only_knobs=knobs))
    found += [f"the resolved {change}" for knob, change in knobs.items() if knob not in _default_changes(old, new)]
    if prompts:
        before, after = (prompt.prompt_tokens for prompt in prompts)
        if before and after and before != after:
            found.append(f"the prompt was {before} tokens, and is {after}")
        if len({prompt.upstream for prompt in prompts if prompt.upstream}) > 1:
            found.append("the upstream's own fingerprint changed")
        if not prompts[0].has_seed:
            found.append("the upstream was sent no seed, so its text need not repeat")
    return found or [f"unknown; {_why_unknown(old, new)}"]


def setup_changes(old: RecordedModel, new: RecordedModel, only_knobs: Collection[str] | None = None) -> Iterator[str]:
    """A part that either setup lacks is unknown, or plays no part in the request."""
    for part, was in public_setup(old.setup).items():
        now = new.setup.get(part, was)
        if part == "defaults":
            changes = _default_changes(old, new)
            if relevant := [change for knob, change in changes.items() if only_knobs is None or knob in only_knobs]:
                sources = "its preset and knob flags" + ("" if _same_weights(old, new) else ", or the model's own")
                yield f"the server's defaults ({sources}) changed: {'; '.join(relevant)}"
        elif part == "weights":
            if not _same_weights(old, new):
                yield "the weights changed"
        elif was != now:
            title = _TITLES.get(part, f"the {part.replace('_', ' ')}")
            values = "" if part in _HASHED else f", from {_shown(was)} to {_shown(now)}"
            yield f"{title} changed{values}"


def _same_weights(old: RecordedModel, new: RecordedModel) -> bool:
    """A recording may have only the first part of their hash. A gateway has none."""
    was, now = old.setup.get("weights"), new.setup.get("weights")
    return was is None or now is None or str(now).startswith(str(was))


def _why_unknown(old: RecordedModel, new: RecordedModel) -> str:
    repeatability = new.setup.get("repeatability")
    if not old.setup:
        return "the recording has lost the line that describes its model"
    if repeatability is None:
        return "the fingerprint does not cover the upstream's weights, clock or load"
    if repeatability in ("portable", "batch-invariant"):
        return "nothing in the fingerprint has changed"
    if repeatability == "isolated":
        return "nothing in the fingerprint has changed, but on this model only a request that names its seed repeats"
    return "nothing in the fingerprint has changed, but on this model a reply may depend on other requests"


def _knob_changes(old: RecordedPrompt, new: RecordedPrompt) -> dict[str, str]:
    changes = _changed(old.knobs, new.knobs)
    if "template_date" not in old.knobs:  # The replay has pinned the request's own time.
        changes.pop("template_date", None)
    if not old.has_seed:
        changes.pop("seed", None)
    return changes


def _default_changes(old: RecordedModel, new: RecordedModel) -> dict[str, str]:
    return _changed(old.setup["defaults"], new.setup.get("defaults", {})) if "defaults" in old.setup else {}


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    keys = [key for key in dict.fromkeys((*old, *new)) if old.get(key) != new.get(key)]
    return {key: f"{key} was {_shown(old.get(key))}, and is {_shown(new.get(key))}" for key in keys}


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value)[:200]
