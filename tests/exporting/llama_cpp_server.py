"""Runs an exported file in the real llama.cpp, through a server of its own on this machine."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, health, env=None):
    """Yields a function that sends JSON to a path, and returns the JSON that comes back."""

    def call(path, **body):
        data = json.dumps(body).encode() if body else None
        request = Request(f"http://127.0.0.1:{port}/{path}", data)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    log = Path(f"server-{port}.log")
    with log.open("wb") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, env=env)
    try:
        for _ in range(1200):
            assert server.poll() is None, log.read_text(errors="replace")[-3000:]
            with suppress(OSError):
                call(health)
                break
            time.sleep(0.05)
        yield call
    finally:
        server.terminate()
        server.wait()


def llama_server(file):
    """In fp32 throughout, as its cache has only 16 bits by default."""
    port = free_port()
    flags = f"--port {port} -t 1 -ngl 0 -np 1 -fa off -ctk f32 -ctv f32 --no-warmup --jinja"
    return serving(["llama-server", "-m", file, *flags.split()], port, "health")
