#!/busybox sh
# shellcheck shell=dash
# The guest's first process: makes the host's files its root, and goes on in session.sh.
# A failure ends this process, which stops the guest.
set -eu

/busybox mkdir -p /bin /host /changes /root
/busybox --install -s /bin
export PATH=/bin

for module in /*.ko; do
    case $module in
    # Its usual profile fills a cache with some 6,000 memory keys, each by a firmware command.
    *-mlx5_core.ko) insmod "$module" prof_sel=0 ;;
    *-dummy.ko) insmod "$module" numdummies=0 ;;
    *.ko) [ ! -e "$module" ] || insmod "$module" ;;
    esac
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
mkdir /root/dev/shm /root/dev/pts /root/run/guest /root/run/guest/bin
mount -t tmpfs shm /root/dev/shm
mount -t devpts devpts /root/dev/pts
ln -s /proc/self/fd /root/dev/fd
ln -s fd/0 /root/dev/stdin
ln -s fd/1 /root/dev/stdout
ln -s fd/2 /root/dev/stderr

for file in busybox session settings job interface driver; do
    [ ! -e /$file ] || cp /$file /root/run/guest
done
exec switch_root /root /run/guest/busybox sh /run/guest/session
