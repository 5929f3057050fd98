"""`bench devices`: checks each device without uploading anything."""

from collections.abc import Sequence

from devices.errors import DeviceError, WorkerError
from devices.inventory import Device
from devices.runtimes import provisioning
from harness.context import Context
from harness.measurement import health
from harness.measurement.device_pool import DeviceLease, run_on_devices
from harness.run import rows
from reports.views.device_status import DeviceStatus

MIN_DISK_MB = 200  # a runtime and a few models


def diagnose_devices(devices: Sequence[Device], context: Context) -> list[DeviceStatus]:
    return [
        DeviceStatus(device=device.name, problems=[str(result)]) if isinstance(result, DeviceError) else result
        for device, result in zip(devices, run_on_devices(devices, context, _diagnose_device), strict=True)
    ]


def _diagnose_device(lease: DeviceLease) -> DeviceStatus:
    session, machine, context = lease.session, lease.session.machine, lease.context
    reading = session.read_sensors()
    idle_health = health.get_idle_health(reading)
    status = DeviceStatus(
        device=session.device.name,
        machine=rows.to_machine_record(machine),
        available_runtimes=provisioning.list_available_runtimes(session),
        available_mb=machine.available_mb,
        disk_mb=machine.disk_mb,
        health=idle_health,
        problems=[f"{fault}; {health.ADVICE[fault]}" for fault in health.detect_faults(idle_health, machine.board)],
    )
    if reading.is_vcgencmd_denied:
        status.problems.append(
            "vcgencmd was denied access to the firmware, so throttling may go undetected; add the user to the "
            "video group (sudo usermod -aG video $USER) and log in again"
        )
    if machine.disk_mb < MIN_DISK_MB:
        status.problems.append("the disk is nearly full; free some space, or set another workdir")
    try:
        status.runtime = provisioning.describe_runtime(session, context.cache_directory, context.progress.log_message)
    except WorkerError as error:
        status.problems.append(str(error))
    return status
