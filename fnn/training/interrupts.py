"""Holds Ctrl-C and SIGTERM back until the run has been saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np


class Interrupts:
    """Inside `deferred()`, a signal only sets `caught`. It has its usual effect afterwards.

    Several processes pass the `mesh` that they share.
    """

    def __init__(self, mesh: Any = None) -> None:
        self.caught, self._mesh = 0, mesh
        self._votes: Any = 0

    def is_due(self) -> bool:
        """Whether to stop now. Every process gets the same answer at the same step."""
        if self._mesh is None:
            return bool(self.caught)
        # The count is read one step after it is asked for, so that nothing waits for the device.
        if agreed := int(self._votes):
            self.caught = agreed
            return True
        own = np.full(len(self._mesh.local_devices), self.caught, np.int32)
        spread = jax.NamedSharding(self._mesh, jax.P(self._mesh.axis_names))
        self._votes = jax.make_array_from_process_local_data(spread, own).max()
        return False

    def _catch(self, number: int, frame: Any) -> None:
        if self.caught == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C leaves at once
        self.caught = number

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()  # only it gets signals
        before = {
            number: signal.signal(number, self._catch)
            for number in (signal.SIGINT, signal.SIGTERM)
            if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if self.caught:
            signal.raise_signal(self.caught)
