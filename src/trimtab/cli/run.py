"""`trimtab run`."""

from __future__ import annotations

import os
import re
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from trimtab.cli.flags import option, with_knob_flags
from trimtab.cli.foreign import NO_ALIAS
from trimtab.cli.loading import DEFAULT_MODEL, MODEL_HELP, PRESET_HELP, log_to_stderr, over_preset, with_model_flags
from trimtab.errors import RequestError, TrimtabWarning
from trimtab.knobs import Knobs

_IMAGE_HELP = "A picture that goes with the first message. Repeat the flag for more."


@with_knob_flags
@with_model_flags
def run(
    model: Annotated[str, Argument(help=f"{MODEL_HELP} It may be left out before a sentence.")] = DEFAULT_MODEL,
    prompt: Annotated[str | None, Argument(help="If absent: standard input, or a chat in a terminal.")] = None,
    *,
    system: Annotated[str | None, option(help="The chat's system message.")] = None,
    image: Annotated[list[Path] | None, option(help=_IMAGE_HELP, metavar="FILE")] = None,
    raw: Annotated[bool, option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    suffix: Annotated[str | None, option(help="Fill in between the prompt and this text.")] = None,
    preset: Annotated[str | None, option(help=PRESET_HELP, metavar="NAME|FILE")] = None,
    strict: Annotated[bool, option("--strict", help="Make every warning an error.")] = False,
    as_json: Annotated[bool, option("--json", help="Print one JSON reply, in the shape of OpenAI's chat.")] = False,
    alias: Annotated[str | None, NO_ALIAS] = None,
    loading: dict[str, Any],
    knobs: Knobs,
) -> None:
    """Answer a prompt, or chat, in the terminal.

    The text goes to stdout. Reasoning, warnings and the seed go to stderr. In a chat, /help lists the commands.
    """
    from trimtab.cli.chat.conversation import Conversation, read_picture
    from trimtab.cli.printing import Printer, check_printable
    from trimtab.local.loading import load

    log_to_stderr("%(message)s")
    warnings.simplefilter("ignore", TrimtabWarning)  # The printer shows them.
    knobs = over_preset(knobs, preset, strict=strict)
    check_printable(knobs, as_json=as_json)
    pictures = [read_picture(path) for path in image or ()]
    adapter, *others = loading["lora"] or [None]
    if others:
        raise RequestError("a reply takes one adapter, so give --lora once")
    if prompt is None and _is_prompt(model):
        prompt = model
        model = DEFAULT_MODEL
    if prompt is None and not sys.stdin.isatty():
        prompt = _piped()
    with load(model, strict=strict, **loading) as loaded:
        printer = Printer(loaded.name, as_json=as_json, tells_seed=prompt is None or knobs.seed is None)
        chatting = not raw and suffix is None and loaded.planner.chat_template is not None
        if system is not None and not chatting:
            raise RequestError("--system needs a chat: a model with a chat template, and neither --raw nor --suffix")
        conversation = Conversation(loaded, printer, knobs, chatting, system, suffix, adapter)
        for picture in pictures:
            conversation.attach(picture)
        if prompt is None:
            from trimtab.cli.chat.terminal import converse

            converse(conversation)
        else:
            conversation.say(prompt)


def _is_prompt(argument: str) -> bool:
    """Whether a lone argument cannot be a model. A bare word can, as gpt2 is."""
    if os.path.exists(os.path.expanduser(argument)):  # noqa: PTH110, PTH111 - pathlib raises for a long text.
        return False
    is_path = argument.startswith(("./", "../", "/", "~/")) or argument.endswith(".gguf")
    is_name = re.fullmatch(r"[\w.:/\\@+-]*[\w/]|(https?://)?(hf|huggingface)\.co/\S+|", argument, re.ASCII)
    return not (is_path or is_name)


def _piped() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"standard input is not UTF-8, at byte {error.start}") from None
