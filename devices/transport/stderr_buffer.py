"""Drains stderr continuously, because a full pipe blocks its writer, and keeps the tail."""

import contextlib
import threading
from collections.abc import Callable

CHUNK_BYTES = 1 << 18
MAX_TAIL_BYTES = 8192  # enough for a traceback
EOF_TIMEOUT_SECONDS = 0.5  # stderr can reach EOF shortly after stdout


class StderrBuffer:
    def __init__(self, read: Callable[[int], bytes], close: Callable[[], None] = lambda: None) -> None:
        self._tail = b""
        self._reader_thread = threading.Thread(target=self._drain_stream, args=(read, close), daemon=True)
        self._reader_thread.start()

    def get_text(self, *, wait_for_eof: bool) -> str:
        if wait_for_eof:
            self._reader_thread.join(EOF_TIMEOUT_SECONDS)
        return self._tail.decode(errors="replace").strip()

    def _drain_stream(self, read: Callable[[int], bytes], close: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):
            while data := read(CHUNK_BYTES):
                self._tail = (self._tail + data)[-MAX_TAIL_BYTES:]
        close()
