import queue
import signal
import threading
import time

import pytest

from teletensor.common.queues import Inbox, get_within


def test_a_wait_ends_even_if_its_time_is_up_before_it_begins():
    for _ in range(2000):  # On a busy machine, a plain `get` hangs about once in as many tries.
        with pytest.raises(queue.Empty):
            get_within(queue.SimpleQueue(), 1e-9)


@pytest.mark.parametrize("seconds", [0, 1e-9, None])
def test_an_item_that_is_there_is_taken(seconds):
    (box := queue.SimpleQueue()).put(7)
    assert get_within(box, seconds) == 7


def test_a_wait_ends_even_if_a_signal_handler_outlasts_it():
    previous = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.3))
    timer = threading.Timer(0.05, signal.pthread_kill, [threading.main_thread().ident, signal.SIGUSR1])
    try:
        timer.start()
        with pytest.raises(queue.Empty):
            Inbox().get_within(0.2)
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)


def test_an_inbox_loses_no_item_and_no_wake_up():
    box = Inbox()
    producers = [threading.Thread(target=lambda: list(map(box.put, range(5000)))) for _ in range(3)]
    for producer in producers:
        producer.start()
    assert sorted(box.get_within(1000) for _ in range(15000)) == sorted([*range(5000)] * 3)
    for producer in producers:
        producer.join()
