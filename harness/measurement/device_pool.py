"""Runs a task on many devices concurrently, while each machine runs one task at a time."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from typing import TypeVar

from devices.agent import lock, machine
from devices.client.session import Session, open_session
from devices.errors import DeviceError, WorkerError
from devices.inventory import Device
from harness.context import Context
from harness.errors import UsageError

T = TypeVar("T")

LOCK_POLL_SECONDS = 0.5
MIN_ANNOUNCED_SECONDS = 15.0


@dataclass(frozen=True)
class DeviceLease:
    """Exclusive use of a device."""

    session: Session
    context: Context
    begin_timing: Callable[[], None]  # call after the uploads; blocks until no other task uses the device's processor

    def update_status(self, message: str) -> None:
        self.context.progress.update_status(self.session.device.name, message)

    def log_message(self, message: str) -> None:
        self.context.progress.log_message(f"{self.session.device.name}: {message}")

    def announce_duration(self, activity: str, seconds: float, is_upper_bound: bool = True) -> None:
        """Log how long `activity` will take, if that is at least MIN_ANNOUNCED_SECONDS."""
        if seconds >= MIN_ANNOUNCED_SECONDS:
            duration = f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"
            self.log_message(f"{activity} will take {'up to ' if is_upper_bound else ''}about {duration}")


class _ProcessorLock:
    """A reader-writer lock on the controller's processor: set-up and uploads share it, local timing excludes them."""

    def __init__(self, holders: Sequence[str]) -> None:
        self._shared_holders = set(holders)
        self._exclusive_holder: str | None = None
        self._condition = threading.Condition()

    def acquire_shared(self, holder: str) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._exclusive_holder is None)
            self._shared_holders.add(holder)

    def acquire_exclusive(self, holder: str) -> None:
        self.release(holder)
        with self._condition:
            self._condition.wait_for(lambda: self._exclusive_holder is None and not self._shared_holders)
            self._exclusive_holder = holder

    def release(self, holder: str) -> None:
        with self._condition:
            self._shared_holders.discard(holder)
            if self._exclusive_holder == holder:
                self._exclusive_holder = None
            self._condition.notify_all()


class DevicePool:
    def __init__(self, devices: Sequence[Device], context: Context) -> None:
        self._context = context
        self._processor_lock = _ProcessorLock([device.name for device in devices])
        self._machine_locks: defaultdict[tuple[str, ...], threading.Lock] = defaultdict(threading.Lock)
        self._sessions: list[Session] = []

    def run_task(self, device: Device, task: Callable[[DeviceLease], T]) -> T | DeviceError:
        context = self._context
        try:
            with contextlib.closing(open_session(device, context.prompts, context.progress.log_message)) as session:
                self._sessions.append(session)
                with self._lock_machine(session):
                    return task(DeviceLease(session, context, lambda: self._begin_timing(session)))
        except DeviceError as error:
            return error
        except WorkerError as error:
            return DeviceError(str(error))
        finally:
            self._processor_lock.release(device.name)

    def close_sessions(self) -> None:
        for session in self._sessions:
            session.close()

    @contextlib.contextmanager
    def _lock_machine(self, session: Session) -> Iterator[None]:
        # Inventory entries of this run that reach the same machine queue here, so --wait does not apply to them.
        machine_lock = self._machine_locks[session.machine.id, session.machine.boot_id, session.machine.lock_path]
        if not machine_lock.acquire(blocking=False):
            self._processor_lock.release(session.device.name)
            machine_lock.acquire()
        try:
            self._acquire_device_lock(session)
            self._processor_lock.acquire_shared(session.device.name)
            yield
        finally:
            session.close()
            machine_lock.release()

    def _acquire_device_lock(self, session: Session) -> None:
        name, timeout = session.device.name, self._context.lock_timeout_seconds
        if session.try_lock():
            return
        self._processor_lock.release(name)
        self._context.progress.log_message(f"{name}: another run is using this machine; waiting up to {timeout:g} s")
        deadline = time.monotonic() + timeout
        while not session.try_lock():
            if time.monotonic() > deadline:
                raise DeviceError(f"another run still holds this machine's lock after {timeout:g} s; try later")
            time.sleep(LOCK_POLL_SECONDS)

    def _begin_timing(self, session: Session) -> None:
        remote = session.machine
        if remote.boot_id != machine.read_boot_id():
            self._processor_lock.release(session.device.name)
        elif session.device.ssh is None or (
            remote.id == machine.compute_machine_id() and remote.lock_path == lock.get_lock_path()
        ):
            self._processor_lock.acquire_exclusive(session.device.name)
        # Any other device is a container or an emulator on this processor, and keeps its shared hold.


def run_on_devices(
    devices: Sequence[Device], context: Context, task: Callable[[DeviceLease], T]
) -> list[T | DeviceError]:
    """Run `task` on all devices concurrently. A device that fails gives its error and does not stop the others."""
    pool = DevicePool(devices, context)
    futures: list[Future[T | DeviceError]] = [Future() for _ in devices]

    def resolve_future(device: Device, future: Future[T | DeviceError]) -> None:
        try:
            future.set_result(pool.run_task(device, task))
        except BaseException as error:  # raised again in the caller's thread
            future.set_exception(error)

    try:
        for device, future in zip(devices, futures, strict=True):
            # Daemon threads, so that one that is blocked in a login cannot delay Ctrl-C.
            threading.Thread(target=resolve_future, args=(device, future), daemon=True).start()
        pending = set(futures)
        while pending:  # Windows delivers Ctrl-C only between waits
            finished, pending = wait(pending, timeout=1.0, return_when=FIRST_EXCEPTION)
            for future in finished:
                if isinstance(error := future.exception(), UsageError):  # reported without waiting for other devices
                    raise error
    except (KeyboardInterrupt, UsageError):
        pool.close_sessions()
        raise
    return [future.result() for future in futures]


def run_on_device(device: Device, context: Context, task: Callable[[DeviceLease], T]) -> T:
    """Run `task` on one device, and raise its DeviceError."""
    (result,) = run_on_devices([device], context, task)
    if isinstance(result, DeviceError):
        raise DeviceError(f"{device.name}: {result}") from result
    return result
