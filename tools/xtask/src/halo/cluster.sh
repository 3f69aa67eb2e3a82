#!/bin/sh
# Runs four ranks under mpirun, on two hosts that are network namespaces. Start it in network and
# mount namespaces of its own.
#
#   host0  192.0.2.1  <-- veth -->  host1  192.0.2.2
#   ranks 0 and 1                   ranks 2 and 3
#
# usage: cluster.sh VICTIM PROGRAM [ARGUMENT]...
# The rank VICTIM, if there is one, is killed soon after it has printed two lines.
set -eu

if [ -z "${OMPI_COMM_WORLD_RANK-}" ]; then
    mount -t tmpfs tmpfs /run
    ip -batch - <<END
link set lo up
netns add host0
netns add host1
link add name cable netns host0 type veth peer name cable netns host1
END
    for host in 0 1; do
        ip -netns host$host -batch - <<END
link set lo up
address add 192.0.2.$((host + 1))/24 dev cable
link set cable up
END
    done
    # mpirun believes that the ranks are on one host, so they are told where to meet.
    export BELLPULL_DEVICE=soft BELLPULL_PATH=auto BELLPULL_RENDEZVOUS=192.0.2.1 TMPDIR=/run
    exec mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -np 4 sh "$0" "$@"
fi

# A rank. It always succeeds, or mpirun would end the others before they could notice anything.
rank=$OMPI_COMM_WORLD_RANK victim=$1
shift
set -- ip netns exec "host$((rank / 2))" "$@"
if [ "$rank" = "$victim" ]; then
    sh -c 'echo $$ && exec "$@"' sh "$@" | {
        # Any moment will do, but one in mid-exchange shows the most.
        read -r process && read -r _ && read -r _ && sleep 0.1 && kill -KILL "$process"
        echo "rank $rank was killed"
    }
else
    status=0
    "$@" || status=$?
    echo "rank $rank ended with status $status"
fi
