"""Ctrl-C and SIGTERM both unwind the program, which has ended 15 seconds later whatever it waits for."""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_GRACE_SECONDS = 12
# Kept apart from the exception, which Ray's blocking calls replace with a KeyboardInterrupt of their own.
_received = [signal.SIGINT.value]


def _unwind(number: int, frame: object) -> None:
    _received.append(number)
    raise KeyboardInterrupt


def unwind_on_signals() -> None:
    """Again after `ray.init`, which sets its own handler. A shell's background jobs ignore Ctrl-C."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _unwind)
        signal.signal(signal.SIGINT, _unwind)


def exit_status() -> int:
    return 128 + _received[-1]


@contextmanager
def stoppable() -> Iterator[None]:
    # Python runs a handler only between bytecodes, but writes to this socket at once.
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def enforce() -> None:
        with receiver:
            while received := receiver.recv(1):
                if received[0] in handlers:
                    time.sleep(_GRACE_SECONDS)
                    os._exit(128 + received[0])

    unwind_on_signals()
    earlier = signal.set_wakeup_fd(sender.fileno())
    threading.Thread(target=enforce, daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        sender.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)
