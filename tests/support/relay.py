"""A backend on loopback: it notes each request, and passes it to a real server unless a reply is scripted."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/v1/traces":
            self.server.traces.append(data)
            self.send_response(200)
            return self.end_headers()
        body = json.loads(data)
        self.server.requests.append(body)
        if self.server.scripted:
            status, text = self.server.scripted.pop(0)  # a list is sent a piece at a time
        else:
            headers = {
                key: self.headers[key] for key in ("authorization", "x-session-id") if key in self.headers
            }
            response = httpx.post(self.server.target + self.path, json=body, headers=headers, timeout=600)
            status, text = response.status_code, response.text
        if status:  # or else it hangs before its headers
            self.send_response(status)
            self.end_headers()
        time.sleep(self.server.delay)
        with suppress(ConnectionError):
            for piece in [text] if isinstance(text, str) else text:
                self.wfile.write(piece.encode())
                time.sleep(0 if piece is text else 0.5)

    def log_message(self, *args):
        pass


@contextmanager
def relaying():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.scripted = f"http://127.0.0.1:{server.server_port}", [], []
        server.traces = []  # it is a collector of OpenTelemetry too
        server.delay = 0  # seconds between a reply's headers and its body
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
