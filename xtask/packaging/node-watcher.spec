Name: node-watcher
Version: @VERSION@
Release: 1
Summary: Holds a shutdown until the node is drained and its volumes are free
Packager: node-watcher
License: MIT OR Apache-2.0
Requires: systemd, dbus

%description
node-watcher delays a power-off or a reboot while Nomad, Kubernetes or systemd
stops the machine's work. It asks the kernel whether each volume is really
free, and publishes that as a signed fact.

%install
cp -a "%{staged}/." "%{buildroot}"

%post
if [ "$1" = 1 ]; then step=installed; else step=upgraded; fi
/usr/bin/node-watcher package $step || echo "node-watcher: this node may not be protected; run 'node-watcher doctor'" >&2

%preun
if [ "$1" = 0 ]; then /usr/bin/node-watcher package removing; fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    systemctl kill -s HUP systemd-logind || :
fi

%files
%dir /etc/node-watcher
%dir /etc/node-watcher/config.d
/usr/bin/node-watcher
/usr/lib/systemd/catalog/*
/usr/lib/systemd/logind.conf.d/*
/usr/lib/systemd/system/*
/usr/share/node-watcher
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/node-watcher
%doc /usr/share/man/man*/*
