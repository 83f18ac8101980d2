"""What a refusal teaches of an upstream's model, which no route would have told."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from trimtab.apis.upstream import UpstreamModel

# The words of templates and hosted APIs, and the ability that the model then lacks.
_LACKS: dict[str, dict[str, Any]] = {
    r"roles must alternate|Unexpected role 'user' after role 'tool'": {"any_role_order": False},
    r"System role not supported": {"system": False},
    r"only supports single tool-calls": {"parallel_calls": False},
    r"(?i)tool call id.{0,160}length (of )?9": {"call_ids": "nine characters"},
}
_WANTS: dict[str, dict[str, Any]] = {
    r"reasoning_content.{0,40}(is missing|must be passed back)|Missing `?reasoning_content": {"takes_reasoning": True},
    r"must contain the word 'json'": {"needs_json_named": True},
    r"(?i)(unsupported|unrecognized|unknown|extra).{0,80}max_completion_tokens": {"knows_only_max_tokens": True},
}
_TEXT_ONLY = re.compile(
    r"image input is not supported|not a multimodal model|image_url is only supported|unknown variant `image_url`"
    r"|not support (image|vision|multimodal)"
)
_MOST_OUTPUT = re.compile(
    r"supports at most (\d{1,9}) completion tokens"
    r"|> (\d{1,9}), which is the maximum allowed number of output tokens"
    r"|range of max_tokens (?:is|should be) \[1, (\d{1,9})\]"
    r"|max_\w*tokens.{0,60}(?:<=|less than or equal to) `?(\d{1,9})"
)
_SUMS = (
    re.compile(r"exceed context limit: (?P<prompt>\d{1,9}) \+ \d+ > (?P<context>\d{1,9})"),
    re.compile(r"context length is (?P<context>\d{1,9}) tokens.{0,80} (?:has|contains) (?P<prompt>\d{1,9}) input"),
    re.compile(r"context length is (?P<context>\d{1,9}) tokens.{0,60}\((?P<prompt>[^()]*)\b\d+ \w+ the completion"),
)


def after_refusal(remote: UpstreamModel, said: str) -> UpstreamModel:
    for words, lack in _LACKS.items():
        if re.search(words, said):
            remote = replace(remote, abilities=replace(remote.abilities, **lack))
    for words, want in _WANTS.items():
        if re.search(words, said):
            remote = replace(remote, **want)
    if _TEXT_ONLY.search(said):
        remote = replace(remote, info=replace(remote.info, sees=False))
    return remote


def most_output(said: str) -> int | None:
    """The longest reply that the model gives, if the refusal names it."""
    match = _MOST_OUTPUT.search(said)
    return int(next(filter(None, match.groups()))) if match else None


def room_left(said: str) -> int | None:
    """In the context after the prompt, if the refusal does the sum. It may count a prompt in parts."""
    match = next(filter(None, (pattern.search(said) for pattern in _SUMS)), None)
    return int(match["context"]) - sum(map(int, re.findall(r"\d{1,9}", match["prompt"]))) if match else None
