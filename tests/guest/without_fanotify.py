"""Runs a program on what it takes for a kernel with no mount events: fanotify_init fails."""

import ctypes
import errno
import os
import platform
import struct
import sys

FANOTIFY_INIT = {"x86_64": 300, "aarch64": 262}[platform.machine()]
SET_SECCOMP, MODE_FILTER = 22, 2
STEPS = [
    (0x20, 0, 0, 0),  # Load the system call's number.
    (0x15, 0, 1, FANOTIFY_INIT),
    (0x06, 0, 0, 0x0005_0000 | errno.ENOSYS),
    (0x06, 0, 0, 0x7FFF_0000),  # Allow.
]

code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in STEPS))
program = struct.pack("HP", len(STEPS), ctypes.addressof(code))
if ctypes.CDLL(None, use_errno=True).prctl(SET_SECCOMP, MODE_FILTER, program) != 0:
    sys.exit(f"cannot filter system calls: {os.strerror(ctypes.get_errno())}")
os.execv(sys.argv[1], sys.argv[1:])
