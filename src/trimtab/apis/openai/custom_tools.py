"""OpenAI's custom tools, which take free text. A model knows only functions, so each is a function of one string."""

from __future__ import annotations

from typing import Literal

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.tools import TEXT, object_schema
from trimtab.text.tools import TEXT_ARGUMENT


class InputGrammar(TypedDict, total=False):
    syntax: Literal["lark", "regex"]
    definition: str


def custom_parameters(grammar: InputGrammar, where: str, warnings: list[str]) -> Json:
    text = dict(TEXT)
    if definition := grammar.get("definition"):
        if grammar.get("syntax") == "regex":
            text["pattern"] = f"^(?:{definition})$"
        else:
            text["description"] = f"Text that follows this Lark grammar:\n{definition}"
            warnings.append(f"the Lark grammar in {where}.format is shown to the model, and not enforced")
    return object_schema(TEXT_ARGUMENT, **{TEXT_ARGUMENT: text})


def custom_input(arguments: str) -> str:
    """The text of a call to a custom tool: as much as there is, if the call was cut short."""
    from pydantic_core import from_json  # Here, so that commands start without it.

    try:
        return str(from_json(arguments, allow_partial="trailing-strings").get(TEXT_ARGUMENT, ""))
    except (ValueError, AttributeError):
        return arguments
