#!/bin/sh
# For CI, in a guest: succeeds, but has the kernel print a WARNING. Linux warns of a request for more
# contiguous memory than it can ever give, and sendmsg asks for as much as it has control data.
set -eu
[ -n "${BELLPULL_VM_GUEST:?this is only for a guest}" ]
echo 99999999 >/proc/sys/net/core/optmem_max
perl - <<'END'
my ($AF_INET, $SOCK_DGRAM, $SYS_sendmsg) = (2, 2, 46);
socket my $socket, $AF_INET, $SOCK_DGRAM, 0 or die;
my $msghdr = pack 'x40 Q x8', 20 << 20;    # all but msg_controllen is zero
syscall $SYS_sendmsg, fileno $socket, $msghdr, 0;
END
