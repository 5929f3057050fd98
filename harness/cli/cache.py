"""`bench cache`."""

import typer

from harness.errors import UsageError

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def show_cache(typer_context: typer.Context) -> None:
    """Show the cache's location and size, or clean it."""
    if typer_context.invoked_subcommand:
        return
    from exporters.cache import get_cache_root
    from harness import cache_eviction
    from harness.cli.console import print_table
    from reports.rendering.tables import Column, Table

    sizes: dict[str, list[int]] = {}
    for entry in cache_eviction.list_entries(get_cache_root()):
        sizes.setdefault(entry.directory.parent.name, []).append(entry.size_bytes)
    groups = [*sorted(sizes.items()), ("total", [size for group in sizes.values() for size in group])]
    rows = [[name, str(len(group)), f"{sum(group) / 1e6:.1f}"] for name, group in groups]
    note = f"The limit is {cache_eviction.get_limit_bytes() / 1e9:g} GB; {cache_eviction.LIMIT_VARIABLE} changes it."
    columns = [Column("Directory"), Column("Entries", True), Column("Size (MB)", True)]
    print_table(Table(f"Cache in {get_cache_root()}", columns, rows, [note]))


@app.command("clean")
def clean_cache() -> None:
    """Remove every cache entry. Other files in the cache directory are kept."""
    from exporters.cache import get_cache_root
    from harness.cache_eviction import evict_entries
    from harness.cli.console import print_message

    freed_bytes = evict_entries(get_cache_root(), 0)
    if freed_bytes is None:
        raise UsageError("another bench command is using the cache; run `bench cache clean` after it ends")
    print_message(f"freed {freed_bytes / 1e6:.1f} MB in {get_cache_root()}")
