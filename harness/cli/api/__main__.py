"""Reads request.json in the directory that the argument names, runs its command, and writes reply.json there."""

import _thread
import io
import json
import os
import signal
import sys
import threading
from pathlib import Path

from exporters.errors import ModelError
from harness import cli
from harness.cli.api import arguments
from harness.cli.api.capture import captured
from harness.errors import ExitCode, UsageError


def main(directory: Path) -> None:
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    _interrupt_when_stdin_closes()
    try:
        cli.run_with_error_handling(lambda: _run_request(directory))
    except KeyboardInterrupt:
        sys.exit(ExitCode.INTERRUPTED)
    except SystemExit as exit_request:
        if exit_request.code != ExitCode.INTERRUPTED:
            _write_reply(directory / "reply.json")
        raise


def _interrupt_when_stdin_closes() -> None:
    """The caller closes stdin when it is interrupted, and the operating system does so when the caller is killed."""
    descriptor = os.dup(0)
    with open(os.devnull, "rb") as null_file:
        os.dup2(null_file.fileno(), 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    main_thread_id = threading.get_ident()

    def wait_for_eof() -> None:
        os.read(descriptor, 1)
        if sys.platform == "win32":
            _thread.interrupt_main()
        else:
            signal.pthread_kill(main_thread_id, signal.SIGINT)

    threading.Thread(target=wait_for_eof, daemon=True).start()


def _run_request(directory: Path) -> None:
    request = json.loads((directory / "request.json").read_bytes())
    command, positional_arguments, options = request["command"], request["arguments"], request["options"]
    if request["names"]:
        if options.get("suite"):
            raise UsageError("a dict of models cannot be combined with `suite`; pass the models as a list")
        arguments.write_suite(request["names"], positional_arguments, directory / "models.yaml")
        positional_arguments, options["suite"] = [], str(directory / "models.yaml")
    sys.argv[1:] = [command, *positional_arguments, *arguments.format_options(command, options)]
    cli.run_command()


def _write_reply(path: Path) -> None:
    from reports.formats import render_rows
    from reports.rendering.html_fragment import to_html

    rows = json.loads(render_rows(captured.rows, "json", "--published" in sys.argv)) if captured.rows else []
    reply = {
        "error": captured.error_message,
        "is_model_error": isinstance(captured.error, ModelError),
        "html": "".join(map(to_html, captured.tables)),
        "records": rows or [verdict.model_dump() for verdict in captured.verdicts],
        "results_path": captured.results_path and str(captured.results_path.absolute()),
    }
    path.write_text(json.dumps(reply))


main(Path(sys.argv[1]))
