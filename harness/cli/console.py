"""Messages and progress on stderr, and tables on stdout."""

import getpass
import io
import subprocess
import sys
import threading
import time
from types import TracebackType

from rich.console import Console
from rich.live import Live
from rich.text import Text

from harness.cli.api.capture import captured
from reports.rendering.tables import Table, make_printable, to_terminal

# Redrawing competes for the CPU with a local measurement, so it is rate-limited and has no timer thread.
REDRAW_INTERVAL_SECONDS = 0.5
LOG_INTERVAL_SECONDS = 10.0

_stderr = Console(stderr=True, soft_wrap=True)


def print_message(message: str) -> None:
    _stderr.print(Text("\n".join(map(make_printable, message.split("\n")))))


def print_table(table: Table) -> None:
    """Print `table` on stdout, limited to the terminal's width. A pipe or file receives the full width."""
    captured.tables.append(table)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy code page lacks the box-drawing characters
    console = Console(soft_wrap=True)
    console.print(to_terminal(table, console.width if sys.stdout.isatty() else None))


def ask_confirmation(question: str) -> bool:
    """Print `question` on stderr, and return True if the answer is "y" or "yes". End of input returns False."""
    print_message(f"{question} [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


class ConsoleProgress:
    """Shows one status line per topic on a terminal, or rate-limited log lines if stderr is redirected."""

    def __init__(self) -> None:
        self._status_lines: dict[str, str] = {}
        self._last_update_times: dict[str, float] = {}
        self._lock = threading.Lock()
        self._is_prompting = False
        self._live = Live(console=_stderr, auto_refresh=False, transient=True, redirect_stdout=False)

    def __enter__(self) -> "ConsoleProgress":
        if sys.stderr.isatty():
            self._live.start()
        return self

    def __exit__(self, error_type: object, error: object, traceback: TracebackType | None) -> None:
        self._live.stop()
        if self._is_prompting and sys.platform != "win32":  # interrupted while another thread had disabled echo
            subprocess.run(["stty", "echo"], check=False)

    def log_message(self, message: str) -> None:
        """Print `message` permanently, above the status lines."""
        print_message(message)

    def ask_secret(self, question: str) -> str:
        with self._lock:  # status updates from other threads must not overwrite the prompt
            self._live.stop()
            self._is_prompting = True
            try:
                return getpass.getpass(f"{make_printable(question)}: ")
            except EOFError:
                return ""
            finally:
                self._is_prompting = False
                if sys.stderr.isatty():
                    self._live.start()

    def update_status(self, topic: str, message: str) -> None:
        """Replace the status line of `topic` with `message`."""
        with self._lock:
            self._status_lines[topic] = make_printable(f"{topic}: {message}")
            now = time.monotonic()
            interval_seconds = REDRAW_INTERVAL_SECONDS if self._live.is_started else LOG_INTERVAL_SECONDS
            if now - self._last_update_times.get(topic, -interval_seconds) < interval_seconds:
                return
            self._last_update_times[topic] = now
            if self._live.is_started:
                self._live.update(Text("\n".join(self._status_lines.values())), refresh=True)
            else:
                print_message(self._status_lines[topic])
