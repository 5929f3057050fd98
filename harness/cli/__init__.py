"""The `bench` command. Only this package prints.

Commands import their dependencies when they run, so that `bench --help` starts quickly.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, NoReturn

import typer

from devices.errors import DeviceError, InventoryError, WorkerError
from exporters.errors import ExportError, ModelError
from harness.cli import cache, devices, gate, models, profile, report, run, search, sweep, train, tune
from harness.cli.api.capture import captured
from harness.cli.streams import protect_streams
from harness.errors import ExitCode, UsageError
from reports.errors import ResultsError

app = typer.Typer(
    help="How fast and how big is this network on that small computer?",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"edge-bench {version('edge-bench')}")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


app.command("run")(run.run_benchmarks)
app.command("report")(report.report_results)
app.command("compare")(report.compare_results)
app.command("trend")(report.show_trend)
app.command("models")(models.list_models)
app.command("export")(models.export_model)
app.command("profile")(profile.profile_model)
app.command("baseline")(gate.store_baseline)
app.command("check")(gate.check_regressions)
app.command("tune")(tune.tune_model)
app.command("train")(train.train_model)
app.command("sweep")(sweep.run_sweep)
app.command("index")(search.index_images)
app.command("search")(search.search_images)
app.add_typer(devices.app, name="devices")
app.add_typer(cache.app, name="cache")

COMMANDS_WITHOUT_CACHE = {"cache", "compare", "report", "trend"}


def main() -> None:
    run_with_error_handling(run_command)


def run_with_error_handling(action: Callable[[], None]) -> None:
    """Call `action`, and convert any exception to one line and an exit code. Only a regression exits with code 1."""
    protect_streams()
    try:
        action()
    except (UsageError, ModelError, InventoryError, ResultsError) as error:
        _exit_with_error(error, ExitCode.USAGE)
    except (DeviceError, WorkerError, ExportError, BrokenPipeError) as error:
        _exit_with_error(error, ExitCode.FAILED)
    except OSError as error:
        _exit_with_error(error, ExitCode.USAGE)
    except Exception as error:
        detail = " ".join(f"{type(error).__name__}: {error}".split())
        _exit_with_error(f"internal error ({detail}); report it with the command that you ran", ExitCode.FAILED)


def _check_argument_encoding(arguments: list[str]) -> None:
    """Reject undecodable arguments, because paths and command lines are stored in UTF-8 files."""
    for argument in arguments:
        try:
            argument.encode()
        except UnicodeEncodeError as error:
            raise UsageError(
                f"argument {argument!a} is not valid UTF-8; rename the file or directory, or use another value"
            ) from error


def run_command() -> None:
    _check_argument_encoding(sys.argv[1:])
    try:
        with _use_cache(sys.argv[1:]):
            app(prog_name="bench")
    except SystemExit as exit_request:
        cause = exit_request.__context__
        if (
            exit_request.code == ExitCode.REGRESSION
            and isinstance(cause, Exception)
            and not isinstance(cause, typer.Exit)
        ):
            raise cause from None  # Typer converts EOFError and BrokenPipeError to exit code 1
        raise
    finally:
        sys.stdout.flush()


@contextlib.contextmanager
def _use_cache(arguments: list[str]) -> Iterator[None]:
    """Protect the cache from eviction while the command runs, and enforce its size limit afterwards."""
    if not arguments or arguments[0] in COMMANDS_WITHOUT_CACHE or {"-h", "--help", "--version"} & set(arguments):
        yield
        return
    from exporters.cache import get_cache_root
    from harness import cache_eviction

    root, limit_bytes = get_cache_root(), cache_eviction.get_limit_bytes()
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a command that needs to write to the cache reports the error itself
            cache_eviction.register_command(root)
            stack.callback(cache_eviction.enforce_limit, root, limit_bytes)
        yield


def _exit_with_error(error: Exception | str, code: ExitCode) -> NoReturn:
    from harness.cli.console import print_message

    captured.error, captured.error_message = error if isinstance(error, Exception) else None, str(error)
    with contextlib.suppress(OSError):  # an unwritable stderr must not change the exit code
        print_message(f"error: {error}")
    sys.exit(code)
