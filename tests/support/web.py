"""A loopback HTTP server whose habits a test chooses, and which notes what it is asked."""

import hashlib
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Server(ThreadingHTTPServer):
    """`gives` is any of etag, time, length and ranges. `midway` is called in the middle of each whole download."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.downloads = {}, [], []
        self.behind = {}  # what the next GET of a name gives, as from a replica that lags
        self.gives, self.status, self.midway = {"etag", "length"}, None, lambda: None
        self.rule = lambda request: None  # may give a status and headers to answer with
        self.on_head = {}  # headers that HEAD gives otherwise than GET; None leaves one out
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, name, content, age=100):
        self.files[name] = content if isinstance(content, bytes) else content.read_bytes(), time.time() - age
        return f"{self.url}/{name}"

    def publish_folder(self, folder):
        for path in filter(type(folder).is_file, folder.rglob("*")):
            self.publish(str(path.relative_to(folder)), path)

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        server, name = self.server, unquote(urlsplit(self.path).path[1:])
        server.requests.append((self.command, self.path, self.headers))
        if ruled := server.rule(self):
            self.send_response(ruled[0])
            for header in {"Content-Length": 0, **ruled[1]}.items():
                self.send_header(*header)
            return self.end_headers()
        if server.status or name not in server.files:
            return self.send_error(server.status or 404)
        body, modified = (self.command == "GET" and server.behind.pop(name, None)) or server.files[name]
        headers = {
            "etag": ("ETag", f'"{hashlib.sha1(body).hexdigest()}"'),
            "time": ("Last-Modified", formatdate(modified, usegmt=True)),
            "clock": ("Last-Modified", formatdate(usegmt=True)),
            "ranges": ("Accept-Ranges", "bytes"),
            "false ranges": ("Accept-Ranges", "bytes"),
        }
        if ranged := "ranges" in server.gives and self.headers["Range"]:
            first, last = map(int, ranged.removeprefix("bytes=").split("-"))
            whole, body = len(body), body[first : last + 1]
        headers["length"] = "Content-Length", len(body)
        self.send_response(206 if ranged else 200)
        for key, value in (
            dict(map(headers.get, server.gives)) | (server.on_head if self.command == "HEAD" else {})
        ).items():
            if value is not None:
                self.send_header(key, value)
        if ranged:
            self.send_header("Content-Range", f"bytes {first}-{last}/{whole}")
        self.end_headers()
        return body

    def do_GET(self):
        if (body := self.do_HEAD()) is None:
            return
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2])
            if not self.headers["Range"]:
                self.server.downloads.append(self.path)
                if self.server.midway() == "hang up":
                    return
            self.wfile.write(body[len(body) // 2 :])
