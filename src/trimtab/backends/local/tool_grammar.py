"""The grammar that makes a model call a tool."""

from __future__ import annotations

from collections.abc import Sequence

from trimtab.constraints.grammar import Grammar, GrammarError, Part, compile_parts, literal, schema_part
from trimtab.errors import RequestError
from trimtab.text.tokenizer import Tokenizer
from trimtab.text.tools import CallFormat, Toolset, arguments_schema


def compile_calls(
    toolset: Toolset, form: CallFormat, tokenizer: Tokenizer, otherwise: list[Part], seconds: int
) -> Grammar | None:
    """Calls in the model's own form; or, given the parts of another constraint, either a call or that."""

    def spelt(pieces: Sequence[str]) -> str:
        tokens = [tokenizer.find(piece) for piece in pieces]
        return " ".join(
            f"<[{t}]>" if t in tokenizer.special else literal(p) for t, p in zip(tokens, pieces, strict=True)
        )

    parts, calls = [], []
    for index, (name, function) in enumerate(toolset.functions.items()):
        # Each schema is a grammar of its own, so that its $refs keep their root.
        schema = arguments_schema(name, function.get("parameters", {}))
        parts.append({**schema_part(schema), "name": f"tool{index}"})
        head = f'{{"name": {literal(name)}, "{form.arguments_key}": '
        calls.append(f'{literal(head)} @tool{index} "}}"')
    more = f"({spelt(form.between)} call)*" if toolset.parallel and form.between else ""
    start = f"{spelt(form.start)} call {more} {spelt(form.end)}"
    if otherwise:
        start += " | @answer"
        parts += [{**otherwise[0], "name": "answer"}, *otherwise[1:]]
    root = {"lark_grammar": f"start: {start}\ncall: {' | '.join(calls)}"}
    try:
        return compile_parts([root, *parts], tokenizer, seconds=seconds)
    except GrammarError as error:
        raise RequestError(f"tools: a call cannot be enforced: {error}", param="tools") from None
