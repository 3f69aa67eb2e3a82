//! Resolving an address vector: a queue pair's on its way to RTR, an address handle's, or the one in
//! a datagram's WQE.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use bellpull_hw_specs::uverbs::{QpDest, QueryQpResp};
use bellpull_roce::{Mtu, Path};
use nix::errno::Errno::{EINVAL, EOPNOTSUPP};

use super::{Card, Driver, Port};
use crate::user::{Result, refuse, require};

/// What it takes to turn an address vector into a path: the port's tables, which a NIC has too.
#[derive(Clone, Debug)]
pub(crate) struct Router {
    port: Arc<Port>,
    /// On InfiniBand, the IP address that all ports of the subnet have.
    subnet: Ipv6Addr,
}

impl<D: Driver> Card<D> {
    pub(super) fn router(&self) -> Router {
        let first = self.nic.gids().first();
        let subnet = first.map_or(Ipv4Addr::LOCALHOST.to_ipv6_mapped(), |it| it.gid);
        Router { port: self.port.clone(), subnet }
    }

    /// The path to a destination that a command gives.
    pub(super) fn path_to(&self, av: &QpDest, dest_qp: u32) -> Result<Path> {
        let udp_port = self.nic.peer_udp_port(av.dgid.into(), av.dlid);
        self.router().path(av, udp_port, dest_qp)
    }

    /// The path of a reliable connection with these attributes.
    pub(super) fn path_of(&self, qp: &QueryQpResp) -> Result<Path> {
        let (mtu, pkey) = (
            Mtu::from_code(qp.path_mtu).ok_or_else(|| refuse(EINVAL, "there is no such MTU"))?,
            self.port.pkey(qp.pkey_index.into()),
        );
        Ok(Path { mtu, pkey, ..self.path_to(&qp.dest, qp.dest_qp_num)? })
    }
}

impl Router {
    pub(crate) fn is_roce(&self) -> bool {
        self.port.is_roce()
    }

    /// `udp_port` is where a RoCE peer listens. The MTU and the partition are left to the caller.
    pub(crate) fn path(&self, av: &QpDest, udp_port: u16, dest_qp: u32) -> Result<Path> {
        if !self.is_roce() {
            require(av.dlid != 0, EINVAL, "the destination's LID is 0")?;
            require(av.is_global != 0 || !self.port.requires_grh, EINVAL, "the port needs a GRH")?;
            // No queue pair has the number 0 here, so the peer drops every packet.
            let dest_qp = if self.port.names_no_port(av) { 0 } else { dest_qp };
            return Ok(Path::new(self.subnet, self.subnet, av.dlid, dest_qp, Mtu::MAX));
        }
        let source = self.port.source(av).ok_or_else(|| {
            let index = av.sgid_index;
            refuse(
                EOPNOTSUPP,
                format_args!("GID {index} is not RoCE v2, which is all that the model speaks"),
            )
        })?;
        Ok(Path {
            ifindex: source.ifindex,
            source_port: source_port(av.flow_label),
            traffic_class: av.traffic_class,
            ..Path::new(source.gid, av.dgid.into(), udp_port, dest_qp, Mtu::MAX)
        })
    }
}

/// As `rdma_flow_label_to_udp_sport`. Without a label any port will do, and ours costs no socket.
fn source_port(flow_label: u32) -> Option<u16> {
    let label = flow_label & 0xf_ffff;
    (label != 0).then_some(0xc000 | (label & 0x3fff ^ label >> 14) as u16)
}
