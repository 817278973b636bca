#!/usr/bin/python3
"""The power of a simulated BMC's machine: `chassis.py DIR GUEST get power`, or `... set power 0|1`.

The machine is a guest's QEMU. Files in DIR, each named GUEST.WORD, tell and change what it does:

    power   Each order that it has been given, one a line.
    wanted  It has been switched on, and the scenario has yet to start QEMU.
    slow    It takes 25 s over each answer.
    stuck   It accepts the order to switch off, and stays on.
"""

import socket
import sys
import time
from pathlib import Path


def monitor(guest: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0node-watcher-lab-{guest}-qmp")
    except (ConnectionRefusedError, ConnectionResetError):
        return None
    return connection


def main(directory: str, guest: str, verb: str, _what: str, value: str = "") -> None:
    def file(word: str) -> Path:
        return Path(directory, f"{guest}.{word}")

    if file("slow").exists():
        time.sleep(25)
    if verb == "get":
        print(f"power:{int(file('wanted').exists() or monitor(guest) is not None)}")
        return
    with file("power").open("a") as orders:
        print("on" if value == "1" else "off", file=orders)
    if value == "1":
        file("wanted").touch()
    elif not file("stuck").exists() and (qemu := monitor(guest)):
        # The guest runs no further instruction.
        qemu.sendall(b'{"execute": "qmp_capabilities"} {"execute": "quit"}')
        qemu.makefile().read()


main(*sys.argv[1:])
