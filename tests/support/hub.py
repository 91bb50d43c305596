"""A Hugging Face hub on loopback, with the real one's routes, headers and error codes."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

TOKEN = "hf_let_me_in"
_FILE = re.compile(r"/(?P<name>(datasets/)?[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(r"/api/(models/)?(?P<name>(datasets/)?[^/]+/[^/]+)(/(?P<route>revision|tree)/(?P<revision>[^/]+))?")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.gated = {}, {}, set()
        self.requests, self.downloads = [], []
        self.silent, self.status = False, None  # A hub that never answers, and one that always answers this.
        self.lists_nothing = False  # It answers all but the request for a model's files.
        self.closing = threading.Event()

    def publish(self, name, folder, ref="main", extra=()):
        """Return the commit of the folder's files. `extra` names more, whose content does not matter."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        files |= dict.fromkeys(extra, b"{}")
        commit = hashlib.sha1(f"{name}{len(self.commits)}".encode()).hexdigest()
        self.commits[name, commit], self.refs[name, ref] = files, commit
        return commit

    def forget_requests(self):
        self.requests.clear()
        self.downloads.clear()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if not (asked := _FILE.fullmatch(path) or _API.fullmatch(path)):
            return self._send(404)
        hub.requests.append(f"{self.command} {path}")
        if hub.silent or (hub.lists_nothing and "/tree/" in path):
            return hub.closing.wait()
        if hub.status:
            return self._send(hub.status)
        name, revision = asked["name"], unquote(asked["revision"] or "main")
        commit = hub.refs.get((name, revision), revision)
        if all(name != published for published, _ in hub.commits):
            return self._send(401, {"X-Error-Message": "Invalid username or password."})
        if asked.re is _FILE and name in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        if (files := hub.commits.get((name, commit))) is None:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if asked.re is _API:
            tree = [
                {"type": "file", "path": file, "size": len(files[file]), "oid": _oid(files[file])} for file in files
            ]
            page = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self._send(200, body=json.dumps(tree if asked["route"] == "tree" else page).encode())
        if (content := files.get(unquote(asked["path"]))) is None:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloads.append(unquote(asked["path"]))
        return self._send(200, {"X-Repo-Commit": commit, "ETag": f'"{_oid(content)}"'}, content)

    do_HEAD = do_GET

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *details):
        pass


def _oid(content):
    return hashlib.sha1(content).hexdigest()


def point_at(url, monkeypatch):
    """For this process and its forks, which have read the variables already, and for new ones."""
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


def use_cache(folder, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(folder))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))


@contextlib.contextmanager
def mock_hub(cache, monkeypatch):
    with MockHub() as hub:
        point_at(hub.url, monkeypatch)
        use_cache(cache, monkeypatch)
        monkeypatch.setenv("HF_TOKEN", "hf_a_stranger")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
