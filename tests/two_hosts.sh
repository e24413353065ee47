#!/usr/bin/env bash
# Usage, within fresh network and mount namespaces: two_hosts.sh FOLDER MPIEXEC ARGUMENT...
# Runs an MPICH job on two network namespaces joined by a veth pair. The second sees FOLDER as empty.
# The last line printed is the bytes that the first sent over the link.
set -euo pipefail
folder=$1 mpiexec=$2
shift 2
mount -t tmpfs none /run
mount -t sysfs none /sys  # UCX finds network devices there
ip link set lo up
ip netns add far
ip link add near type veth peer name near netns far
ip address add 10.77.0.1/24 dev near
ip link set near up
ip -n far address add 10.77.0.2/24 dev near
ip -n far link set near up
ip -n far link set lo up
until ip link show near | grep -q "state UP" && ip -n far link show near | grep -q "state UP"; do sleep 0.1; done

cat >/run/remote-shell <<EOF
#!/bin/sh
[ "\$1" = -x ] && shift
shift
exec ip netns exec far sh -c "mount -t tmpfs none '$folder' && mount -t tmpfs none /dev/shm && cd '$folder' && \$*"
EOF
chmod +x /run/remote-shell
UCX_TLS=tcp,self "$mpiexec" -launcher ssh -launcher-exec /run/remote-shell -iface near \
  -hosts 10.77.0.1:3,10.77.0.2:2 "$@"
awk '$1 == "near:" { print $10 }' /proc/net/dev
