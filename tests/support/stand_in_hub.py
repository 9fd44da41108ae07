"""A stand-in for the Hub on loopback, which serves folders and counts what it sends."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
from huggingface_hub import constants


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.tokens = {}, {}  # a repo that has a token is gated
        self.commit = "c0ffee".ljust(40, "0")
        self.requests, self.fetched, self.sent = [], [], 0
        self.ranges = True
        self.faults = {}  # for a file, or "" for the listing: the statuses of the next replies
        self.budget = None  # once it has sent so many bytes, files' contents are cut short
        self.recovers = False  # whether that happens only once
        self.hangs_after = None  # so many bytes of a reply, until `resume` is set
        self.resume = threading.Event()

    def stop(self):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a client may hang up


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        name, file = "/".join(parts[:2]), "/".join(parts[4:])
        folder, token = server.repos.get(name), server.tokens.get(name)
        if folder is None:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif server.faults.get(file):
            self.reply(server.faults[file].pop(0), b"", {"Retry-After": "0"})
        elif not file:
            files = [
                {"rfilename": str(path.relative_to(folder)), "size": path.stat().st_size}
                for path in sorted(folder.rglob("*.*"))
            ]
            info = {"id": name, "sha": server.commit, "siblings": files}
            self.reply(200, json.dumps(info).encode(), {})
        elif token and self.headers["Authorization"] != f"Bearer {token}":
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            server.fetched += [file] * (self.command == "GET")
            self.send_file((folder / file).read_bytes())

    do_HEAD = do_GET

    def send_file(self, body):
        headers = {"X-Repo-Commit": self.server.commit, "ETag": hashlib.sha1(body).hexdigest()}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if wanted and self.server.ranges:
            start, last = map(int, wanted.groups())
            headers["Content-Range"] = f"bytes {start}-{last}/{len(body)}"
            self.reply(206, body[start : last + 1], headers)
        else:
            self.reply(200, body, headers)

    def reply(self, status, body, headers):
        self.send_response(status)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        if (budget := self.server.budget) is not None and self.server.sent + len(body) > budget:
            body = body[: max(budget - self.server.sent, 0)]
            self.server.budget = None if self.server.recovers else budget
        with suppress(ConnectionError):
            for at in range(0, len(body) * (self.command == "GET"), 1 << 16):
                if self.server.hangs_after is not None and at >= self.server.hangs_after:
                    self.server.resume.wait()
                chunk = body[at : at + (1 << 16)]
                self.server.sent += len(chunk)
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, monkeypatch):
    """The Hub's client talks to the yielded server alone, and all caches are in `folder`."""
    server = Server()
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    # Not MLX_MTP_CACHE, which would have the kernels compiled again.
    monkeypatch.setattr("mlx_mtp.checkpoints.fetch.cache_folder", lambda: folder / "ours")
    monkeypatch.setenv("HF_TOKEN", "not-a-token")  # in place of the developer's own
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.address, server.heads = address, folder / "ours/heads/v1"
    huggingface_hub.close_session()  # its client has read the proxy settings
    try:
        yield server
    finally:
        server.stop()
        huggingface_hub.close_session()
