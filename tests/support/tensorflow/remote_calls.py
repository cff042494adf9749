"""Calls functions in a child process, since TensorFlow is slow to import, can be set up only once, and may crash."""

import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor


@contextlib.contextmanager
def process_after(start, *settings):
    """Gives `call(function, *arguments)`, for a new process that has run `start(*settings)`."""
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start, settings) as pool:
        pool.submit(int)  # Starts the process now, so that several can import TensorFlow at once.
        (child,) = set(multiprocessing.active_children()) - others
        try:
            yield lambda function, *arguments: pool.submit(function, *arguments).result()
        finally:
            child.kill()  # The pool would wait for a call that hangs.
