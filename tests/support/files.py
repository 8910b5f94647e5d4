"""A web server on loopback, for links to images."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        found = self.server.files.get(self.path)
        self.send_response(404 if found is None else 302 if isinstance(found, str) else 200)
        if isinstance(found, str):
            self.send_header("location", found)
        self.end_headers()
        self.wfile.write(found if isinstance(found, bytes) else b"")

    def log_message(self, *args):
        pass


@contextmanager
def serving(files):
    """`files` has each path's bytes, or the URL that it leads on to."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.files, server.asked = f"http://127.0.0.1:{server.server_port}", files, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
