"""Measures the daemon's idle CPU use and memory, and the library's size."""

import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import gradbus
from cases import MIB

_IDLE_SECONDS = 5
_SETTLE_SECONDS = 1  # The daemon frees the buffers in the background.


class Footprint(NamedTuple):
    idle_cpu_percent: float
    idle_resident_mib: float
    own_mib_after_1_mib: float
    own_mib_after_256_mib: float
    library_stripped_mib: float


def _memory_mib(pid: int, field: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def _cpu_seconds(pid: int) -> float:
    # The clock that clock_getcpuclockid(3) would return, which Python does not offer.
    return time.clock_gettime((~pid << 3) | 2)


def measure(daemon_pid: int, scratch: Path) -> Footprint:
    client = gradbus.Client()
    with client.join(client.ticket(), 0, 1) as group:
        own = []
        for nbytes in (MIB, 256 * MIB):
            shared = client.allocate(nbytes).cast("f")
            ordinary = memoryview(bytearray(nbytes)).cast("f")
            group.all_reduce([shared, ordinary]).wait()
            own.append(_memory_mib(daemon_pid, "RssAnon"))
            del shared
        group.barrier().wait()
        # Idle, but with a job attached, as between two training steps.
        time.sleep(_SETTLE_SECONDS)
        before = _cpu_seconds(daemon_pid)
        time.sleep(_IDLE_SECONDS)
        busy = _cpu_seconds(daemon_pid) - before
        resident = _memory_mib(daemon_pid, "VmRSS")

    library = shutil.copy(Path(gradbus.__file__).parent / "lib/libgradbus.so", scratch)
    subprocess.run(["strip", library], check=True)
    stripped = Path(library).stat().st_size / MIB
    return Footprint(100 * busy / _IDLE_SECONDS, resident, own[0], own[1], stripped)
