"""llama.cpp, Ollama and a scripted endpoint, each started on a free loopback port for the length of a `with` block."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on the PATH")
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama on the PATH")

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url, request):
    return json.load(_DIRECT.open(url, json.dumps(request).encode(), timeout=120))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _running(command, ready_url, environment=None):
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        try:
            while server.poll() is None:
                with suppress(OSError), _DIRECT.open(ready_url):
                    break
                time.sleep(0.05)
            assert server.poll() is None, (log.seek(0), log.read()[-3000:])
            yield
        finally:
            server.terminate()
            server.wait()


@contextmanager
def llama_server(gguf, *flags):
    """Yields its address."""
    port = free_port()
    command = ["llama-server", "--jinja", "-m", gguf, "--host", "127.0.0.1", "--port", port, *flags]
    with _running(command, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def ollama(modelfile, name="my-model", port=None, **variables):
    """Yields its address, with the model created. The `variables` go into its environment."""
    host = f"127.0.0.1:{port or free_port()}"
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"OLLAMA_HOST": host, "HOME": home, "OLLAMA_NO_CLOUD": "1", "NO_PROXY": "*"}
        environment |= variables
        environment.pop("OLLAMA_MODELS", None)
        with _running(["ollama", "serve"], f"http://{host}", environment):
            done = subprocess.run(["ollama", "create", name, "-f", modelfile], env=environment, capture_output=True)
            assert done.returncode == 0, done.stderr[-2000:]
            yield f"http://{host}"


def ollama_chat(address, messages, **more):
    return post(f"{address}/api/chat", {"model": "my-model", "messages": messages, "stream": False, **more})


def ollama_prompt(address, messages, **more):
    return ollama_chat(address, messages, _debug_render_only=True, **more)["_debug_info"]["rendered_template"]


@dataclass
class Response:
    """A whole response of a scripted server. A `body` that is not text is sent as JSON."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


@contextmanager
def scripted_server(answer, logprobs=True):
    """Speaks OpenAI's API. `answer` maps a request to its text, or to an error's status, headers and message.

    It may also return a `Response`, or None to drop the connection.
    Yields its address, and the requests that it got with their `headers`, `path` and `time`.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            headers = {name.title(): value for name, value in self.headers.items()}
            request |= {"headers": headers, "path": self.path, "time": time.monotonic()}
            requests.append(request)
            text = answer(request)
            if text is None:
                return None
            if isinstance(text, Response):
                return self.reply(text.status, text.headers, text.body)
            if isinstance(text, tuple):
                return self.reply(*text[:2], {"error": {"message": text[2]}})
            choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            choice |= {"logprobs": {"content": [{"logprob": -0.5}] * 2}} if logprobs else {}
            return self.reply(200, {}, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 2}})

        def reply(self, status, headers, body):
            self.send_response(status)
            for header in {"Content-Type": "application/json", **headers}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def log_request(self, *_):
            requests.extend([{"path": self.path}] if self.command != "POST" else [])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
