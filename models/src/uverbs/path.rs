//! Resolving an address vector, as the kernel does before it moves a queue pair to RTR.

use std::net::{Ipv4Addr, Ipv6Addr};

use bellpull_hw_specs::uverbs::QueryQpResp;
use bellpull_roce::{Mtu, Path};
use nix::errno::Errno::{EINVAL, EOPNOTSUPP};

use super::Port;
use crate::nic::{Nic, Rings};
use crate::user::{Result, ensure};

/// The path by which `nic` reaches the destination in a queue pair's attributes.
pub(super) fn resolve<R: Rings>(nic: &Nic<R>, port: &Port, qp: &QueryQpResp) -> Result<Path> {
    let (av, mtu) = (&qp.dest, Mtu::from_code(qp.path_mtu).ok_or(EINVAL)?);
    if !port.is_roce() {
        ensure(av.dlid != 0, EINVAL)?;
        let subnet = nic.gids().first().map_or(Ipv4Addr::LOCALHOST.to_ipv6_mapped(), |it| it.gid);
        // No queue pair has the number 0 here, so the peer drops every packet.
        let dest_qp = if port.names_no_port(av) { 0 } else { qp.dest_qp_num };
        let pkey = port.pkey(qp.pkey_index.into());
        return Ok(Path { pkey, ..Path::new(subnet, subnet, av.dlid, dest_qp, mtu) });
    }
    let Some(source) = port.source(av) else {
        crate::log!(ERROR, "GID {} is RoCE v1, and the model speaks only v2", av.sgid_index);
        return Err(EOPNOTSUPP);
    };
    let peer = Ipv6Addr::from(av.dgid);
    Ok(Path {
        ifindex: source.ifindex,
        source_port: source_port(av.flow_label),
        traffic_class: av.traffic_class,
        ..Path::new(source.gid, peer, nic.peer_udp_port(peer, av.dlid), qp.dest_qp_num, mtu)
    })
}

/// As `rdma_flow_label_to_udp_sport`. Without a label any port will do, and ours costs no socket.
fn source_port(flow_label: u32) -> Option<u16> {
    let label = flow_label & 0xf_ffff;
    (label != 0).then_some(0xc000 | (label & 0x3fff ^ label >> 14) as u16)
}
