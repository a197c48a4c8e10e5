"""A real model server and a scripted stand-in, both on loopback."""

import contextlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
import time

from support.models import SMOLLM, pretrained


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def real_server(log):
    """Gives its process and its address."""
    pretrained(SMOLLM)  # Downloaded here, so that the server can run offline.
    port = free_port()
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", SMOLLM]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with (
        log.open("w") as out,
        subprocess.Popen(command, env=offline, stdout=out, stderr=out) as server,
    ):
        try:
            while True:
                assert server.poll() is None, log.read_text()
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                    break
                time.sleep(0.2)
            yield server, f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def chunk(text=None, *, role=None, finish=None, index=0):
    delta = {"role": role, "content": text}
    return {"choices": [{"index": index, "delta": delta, "text": text, "finish_reason": finish}]}


def usage(prompt, output):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output}}


BREAK = "break the connection"


class StandIn(http.server.ThreadingHTTPServer):
    """Each request takes the next answer: a status, a JSON body, or a list of events.

    In a list, a float is a stall. The last answer is given for ever.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answers, self.requests = [], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        server.requests.append((self.path, dict(self.headers), body))
        answer = server.answers.pop(0) if len(server.answers) > 1 else server.answers[0]
        streamed = isinstance(answer, list)
        self.send_response(answer if isinstance(answer, int) else 200)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Retry-After-Ms", "300")
        self.end_headers()
        for event in answer if streamed else ():
            if event == BREAK:
                self.close_connection = True
                return
            if isinstance(event, float):
                time.sleep(event)
            else:
                self._write(f"data: {json.dumps(event)}\n\n")
        self._write("data: [DONE]\n\n" if streamed else json.dumps(answer))
        self._write("")

    def _write(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def log_message(self, *_):
        pass
