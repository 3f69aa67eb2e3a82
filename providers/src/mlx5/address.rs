//! Address handles. The NIC keeps no table of them: each datagram's WQE has the whole vector.

use bellpull_base::record;
use bellpull_hw_specs::mlx5::{self as abi, AV_GID_INDEX_SHIFT, AV_GRH, Av};
use zerocopy::IntoBytes;

use crate::provider::{AddressVector, GlobalRoute, Handle};
use crate::verbs::LinkLayer;
use crate::{Result, uverbs};

/// Works out the vector, as rdma-core's `mlx5_create_ah` does. The kernel is asked only on
/// Ethernet, where it knows the peer's MAC address.
pub(super) fn create(
    uverbs: &uverbs::Context,
    pd: Handle,
    link: LinkLayer,
    to: &AddressVector,
) -> Result<(Option<Handle>, Av)> {
    let (mut av, is_infiniband) = (Av::default(), link == LinkLayer::InfiniBand);
    if let Some(route) = to.route {
        // Every RoCE packet has a route header, and there the bit that asks for one is reserved.
        let grh = if is_infiniband { AV_GRH } else { 0 };
        av.grh_gid_fl
            .set(grh | u32::from(route.local_index) << AV_GID_INDEX_SHIFT | route.flow_label);
        (av.tclass, av.hop_limit) = (route.traffic_class, GlobalRoute::HOP_LIMIT);
        av.rgid = route.remote.octets();
    }
    if is_infiniband {
        (av.stat_rate_sl, av.rlid) = (to.service_level & 0xF, to.remote_lid.into());
        av.fl_mlid = to.source_path_bits;
        return Ok((None, av));
    }
    av.stat_rate_sl = (to.service_level & 7) << 1;
    av.rlid.set(match to.route.and_then(|route| route.udp_source_port()) {
        Some(port) => port,
        None => 0xC000 | record::random()? as u16,
    });
    let mut response = abi::CreateAhResp::default();
    let handle = uverbs.create_ah(pd, to, response.as_mut_bytes())?;
    Ok((Some(handle), Av { rmac: response.dmac, ..av }))
}
