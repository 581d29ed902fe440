"""A server on loopback whose answers are a function of the request."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def completion(content, finish_reason="stop", tokens=3, logprob=None, **message):
    logprobs = logprob and {"content": [{"token": content, "logprob": logprob}]}
    choice = {"message": {"content": content} | message, "finish_reason": finish_reason, "logprobs": logprobs}
    return {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": tokens}}


def question_of(body):
    return body["messages"][-1]["content"]


@contextmanager
def mock_server(answer, routes=None):
    """`answer` gets each POST's body, and gives a text, a reply, or a status and a reply. `routes` has those of GET."""
    server = SimpleNamespace(
        answer=answer, bodies=[], headers=[], routes=routes or {"/v1/models": {"data": [{"id": "m"}]}}
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(*((200, server.routes[self.path]) if self.path in server.routes else (404, {})))

        def do_POST(self):
            server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.headers.append(self.headers)
            reply = server.answer(body)
            self.send(
                *(reply if isinstance(reply, tuple) else (200, completion(reply) if isinstance(reply, str) else reply))
            )

        def send(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        server.root = f"http://127.0.0.1:{http.server_port}"
        server.url = f"{server.root}/v1"
        try:
            yield server
        finally:
            http.shutdown()
