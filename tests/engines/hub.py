"""A stand-in for the Hugging Face Hub on loopback, which serves folders as repositories."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0" * 20


class Hub(ThreadingHTTPServer):
    """`fetched` lists the files sent. The file named `stalls` stops half-way, until `resume` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.gated, self.fetched, self.requests = {}, set(), [], 0
        self.stalls, self.stalled, self.resume = None, threading.Event(), threading.Event()
        self.refs, self.commits = {"main": COMMIT}, {}
        self.forbids_unknown = False  # As some mirrors do.

    def commit(self, repo, folder):
        """Moves the main branch to this folder, and returns the commit that it left."""
        earlier = self.refs["main"]
        self.commits[earlier] = self.repos[repo]
        self.repos[repo] = folder
        self.refs["main"] = hashlib.sha1(earlier.encode()).hexdigest()
        return earlier


def _tag(file):
    return hashlib.sha1(repr((file, file.stat().st_mtime_ns)).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        asked = re.match(r"(?:/api/models)?/(\w+/[\w.-]+)(?:/(\w+)/([\w.]+)/?(.*))?", path)
        repo, action, revision, name = asked.groups() if asked else (None, None, None, None)
        if repo not in hub.repos and hub.forbids_unknown:
            return self._send(b"{}", 403)
        if repo not in hub.repos:
            return self._send(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.refs.get(revision or "main", revision)
        folder = hub.repos[repo] if commit == hub.refs["main"] else hub.commits.get(commit)
        if folder is None:
            return self._send(b"{}", 404, {"X-Error-Code": "RevisionNotFound"})
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        if action == "tree":
            listing = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": _tag(file)}
                for name, file in files.items()
            ]
            return self._send(json.dumps(listing).encode())
        if action != "resolve":
            siblings = [{"rfilename": file} for file in files]
            return self._send(json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())
        if repo in hub.gated:
            return self._send(b"{}", 403, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.fetched.append(name)
        headers = {"ETag": f'"{_tag(files[name])}"', "X-Repo-Commit": commit}
        return self._send(files[name].read_bytes(), 200, headers, name == hub.stalls)

    do_HEAD = do_GET

    def _send(self, body, status=200, headers=None, stalls=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if stalls else body)
            if stalls:
                self.server.stalled.set()
                self.server.resume.wait()

    def log_message(self, *_):
        pass
