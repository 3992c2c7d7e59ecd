"""What Windows needs so that the engine outlives a Ctrl-C, and does not outlive `serve`."""

from __future__ import annotations

import ctypes
import subprocess
import sys

# Ctrl-C goes to every process of a console, except to those that were started with this flag. It is 0 elsewhere.
IGNORE_CTRL_C: int = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)

_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION of 64-bit Windows, of which only the flags are set."""

    _fields_ = (("time_limits", ctypes.c_int64 * 2), ("flags", ctypes.c_uint32), ("other_limits", ctypes.c_byte * 124))


def end_children_with_us() -> None:
    """On Windows, every process that we start from now on ends when we do, however we end. So do its own children.

    They inherit our membership of a job, which Windows kills when its last handle is closed. We hold that handle.
    """
    if sys.platform != "win32":
        return
    kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    kernel32.CreateJobObjectW.restype = kernel32.GetCurrentProcess.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel32.CreateJobObjectW(None, None))
    limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
    is_set = kernel32.SetInformationJobObject(
        job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
    )
    if not is_set or not kernel32.AssignProcessToJobObject(job, ctypes.c_void_p(kernel32.GetCurrentProcess())):
        raise ctypes.WinError(ctypes.get_last_error())
