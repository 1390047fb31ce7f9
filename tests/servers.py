"""llama.cpp and Ollama, each started on a free loopback port for the length of a `with` block."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on the PATH")
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama on the PATH")

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url, request):
    return json.load(_DIRECT.open(url, json.dumps(request).encode(), timeout=120))


def _free_port():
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
def llama_server(gguf):
    """Yields its address."""
    port = _free_port()
    command = ["llama-server", "--jinja", "-m", gguf, "--host", "127.0.0.1", "--port", port]
    with _running(command, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def ollama(modelfile, name="my-model"):
    """Yields its address, with the model created."""
    host = f"127.0.0.1:{_free_port()}"
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"OLLAMA_HOST": host, "HOME": home, "OLLAMA_NO_CLOUD": "1", "NO_PROXY": "*"}
        environment.pop("OLLAMA_MODELS", None)
        with _running(["ollama", "serve"], f"http://{host}", environment):
            done = subprocess.run(["ollama", "create", name, "-f", modelfile], env=environment, capture_output=True)
            assert done.returncode == 0, done.stderr[-2000:]
            yield f"http://{host}"


def ollama_chat(address, messages, **more):
    return post(f"{address}/api/chat", {"model": "my-model", "messages": messages, "stream": False, **more})


def ollama_prompt(address, messages, **more):
    return ollama_chat(address, messages, _debug_render_only=True, **more)["_debug_info"]["rendered_template"]
