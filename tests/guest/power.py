#!/usr/bin/python3
"""The controller's power command: asks a guest's QEMU, which is gone if the guest is off."""

import json
import os
import socket


def state(node: str) -> str:
    with socket.socket(socket.AF_UNIX) as monitor:
        try:
            monitor.connect(f"\0node-watcher-lab-{node}-qmp")
        except ConnectionRefusedError:
            return "stopped"
        monitor.sendall(b'{"execute": "qmp_capabilities"} {"execute": "query-status"}')
        answers = (json.loads(line).get("return", {}) for line in monitor.makefile())
        return next(str(answer["status"]) for answer in answers if "status" in answer)


print(os.environ["NODE_WATCHER_INSTANCE"], state(os.environ["NODE_WATCHER_NODE"]))
