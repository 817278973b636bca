"""Kills the daemon once in each state that a drain passes through, until the drain has ended."""

import json
import os
import signal
import time

seen: set[str] = set()
while True:
    time.sleep(0.01)
    with open("/run/node-watcher/state.json") as file:
        drain = json.load(file)["content"]["drain"]
    if drain is None:
        continue
    if drain["phase"]["phase"] == "ended":
        break
    state = json.dumps([drain["phase"], drain["gates"]])
    if state in seen:
        continue
    try:
        with open("/sys/fs/cgroup/system.slice/node-watcher.service/cgroup.procs") as file:
            pids = file.read().split()
    except OSError:  # The cgroup is removed between a death and the restart.
        continue
    for pid in pids:
        try:
            os.kill(int(pid), signal.SIGKILL)
        except ProcessLookupError:
            pass
    if pids:
        seen.add(state)
        print("killed in", state, flush=True)
