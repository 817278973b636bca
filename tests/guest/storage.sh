#!/bin/bash
# Shell functions for the scenarios about disks. They build storage with the tools that an operator
# would use, and look at it without asking node-watcher.
shopt -s inherit_errexit

# await COMMAND...: repeats it until it succeeds, for up to a minute.
await() {
    local limit=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < limit)) || { echo "gave up waiting for: $*" >&2; return 1; }
        sleep 0.05
    done
}

# node_at PATTERN: prints the node of the block device whose directory in sysfs matches.
node_at() {
    local found
    # shellcheck disable=SC2206 # It is a pattern.
    found=($1)
    [[ -b /dev/${found[0]##*/} ]] && echo "/dev/${found[0]##*/}"
}

# mapping_on DEVICE: waits for a mapping on it, and prints its node.
mapping_on() { await node_at "/sys/class/block/${1##*/}/holders/*"; }

# above DISK...: prints each mapping that lies directly on the disks or their partitions.
above() {
    local disk found
    for disk in "${@##*/}"; do
        for found in /sys/block/"$disk"/{,"$disk"*/}holders/*; do
            [[ ! -e $found ]] || echo "${found##*/}"
        done
        for found in /sys/block/loop*/loop/backing_file; do
            [[ -e $found && $(<"$found") =~ ^/dev/$disk(p?[0-9]+)?$ ]] && echo "${found%/loop/*}"
        done
    done
    return 0
}

# is_claimed DEVICE: whether the kernel refuses an exclusive open, as it then would a mount.
is_claimed() {
    # O_EXCL is 128, and EBUSY 16. Loading their names takes longer than all the rest.
    perl -e 'exit(sysopen(DEVICE, $ARGV[0], 128) || $! != 16)' "$1"
}

# is_fenced DISK...: fails unless the disks are claimed, and by no mapping or mount. Then writes
# out whatever the kernel still has for them.
is_fenced() {
    local disk
    [[ -z $(above "$@") ]] || { echo "left on $*: $(above "$@")"; return 1; }
    for disk; do
        [[ ! $(</proc/1/mounts) =~ $disk(p?[0-9]+)?\  ]] || { echo "$disk is mounted"; return 1; }
        is_claimed "$disk" || { echo "$disk can be claimed"; return 1; }
    done
    sync
}

# is_listed DIRECTORY: whether the daemon has noticed the volume that is mounted there.
is_listed() { [[ $(node-watcher volumes --json) == *\""$1"\"* ]]; }

# hold KIND:PATH...: see hold.py. let_go ends these holders.
hold() { python3 -IS /run/hold.py "$@" >/run/holders; }
has_ended() { ! kill -KILL -- "-$1" 2>/dev/null; }
let_go() { await has_ended "$(</run/holders)"; }

# Each add_LAYER DEVICE NAME puts a layer on a device, and prints the node that this makes.

# The first of two partitions. The second is small.
add_partition() {
    local sectors
    sectors=$(<"/sys/class/block/${1##*/}/size")
    printf ',%d\n,\n' $((sectors - 10240)) | flock "$1" sfdisk -q --no-reread --no-tell-kernel "$1"
    if [[ $1 == /dev/dm-* ]]; then
        kpartx -asp -part "$1"
        realpath "/dev/mapper/$(<"/sys/block/${1##*/}/dm/name")-part1"
    else
        udevadm settle
        [[ -n $(node_at "/sys/block/${1##*/}/${1##*/}*1") ]] || partx -u "$1"
        await node_at "/sys/block/${1##*/}/${1##*/}*1"
    fi
}

# `--devices` keeps LVM from taking a second path to the disk for a duplicate.
in_new_group() {
    vgcreate -qq --devices "$1" -s 1M "$2" "$1" >&2
    lvcreate -qqy --devices "$1" -n data "${@:3}" "$2" >&2
    realpath "/dev/$2/data"
}
add_lvm() { in_new_group "$1" "$2" -Zn -Wn -l 90%FREE; }
add_thin() { in_new_group "$1" "$2" -T -l 80%FREE --poolmetadataspare n -V 40M; }

format_luks() {
    echo -n 'open sesame' >/root/key
    cryptsetup -q luksFormat --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --key-size 256 \
        --luks2-keyslots-size 256k "$1" /root/key >/dev/null
}

# Opened by hand, so that nothing on the machine says where the key is.
add_luks() {
    format_luks "$1"
    cryptsetup open --key-file - "$1" "$2" </root/key
    realpath "/dev/mapper/$2"
}

add_crypttab() {
    format_luks "$1"
    udevadm trigger --settle "$1"
    echo "$2 UUID=$(cryptsetup luksUUID "$1") /root/key luks,nofail" >>/etc/crypttab
    systemctl daemon-reload
    systemctl start "systemd-cryptsetup@$2"
    realpath "/dev/mapper/$2"
}

# A mirror. Further members may follow NAME.
add_md() {
    mdadm -q --create "/dev/md/$2" --run --force --assume-clean --bitmap none -e 1.2 -l 1 \
        -n $(($# - 1)) "$1" "${@:3}" >&2
    mapping_on "$1"
}

# udev registers it on most kinds of device, and a second registration fails.
add_bcache() {
    make-bcache -B "$1" >/dev/null
    { echo "$1" >/sys/fs/bcache/register_quiet; } 2>/dev/null || true
    mapping_on "$1"
}

add_loop() { losetup --find --show "$1"; }

add_linear() {
    dmsetup create "$2" --table "0 $(<"/sys/class/block/${1##*/}/size") linear $1 0"
    realpath "/dev/mapper/$2"
}

# multipathd makes the map by itself, once start_multipathd has run.
add_multipath() { mapping_on "$1"; udevadm settle; }

start_multipathd() {
    [[ ! -e /etc/multipath.conf ]] || return 0
    cat >/etc/multipath.conf <<-'END'
	defaults {
	    find_multipaths off
	}
	blacklist {
	    device {
	        product ".*"
	    }
	}
	blacklist_exceptions {
	    device {
	        vendor QEMU
	        product MULTIPATH
	    }
	}
	END
    systemctl start multipathd
}

# stack DEVICE NAME LAYER...: puts each layer on the one before, and prints their nodes.
stack() {
    local device=$1 name=$2 layer
    for layer in "${@:3}"; do
        device=$("add_$layer" "$device" "${name}_$layer")
        echo "$device"
    done
}

# format_and_mount TYPE DEVICE DIRECTORY
format_and_mount() {
    case $1 in
    ext4) mkfs.ext4 -qF -E nodiscard,lazy_itable_init,lazy_journal_init "$2" ;;
    # mkfs.xfs makes a filesystem below 300 MB only when these are set.
    xfs) TEST_DIR=1 TEST_DEV=1 QA_CHECK_FS=1 mkfs.xfs -qfK "$2" ;;
    btrfs) mkfs.btrfs -qfK --mixed "$2" ;;
    vfat) mkfs.vfat -I "$2" ;;
    esac >/dev/null
    mount -t "$1" -o X-mount.mkdir "$2" "$3"
}

# serve_nvme DEVICE...: exports each as a namespace of one subsystem, whose serial is `fabric`, and
# connects to it over two addresses. They become /dev/nvme0n1 and so on.
serve_nvme() {
    local nvmet=/sys/kernel/config/nvmet name=nqn.2026-01.lab:fabric number=0 device port
    mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
    mkdir "$nvmet/subsystems/$name"
    cd "$nvmet/subsystems/$name" || return
    echo 1 >attr_allow_any_host
    echo fabric >attr_serial
    for device; do
        mkdir "namespaces/$((++number))"
        echo -n "$device" >"namespaces/$number/device_path"
        echo 1 >"namespaces/$number/enable"
    done
    for port in 1 2; do
        mkdir "$nvmet/ports/$port"
        cd "$nvmet/ports/$port" || return
        echo tcp >addr_trtype
        echo ipv4 >addr_adrfam
        echo "127.0.0.$port" >addr_traddr
        echo 4420 >addr_trsvcid
        ln -s "$nvmet/subsystems/$name" subsystems/
        nvme connect --transport tcp --traddr "127.0.0.$port" --nqn "$name" --keep-alive-tmo 120
    done
    cd / || return
    await test -b "/dev/nvme0n$number"
    udevadm settle
}
