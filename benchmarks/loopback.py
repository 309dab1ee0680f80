"""Running an ASGI app on a real server, on loopback, for the benchmarks and the tests."""

from __future__ import annotations

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

HOST = "127.0.0.1"
_SERVERS = {
    "uvicorn": f"--host {HOST} --port {{port}} --timeout-keep-alive 600 --no-access-log",
    "gunicorn": f"--bind {HOST}:{{port}} --worker-class uvicorn_worker.UvicornWorker --keep-alive 600 --timeout 120 "
    "--no-control-socket",
}
# So that its workers can be killed with it. A new session gets its own share of the CPUs, which skews a timing.
_OWN_GROUP: dict[str, Any] = {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}


class Client(http.client.HTTPConnection):
    """One connection, which stays with the worker that accepted it."""

    def __init__(self, port: int) -> None:
        super().__init__(HOST, port, timeout=120)

    def call(self, path: str, body: Any = None) -> tuple[int, Any]:
        """Return the status and the answer, parsed if JSON. A body is posted: bytes as they are, the rest as JSON."""
        if body is None or isinstance(body, bytes):
            self.request("GET" if body is None else "POST", path, body)
        else:
            self.request("POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        response = self.getresponse()
        content = response.read()
        return response.status, json.loads(content) if "json" in response.getheader("Content-Type", "") else content


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int


def eventually(condition: Callable[[], T], seconds: float = 60) -> T:
    """Return the first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {seconds} s")
        time.sleep(0.005)
    return value


@contextmanager
def each_worker(port: int, count: int, but: Container[int] = ()) -> Iterator[dict[int, Client]]:
    """Give a connection to each worker, by the process id that its /ready gives as "worker"."""
    found: dict[int, Client] = {}

    def find() -> bool:
        with suppress(ConnectionError):  # a worker that is being replaced
            client = stack.enter_context(closing(Client(port)))
            pid = client.call("/ready")[1]["worker"]
            if pid in but or found.setdefault(pid, client) is not client:
                client.close()
            else:  # or the quickest worker would accept nearly every connection
                paused.callback(os.kill, pid, signal.SIGCONT)
                os.kill(pid, signal.SIGSTOP)
        return len(found) == count

    with ExitStack() as stack:
        with ExitStack() as paused:
            eventually(find, 120)
        yield found


@contextmanager
def serving(server: str, app: str, arguments: Sequence[str], log: Path, **environment: str) -> Iterator[Server]:
    """Run `app` under "uvicorn" or "gunicorn", from when its /ready answers."""
    with socket.create_server((HOST, 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", server, app, *_SERVERS[server].format(port=port).split(), *arguments]
    with log.open("wb") as output:
        root, variables = Path(__file__).parent.parent, os.environ | environment
        process = subprocess.Popen(command, cwd=root, env=variables, stdout=output, stderr=output, **_OWN_GROUP)

    def is_ready() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"{server} exited:\n{log.read_text()[-3000:]}")
        with suppress(ConnectionError), closing(Client(port)) as client:
            return client.call("/ready")[0] == 200
        return False

    try:
        eventually(is_ready, 120)
        yield Server(process, port)
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
