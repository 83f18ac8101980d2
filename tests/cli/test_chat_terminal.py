"""`trimtab run` on the real model, typed into through a pseudo-terminal."""

import os
import re
import sys

import pexpect
import pytest

from tests.conftest import SMOL

UP = "\x1b[A"
LEFT = "\x1b[D"
READING = "\x1b[?2004h"  # The editor turns on bracketed paste as it begins a line,
READ = "\x1b[?2004l"  # and off as it ends one.
NOTE = r"\[seed (\d+); (\d+) tokens at [\d.]+ tokens/s"


class Terminal:
    def __init__(self, *arguments):
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}  # Nothing here reports the cursor.
        command = ["-c", "from trimtab.cli import main; main()", *arguments]
        self.child = pexpect.spawn(sys.executable, command, env=environment, encoding="utf-8", timeout=300)
        self.child.expect_exact(READING)

    def enter(self, keys):
        """Returns what is printed before the next prompt."""
        self.child.send(keys + "\r")
        self.child.expect_exact(READ)
        return self.until_prompt()

    def until_prompt(self):
        self.child.expect_exact(READING)
        return re.sub(r"\x1b\[[?\d;]*[a-zA-Z]|\r", "", self.child.before)


@pytest.fixture(scope="module")
def terminal():
    terminal = Terminal("run", SMOL, "--threads", "1", "--context", "256", "--max-tokens", "8", "--ignore-eos")
    yield terminal
    terminal.child.send("/bye\r")
    terminal.child.expect(pexpect.EOF)
    assert terminal.child.wait() == 0
    terminal.child.close()


@pytest.fixture(autouse=True)
def fresh_start(terminal):
    for line in ("/clear", "/unset temperature", "/set max_tokens 8"):
        terminal.enter(line)


def reply_in(printed):
    note = re.search(NOTE, printed)
    return printed[: note.start()], int(note[1]), int(note[2])


def test_a_reply_has_its_speed_and_comes_again_under_other_knobs(terminal, smol):
    text, seed, tokens = reply_in(terminal.enter("Name a tree."))
    assert tokens == 8
    assert reply_in(terminal.enter("/again")) == (text, seed, 8)
    assert terminal.enter("/set temperature 0") == "temperature is 0.0.\n"
    greedy = smol.chat("Name a tree.", temperature=0, max_tokens=8, ignore_eos=True).text
    assert reply_in(terminal.enter("/again")) == (greedy + "\n", seed, 8)
    assert re.search(r"temperature +0\.0 +yours", terminal.enter("/show"))


def test_tab_completes_and_arrows_edit(terminal):
    assert "/again" in terminal.enter("/he\t")
    assert terminal.enter("/se\t tempe\t 0.5") == "temperature is 0.5.\n"
    assert terminal.enter(f"{UP}{LEFT}2") == "temperature is 0.25.\n"


@pytest.mark.parametrize("keys", ['"""One,\r\rtwo."""', "\x1b[200~One,\r\rtwo.\x1b[201~"], ids=["quoted", "pasted"])
def test_several_lines_are_one_message(terminal, smol, keys):
    text, seed, _ = reply_in(terminal.enter(keys))
    assert text == smol.chat("One,\n\ntwo.", seed=seed, max_tokens=8, ignore_eos=True).text + "\n"


def test_the_chat_outlives_mistakes_and_ctrl_c(terminal):
    assert terminal.enter("/set top_p 2").startswith("error: top_p=2: must be")
    assert "/clear forgets" in terminal.enter("\x1b[200~" + "1 " * 200 + "\x1b[201~")
    terminal.child.send("half a line\x03")
    terminal.until_prompt()
    terminal.enter("/unset max_tokens")
    terminal.child.send("Count.\r")
    terminal.child.expect_exact(READ)
    terminal.child.expect(r"\w\w\w")
    terminal.child.sendintr()
    terminal.until_prompt()
    terminal.enter("/set max_tokens 3")
    assert reply_in(terminal.enter("/again"))[2] == 3
