"""Real servers on loopback: HTTP over a folder, with faults to switch on, and SeaweedFS for S3."""

import gzip
import html
import os
import shutil
import socket
import struct
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

S3_KEY, S3_SECRET = "dummy-access-key", "dummy-secret-key"


@dataclass(frozen=True)
class Seen:
    """One request. ``number`` counts from 1, and ``path`` has no leading slash."""

    number: int
    method: str
    path: str
    query: str
    headers: dict[str, str]
    #: The path and the query, as they were sent.
    target: str


class HttpServer(ThreadingHTTPServer):
    """Serves ``folder``, and refuses HEAD.

    ``fault`` is called with each request, and returns ``None`` to serve it, or a status, or one of
    "reset", "cut" (the connection closes in mid-body), "short" (a well-formed response with
    half the bytes) and "shifted" (the range one byte on).
    """

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.fault: Callable[[Seen], int | str | None] = lambda request: None
        self.ranges = True
        #: The header that tells versions apart: "ETag", "Last-Modified" or ``None``.
        self.validator = "ETag"
        #: What a folder's own URL gives: a status, or "page" for an HTML index.
        self.folders = 404
        self.missing = 404
        #: How bodies are sent: ``None``, "chunked" (with no length) or "gzip".
        self.encoding = None
        self.retry_after = None
        #: Gives the Date header, or ``None`` to leave it out.
        self.date: Callable[[], str | None] = lambda: formatdate(usegmt=True)
        #: The most bytes that it sends for a range.
        self.longest = None
        #: Gives the status and the headers of a request's redirect, or ``None``.
        self.redirect: Callable[[Seen], tuple[int, dict[str, str]] | None] = lambda request: None
        self.delay = 0.0
        self.lock = threading.Lock()
        self.reset_counts()

    def reset_counts(self):
        self.requests: list[Seen] = []
        self.bytes_sent = self.connections = 0

    def url(self, path=""):
        """Return the URL of a path inside the folder, which may be relative to it."""
        relative = (self.folder / path).relative_to(self.folder).as_posix()
        return f"http://127.0.0.1:{self.server_port}/{quote(relative) if path else ''}"

    def handle_error(self, request, client_address):
        with suppress(ConnectionError):  # a client may hang up once it has what it needs
            raise


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with self.server.lock:
            self.server.connections += 1
        super().handle()

    def do_HEAD(self):
        self._note()
        self._send(405)

    def do_GET(self):
        server, request = self.server, self._note()
        time.sleep(server.delay)
        fault, path = server.fault(request), server.folder / request.path
        if isinstance(fault, int):
            self._send(fault, {"Retry-After": server.retry_after})
        elif redirect := server.redirect(request):
            self._send(*redirect)
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif ".." in request.path.split("/") or not path.exists():
            self._send(server.missing)
        elif path.is_dir():
            self._send_folder(path)
        else:
            self._send_file(path, fault)

    def _note(self):
        path, _, query = self.path.partition("?")
        with self.server.lock:
            number = len(self.server.requests) + 1
            path = unquote(path).lstrip("/")
            request = Seen(number, self.command, path, query, dict(self.headers), self.path)
            self.server.requests.append(request)
        return request

    def _send_folder(self, path):
        if self.server.folders != "page":
            self._send(self.server.folders)
            return
        names = ["..", *sorted(os.listdir(path))]
        links = "".join(f'<a href="{quote(name)}">{html.escape(name)}</a>' for name in names)
        self._send(200, {"Content-Type": "text/html"}, links.encode())

    def _send_file(self, path, fault):
        server = self.server
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            marks = {
                "ETag": f'"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"',
                "Last-Modified": formatdate(status.st_mtime, usegmt=True),
            }
            headers = {name: mark for name, mark in marks.items() if name == server.validator}
            packed = gzip.compress(file.read(), 1, mtime=0) if server.encoding == "gzip" else None
            size = status.st_size if packed is None else len(packed)
            ranged = server.ranges and "Range" in self.headers
            start, stop = _span(self.headers["Range"], size) if ranged else (0, size)
            if ranged and start >= size:
                self._send(416, {"Content-Range": f"bytes */{size}"})
                return
            if ranged and server.longest:
                stop = min(stop, start + server.longest)
            start += fault == "shifted"
            file.seek(start)
            body = file.read(stop - start) if packed is None else packed[start:stop]
        if packed is not None:
            headers["Content-Encoding"] = "gzip"
        if ranged:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        if fault == "short":
            body = body[: len(body) // 2]
        self._send(206 if ranged else 200, headers, body, cut=fault == "cut")

    def _send(self, status, headers=None, body=b"", cut=False):
        self.send_response_only(status)
        for name, value in {"Date": self.server.date(), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, value)
        with self.server.lock:
            self.server.bytes_sent += len(body)
        if self.server.encoding == "chunked" and body:
            self.send_header("Transfer-Encoding", "chunked")
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        else:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection |= cut


def _span(header, size):
    first, last = header.removeprefix("bytes=").split("-")
    if not first:
        return max(0, size - int(last)), size
    return int(first), min(int(last) + 1, size) if last else size


@contextmanager
def serve_http(folder):
    with HttpServer(folder) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@dataclass(frozen=True)
class Bucket:
    """A folder of an S3 bucket that one test has to itself."""

    endpoint: str
    root: str

    @property
    def options(self):
        """The ``storage_options`` that reach it."""
        return {"key": S3_KEY, "secret": S3_SECRET, "endpoint_url": self.endpoint}

    @property
    def fs(self):
        import s3fs

        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def url(self, name=""):
        return f"s3://{self.root}/{name}".rstrip("/")

    def upload(self, path, name=None):
        """Copy a file or a folder into it, and return the copy's URL."""
        path = Path(path)
        url = self.url(name or path.name)
        files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        self.fs.pipe({url + str(file)[len(str(path)) :]: file.read_bytes() for file in files})
        return url

    def folder(self):
        return Bucket(self.endpoint, f"{self.root}/{uuid.uuid4().hex[:12]}")


def find_weed():
    """Return the SeaweedFS program, or ``None``."""
    in_checkout = Path(__file__).parents[1] / ".tools/seaweedfs/bin/weed"
    candidates = (os.environ.get("DASK_SAMPLING_WEED"), str(in_checkout), "weed")
    return next(filter(None, map(shutil.which, filter(None, candidates))), None)


class SeaweedFS(ExitStack):
    """An S3 server with its data in ``folder``. It starts at once, and stops when it is closed."""

    def __init__(self, weed, folder):
        super().__init__()
        self._weed, self._folder = weed, Path(folder)
        self._start()

    def _start(self):
        data = Path(tempfile.mkdtemp(dir=self._folder))
        self._log = data / "weed.log"
        self._process, self._port = self.enter_context(_weed_process(self._weed, data, self._log))

    def bucket(self):
        """Wait until it takes uploads, and return its one bucket."""
        # Another process may take a free port before SeaweedFS does.
        for attempt in range(3):
            if attempt:
                self._start()
            bucket = Bucket(f"http://127.0.0.1:{self._port}", "arrays")
            if _becomes_ready(self._process, self._port, bucket):
                return bucket
        raise RuntimeError(f"SeaweedFS did not start:\n{self._log.read_text()[-3000:]}")


@contextmanager
def _weed_process(weed, data, log):
    services = ("master", "volume", "filer", "s3")
    flags = [f"-{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in flags]
        ports = {flag: sock.getsockname()[1] for flag, sock in zip(flags, sockets, strict=True)}
    command = [
        *(weed, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={data}"),
        *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"),
        *("-volume.max=32", "-volume.minFreeSpace=10MiB"),
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    keys = {"AWS_ACCESS_KEY_ID": S3_KEY, "AWS_SECRET_ACCESS_KEY": S3_SECRET}
    if shutil.which("setpriv"):
        # So that it does not outlive a test run that is killed. It keeps the process id.
        command = ["setpriv", "--pdeathsig", "KILL", *command]
    with open(log, "wb") as output:
        process = subprocess.Popen(
            command, cwd=data, env=os.environ | keys, stdout=output, stderr=output
        )
    try:
        yield process, ports["-s3.port"]
    finally:
        process.kill()
        process.wait()
        # It listens on local sockets named after its ports too, and a kill leaves their files.
        for port in ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink(missing_ok=True)


def _becomes_ready(process, port, bucket):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", port), 1).close()
            with suppress(FileExistsError):
                bucket.fs.mkdir(bucket.root)
            bucket.fs.pipe(bucket.url("ready"), b"ready")
            return True
        time.sleep(0.1)
    return False
