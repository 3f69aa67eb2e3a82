#!/busybox sh
# shellcheck shell=dash disable=SC2154 # script.rs writes the variables into `settings`.
# Brings the NIC up, runs the job and reports to the host, which says when the guest is to
# proceed (see run.rs). The programs are BusyBox's, which start faster than the host's.
set -eu
cd /run/guest
/run/guest/busybox --install -s bin
export PATH=/run/guest/bin
# shellcheck disable=SC1091
. ./settings

# Tries a command until it succeeds, for some 30 s.
eventually() {
    local tries=600
    until "$@"; do
        [ $((tries -= 1)) -gt 0 ] || return 1
        usleep 50000
    done
}

# Sets `node` to the device of the virtio port with this name.
find_port() {
    local port name
    for port in /sys/class/virtio-ports/*; do
        node=/dev/${port##*/}
        if read -r name 2>/dev/null <"$port/name" && [ "$name" = "$1" ]; then return; fi
    done
    return 1
}

fail() {
    echo "failed $*" >&3
    read -r _ <&3
}

# Whether the port is active and, on Ethernet, has a GID for each address.
is_up() {
    local port=/sys/class/infiniband/$device/ports/1 gid
    grep -qs ACTIVE "$port/state" || return 1
    grep -q Ethernet "$port/link_layer" || return 0
    for gid in $gids; do
        grep -qsx "$gid" "$port"/gids/? || return 1
    done
}

# Sets `card` to its directory in sysfs, if it has a driver. Linux unbinds one whose probe fails.
find_card() {
    for card in /sys/bus/pci/drivers/mlx5_core/0000:* /sys/bus/pci/drivers/bnxt_en/0000:*; do
        [ ! -e "$card" ] || return 0
    done
    return 1
}

eventually find_port control
exec 3<>"$node"

# All that the NIC needs is loaded, and each search for more would start the host's modprobe.
read -r modprobe </proc/sys/kernel/modprobe
echo >/proc/sys/kernel/modprobe
# Addresses are usable at once, with no wait for duplicate address detection.
for setting in /proc/sys/net/ipv6/conf/*/accept_dad; do echo 0 >"$setting"; done
ip link set lo up

if [ "$device" != rxe0 ]; then
    find_card || fail "Linux's driver did not accept the NIC"
elif [ -e interface ]; then
    PATH=/usr/sbin:/usr/bin:/sbin:/bin /bin/sh interface 3>&-
elif [ ! -e "/sys/class/net/$interface" ]; then
    ip link add "$interface" type dummy
fi
# An InfiniBand card has no interface. The addresses come before the RDMA device, which then always
# lists its GIDs in the same order.
if [ -e "/sys/class/net/$interface" ]; then
    ip link set "$interface" mtu "$mtu" || fail "$interface refused an MTU of $mtu"
    ip address add "$ipv4/24" dev "$interface"
    ip address add "$ipv6/64" dev "$interface"
    ip link set "$interface" up || fail "$interface did not come up"
fi
# Linux 6.1's bnxt_re asks for a vector for each CPU, and gives up with only one. A card's QEMU is
# new enough for the second to start early.
[ "$device" != bnxt_re0 ] || echo 1 >/sys/devices/system/cpu/cpu1/online
[ ! -e driver ] || insmod driver || fail "the RDMA driver did not load"
[ "$device" != rxe0 ] || "$rdma" link add rxe0 type rxe netdev "$interface"
eventually test -e "/sys/class/infiniband/$device" || fail "Linux made no device $device"
eventually is_up || fail "the port of $device did not become active, with a GID for each address"
chmod a+rw /dev/infiniband/uverbs* # as rdma-core's udev rules would
ulimit -l unlimited

# The job can load any other module.
[ -e "/lib/modules/$version" ] || { mkdir -p /lib/modules && ln -s "$modules" /lib/modules; }
echo "$modprobe" >/proc/sys/kernel/modprobe

# A port can be opened only once, so the job gets pipes, on which `>/dev/stderr` works too.
mkfifo stdout stderr
for stream in stdout stderr; do
    eventually find_port $stream
    cat $stream >"$node" 3>&- &
done
exec 4>stdout 5>stderr

# The kernel has finished patching itself, so the second CPU is safe (see command_line.rs).
echo 1 >/sys/devices/system/cpu/cpu1/online

echo ready >&3
read -r _ <&3
{
    while read -r order <&3 && [ "$order" = unplug ]; do
        if find_card; then echo 1 >"$card/remove"; fi
    done
    # shellcheck disable=SC2059 # The mark has an escape in it.
    for stream in 4 5; do printf "$end_mark" >&$stream; done
    echo "tainted $(cat /proc/sys/kernel/tainted)" >&3
    read -r _ <&3
} &
orders=$!

# In the foreground, or it would ignore SIGINT and SIGQUIT. In a session of its own, so that its
# `kill 0` ends nothing of ours.
status=0
setsid env -i /bin/sh /run/guest/job </dev/null >&4 2>&5 3>&- 4>&- 5>&- || status=$?
echo "exited $status" >&3
wait $orders
