"""holders.py FSTYPE: keeps a volume in use in every way below, one after the other.

Each time `node-watcher check` must call it held and name the holder, and after the commands
that it recommends have been run, call it gone. Prints what the usual tools see meanwhile.
"""

import json
import os
import subprocess
import sys
from typing import NamedTuple


class Way(NamedTuple):
    name: str
    how: str
    script: str


LAZY = "; umount -l /mnt"
MAP = "m = libc.mmap(None, 4096, 1, 1, fd, 0); os.close(fd)"
FILESYSTEM = [
    Way("Mount in a process's namespace", "namespace", "hold unshare -m bash -c 'mount $DEV /mnt; exec ready'"),
    Way("Mount in a thread's namespace", "namespace",
        "py 'thread(lambda: (libc.unshare(0x20000), os.system(\"mount --make-rprivate /; mount $DEV /mnt\")))'"),
    Way("Namespace pinned by a bind mount", "namespace", "taskset 1 unshare --mount=/run/pins/ns mount $DEV /mnt"),
    Way("Namespace pinned by a descriptor", "namespace",
        "taskset 1 unshare --mount=/run/pins/ns mount $DEV /mnt; hold bash -c 'exec 3</run/pins/ns; exec ready'"
        "; umount -l /run/pins/ns"),
    Way("Lazy unmount, open file", "open-file", "up; hold bash -c 'exec 3</mnt/file; exec ready'" + LAZY),
    Way("Lazy unmount, deleted file", "open-file", "up; hold bash -c 'exec 3>/mnt/x; rm /mnt/x; exec ready'" + LAZY),
    Way("Lazy unmount, working directory", "working-directory", "up; hold bash -c 'cd /mnt; exec ready'" + LAZY),
    Way("Lazy unmount, root directory", "root-directory",
        "up; py 'flag = os.open(\"/run\", 0); os.chroot(\"/mnt\"); os.fchdir(flag)'" + LAZY),
    Way("Lazy unmount, executable", "executable", "up; hold /mnt/bash -c 'touch /run/ready; sleep infinity; :'" + LAZY),
    Way("Lazy unmount, mapping", "mapping", f"up; py 'fd = os.open(\"/mnt/file\", 0); {MAP}'" + LAZY),
    Way("Overlay's lower layer", "overlay", "up; mount -t overlay -o lowerdir=/mnt/a:/usr o /media; umount /mnt"),
    Way("Overlay's upper layer", "overlay",
        "up; mount -t overlay -o lowerdir=/usr,upperdir=/mnt/a,workdir=/mnt/b o /media; umount /mnt"),
    Way("Loop device's backing file", "loop-device", "up; losetup -f /mnt/file" + LAZY),
    Way("Lazy unmount, swap file", "swap",
        "up; touch /mnt/swap; chattr +C /mnt/swap || true; head -c 4M /dev/zero >>/mnt/swap; chmod 600 /mnt/swap"
        "; mkswap -q /mnt/swap; swapon /mnt/swap" + LAZY),
]
DEVICE = [
    Way("Raw open", "raw-device", "hold bash -c 'exec 3<>$DEV; exec ready'"),
    Way("Raw mapping", "raw-device", f"py 'fd = os.open(\"'$DEV'\", 0); {MAP}'"),
    Way("Loop device on the raw device", "loop-device", "losetup -f $DEV"),
    Way("Raw open of the partition's disk", "raw-device", "hold bash -c 'exec 3<>$DISK; exec ready'"),
    Way("device-mapper", "stacked-device", "dmsetup create top --table \"0 8 linear $DEV 0\""),
    Way("Swap", "swap", "mkswap -q $DEV; swapon $DEV"),
    Way("LUKS", "stacked-device",
        "cryptsetup -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --luks2-keyslots-size 256k -d /etc/hostname"
        " luksFormat $DEV; cryptsetup -d /etc/hostname open $DEV secret"),
    Way("LVM", "stacked-device", "wipefs -qa $DEV; vgcreate -q group $DEV; lvcreate -qy -L 4M -n lv group"),
    Way("md", "stacked-device", "wipefs -qa $DEV; mdadm -q -C /dev/md9 -R -f -l 1 -n 1 -e 1.2 $DEV"),
]
PRELUDE = r"""
up() { mount $DEV /mnt; }
hold() {
    rm -f /run/ready
    systemd-run -q --collect --unit=holder -E DEV -E DISK \
        -E PATH=/run/bin:/usr/sbin:/usr/bin "$@"
    timeout 60 sh -c 'until test -e /run/ready; do sleep 0.1; done'
}
py() {
    hold python3 -c "import ctypes, os, signal, threading
libc = ctypes.CDLL(None)
def thread(setup):
    done = threading.Event()
    threading.Thread(target=lambda: (setup(), done.set(), signal.pause())).start()
    done.wait()
os.chdir('/run')
$1
open('ready', 'w').close()
signal.pause()"
}
"""


def sh(script: str, check: bool = True) -> str:
    done = subprocess.run(["bash", "-ec", PRELUDE + script], capture_output=True, text=True)
    if check and done.returncode != 0:
        sys.exit(f"`{script}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def try_way(way: Way) -> None:
    sh(way.script + "; udevadm settle")
    found = json.loads(sh("node-watcher check $DEV --json", check=False))
    holders = [holder for holder in found.get("holders", []) if holder["how"] == way.how]
    if found["verdict"] != "held" or not holders:
        sys.exit(f"{way.name}: no {way.how} holder in {found}")
    peers = ["findmnt -n -S $DEV", "fuser -m $DEV", "lsof -t $DEV"]
    seen = ["sees it" if sh(peer, check=False) else "misses it" for peer in peers]
    print(f"| {way.name} | `{way.how}` | {' | '.join(seen)} |", flush=True)
    sh(holders[0]["remedy"])
    sh("node-watcher check $DEV --wait 30s")
    sh("systemctl stop holder", check=False)
    sh("umount /run/pins/ns", check=False)


def main(fstype: str) -> None:
    disk = sh("truncate -s 400M /var/disk; echo , | sfdisk -q /var/disk; losetup -fP --show /var/disk")
    os.environ.update(DISK=disk, DEV=f"{disk}p1")
    sh("mkdir /run/bin; printf '#!/bin/sh\\ntouch /run/ready\\nexec sleep infinity\\n' >/run/bin/ready; chmod +x /run/bin/ready")
    sh("mkdir /run/pins; mount --bind --make-private /run/pins /run/pins; touch /run/pins/ns")
    sh(f"mkfs.{fstype} -q $DEV; up; mkdir /mnt/a /mnt/b; cp /bin/bash /mnt; cp /bin/bash /mnt/file; umount /mnt")
    # What is done to the bare device does not depend on the filesystem.
    for way in FILESYSTEM + (DEVICE if fstype == "ext4" else []):
        try_way(way)


main(sys.argv[1])
