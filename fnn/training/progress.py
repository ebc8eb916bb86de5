"""Shows how far a run is: a bar in a terminal or a notebook, and plain lines in a log."""

import contextlib
import datetime
import html
import importlib
import time
from collections.abc import Callable, Iterator, Mapping

import jax
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fnn.ir.text import printable
from fnn.training.history import History

# Seconds between updates. A log keeps every line, so it gets few.
_LIVE, _LOG = 0.25, 30.0


class Progress:
    """Only the first process shows anything. With `shown=False` it gives notices alone."""

    def __init__(self, steps: int, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=jax.process_index() > 0)
        self._steps, self._shown = steps, shown and not self._console.quiet
        self._draw: Callable[[int, str], None] = lambda step, line: self.say(line)
        self._pause, self._drawn_at = _LOG, -float("inf")
        self._since: tuple[int, float] | None = None
        self._drawn = 0

    def say(self, line: str) -> None:
        self._console.print(Text(printable(line)), soft_wrap=True)

    def evaluated(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._shown:
            self.say(f"step {step}  eval  {_listed(metrics)}")

    def update(self, history: History, *, last: bool = False) -> None:
        """Shows the mean metrics since the last time, if that is long enough ago."""
        step, now = history.train.rows, time.monotonic()
        if (
            not self._shown
            or step == self._drawn
            or (now - self._drawn_at < self._pause and not last)
        ):
            return
        line = f"step {step}/{self._steps}  {_listed(history.train.means(self._drawn))}"
        if self._since:
            rate = (step - self._since[0]) / max(now - self._since[1], 1e-9)
            left = datetime.timedelta(seconds=round((self._steps - step) / rate))
            line += f"  {rate:.{0 if rate >= 100 else 2}f} steps/s"
            line += f"  {left} left" * (not last and step < self._steps)
        self._since = self._since or (step, now)  # the first step also compiles
        self._drawn, self._drawn_at = step, now
        self._draw(step, printable(line))

    @contextlib.contextmanager
    def running(self, first: int) -> Iterator[None]:
        self._drawn = first
        with contextlib.ExitStack() as stack:
            if self._shown and self._console.is_jupyter:
                self._draw, self._pause = self._in_notebook(), _LIVE
            elif self._shown and self._console.is_interactive:
                # Left alone, Live would send what a callback prints to this console's stderr.
                live = Live(console=self._console, auto_refresh=False, redirect_stdout=False)
                self._draw, self._pause = self._in_terminal(stack.enter_context(live)), _LIVE
            yield

    def _in_terminal(self, live: Live) -> Callable[[int, str], None]:
        def draw(step: int, line: str) -> None:
            row = Table.grid(padding=(0, 1))
            row.add_row(ProgressBar(self._steps, step, width=20), Text(line))
            live.update(row, refresh=True)

        return draw

    def _in_notebook(self) -> Callable[[int, str], None]:
        handle = importlib.import_module("IPython.display").display({}, raw=True, display_id=True)

        def draw(step: int, line: str) -> None:
            bar = f'<progress value="{step}" max="{self._steps}"></progress>'
            text = f'<span style="white-space: pre-wrap">{html.escape(line)}</span>'
            handle.update({"text/html": f"{bar} {text}", "text/plain": line}, raw=True)

        return draw


def _listed(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items() if name != "weight")
