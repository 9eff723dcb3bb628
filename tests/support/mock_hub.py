"""A Hugging Face hub on loopback, with just the routes that listing and downloading use."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REVISION = "0123456789abcdef0123456789abcdef01234567"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> {file name -> bytes}
        self.refusals = {}  # repository -> HTTP status
        self.claimed_sizes = {}  # file name -> what the listing says, where that is not the truth
        self.xet_hashes = {}  # contents -> hash, for files that Xet's store has too
        self.xet_store = None
        self.stall_in = None  # a file of which only half is sent
        self.stalled = threading.Event()
        self.requests = []  # (method, path, headers)
        self._closing = threading.Event()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    @property
    def downloaded(self):
        return [path.split("/", 5)[5] for method, path, _ in self.requests if method == "GET" and "/resolve/" in path]

    def offer_by_xet(self, contents, folder):
        """As the real hub does for every large file. The client's own library keeps the store, in `folder`."""
        import hf_xet

        self.xet_store = f"local://{folder}"
        with hf_xet.XetSession().new_upload_commit(endpoint=self.xet_store) as commit:
            upload = commit.start_upload_bytes(contents)
        self.xet_hashes[contents] = upload.result().xet_info.hash

    def close(self):
        self._closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are interrupted on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path, dict(self.headers)))
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/\w+)?", path)
        download = re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path)
        repository = (listing or download or [None, None])[1]
        files = hub.repositories.get(repository)
        if path == "/xet-token":
            self._send(200, b"{}")
        elif repository in hub.refusals or files is None or (download and download[2] not in files):
            self._send(hub.refusals.get(repository, 404), b"{}")
        elif listing:
            siblings = [{"rfilename": name, "size": hub.claimed_sizes.get(name, len(files[name]))} for name in files]
            self._send(200, json.dumps({"id": repository, "sha": REVISION, "siblings": siblings}).encode())
        else:
            self._send(200, files[download[2]], stall=download[2] == hub.stall_in)

    do_HEAD = do_GET

    def _send(self, status, body, stall=False):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", REVISION)
        if self.path == "/xet-token":
            self.send_header("X-Xet-Cas-Url", self.server.xet_store)
            self.send_header("X-Xet-Access-Token", "none")
            self.send_header("X-Xet-Token-Expiration", str(2**32))
        elif body in self.server.xet_hashes:
            self.send_header("X-Xet-Hash", self.server.xet_hashes[body])
            self.send_header("X-Xet-Refresh-Route", f"{self.server.url}/xet-token")
        self.end_headers()
        if self.command == "HEAD":
            return
        self.wfile.write(body[: len(body) // 2] if stall else body)
        if stall:
            self.server.stalled.set()
            self.server._closing.wait()

    def log_message(self, *_):
        pass
