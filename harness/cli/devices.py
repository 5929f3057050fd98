"""`bench devices` and its subcommands."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.cli import options
from harness.errors import ExitCode, UsageError

if TYPE_CHECKING:
    from devices.inventory import Device
    from harness.context import Context

app = typer.Typer(help="Check, add and clean the devices in the inventory.", rich_markup_mode=None)

STATUS_LOCK_TIMEOUT_SECONDS = 3.0  # a status check must not wait for a run to finish

DeviceName = Annotated[str, typer.Argument(metavar="NAME", help="The device's name in the inventory.")]
DeviceNames = Annotated[list[str] | None, typer.Option("--device", metavar="NAME,...", help="[default: all]")]
Fingerprint = Annotated[
    str | None,
    typer.Option("--fingerprint", metavar="SHA256:...", help="Accept an unknown host key with this fingerprint."),
]


@app.callback(invoke_without_command=True)
def check_devices(
    typer_context: typer.Context, device_names: DeviceNames = None, inventory_path: options.InventoryFile = None
) -> None:
    """Show the hardware, runtimes and problems of each device in the inventory."""
    from devices.inventory import load_inventory

    if typer_context.invoked_subcommand:
        if device_names or inventory_path:
            raise UsageError(f"specify the options after `{typer_context.invoked_subcommand}`")
        return
    devices = (
        options.select_devices(device_names, inventory_path)
        if device_names
        else list(load_inventory(inventory_path).devices.values())
    )
    with options.open_context(lock_timeout_seconds=STATUS_LOCK_TIMEOUT_SECONDS) as context:
        _print_device_statuses(devices, context)


@app.command("add")
def add_device(
    name: DeviceName,
    ssh_address: Annotated[
        str, typer.Argument(metavar="SSH", help="USER@HOST, or an alias from your SSH configuration.")
    ],
    port: Annotated[int | None, typer.Option("--port", min=1, max=65535, metavar="N", help="SSH port.")] = None,
    identity_file: Annotated[
        Path | None, typer.Option("--identity-file", metavar="FILE", help="Private key file.")
    ] = None,
    known_hosts: Annotated[
        Path | None, typer.Option("--known-hosts", metavar="FILE", help="[default: OpenSSH's]")
    ] = None,
    ssh_config: Annotated[
        Path | None, typer.Option("--ssh-config", metavar="FILE", help="[default: OpenSSH's]")
    ] = None,
    python_path: Annotated[
        str | None, typer.Option("--python", metavar="PATH", help="Interpreter on the device.  [default: python3]")
    ] = None,
    work_directory: Annotated[
        str | None,
        typer.Option(
            "--workdir", metavar="DIR", help="Working directory on the device.  [default: ~/.cache/edge-bench]"
        ),
    ] = None,
    fingerprint: Fingerprint = None,
    inventory_path: options.InventoryFile = None,
) -> None:
    """Connect to a device, accept its host key, and add it to the inventory."""
    from devices import inventory as inventories
    from devices.client.session import open_session
    from harness.cli.console import print_message

    existing_inventory = (
        inventories.load_inventory(inventory_path) if inventory_path is None or inventory_path.exists() else None
    )
    path = (
        inventory_path or (existing_inventory and existing_inventory.path) or Path(inventories.INVENTORY_FILE_NAMES[0])
    )
    if existing_inventory and existing_inventory.path and name in existing_inventory.devices:
        raise UsageError(f"{path} already has a device named {name}; edit it there, or choose another name")
    device = inventories.Device(
        name, ssh_address, port, identity_file, known_hosts, ssh_config, python_path, work_directory
    )
    with options.open_context(lock_timeout_seconds=STATUS_LOCK_TIMEOUT_SECONDS) as context:
        open_session(device, _add_host_key_prompt(context, fingerprint).prompts, print_message).close()
        inventories.add_device(path, device)
        print_message(f"added {name} to {path}")
        _print_device_statuses([device], context)


@app.command("trust")
def trust_device(
    name: DeviceName, fingerprint: Fingerprint = None, inventory_path: options.InventoryFile = None
) -> None:
    """Show the host key of a device in the inventory, and store the key if you accept it."""
    device = options.select_single_device(name, inventory_path)
    with options.open_context(lock_timeout_seconds=STATUS_LOCK_TIMEOUT_SECONDS) as context:
        _print_device_statuses([device], _add_host_key_prompt(context, fingerprint))


@app.command("clean")
def clean_devices(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Devices from the inventory.")],
    inventory_path: options.InventoryFile = None,
    lock_timeout_seconds: options.LockTimeout = options.DEFAULT_LOCK_TIMEOUT_SECONDS,
) -> None:
    """Delete the files that edge-bench stored on these devices."""
    from devices.errors import DeviceError
    from harness.cli.console import print_message
    from harness.measurement.device_pool import run_on_devices

    devices = options.select_devices(names, inventory_path)
    with options.open_context(lock_timeout_seconds=lock_timeout_seconds) as context:
        outcomes = run_on_devices(devices, context, lambda lease: lease.session.clear_store())
    for device, outcome in zip(devices, outcomes, strict=True):
        print_message(
            f"{device.name}: {outcome}"
            if isinstance(outcome, DeviceError)
            else f"{device.name}: removed {outcome:.1f} MB"
        )
    if any(isinstance(outcome, DeviceError) for outcome in outcomes):
        raise typer.Exit(ExitCode.FAILED)


def _add_host_key_prompt(context: "Context", expected_fingerprint: str | None) -> "Context":
    from harness.cli.console import ask_confirmation

    def accept_host_key(host: str, fingerprint: str) -> bool:
        if expected_fingerprint:
            return expected_fingerprint in fingerprint.split()
        hint = "On the device, `ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub` prints the fingerprint."
        return ask_confirmation(f"{host} is an unknown host, and its host key is {fingerprint}.\n{hint}\nTrust it?")

    return dataclasses.replace(context, prompts=dataclasses.replace(context.prompts, trust=accept_host_key))


def _print_device_statuses(devices: list["Device"], context: "Context") -> None:
    from harness.cli.console import print_table
    from harness.diagnostics import diagnose_devices
    from reports.views.device_status import build_status_table

    statuses = diagnose_devices(devices, context)
    print_table(build_status_table(statuses))
    if any(status.problems for status in statuses):
        raise typer.Exit(ExitCode.FAILED)
