"""Runs an exported file in the real llama.cpp or Ollama, through a server of its own."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, health, env=None, folder="."):
    """Yields a function that sends JSON to a path, and returns the JSON that comes back."""

    def call(path, **body):
        data = json.dumps(body).encode() if body else None
        request = Request(f"http://127.0.0.1:{port}/{path}", data)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    log = Path(folder, f"server-{port}.log")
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


@contextmanager
def ollama_server(folder):
    """Yields a function that takes an exported file, and returns one to chat with it."""
    port, numbers = free_port(), count()
    env = os.environ | dict.fromkeys(("HOME", "USERPROFILE", "OLLAMA_MODELS"), str(folder))
    env |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with serving(["ollama", "serve"], port, "api/version", env, folder) as call:

        def create(file):
            name = f"ours-{next(numbers)}"
            command = ["ollama", "create", name, "-f", Path(file).with_name("Modelfile")]
            done = subprocess.run(command, env=env, capture_output=True)
            assert not done.returncode, done.stderr
            fixed = {"model": name, "stream": False, "options": {"num_thread": 1}}
            return lambda chat, **more: call("api/chat", messages=chat, **fixed | more)

        yield create
