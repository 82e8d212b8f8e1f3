"""A run that is told to stop first reaches a step that it can save."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

PATIENCE = 10.0  # seconds. A scheduler sends one SIGTERM, and often kills 30 seconds later.


@contextmanager
def deferred_signals(can_save: Callable[[], bool]) -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM wait for something whole to save. Yields a list of their numbers.

    A second signal, or a long wait after the first, raises KeyboardInterrupt if the run `can_save`
    at that moment. A third Ctrl-C always does.
    """
    received: list[int] = []
    overdue, ended = threading.Event(), threading.Event()

    def note(number: int, _frame: object) -> None:
        is_urgent = bool(received)
        if overdue.is_set():  # this is the reminder, and no new signal
            overdue.clear()
        else:
            received.append(number)
        if (is_urgent and can_save()) or received.count(signal.SIGINT) > 2:
            raise KeyboardInterrupt

    def remind(thread: int) -> None:
        """Only a real signal wakes a call that hangs."""
        was_waiting = False
        while not ended.wait(PATIENCE / 2):
            if was_waiting and can_save():
                overdue.set()
                signal.pthread_kill(thread, received[0])
            was_waiting = bool(received)

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # no other may listen
            for number in (signal.SIGINT, signal.SIGTERM):
                earlier = signal.signal(number, note)
                undo.callback(signal.signal, number, earlier)
            if hasattr(signal, "pthread_kill"):  # Windows has none
                watcher = threading.Thread(target=remind, args=[threading.get_ident()], daemon=True)
                watcher.start()
                undo.callback(watcher.join)
                undo.callback(ended.set)
        yield received
