"""Running a chat template, which arrives with the model and so is a stranger's code.

Jinja's sandbox keeps it from Python's insides. On top of that, every loop and every value that it makes is metered.
A single call of a built-in cannot be interrupted, so the bounds stop runaway templates, not every crafted one.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MOST_SECONDS = 10.0  # Of processor time. Some honest templates are quadratic in the number of messages.
MOST_CHARACTERS = 100_000_000  # In all the values made. An item of a list counts as eight.
_TAKE_A_WIDTH = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice")


class RunawayError(Exception):
    pass


class _Meter:
    def __init__(self) -> None:
        self._left = MOST_CHARACTERS
        self._deadline = time.thread_time() + MOST_SECONDS
        self._charges = 0

    def require(self, size: int) -> None:
        if size > self._left:
            raise RunawayError("it uses too much memory")

    def charge(self, size: int) -> None:
        self.require(size)
        self._left -= size
        self._charges += 1
        if self._charges % 16 == 0 and time.thread_time() > self._deadline:
            raise RunawayError("it takes too long")


_meter: ContextVar[_Meter] = ContextVar("meter")


def _size(value: object) -> int:
    if isinstance(value, int):
        return value.bit_length() ** 2 // 64  # Arithmetic on long numbers is about quadratic.
    if isinstance(value, list | tuple):
        return 8 * len(value)
    return len(value) if isinstance(value, str | bytes) else 0


# These take the context only so that Jinja does not run them while compiling.


@jinja2.pass_context
def _made(_: Context, value: Any) -> Any:
    _meter.get().charge(_size(value))
    return value


@jinja2.pass_context
def _passed(_: Context, value: Any) -> Any:
    if isinstance(value, int):
        _meter.get().require(value)
    return value


@jinja2.pass_context
def _looped(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _meter.get().charge(0)
        yield item


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _name_called(node: nodes.Call | nodes.Filter) -> str:
    return node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", "")


class _Metering(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        call = node.call if isinstance(node, nodes.CallBlock) else None
        super().generic_visit(node)
        if isinstance(node, nodes.CallBlock) and call:
            node.call = call  # Jinja needs a bare call here.
        elif isinstance(node, nodes.For):
            node.iter = _through("_looped", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("_made", child) for child in node.nodes]
        elif isinstance(node, nodes.Call | nodes.Filter) and _name_called(node) in _TAKE_A_WIDTH:
            node.args = [_through("_passed", argument) for argument in node.args]
            for keyword in node.kwargs:
                keyword.value = _through("_passed", keyword.value)
        makes = nodes.Call | nodes.Filter | nodes.Concat | nodes.Add | nodes.Mul | nodes.Mod | nodes.Pow
        return _through("_made", node) if isinstance(node, makes) else node


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi's templates keep a queue in a list. Every list that a template can reach was made for this run."""
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _meter.get().require(_size(left * left) * right * right + abs(right))
        elif isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            _meter.get().require(count * _size(repeated))
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=["jinja2.ext.loopcontrols"])
_SANDBOX.filters.update(tojson=_to_json, _made=_made, _passed=_passed, _looped=_looped)
_SANDBOX.globals.update(raise_exception=_raise_exception)
del _SANDBOX.globals["lipsum"]


class SandboxedTemplate:
    """Compiling and rendering raise whatever the template's own code runs into."""

    def __init__(self, source: str) -> None:
        # transformers marks what the assistant wrote with a block that means nothing outside training.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
        tree = _SANDBOX.parse(re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source))
        self.names = frozenset(node.name for node in tree.find_all(nodes.Name) if node.ctx == "load")
        self._template = _SANDBOX.from_string(_Metering().visit(tree).set_environment(_SANDBOX))

    def render(self, variables: Mapping[str, Any]) -> str:
        _meter.set(_Meter())
        return self._template.render(variables)
