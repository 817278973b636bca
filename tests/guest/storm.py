"""storm.py COUNT: forks short-lived processes, and leaves awkward long-lived ones behind."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

LIBC = ctypes.CDLL(None)
SET_CHILD_SUBREAPER = 36
SYS_EXIT = 60


def fork(body: Callable[[], object]) -> int:
    pid = os.fork()
    if pid == 0:
        body()
        os._exit(0)
    return pid


def linger(name: bytes) -> None:
    Path("/proc/self/comm").write_bytes(name)
    signal.pause()


def double_fork(body: Callable[[], object]) -> None:
    os.waitpid(fork(lambda: fork(body)), 0)


def escape() -> None:
    Path("/sys/fs/cgroup/cgroup.procs").write_text("0")
    linger(b"escapee")


def adopt() -> None:
    LIBC.prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    double_fork(lambda: linger(b"adopted"))
    linger(b"a) Z 1 (\n")


def outlive_leader() -> None:
    threading.Thread(target=signal.pause).start()
    LIBC.syscall(SYS_EXIT, 0)


def exec_from_thread() -> None:
    threading.Thread(target=lambda: os.execv("/bin/sleep", ["sleep", "infinity"])).start()
    signal.pause()


def main() -> None:
    # So few pids that each is used many times over.
    Path("/proc/sys/kernel/pid_max").write_text("700")
    for awkward in (escape, adopt, outlive_leader, exec_from_thread):
        double_fork(awkward)
    for turn in range(int(sys.argv[1])):
        if turn % 100 == 0:
            double_fork(lambda: linger(b"orphan"))
        elif turn % 10 == 0:
            double_fork(lambda: os.execv("/bin/true", ["true"]))
        elif turn % 10 == 1:
            thread = threading.Thread(target=os.getpid)
            thread.start()
            thread.join()
        else:
            os.waitpid(os.posix_spawn("/bin/true", ["true"], os.environ), 0)
    Path("/run/storm-done").touch()


main()
