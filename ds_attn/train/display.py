"""What the first rank shows while the run goes on."""

import contextlib
import datetime
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from ds_attn.data.prepare import Reporter

_LINES_WITHOUT_TERMINAL = 20
_MOST_STEPS_BETWEEN_LINES = 100
_SECONDS_BEFORE_FIRST = 2
_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_BARS = 0.2


class Display:
    """A progress bar on a terminal, and plain lines in a log. The other ranks show nothing."""

    def __init__(self, enabled: bool) -> None:
        self._console = Console(quiet=not enabled, markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = 120
        self._bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            disable=not (enabled and self._console.is_terminal),
        )
        self._seconds_per_step: deque[float] = deque(maxlen=21)
        logging.getLogger("DeepSpeed").addFilter(_is_worth_showing)

    def say(self, text: str) -> None:
        self.show(Text(text))

    def show(self, text: Text) -> None:
        encoding = self._console.encoding
        plain = text.plain.encode(encoding, "backslashreplace").decode(encoding)
        self._console.print(text if plain == text.plain else plain, soft_wrap=True)

    @contextlib.contextmanager
    def progress(self, title: str) -> Iterator[Reporter]:
        """How far slow work has come. Work that ends within a moment shows nothing."""
        # No thread redraws the bar, since workers are forked meanwhile.
        columns = BarColumn(bar_width=20), TextColumn("{task.description}")
        bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
        task, began = bar.add_task("", total=1), time.monotonic()
        due = began + _SECONDS_BEFORE_FIRST

        def report(share: float, words: str) -> None:
            nonlocal due
            if (now := time.monotonic()) < due:
                return
            text = f"{title}: {share:.0%}, {words}"
            if share:
                text += f", {datetime.timedelta(seconds=round((now - began) * (1 - share) / share))} left"
            if self._console.is_terminal:
                bar.update(task, description=text, completed=share)
                bar.start()
                bar.refresh()
            else:
                self._console.print(text, soft_wrap=True)
            due = now + (_SECONDS_BETWEEN_BARS if self._console.is_terminal else _SECONDS_BETWEEN_LINES)

        try:
            yield report
        finally:
            if bar.live.is_started:
                bar.stop()

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(*header, box=None)
        for row in rows:
            table.add_row(*row)
        self._console.print(table)

    def step(
        self, step: int, steps: int, loss: float, tokens_per_second: float, seconds: float, more: str = ""
    ) -> None:
        self._seconds_per_step.append(seconds)
        typical = statistics.median_low(self._seconds_per_step)
        left = datetime.timedelta(seconds=round(typical * (steps - step)))
        text = f"loss {loss:.4f}  {more}{tokens_per_second:,.0f} tokens/s  {left} left"
        if not self._bar.disable:
            if not self._bar.tasks:
                self._bar.add_task(text, total=steps)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], description=text, completed=step)
            return
        interval = min(math.ceil(steps / _LINES_WITHOUT_TERMINAL), _MOST_STEPS_BETWEEN_LINES)
        if step % interval == 0 or step in (1, steps):
            self.say(f"step {step}/{steps}  {text}")

    def close(self) -> None:
        if self._bar.tasks:
            self._bar.stop()


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """DeepSpeed's schedulers warn of a call that their own constructors make."""
    return "from scheduler before it has started" not in record.getMessage()
