"""Work that may have to wait for a device, done on a thread of its own.

Its caller can then be interrupted, or stop waiting, and the work is still done whole.
"""

import threading
from collections.abc import Callable
from concurrent import futures

_POLL_SECONDS = 0.05


class Task:
    def __init__(self, work: Callable[[], object]) -> None:
        self._outcome: futures.Future[None] = futures.Future()
        try:
            threading.Thread(target=self._run, args=[work], name="jax_ext", daemon=True).start()
        except RuntimeError:  # Python is exiting.
            self._run(work)

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)

    def wait(self, gives_up: Callable[[], bool]) -> None:
        """Until the work is done, whose error it then raises, or until `gives_up()`."""
        while not futures.wait([self._outcome], _POLL_SECONDS).done:
            if gives_up():
                return
        self._outcome.result()
