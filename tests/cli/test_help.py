import re

import pytest
import typer

from trimtab.cli.commands import application
from trimtab.knobs import KNOBS

COMMANDS = typer.main.get_command(application()).commands


def flags_in(text):
    return set(re.findall(r"--[\w-]+", text))


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_leads_to_every_flag(trimtab_command, command):
    status, short, _ = trimtab_command(command, "--help")
    assert status == 0
    assert len(short.splitlines()) <= 100
    whole = trimtab_command(command, "--help-all").out if "--help-all" in short else short
    options = [each for each in COMMANDS[command].params if each.param_type_name == "option" and not each.hidden]
    assert [each.name for each in options if not flags_in(whole) & set(each.opts)] == []


def test_the_servers_help_has_the_common_flags_and_the_limits_on_request(trimtab_command):
    short = flags_in(trimtab_command("serve", "--help").out)
    assert {"--port", "--api-key", "--upstream", "--context", "--temperature", "--help-knobs"} <= short
    assert "--limit-queue" in flags_in(trimtab_command("serve", "--help-limits").out) - short


@pytest.mark.parametrize("command", ["run", "serve"])
def test_every_knob_is_shown_on_request(trimtab_command, command):
    status, out, _ = trimtab_command(command, "--top-p", 0, "--help-knobs")
    assert status == 0
    assert {f"--{knob.replace('_', '-')}" for knob in KNOBS} <= flags_in(out)


def test_the_command_alone_gives_an_example(trimtab_command):
    status, out, _ = trimtab_command()
    assert status == 0
    assert "\n    trimtab run HuggingFaceTB/SmolLM2-135M-Instruct\n" in out
    assert "...\n" not in out.partition("Commands:")[2]
