"""A backend on loopback: it notes each request, and passes it to a real server unless a reply is scripted."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body)
        if self.server.scripted:
            status, text = self.server.scripted.pop(0)
        else:
            headers = {
                key: self.headers[key] for key in ("authorization", "x-session-id") if key in self.headers
            }
            response = httpx.post(self.server.target + self.path, json=body, headers=headers, timeout=600)
            status, text = response.status_code, response.text
        self.send_response(status)
        self.end_headers()
        time.sleep(self.server.delay)
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@contextmanager
def relaying():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.scripted = f"http://127.0.0.1:{server.server_port}", [], []
        server.delay = 0  # seconds between a reply's headers and its body
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
