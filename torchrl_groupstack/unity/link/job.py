"""Windows' job objects, which do there what a process group and a watchdog do elsewhere."""

import ctypes
import logging
import struct
import sys
import time
from typing import Any

log = logging.getLogger("torchrl_groupstack")

CREATE_SUSPENDED = 0x4

_ACCESS = 0x1 | 0x100 | 0x800  # PROCESS_TERMINATE, _SET_QUOTA and _SUSPEND_RESUME
_BASIC_ACCOUNTING, _EXTENDED_LIMITS = 1, 9
_ACCOUNTING = struct.Struct("40xI4x")  # ActiveProcesses, of JOBOBJECT_BASIC_ACCOUNTING_INFORMATION
_LIMITS = struct.Struct("16xI124x")  # LimitFlags, of JOBOBJECT_EXTENDED_LIMIT_INFORMATION
_KILL_ON_JOB_CLOSE = 0x2000
_SECONDS_TO_END = 5.0

_kernel: Any
_ntdll: Any
if sys.platform == "win32":
    _kernel, _ntdll = ctypes.WinDLL("kernel32"), ctypes.WinDLL("ntdll")


class Job:
    """A process and all that it starts. Windows ends them when Python ends, however that is.

    It takes a suspended process, which can have started nothing yet, and lets it run.
    """

    def __init__(self, pid: int) -> None:
        self._handle = _kernel.CreateJobObjectW(None, None)
        limits = _LIMITS.pack(_KILL_ON_JOB_CLOSE)
        process = _kernel.OpenProcess(_ACCESS, False, pid)
        if not (
            _kernel.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, limits, len(limits))
            and _kernel.AssignProcessToJobObject(self._handle, process)
        ):
            log.warning("Windows refused a job for the player. If Python is killed, end it too.")
        _ntdll.NtResumeProcess(process)
        _kernel.CloseHandle(process)

    def end(self) -> None:
        """End its processes, and wait for them: until then they hold their files."""
        try:
            _kernel.TerminateJobObject(self._handle, 1)
            deadline = time.monotonic() + _SECONDS_TO_END
            while self._running() and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            _kernel.CloseHandle(self._handle)

    def _running(self) -> int:
        found = ctypes.create_string_buffer(_ACCOUNTING.size)
        _kernel.QueryInformationJobObject(self._handle, _BASIC_ACCOUNTING, found, len(found), None)
        return _ACCOUNTING.unpack(found)[0]
