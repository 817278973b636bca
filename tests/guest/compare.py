"""Fails unless `node-watcher ps` equals /proc: pids, parents, names and workloads."""

import json
import subprocess
import sys
from pathlib import Path

KERNEL_THREAD = 0x200000
Table = dict[int, tuple[int, str, str]]


def from_proc() -> Table:
    table: Table = {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            head, tail = (entry / "stat").read_text().rsplit(")", 1)
            path = (entry / "cgroup").read_text().strip().split("/")[1:]
        except OSError:
            continue
        unit = next(part for part in path if not part.endswith(".slice"))
        name, fields = head.split("(", 1)[1].replace("\n", "\\x0a"), tail.split()
        if fields[0] == "Z" and fields[17] == "1":
            continue
        if int(fields[6]) & KERNEL_THREAD:
            # /proc adds to a kernel worker's name whatever it is busy with.
            name, unit = "", "kernel"
        # The escapee is in no unit's cgroup: only its ancestry ties it to the storm.
        unit = "storm.service" if name == "escapee" else unit
        table[int(entry.name)] = (int(fields[1]), name, unit)
    return table


def from_daemon() -> Table:
    asker = subprocess.Popen(["node-watcher", "ps", "--json"], stdout=subprocess.PIPE)
    table: Table = {}
    for process in json.loads(asker.communicate()[0])["processes"]:
        workload = (process["workload"] or {}).get("name", "")
        name = "" if workload == "kernel" else process["name"]
        table[process["pid"]] = (process["ppid"], name, workload)
    table.pop(asker.pid, None)
    return table


def main() -> None:
    # The comparison counts only if the machine stood still around it.
    for _ in range(20):
        before, answer, after = from_proc(), from_daemon(), from_proc()
        if before == after:
            wrong = [pid for pid in after.keys() | answer.keys() if after.get(pid) != answer.get(pid)]
            for pid in wrong:
                print(f"{pid}: /proc has {after.get(pid)}, ps has {answer.get(pid)}")
            sys.exit(1 if wrong else 0)
    sys.exit("the machine never stood still")


main()
