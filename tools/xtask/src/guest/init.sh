#!/busybox sh
# shellcheck shell=dash
# The guest's first process: makes the host's files its root, and goes on in session.sh.
# A failure ends this process, which stops the guest.
set -eu

/busybox mkdir -p /bin /host /changes /root
/busybox --install -s /bin
export PATH=/bin

for module in /*.ko; do
    insmod "$module"
done

mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
# An overlay, where a tmpfs on /tmp would hide a checkout that lives there.
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /root

mount -t proc proc /root/proc
mount -t sysfs sysfs /root/sys
mount -t configfs configfs /root/sys/kernel/config
mount -t devtmpfs devtmpfs /root/dev
mount -t tmpfs run /root/run
mkdir /root/dev/shm /root/run/guest
mount -t tmpfs shm /root/dev/shm
ln -s /proc/self/fd /root/dev/fd
ln -s fd/0 /root/dev/stdin
ln -s fd/1 /root/dev/stdout
ln -s fd/2 /root/dev/stderr

cp /busybox /session /job /root/run/guest
exec switch_root /root /bin/sh /run/guest/session
