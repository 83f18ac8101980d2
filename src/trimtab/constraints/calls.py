"""Writing a `CallFormat` and some tools' schemas as a Lark grammar."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from trimtab.constraints.gbnf import literal
from trimtab.constraints.parts import GrammarError, Part, schema_part
from trimtab.errors import brief
from trimtab.text.formats.description import PLACEHOLDER, ArgumentLayout, CallFormat
from trimtab.text.formats.parameters import Schema, alternatives, is_bare_string, json_openings, keywords_of, rerooted
from trimtab.text.tokenizer import Tokenizer

# The lexer takes the longest match and never goes back, so fixed text is matched a word or a sign at a time.
_LEXEME = re.compile(r"\w+|.", re.DOTALL)
_PLACEHOLDERS = {"{id}": "/[A-Za-z0-9]{9}/", "{index}": "/0|[1-9][0-9]{0,2}/"}
# Spelt as "not nothing", so that llguidance sees at once when a text can no longer avoid it. With `.*` it counts up to
# a maxLength to find that out, and runs out of fuel.
_ANY_TEXT = r"(~/[^\s\S]/)"
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""
_BARE_KEY = re.compile(r"[\w.$@/-]+")  # One that can stand without quotes or tags around it.
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ADDING_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "enum", "patternProperties"}  # Beside those that are listed.
_MOST_PROPERTIES = 64  # A rule keeps track of them in the bits of one number.
_DEEPEST = 4  # Values that nest further are written as JSON.


class CallGrammarWriter:
    """The public methods return Lark expressions, and `parts` makes a grammar of some. They raise GrammarError."""

    def __init__(self, schemas: Mapping[str, Schema], tokenizer: Tokenizer, *, parallel: bool, lenient: bool) -> None:
        self._schemas = schemas
        self._tokenizer = tokenizer
        self._parallel = parallel
        self._lenient = lenient
        self._rules: list[str] = []
        self._names: dict[str, str] = {}  # Of the rules made so far, by their text.
        self._schema_parts: dict[str, Part] = {}  # Likewise.
        self._parts: list[Part] = []
        self._arguments: dict[tuple[CallFormat, str], str] = {}
        self._further_calls: dict[CallFormat, str] = {}

    def parts(self, branches: Iterable[str]) -> list[Part]:
        return [{"lark_grammar": "\n".join([f"start: {' | '.join(branches)}", *self._rules])}, *self._parts]

    def answer(self, header: str, parts: Sequence[Part]) -> str:
        self._parts += [{**parts[0], "name": "answer"}, *parts[1:]]
        return f"{self._fixed(header)} @answer"

    def calls(self, form: CallFormat, *, after_reasoning: bool) -> str:
        """All of a reply's calls. A model that has reasoned leaves a line or two before them."""
        start = form.open + form.head
        if after_reasoning and not start.startswith(" "):
            return f'"\\n"? "\\n"? {self._call(form, start.lstrip())} {self._rest(form)}'
        return f"{self._call(form, start)} {self._rest(form)}"

    def after_opener(self, form: CallFormat) -> str:
        head = (form.open + form.head).lstrip().removeprefix(form.opener)
        return f"{self._call(form, head)} {self._rest(form)}"

    def after_head(self, form: CallFormat, name: str) -> str:
        arguments = self.json_arguments(name) if form.argument is None else self._arguments_of(form, name)
        return f"{arguments} {self._rest(form)}"

    def call_to(self, form: CallFormat, name: str) -> str:
        head = (form.open + form.head).replace("{name}", name)
        return f"{self._fixed(head)} {self._arguments_of(form, name)} {self._rest(form)}"

    def json_arguments(self, name: str) -> str:
        return f'" "? {self._json(self._schemas[name], name)}'

    def _call(self, form: CallFormat, head: str) -> str:
        """A head and its arguments, for any of the tools."""
        shared, _, after_name = head.partition("{name}")
        calls = [
            f"{self._fixed(name + after_name.replace('{name}', name))} {self._arguments_of(form, name)}"
            for name in self._schemas
        ]
        return f"{self._fixed(shared)} {self._rule(calls)}"

    def _rest(self, form: CallFormat) -> str:
        """All that follows the first call's arguments."""
        ending = self._fixed(self._before_end_token(form.tail + form.close))
        if form.separator is None or not self._parallel:
            return ending
        between = form.tail + form.separator
        if self._before_end_token(between) != between:
            return ending
        if form not in self._further_calls:
            self._further_calls[form] = self._rule([self._call(form, between + form.head)])
        return f"{self._further_calls[form]}* {ending}"

    def _before_end_token(self, text: str) -> str:
        """The model draws its end token once the grammar is met, so none may stand in the grammar."""
        for token in self._tokenizer.end_tokens:
            if name := self._tokenizer.decode([token]):
                text = text.partition(name)[0]
        return text

    def _arguments_of(self, form: CallFormat, name: str) -> str:
        if (form, name) not in self._arguments:
            schema = self._schemas[name]
            if form.argument is None:
                self._arguments[form, name] = self._json(schema, name)
            else:
                self._json(schema, name, by_argument=True)  # For its checks, and its faults by their places.
                options = alternatives(schema, schema)
                self._arguments[form, name] = self._rule([self._members(form, name, each, 0) for each in options])
        return self._arguments[form, name]

    def _members(self, form: CallFormat, tool: str, schema: Schema, depth: int) -> str:
        """An object's keys and values, one by one and in any order."""
        if obstacle := _why_not_listed(form, schema, checked=depth == 0):
            raise GrammarError(f"this model writes the arguments of {tool} one by one, which rules out {obstacle}")
        separator = self._fixed(form.argument_separator)
        properties = {key: value for key, value in schema.get("properties", {}).items() if value is not False}
        if not properties:
            others = schema.get("additionalProperties", True)
            if others is False:
                return '""'
            member = self._member(form, tool, None, others, depth)
            return f"({member} ({separator} {member})*)?"

        required = list(dict.fromkeys(schema.get("required", ())))
        keys = [*required, *(key for key in properties if key not in required)]
        members = [self._member(form, tool, key, properties[key], depth) for key in keys]
        # The rule's parameter has a bit for each key that has been written. The required keys have the lowest.
        rest = f"rest{len(self._rules)}"
        choices = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        choices += [
            f"{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(members)
        ]
        self._rules.append(f"{rest}::_ : {' | '.join(choices)}")
        first = self._rule([f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(members)])
        return first if required else f"{first}?"

    def _member(self, form: CallFormat, tool: str, key: str | None, schema: object, depth: int) -> str:
        """One key, or any, with its value."""
        assert form.argument is not None

        def heading(layout: ArgumentLayout) -> str:
            if key is None:
                return f"{self._fixed(layout.before_key)} {_ANY_KEY} {self._fixed(layout.before_value)}"
            return self._fixed(layout.before_key + key + layout.before_value)

        layout = ArgumentLayout.of(form.argument)
        if form.quote:
            value = self._quoted_value(form, tool, schema, depth)
            return self._rule([f"{heading(layout)} {value} {self._fixed(layout.after_value)}"])

        string_layout = ArgumentLayout.of(form.string_argument or form.argument)
        options = alternatives(schema, self._schemas[tool])
        branches = []
        for option in options:
            is_untyped = not keywords_of(option)
            if is_bare_string(option) or is_untyped:
                text = self._bare_string(option, string_layout.after_value, form.after_argument, json_openings(options))
                branches.append(f"{heading(string_layout)} {text}")
            if not (is_bare_string(option) or is_untyped) or (is_untyped and form.string_argument):
                own = string_layout if option.get("type") == "string" else layout
                value = self._json(option, tool) if option.get("type") != "boolean" else self._boolean(option, tool)
                branches.append(f"{heading(own)} {value} {self._fixed(own.after_value)}")
        return self._rule(branches)

    def _quoted_value(self, form: CallFormat, tool: str, schema: object, depth: int) -> str:
        """As in Python, or as Gemma writes it: with a marker for a quote, and bare keys."""
        assert form.quote is not None
        has_marker = len(form.quote) > 1
        nests = has_marker and depth < _DEEPEST
        branches = []
        for option in alternatives(schema, self._schemas[tool]):
            kind = option.get("type")
            if has_marker and (is_bare_string(option) or not keywords_of(option)):
                branches.append(f"{self._fixed(form.quote)} {self._bare_string(option, form.quote)}")
                if kind is None:
                    branches.append(self._json(option, tool))
            elif is_bare_string(option) and option.keys().isdisjoint(("minLength", "maxLength")):
                strings = [value for value in option.get("enum", ()) if isinstance(value, str)]
                in_python = [literal(repr(value)) for value in strings] if "enum" in option else [_SINGLE_QUOTED]
                branches += [self._json(option, tool), *in_python]
            elif nests and kind == "object" and not _why_not_listed(form, option):
                branches.append(f'"{{" {self._members(form, tool, option, depth + 1)} "}}"')
            elif nests and kind == "array" and keywords_of(option) <= {"type", "items"}:
                item = self._quoted_value(form, tool, option.get("items", {}), depth + 1)
                branches.append(f'"[" ({item} ("," {item})*)? "]"')
            else:
                branches.append(self._boolean(option, tool) if kind == "boolean" else self._json(option, tool))
        return self._rule(branches)

    def _boolean(self, schema: Schema, tool: str) -> str:
        """Many templates print one as Python does, and so taught the model to."""
        if keywords_of(schema) == {"type"}:
            return '("true" | "false" | "True" | "False")'
        return self._json(schema, tool)

    def _bare_string(self, schema: Schema, closer: str, following: Sequence[str] = (), openings: str = "") -> str:
        """Text that does not begin with one of `openings`; and then the closer, which one of `following` follows."""
        least = schema.get("minLength", 0)
        most = schema.get("maxLength", "")
        body = f"/(?s:.{{{least},{most}}})/"
        if "enum" in schema:
            values = [value for value in schema["enum"] if isinstance(value, str)]
            if not values:
                raise GrammarError("an enum has no value of its type")
            body += f" & ({' | '.join(map(literal, values))})"
        elif openings:
            body += f" & ~(/\\s*/ ({' | '.join(map(literal, openings))}) {_ANY_TEXT})"
        body += f" & ~({_closed_early(closer, following)})"

        # The closer is in the same terminal, as far as its first control token: nothing else could end the text.
        spelt = self._tokenizer.special_pattern.split(closer, maxsplit=1)[0]
        text = f"({body}) {literal(spelt) if spelt else ''}"
        if spelt.startswith("\n") and spelt[1:] and not (least or "enum" in schema):
            text += f" | {literal(spelt[1:])}"  # An empty value need not have a line of its own.
        terminal = self._define("TEXT", text)
        return f"{terminal} {self._fixed(closer.removeprefix(spelt))}"

    def _json(self, schema: Schema, tool: str, *, by_argument: bool = False) -> str:
        """Each schema is a grammar of its own. One that is part of a tool's brings that along, for its references."""
        root = self._schemas[tool]
        is_whole = schema is root
        if not is_whole and '"$ref"' in json.dumps(schema):
            nested = {key: value for key, value in root.items() if key != "$id"}  # An id would make it a root again.
            schema = {**rerooted(schema, "#/$defs/tool"), "$defs": {"tool": rerooted(nested, "#/$defs/tool")}}
        text = json.dumps(schema)
        if text not in self._schema_parts:
            lenient = self._lenient and is_whole  # In a part, what cannot be read may be a reference to the rest.
            part = schema_part(schema, tool, lenient=lenient)
            self._schema_parts[text] = {**part, "name": f"json{len(self._parts)}"}
            self._parts.append(self._schema_parts[text])
        part = self._schema_parts[text]
        if is_whole and tool not in part["whole"]:
            part["whole"].append(tool)
        part["by_argument"] |= by_argument
        return f"@{part['name']}"

    def _fixed(self, text: str) -> str:
        """Text in which control tokens stand by their names, and ids and indices by their placeholders."""
        symbols = []
        for index, part in enumerate(self._tokenizer.special_pattern.split(text)):
            if index % 2:
                symbols.append(f"<[{self._tokenizer.find(part)}]>")
                continue
            for piece in PLACEHOLDER.split(part):
                symbols += [_PLACEHOLDERS[piece]] if piece in _PLACEHOLDERS else map(literal, _LEXEME.findall(piece))
        return " ".join(symbols)

    def _rule(self, branches: Sequence[str]) -> str:
        if not branches:
            raise GrammarError("no value satisfies it")
        return self._define("rule", " | ".join(branches))

    def _define(self, kind: str, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = f"{kind}{len(self._rules)}"
            self._rules.append(f"{self._names[expression]}: {expression}")
        return self._names[expression]


def _closed_early(closer: str, following: Sequence[str]) -> str:
    """The texts in which the parser or the lexer would take a tag for the closer, and so no value may be.

    A closer that begins a line in the format counts only there. The lexer goes by the one character after it.
    """
    tag = closer.strip()
    before = f'({_ANY_TEXT} "\\n")?' if closer.startswith("\n") else _ANY_TEXT
    if not (following and all(text.strip() for text in following)):
        return f"{before} {literal(tag)} {_ANY_TEXT}"
    texts = [closer.partition(tag)[2] + text for text in following]
    starts = {literal(text[0]) for text in texts} | {f"/\\s*/ {literal(text.lstrip()[0])}" for text in texts}
    return f"{before} {literal(tag)} (/\\s*/ | ({' | '.join(sorted(starts))}) {_ANY_TEXT})"


def _why_not_listed(form: CallFormat, schema: Schema, *, checked: bool = False) -> str:
    """What keeps an object from being written key by key, if anything does. One that is `checked` may say more."""
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    unfollowed = schema.keys() & _ADDING_KEYS if checked else keywords_of(schema) - _OBJECT_KEYWORDS
    if others := sorted(unfollowed):
        return f"{', '.join(others)} among its parameters"
    if not isinstance(properties, Mapping) or not isinstance(required, list | tuple):
        return "malformed properties"
    if any(not isinstance(key, str) or properties.get(key, False) is False for key in required):
        return "a required property that is not listed"
    delimiter = ArgumentLayout.of(form.argument or "").before_value.lstrip()[0]
    for key in properties:
        if not _BARE_KEY.fullmatch(key) and (form.quote or delimiter in key or key != key.strip()):
            return f"the property {brief(key)}"
    return f"more than {_MOST_PROPERTIES} properties" if len(properties) > _MOST_PROPERTIES else ""
