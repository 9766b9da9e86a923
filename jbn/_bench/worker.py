"""Measuring in a second process, which can be stopped in time and may crash without harm.

No compiler can be interrupted from Python, and running out of host memory kills the process.
"""

import dataclasses
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

import jax

from jbn._bench import failures, machine, programs, targets, timing
from jbn._bench.cases import BOTH_WAYS, Case
from jbn._bench.results import Row
from jbn._kernels import machines

_EVERY_CANDIDATE = "all"


class Device(NamedTuple):
    """What the worker measures on, and the dtype that suits it."""

    platform: str
    hardware: str
    dtype: str = "float32"


def _start(target: str | None) -> Device:
    if target:
        jax.config.update("jax_platforms", "cpu")  # Keeps the CUDA plugin from looking for a card.
        return Device("gpu", target, machines.of_device(targets.devices(target)[0]).half_precision)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves memory for PyTorch.
    if jax.default_backend() == "cpu":
        machine.keep_freed_memory()
        return Device("cpu", machine.hardware())
    half = machines.of_device(jax.devices()[0]).half_precision
    return Device(jax.default_backend(), machine.hardware(), half)


def _serve(pipe: Connection, target: str | None) -> None:
    """Answers each job with announcements and rows, and then None."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # What a library prints must not get into JSON on stdout.

    def announce(direction: str, name: str) -> None:
        pipe.send((direction, name))

    try:
        pipe.send(_start(target))
    except (ImportError, RuntimeError) as error:
        pipe.send(error if target else OSError(f"JAX could not start: {error}"))
        return
    while True:
        case, repeats, skip, deadline = pipe.recv()
        try:
            for row in (
                programs.count_all(case, target, skip, announce)
                if target
                else timing.measure(case, repeats, skip, deadline, announce)
            ):
                pipe.send(row)
        except Exception as error:  # Its data does not fit, for one.
            problem = failures.describe(error)
            pipe.send(Row(case.label, case.dtype, BOTH_WAYS, _EVERY_CANDIDATE, problem=problem))
        pipe.send(None)


@dataclasses.dataclass
class Worker:
    """A process that times cases, or counts them for `target`.

    Its methods raise `TimeoutError` once `time.time()` has passed `deadline`.
    """

    target: str | None
    deadline: float = math.inf

    def start(self) -> Device:
        """Starts the process, and JAX in it."""
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.target))
        self.process.start()
        theirs.close()
        try:
            started = self._receive()
        except EOFError:
            raise OSError("JAX crashed as it started: see what `jbn info` says.") from None
        if isinstance(started, Exception):
            raise started
        assert isinstance(started, Device)
        return started

    def stop(self) -> None:
        """Ends the process, whatever it is doing."""
        self.process.kill()
        self.process.join()

    def measure(self, case: Case, repeats: int, skip: frozenset[str]) -> Iterator[Row]:
        """Yields the case's rows. After a crash, it goes on without the candidate that crashed."""
        done: set[tuple[str, str]] = set()
        while True:
            busy, spoiled = (BOTH_WAYS, _EVERY_CANDIDATE), False
            try:
                self._pipe.send((case, repeats, skip, self.deadline))
                while (message := self._receive()) is not None:
                    if isinstance(message, tuple):
                        busy = message
                    elif isinstance(message, Row):
                        busy = BOTH_WAYS, _EVERY_CANDIDATE
                        if (key := (message.direction, message.candidate)) not in done:
                            done.add(key)
                            yield message
                        spoiled |= failures.spoils_the_device(message.problem)
                if spoiled:
                    self.stop()
                    self.start()
                return
            except (EOFError, ConnectionError):
                self.process.join()
            killed = self.process.exitcode == -9
            how = f"killed, probably {failures.OUT_OF_MEMORY}" if killed else "crashed"
            yield Row(case.label, case.dtype, busy[0], busy[1], problem=how)
            self.start()
            if busy[1] == _EVERY_CANDIDATE:
                return
            skip |= {busy[1]}

    def _receive(self) -> object:
        left = self.deadline - time.time()
        if left <= 0 or not self._pipe.poll(min(left, 10**6)):
            raise TimeoutError
        return self._pipe.recv()
