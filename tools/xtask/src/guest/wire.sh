#!/bin/sh
# Makes the interface for rxe0, which `bellpull vm` then addresses, and a host at its other end.
#
#   initial namespace                      namespace "peer"
#   rxe0 on near  192.0.2.1  <-- veth -->  far  192.0.2.2
#                 2001:db8::1                   2001:db8::2
#
# rxe works only in the initial namespace and holds UDP port 4791 there, so another RoCE v2
# endpoint needs a namespace of its own.
set -eu

ip -batch - <<END
netns add peer
link add near mtu 9000 type veth peer name far mtu 9000 netns peer
END
ip -netns peer -batch - <<END
link set lo up
address add 192.0.2.2/24 dev far
address add 2001:db8::2/64 dev far nodad
link set far up
END
