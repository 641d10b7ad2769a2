"""A real server on a thread of this process, on a free port of 127.0.0.1."""

import socket
import threading
import time
from contextlib import contextmanager

from broadloom.serving.server import Limits, Server

KEY = "secret"
LIMITS = Limits(batch_size=32, queue=400, body_bytes=2**16)


@contextmanager
def serving(generator, limits=LIMITS):
    """Gives the server's address, with no path."""
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        server = Server(generator, "runs/tiny", limits, KEY).web_server()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
