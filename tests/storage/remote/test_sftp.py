"""Reads from an SFTP server on loopback, with a throwaway key and password."""

import os
import socket
import threading
from contextlib import suppress

import numpy as np
import pytest

from dask_sampling import SamplingError, open_array, take
from tests.arrays import assert_same
from tests.stores import ROWS, VALUES, sample, write

paramiko = pytest.importorskip("paramiko")

OPTIONS = {"allow_agent": False, "look_for_keys": False}


class Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == "dummy-word" else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


class Files(paramiko.SFTPServerInterface):
    def __init__(self, server, folder):
        self.folder = folder

    def stat(self, path):
        try:
            status = os.stat(f"{self.folder}/{path}")
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTPAttributes.from_stat(status, os.path.basename(path))

    def list_folder(self, path):
        if not os.path.isdir(f"{self.folder}/{path}"):
            return paramiko.SFTP_NO_SUCH_FILE
        return [self.stat(f"{path}/{name}") for name in os.listdir(f"{self.folder}/{path}")]

    def open(self, path, flags, attr):
        handle = paramiko.SFTPHandle(flags)
        handle.readfile = open(f"{self.folder}/{path}", "rb")  # noqa: SIM115
        return handle


class Server:
    def __init__(self, folder):
        self.listener, self.sessions = socket.create_server(("127.0.0.1", 0)), []
        self.url = f"sftp://ada:dummy-word@127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.serve, args=(folder,), daemon=True).start()

    def serve(self, folder):
        key = paramiko.ECDSAKey.generate()
        with suppress(OSError):
            while True:
                connection = self.listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                session = paramiko.Transport(connection)
                session.add_server_key(key)
                session.set_subsystem_handler("sftp", paramiko.SFTPServer, Files, folder)
                self.sessions.append(session)
                session.start_server(threading.Event(), Login())

    def hang_up(self):
        for session in self.sessions:
            session.close()


@pytest.fixture
def server(tmp_path, quick_retries):
    server = Server(tmp_path)
    yield server
    with suppress(OSError):
        server.listener.shutdown(socket.SHUT_RDWR)
    server.listener.close()
    server.hang_up()


@pytest.mark.parametrize("name", ["hdf5-gzip", "zarr-shards"])
def test_rows_are_those_of_the_local_file(name, server, tmp_path):
    write(tmp_path, name)
    assert_same(sample(f"{server.url}/{name}", OPTIONS), VALUES[ROWS])


def test_it_may_be_cached(server, tmp_path):
    write(tmp_path, "npy", VALUES[:50])
    assert_same(sample(f"filecache::{server.url}/npy", {"sftp": OPTIONS}, [7]), VALUES[[7]])


def test_a_connection_that_was_dropped_is_made_again(server, tmp_path):
    write(tmp_path, "npy")
    planned = take(open_array(f"{server.url}/npy", storage_options=OPTIONS), ROWS)
    for _ in range(2):
        server.hang_up()
        assert_same(planned.compute(scheduler="sync"), VALUES[ROWS])


def test_errors_name_the_cause_and_no_password(server):
    with pytest.raises(FileNotFoundError, match=r"sftp://127.0.0.1:\d+/absent does not exist"):
        open_array(f"{server.url}/absent", storage_options=OPTIONS)
    with pytest.raises(SamplingError, match="Authentication failed") as caught:
        open_array(f"{server.url}/a".replace("dummy-word", "mistyped"), storage_options=OPTIONS)
    assert "mistyped" not in str(caught.value)


def test_a_glob_keeps_its_host(server, tmp_path):
    for number in (1, 2):
        np.save(tmp_path / f"p{number}.npy", VALUES[number : number + 1])
    assert_same(sample(f"{server.url}/p*.npy", OPTIONS, [1, 0]), VALUES[[2, 1]])
