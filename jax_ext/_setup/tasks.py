"""Work that may have to wait for a device, done on a thread of its own.

Its caller can then be interrupted, or stop waiting, and the work is still done whole.
"""

import threading
from collections.abc import Callable
from concurrent import futures

POLL_SECONDS = 0.05

Work = Callable[[], object]


class Task:
    """An exiting Python starts no thread. The caller then runs `if_exiting`, or the work."""

    def __init__(self, work: Work, if_exiting: Work | None = None) -> None:
        self._outcome: futures.Future[None] = futures.Future()
        try:
            threading.Thread(target=self._run, args=[work], name="jax_ext", daemon=True).start()
        except RuntimeError:
            self._run(if_exiting or work)

    def _run(self, work: Work) -> None:
        try:
            work()
        except Exception as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)

    def wait(self, gives_up: Callable[[], bool]) -> bool:
        """Until the work is done, whose error it then raises. False if `gives_up()` came first."""
        while not futures.wait([self._outcome], POLL_SECONDS).done:
            if gives_up():
                return False
        self._outcome.result()
        return True
