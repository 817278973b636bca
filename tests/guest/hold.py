"""hold.py KIND:PATH...: keeps each path in use in the given way, in the background.

Returns once all are held, and prints the process group of the holders. The kinds are the keys of
`KINDS`. Modules are imported where they are needed, because each import is slow in a guest.
"""

import os
import sys
import time

CLONE_FILES = 0x400
CLONE_NEWNS = 0x20000
MS_REC_PRIVATE = 0x44000
NVME_IOCTL_IO_CMD = 0xC0484E43
SECTOR = 512

# Objects that would close their descriptor or mapping if they were collected.
kept: list[object] = []


def read(path: str) -> None:
    os.open(path, os.O_RDONLY)


def write(path: str) -> None:
    os.open(path, os.O_RDWR)


def dirty(path: str) -> None:
    """Rewrites a device's last sector with what it holds, and leaves that in the page cache."""
    device = os.open(path, os.O_RDWR)
    last = os.lseek(device, -SECTOR, os.SEEK_END)
    os.pwrite(device, os.pread(device, SECTOR, last), last)


def mapped(path: str) -> None:
    """Keeps a memory mapping and no descriptor. Python's own mmap would keep one."""
    import ctypes

    file = os.open(path, os.O_RDONLY)
    if ctypes.CDLL(None).mmap(None, 4096, 1, 1, file, 0) == -1:
        raise OSError("mmap failed")
    os.close(file)


def in_flight(path: str) -> None:
    """Leaves the only descriptor in a socket's queue, where /proc does not show it."""
    import socket

    file, pair = os.open(path, os.O_RDWR), socket.socketpair()
    socket.send_fds(pair[0], [b"."], [file])
    os.close(file)
    kept.append(pair)


def in_thread(path: str) -> None:
    """Opens it in a thread that has a descriptor table of its own."""
    import ctypes
    import queue
    import threading

    opened: queue.SimpleQueue[int] = queue.SimpleQueue()

    def hold() -> None:
        if ctypes.CDLL(None).unshare(CLONE_FILES) == 0:
            opened.put(os.open(path, os.O_RDWR))
            threading.Event().wait()

    threading.Thread(target=hold, daemon=True).start()
    opened.get(timeout=60)


def in_namespace(_: str) -> None:
    """Keeps a private copy of every mount."""
    import ctypes

    libc = ctypes.CDLL(None)
    if libc.unshare(CLONE_NEWNS) or libc.mount(None, b"/", None, MS_REC_PRIVATE, None):
        raise OSError("no private mount namespace")


def claim(path: str) -> None:
    os.open(path, os.O_RDONLY | os.O_EXCL)


def nvme_writer(path: str) -> None:
    """Keeps writing the time to block 0 of an NVMe namespace, through its generic node."""
    import ctypes
    import fcntl
    import struct
    import threading

    node, block = os.open(path, os.O_RDWR), ctypes.create_string_buffer(4096)
    command = bytearray(72)  # struct nvme_passthru_cmd
    struct.pack_into("B3xI", command, 0, 1, 1)  # opcode (write), namespace
    struct.pack_into("Q4xI", command, 24, ctypes.addressof(block), SECTOR)  # addr, data_len

    def keep_writing() -> None:
        while True:
            block.value = str(time.time()).encode()
            fcntl.ioctl(node, NVME_IOCTL_IO_CMD, bytearray(command))
            time.sleep(0.2)

    threading.Thread(target=keep_writing, daemon=True).start()


KINDS = {
    "read": read,
    "write": write,
    "dirty": dirty,
    "mapped": mapped,
    "in-flight": in_flight,
    "in-thread": in_thread,
    # Hands the descriptor down to a child and exits, over and over, so a scan of /proc is too late.
    "forking": write,
    "claim": claim,
    "directory": os.chdir,
    "namespace": in_namespace,
    "nvme-writer": nvme_writer,
}


def start(kind: str, path: str, group: int) -> int:
    """Starts one holder in a process group, or in a new one for 0. Returns the group."""
    heard, told = os.pipe()
    child = os.fork()
    if child == 0:
        os.setpgid(0, group)
        KINDS[kind](path)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        os.write(told, b".")
        while True:
            time.sleep(0.05 if kind == "forking" else 3600)
            if kind == "forking" and os.fork():
                os._exit(0)
    os.close(told)
    if not os.read(heard, 1):
        sys.exit(f"could not hold {path} as {kind}")
    return group or child


def main(holds: list[str]) -> None:
    group = 0
    for hold in holds:
        kind, _, path = hold.partition(":")
        group = start(kind, path, group)
    print(group)


main(sys.argv[1:])
