"""An HTTP server that stands in for an object store, in a process of its own."""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiohttp import web

_REQUESTS, _BYTES, _FAIL_EVERY = range(3)


@dataclass(frozen=True)
class Server:
    url: str
    _shared: Any

    @property
    def requests(self) -> int:
        return self._shared[_REQUESTS]

    @property
    def bytes_sent(self) -> int:
        return self._shared[_BYTES]

    def reset(self, *, fail_every: int = 0) -> None:
        """Count from zero, and from now on answer every so many requests with a 503."""
        self._shared[:] = [0, 0, fail_every]


@contextmanager
def serve(folder: Path, delay: float) -> Iterator[Server]:
    """Serve a folder on loopback, and hold each request for ``delay`` seconds."""
    context = multiprocessing.get_context("spawn")
    shared, ready = context.RawArray("q", 3), context.Event()
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = context.Process(target=_run, args=(listener, folder, delay, shared, ready))
        process.start()
        try:
            if not ready.wait(60):
                raise RuntimeError("the server did not start")
            yield Server(f"http://127.0.0.1:{listener.getsockname()[1]}", shared)
        finally:
            process.kill()
            process.join()


def _run(listener: socket.socket, folder: Path, delay: float, shared: Any, ready: Any) -> None:
    async def answer(request: web.BaseRequest) -> web.Response:
        shared[_REQUESTS] += 1
        fails = shared[_FAIL_EVERY] and shared[_REQUESTS] % shared[_FAIL_EVERY] == 0
        await asyncio.sleep(delay)
        path = f"{folder}{request.path}"
        if fails or ".." in request.path or not os.path.isfile(path):
            return web.Response(status=503 if fails else 404)
        response = _file(request, path)
        shared[_BYTES] += len(response.body or b"")
        return response

    async def main() -> None:
        handler = web.Server(answer, access_log=None)
        server = await asyncio.get_running_loop().create_server(
            handler, sock=listener, backlog=1024
        )
        ready.set()
        await server.serve_forever()

    asyncio.run(main())


def _file(request: web.BaseRequest, path: str) -> web.Response:
    status = os.stat(path)
    size = status.st_size
    headers = {"ETag": f'"{status.st_mtime_ns}"', "Accept-Ranges": "bytes"}
    if request.method == "HEAD":
        return web.Response(headers={**headers, "Content-Length": str(size)})
    start, stop, _ = request.http_range.indices(size)
    ranged = "Range" in request.headers
    if ranged:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    with open(path, "rb", buffering=0) as file:
        body = os.pread(file.fileno(), stop - start, start)
    return web.Response(status=206 if ranged else 200, headers=headers, body=body)
