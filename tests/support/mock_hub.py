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
        self.lists_hashes = True  # as the hub does, and mirrors do not
        self.has_revisions = True
        self.etags = {}  # contents -> a header that is not their hash
        self.faults = []  # what goes wrong with the next requests for contents: see `_send_contents`
        self.listing_faults = []  # (status, Retry-After) for the next listings
        self.sent_bytes = 0
        self.pauses = []  # what a client in this process would have slept, in seconds
        self.stall_in = None  # a file of which only half is sent
        self.stalled = threading.Event()
        self.requests = []  # (method, path, headers)
        self._closing = threading.Event()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    @property
    def downloaded(self):
        return [path.split("/", 6)[6] for _, path, _ in self.requests if path.startswith("/store/")]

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
        if is_stored := path.startswith("/store/"):  # where a GET is sent on to, as to the hub's signed links
            path = path.removeprefix("/store")
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/\w+)?", path)
        download = re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path)
        repository = (listing or download or [None, None])[1]
        files = hub.repositories.get(repository)
        if path == "/xet-token":
            self._send(200, b"{}")
        elif repository in hub.refusals or files is None or (download and download[2] not in files):
            self._send(hub.refusals.get(repository, 404), b"{}")
        elif listing and "/revision/" in path and not hub.has_revisions:
            self._send(404, b"{}")
        elif listing and hub.listing_faults:
            status, wait = hub.listing_faults.pop(0)
            self._send(status, b"{}", {"Retry-After": wait} if wait else {})
        elif listing:
            siblings = [{"rfilename": name, "size": hub.claimed_sizes.get(name, len(files[name]))} for name in files]
            for sibling, contents in zip(siblings, files.values(), strict=True) if hub.lists_hashes else ():
                sibling["blobId"] = hashlib.sha1(b"blob %d\0%b" % (len(contents), contents)).hexdigest()
                if len(contents) > 1000:
                    sibling["blobId"] = "0" * 40  # of the pointer to it
                    sibling["lfs"] = {"sha256": hashlib.sha256(contents).hexdigest(), "size": 0, "pointerSize": 0}
            self._send(200, json.dumps({"id": repository, "sha": REVISION, "siblings": siblings}).encode())
        elif self.command == "HEAD":
            self._send(200, files[download[2]])
        elif not is_stored and hub.faults[:1] == ["gated"]:
            self._send(403, b"{}", {"X-Error-Code": "GatedRepo"})
        elif not is_stored:
            self._send(302, b"", {"Location": f"/store{self.path}"})
        else:
            self._send_contents(files[download[2]], stall=download[2] == hub.stall_in)

    do_HEAD = do_GET

    def _send_contents(self, contents, stall):
        """A fault is a status, perhaps with a Retry-After; or "cut", "garbled", "no ranges" or "sign-in page"."""
        fault = self.server.faults.pop(0) if self.server.faults else None
        start = int(re.sub(r"\D", "", self.headers.get("Range", "0"))) * (fault != "no ranges")
        body = contents[start:]
        if isinstance(fault, int | tuple):
            status, wait = fault if isinstance(fault, tuple) else (fault, None)
            return self._send(status, b"{}", {"Retry-After": wait} if wait else {})
        if fault == "sign-in page":
            return self._send(200, b"<html>")
        headers = {"Content-Range": f"bytes {start}-{len(contents) - 1}/{len(contents)}"} if start else {}
        sent = len(body) // 2 if stall or fault == "cut" else len(body)
        self.server.sent_bytes += sent
        self._send(206 if start else 200, b"?" + body[1:] if fault == "garbled" else body, headers, sent)
        if stall:
            self.server.stalled.set()
            self.server._closing.wait()
        return None

    def _send(self, status, body, headers=(), sent=None):
        self.send_response(status)
        for name in headers:
            self.send_header(name, headers[name])
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{self.server.etags.get(body) or hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", REVISION)
        if self.path == "/xet-token":
            self.send_header("X-Xet-Cas-Url", self.server.xet_store)
            self.send_header("X-Xet-Access-Token", "none")
            self.send_header("X-Xet-Token-Expiration", str(2**32))
        elif body in self.server.xet_hashes:
            self.send_header("X-Xet-Hash", self.server.xet_hashes[body])
            self.send_header("X-Xet-Refresh-Route", f"{self.server.url}/xet-token")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass
