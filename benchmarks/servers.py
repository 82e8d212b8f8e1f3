"""Starts a server on this machine, and talks JSON to it."""

import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(
    command: Sequence[str | Path],
    port: int,
    health: str,
    env: dict[str, str] | None = None,
    folder: str | Path = ".",  # for its log
) -> Iterator[Callable[..., Any]]:
    """Yields a function that sends JSON to a path, and returns the JSON that comes back."""

    def call(path: str, **body: Any) -> Any:
        data = json.dumps(body).encode() if body else None
        request = Request(f"http://127.0.0.1:{port}/{path}", data)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    log = Path(folder, f"server-{port}.log")
    with log.open("wb") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, env=env)
    try:
        for _ in range(1200):
            if server.poll() is not None:
                raise RuntimeError(log.read_text(errors="replace")[-3000:])
            with suppress(OSError):
                call(health)
                break
            time.sleep(0.05)
        yield call
    finally:
        server.terminate()
        server.wait()
