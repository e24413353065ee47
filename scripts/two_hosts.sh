#!/usr/bin/env bash
# Runs an MPICH job on two network namespaces that a veth pair joins, as if on two hosts. It needs iproute2.
#
# Usage: two_hosts.sh RATE MPIEXEC ARGUMENT...
#   RATE     of the link in each direction, such as 100mbit or 1gbit
#   RANKS    of each host (default: 1,1)
#   HIDDEN   a folder that the second host sees as empty (default: none)
#   TRAFFIC  a file for the number of bytes that the first host sent
set -euo pipefail
[ "${IN_NAMESPACES:-}" ] || IN_NAMESPACES=1 exec unshare --map-root-user --net --mount "$0" "$@"
rate=$1 mpiexec=$2 ranks=${RANKS:-1,1}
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
limit=(qdisc add dev near root tbf rate "$rate" burst 16kb latency 100ms)  # a larger burst would pass small messages at once
tc "${limit[@]}"
tc -n far "${limit[@]}"
until ip link show near | grep -q "state UP" && ip -n far link show near | grep -q "state UP"; do sleep 0.1; done

cat >/run/remote-shell <<'EOF'
#!/bin/sh
[ "$1" = -x ] && shift
shift
exec ip netns exec far sh -c 'mount -t tmpfs none /dev/shm && { [ -z "$HIDDEN" ] || mount -t tmpfs none "$HIDDEN"; } && cd "$PWD" && '"$*"
EOF
chmod +x /run/remote-shell
export UCX_TLS=tcp,self GLOO_SOCKET_IFNAME=near MASTER_ADDR=10.77.0.1 MASTER_PORT=29500  # the last three are PyTorch's
"$mpiexec" -launcher ssh -launcher-exec /run/remote-shell -iface near \
  -hosts "10.77.0.1:${ranks%,*},10.77.0.2:${ranks#*,}" "$@"
awk '$1 == "near:" { print $10 }' /proc/net/dev >"${TRAFFIC:-/dev/null}"
