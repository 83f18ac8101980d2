"""Reading the chat's lines, with editing, history and completion."""

from __future__ import annotations

import re
import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from trimtab.cli.chat.commands import COMMANDS, QUOTES, obey
from trimtab.cli.chat.conversation import Conversation
from trimtab.errors import ContextLengthError, TrimtabError

_OPENS_QUOTES = re.compile(rf"(/set\s+\w+\s+)?\s*{QUOTES}")


def converse(conversation: Conversation) -> None:
    session = _new_session()
    print("/help lists the commands, and /bye leaves.", file=sys.stderr)
    while True:
        try:
            if (line := session.prompt()).strip():
                obey(line, conversation)
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except ContextLengthError as error:
            print(f"error: {error}\n/clear forgets the conversation.", file=sys.stderr)
        except TrimtabError as error:
            print(f"error: {error}", file=sys.stderr)
        except EOFError:
            return


def _new_session() -> PromptSession[str]:
    """Its history is in memory only, since prompts are written down nowhere unless the user asks."""
    return PromptSession(
        "> ",
        multiline=Condition(lambda: _is_inside_quotes(get_app().current_buffer.text)),
        prompt_continuation=". ",
        completer=WordCompleter(_next_words, WORD=True),
        complete_style=CompleteStyle.READLINE_LIKE,
        complete_while_typing=False,
        output=create_output(always_prefer_tty=True),  # The replies may be piped elsewhere.
    )


def _next_words() -> list[str]:
    """A command first, and then what it takes."""
    *before, _ = re.split(r"\s+", get_app().current_buffer.document.text_before_cursor)
    if not before:
        return list(COMMANDS)
    command = COMMANDS.get(before[0])
    return list(command.words) if command and before[1:] in ([], ["parameter"]) else []


def _is_inside_quotes(text: str) -> bool:
    opening = _OPENS_QUOTES.match(text)
    return bool(opening and not text[opening.end() :].rstrip().endswith(QUOTES))
