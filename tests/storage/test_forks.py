"""A fork waits while another thread may be inside one of OpenSSL's locks."""

import ctypes
import os
import socket
import threading
import time
from pathlib import Path

import pytest

from wds_load.storage import concurrency, open_store


def fork():
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(concurrency, "FORK_WAIT_SECONDS", 20)


def test_it_waits_for_a_thread_that_the_system_has_not_yet_ended(served):
    """A destructor that sleeps stands in for OpenSSL's, which runs at the same moment."""
    libc, key = ctypes.CDLL(None), ctypes.c_uint()
    assert libc.pthread_key_create(ctypes.byref(key), libc.usleep) == 0

    def read():
        open_store(served).read("file")
        libc.pthread_setspecific(key, ctypes.c_void_p(500_000))

    thread = threading.Thread(target=read)
    thread.start()
    thread.join()
    task = Path(f"/proc/self/task/{thread.native_id}")
    if not task.exists():
        pytest.skip("this Python's join waits for the system's thread")
    fork()
    assert not task.exists()


def test_it_waits_for_a_connection_that_is_being_made(served, monkeypatch):
    begun, made = threading.Event(), threading.Event()

    def connect(*given, real=socket.create_connection):
        begun.set()
        time.sleep(0.3)
        made.set()
        return real(*given)

    monkeypatch.setattr("socket.create_connection", connect)
    thread = threading.Thread(target=open_store(served).read, args=("file",))
    thread.start()
    begun.wait()
    fork()
    assert made.is_set()
    thread.join()
