"""A server on loopback that plays Hugging Face's hub and ModelScope, as far as their clients need for a download."""

import contextlib
import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub

COMMIT = "c0ffee00" * 5


class Hub(ThreadingHTTPServer):
    """Serves one folder under any repository's name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.faults = {}  # by a file's name: "cut" sends half of it, and "refused" answers 503
        self.sent = []  # the names of the files that were sent whole
        self.is_down = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@contextlib.contextmanager
def hub_on_loopback(tmp_path, monkeypatch):
    """Yields a `Hub` that both clients use, with empty caches, no pauses between tries, and no way to another host."""
    server = Hub()
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1", host
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", server.url)
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope-cache"))
    monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def _digest(content):
    return hashlib.sha256(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        path = unquote(url.path)
        if self.server.is_down:
            self.send_error(503)
        elif "/resolve/" in path:
            self._send_file(path.partition("/resolve/")[2].partition("/")[2])
        elif path.endswith("/repo"):
            self._send_file(parse_qs(url.query)["FilePath"][0])
        elif path.endswith("/repo/files"):
            listing = [{"Path": name, "Size": len(data), "Sha256": _digest(data)} for name, data in files.items()]
            self._send_json({"Code": 200, "Success": True, "Data": {"Files": listing}})
        elif "/tree/" in path:
            entries = files.items()
            self._send_json([{"type": "file", "path": n, "size": len(d), "oid": _digest(d)[:40]} for n, d in entries])
        elif path.startswith("/api/models/"):
            self._send_json({"id": "acme/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
        else:
            self.send_error(404)

    def do_HEAD(self):
        self.do_GET()

    def _send_json(self, value):
        content = json.dumps(value).encode()
        self._send_headers(content)
        self.wfile.write(content)

    def _send_headers(self, content):
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{_digest(content)}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()

    def _send_file(self, name):
        content, fault = self.server.files[name], self.server.faults.get(name)
        if self.command == "HEAD":
            self._send_headers(content)
        elif fault == "refused":
            self.send_error(503)
        elif fault == "cut":
            self._send_headers(content)
            self.wfile.write(content[: len(content) // 2])
        else:
            self.server.sent.append(name)
            self._send_headers(content)
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
