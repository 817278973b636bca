#!/bin/bash
# Shell functions for the scenarios about workloads. Each workload says in /var/lab/events what
# happens to it, so that the lab judges without asking node-watcher.

# Writes /usr/local/bin/workload NAME SECONDS [FILE [closed]]. It keeps FILE open, unless that is to
# be closed. After a signal it needs SECONDS more, and then writes its last line there, without a sync.
install_workload() {
    [[ ! -e /var/lab ]] || return 0
    mkdir -m 777 /var/lab
    install -m 666 /dev/null /var/lab/events
    {
        printf '#!%s\n' /bin/sh
        cat <<-'END'
		note() { read -r now _ </proc/uptime; echo "$name $1 $now" >>/var/lab/events; }
		name=$1 stopping=
		trap 'note TERM; stopping=yes' TERM
		trap 'note INT; stopping=yes' INT
		[ -z "$3" ] || echo started >>"$3" || exit
		[ -z "$3" ] || [ "$4" ] || exec 3>>"$3"
		note started
		until [ "$stopping" ]; do sleep 999 3>&- & wait; done
		kill $! 2>/dev/null
		sleep "$2"
		[ -z "$3" ] || echo "last write" >>"$3"
		note ended
		END
    } >/usr/local/bin/workload
    chmod +x /usr/local/bin/workload
}

# service_text NAME ARGUMENTS [LINE...]: a service that runs a workload. The lines go under [Unit].
service_text() {
    install_workload
    printf '%s\n' '[Unit]' "${@:3}" '[Service]' "ExecStart=/usr/local/bin/workload $1 $2" KillMode=mixed
}

service() { service_text "$@" >"/etc/systemd/system/$1.service"; }

# unit FILE LINE...
unit() { printf '%s\n' "${@:2}" >"/etc/systemd/system/$1"; }

start() { systemctl daemon-reload; systemctl start "$@"; }

has_event() { grep -q "^$1 " /var/lab/events; }

# have_started NAME...
have_started() { for name; do await has_event "$name started"; done; }

# all_active UNIT...
all_active() { for unit; do systemctl is-active "$unit" || return; done; }

# none_active UNIT...
none_active() { ! systemctl is-active "$@"; }

# A user whose systemd runs with no login. as_app runs a command as that user.
add_app_user() {
    useradd -mu 1500 app
    loginctl enable-linger app
    systemctl start user@1500
    as_app mkdir -p /home/app/.config/systemd/user
}

as_app() { setpriv --reuid app --regid app --init-groups env HOME=/home/app XDG_RUNTIME_DIR=/run/user/1500 "$@"; }

user_service() { service_text "$@" >"/home/app/.config/systemd/user/$1.service"; }

# A directory /var/image and its archive, from which a container can run a workload.
make_image() {
    install_workload
    mkdir -p /var/image/bin
    cp /bin/busybox /usr/local/bin/workload /var/image/bin
    ln -s busybox /var/image/bin/sh
    ln -s busybox /var/image/bin/sleep
    tar -C /var/image -cf /var/image.tar .
}

start_docker() {
    mkdir -p /etc/docker
    echo '{"iptables": false, "ip6tables": false, "bridge": "none"}' >/etc/docker/daemon.json
    systemctl start docker
    docker import /var/image.tar lab >/dev/null
}

# Prints the files that lie on the root disk beneath the mount points in /srv.
beneath() { unshare -m sh -c 'mount --bind / /mnt; find /mnt/srv ! -type d'; }

# The mounts in /srv, in a form that does not depend on device numbers.
mounts() { findmnt -rno TARGET,FSTYPE,VFS-OPTIONS | grep ^/srv | sort; }

# serve_nfs DIRECTORY: exports it by hand, as a cluster manager would.
serve_nfs() {
    printf '[nfsd]\ngrace-time=10\nlease-time=10\n' >/etc/nfs.conf
    systemctl -q mask nfsdcld
    systemctl start nfs-server
    exportfs -o rw,no_root_squash,no_subtree_check "127.0.0.1:$1"
}

# serve_nbd FILE: a server and a client that stays in the foreground make /dev/nbd0 of it.
serve_nbd() {
    modprobe nbd nbds_max=1
    printf '[generic]\nlistenaddr=127.0.0.1\n[disk]\nexportname=%s\n' "$1" >/etc/nbd.conf
    unit nbd-server.service '[Service]' 'ExecStart=nbd-server -n -C /etc/nbd.conf' \
        "ExecStartPost=sh -c 'until ss -ltn | grep -q :10809; do sleep 0.2; done'"
    unit nbd-client.service '[Unit]' After=nbd-server.service '[Service]' \
        'ExecStart=nbd-client -nonetlink -nofork 127.0.0.1 -N disk /dev/nbd0'
    start nbd-server nbd-client
    await grep -qvx 0 /sys/block/nbd0/size
}
