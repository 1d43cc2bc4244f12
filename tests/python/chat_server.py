"""A local server that speaks the chat API from a script."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

HANG = object()


class Raw(NamedTuple):
    body: bytes
    status: int = 200
    headers: tuple = ()


def completion(text, tokens=100):
    choice = {
        "index": 0,
        "finish_reason": "stop",
        "message": {"role": "assistant", "content": text},
    }
    return Raw(json.dumps({"choices": [choice], "usage": {"total_tokens": tokens}}).encode())


@contextlib.contextmanager
def serving(*script):
    """Yields a server with its `url` and the `requests` so far. A text is sent as a completion."""
    replies, has_ended = iter(script), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(body | {"path": self.path, "headers": str(self.headers)})
            if (reply := next(replies)) is HANG:
                has_ended.wait()
                return
            reply = completion(reply) if isinstance(reply, str) else reply
            self.send_response(reply.status)
            for name, value in ({"Content-Length": len(reply.body)} | dict(reply.headers)).items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(reply.body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}/v1", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            has_ended.set()
            server.shutdown()
