"""Calls a function in a process of its own, which ends when a call takes too much time or memory.

Nothing else holds on every system. Neither SymPy nor SQLite can be stopped within a step, and an
alarm signal needs a main thread and Unix. A process of multiprocessing would import the training
script again, and torch with it.
"""

import faulthandler
import os
import pickle
import runpy
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil


class Worker:
    """The process runs the function's file again, and then `prepare`, which has no limits.

    It starts at the first call, and serves the later ones too.
    """

    def __init__(self, function: Callable[..., Any], prepare: Any = None, *its_arguments: Any):
        self._file = str(Path(function.__code__.co_filename).resolve())
        self._names = function.__name__, prepare and prepare.__name__, its_arguments
        self._one_at_a_time = threading.Lock()
        self._process: Any = None

    def __call__(self, *arguments: Any, seconds: float, megabytes: float) -> Any:
        """What the function returns or raises, or None if it goes past a limit.

        `megabytes` is on top of what the process held once it had started.
        """
        with self._one_at_a_time:
            if not self._process or self._process.poll() is not None:
                self._start()
            is_over = threading.Event()
            watch = threading.Thread(target=self._watch, args=(megabytes, is_over))
            watch.start()
            try:
                return self._ask((arguments, seconds))
            except (EOFError, pickle.UnpicklingError):
                return None
            finally:
                is_over.set()
                watch.join()

    def _start(self) -> None:
        program, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
        self._process = subprocess.Popen(
            program, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        self._end = weakref.finalize(self, _end, self._process)
        path = [str(Path(__file__).parents[2]), *sys.path]
        try:  # it tells its own id, since on Windows what we started may be only a launcher
            self._watched = psutil.Process(self._ask((path, self._file, *self._names)))
            self._at_start = self._watched.memory_info().rss
        except Exception:
            self._end()
            raise

    def _ask(self, question: Any) -> Any:
        try:
            _send(question, self._process.stdin)
            result = pickle.load(self._process.stdout)
        except BaseException:  # after Ctrl-C too, or the next call would get this one's result
            self._end()
            raise
        if isinstance(result, Exception):
            raise result
        return result

    def _watch(self, megabytes: float, is_over: threading.Event) -> None:
        with suppress(psutil.Error):  # it has ended
            while not is_over.wait(0.005):
                if self._watched.memory_info().rss > self._at_start + megabytes * 1e6:
                    self._process.kill()
                    self._process.wait()


def _send(value: Any, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def _end(process: Any) -> None:
    process.kill()
    process.wait()
    process.stdout.close()
    with suppress(OSError):  # what it did not read is lost
        process.stdin.close()


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return error


def _serve(questions: IO[bytes], results: IO[bytes]) -> None:
    sys.path, file, name, prepare, its_arguments = pickle.load(questions)
    found = runpy.run_path(file)
    prepared = prepare and _attempt(found[prepare], *its_arguments)
    _send(prepared if isinstance(prepared, Exception) else os.getpid(), results)
    while True:
        arguments, seconds = pickle.load(questions)
        faulthandler.dump_traceback_later(seconds, exit=True)
        result = _attempt(found[name], *arguments)
        faulthandler.cancel_dump_traceback_later()
        _send(result, results)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # a run that is told to stop ends its step first
        signal.signal(number, signal.SIG_IGN)
    # The function, and any program that it starts, must neither read a question nor print a result.
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _serve(*pipes)
