"""Real coding agents, each in a home of its own that holds just what docs/clients.md says to write."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.clients.conftest import npm_installed

_PAGE = Path(__file__).parents[2] / "docs" / "clients.md"
_PROJECT = Path(__file__).with_name("agents")
_DEAD_END = "http://127.0.0.1:9"
_QUIET = {
    "DO_NOT_TRACK": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    # Whatever else would leave the machine goes to a proxy that is not there.
    **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), _DEAD_END),
    **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
}
_WEATHER_SERVER = [sys.executable, str(_PROJECT / "weather_server.py")]


class Agent:
    """A subclass has its `title` in the docs, its `command`, and the calls that `show` a picture and `run` a line."""

    SHORTEST_TIMER = 3  # Seconds, for `hang_up_after`.

    def __init__(self, home, url):
        self.home = home
        self.work = home / "work"
        self.work.mkdir(parents=True)
        self.variables = {}
        recipe = re.search(rf"\*\*{self.title}\*\* reads `~/(.*?)`:\s+```\w+\n(.*?)```", _PAGE.read_text(), re.DOTALL)
        self.settings = home / recipe[1]
        self.settings.parent.mkdir(parents=True)
        self.settings.write_text(recipe[2].replace("http://127.0.0.1:8080", url))
        self._programs = npm_installed(_PROJECT, "agents") / "node_modules" / ".bin"

    def ask(self, text, *, again=False, timeout=180):
        """`again` goes on with the last conversation."""
        program, *arguments = self.command(text, again)
        return subprocess.run(
            [self._programs / program, *arguments],
            env={"PATH": os.environ["PATH"], "HOME": str(self.home), **_QUIET, **self.variables},
            cwd=self.work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def _add_settings(self, **fields):
        self.settings.write_text(json.dumps(json.loads(self.settings.read_text()) | fields))


class Codex(Agent):
    title = "Codex"
    SEARCHING_MODEL = "gpt-5.5"  # It defers its tools only for a model that it knows to search for them.

    def command(self, text, again):
        quiet = ["-c", "analytics.enabled=false", "-c", "check_for_update_on_startup=false"]
        # Its own sandbox needs namespaces, which a container may lack. The model is the test's.
        free = ["--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
        return ["codex", "exec", *quiet, *free, *(["resume", "--last"] if again else []), text]

    def run(self, line):
        return "exec_command", {"cmd": line}

    def show(self, path):
        return "view_image", {"path": str(path)}

    def add_weather(self):
        """Returns the calls that reach the tool."""
        program, script = map(json.dumps, _WEATHER_SERVER)
        with self.settings.open("a") as file:
            file.write(f"[mcp_servers.sky]\ncommand = {program}\nargs = [{script}]\n")
        return [("mcp__sky__weather", {})]

    def hang_up_after(self, seconds):
        """Of silence. The provider's table is the last in the docs."""
        with self.settings.open("a") as file:
            file.write(f"stream_idle_timeout_ms = {1000 * seconds}\nstream_max_retries = 0\n")


class ClaudeCode(Agent):
    title = "Claude Code"
    SHORTEST_TIMER = 10

    def command(self, text, again):
        tools = "Read,Bash(cat *),mcp__sky__weather"
        return ["claude", "-p", text, *(["--continue"] if again else []), "--allowedTools", tools]

    def run(self, line):
        return "Bash", {"command": line}

    def show(self, path):
        return "Read", {"file_path": str(path)}

    def add_weather(self):
        server = {"command": _WEATHER_SERVER[0], "args": _WEATHER_SERVER[1:]}
        (self.home / ".claude.json").write_text(json.dumps({"mcpServers": {"sky": server}}))
        self.variables["ENABLE_TOOL_SEARCH"] = "true"
        return [("ToolSearch", {"query": "select:mcp__sky__weather", "max_results": 5}), ("mcp__sky__weather", {})]

    def hang_up_after(self, seconds):
        names = ("API_TIMEOUT_MS", "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS")
        self.variables |= dict.fromkeys(names, str(1000 * seconds))


class Opencode(Agent):
    title = "opencode"

    def command(self, text, again):
        return ["opencode", "run", *(["--continue"] if again else []), text]

    def run(self, line):
        return "bash", {"command": line}

    def show(self, path):
        return "read", {"filePath": str(path)}

    def add_weather(self):
        self._add_settings(mcp={"sky": {"type": "local", "command": _WEATHER_SERVER}})
        return [("sky_weather", {})]

    def hang_up_after(self, seconds):
        provider = json.loads(self.settings.read_text())["provider"]
        provider["trimtab"]["options"] |= dict.fromkeys(("headerTimeout", "chunkTimeout"), 1000 * seconds)
        self._add_settings(provider=provider)
