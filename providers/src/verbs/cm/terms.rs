//! What the two ends of a link agree on, and how their path settings bear on it.

use bellpull_base::{ErrorExt, error};

use crate::Result;
use crate::provider::Path;
use crate::provider::cm::{AgreedPath, Offer};
use crate::verbs::queue_pair::Qp;
use crate::verbs::site::Site;
use crate::verbs::{Mtu, PathSettings};

/// The read depths and retries of this end of a [`Link`](super::Link).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Terms {
    /// How many reads and atomics it has in flight. With 0 the peer serves none.
    #[doc(alias = "initiator_depth")]
    pub reads_out: u8,
    /// How many the peer may have in flight.
    #[doc(alias = "responder_resources")]
    pub reads_in: u8,
    /// Retries before the connection fails: its own setting, or else the client's.
    #[doc(alias = "retry_count")]
    pub retries: u8,
    /// Retries when the peer has no receive: its own setting, or else what the peer asked for.
    /// 7 is for ever.
    #[doc(alias = "rnr_retry_count")]
    pub rnr_retries: u8,
}

impl Terms {
    /// What `qp` asks for, before it has heard from the peer.
    pub(super) fn wanted(qp: &Qp) -> Self {
        let Site { endpoint, settings, .. } = &qp.site;
        Self {
            reads_out: endpoint.read_depth,
            reads_in: endpoint.read_depth,
            retries: settings.retries.unwrap_or(6),
            rnr_retries: settings.rnr_retries.unwrap_or(7),
        }
    }

    /// The most that a client's `request` allows.
    pub(super) fn requested(request: &Offer) -> Self {
        let &Offer { reads_in, reads_out, retries, rnr_retries, .. } = request;
        Self { reads_out: reads_in, reads_in: reads_out, retries, rnr_retries }
    }

    /// The terms of the client `qp` after the server's `reply`.
    ///
    /// A reply should ask for no more reads than were offered. But nothing checks that, and the
    /// server's queue pair is already connected, so we serve as many as it says or refuse.
    pub(super) fn replied(qp: &Qp, reply: &Offer) -> Result<Self> {
        let (asked, most) = (reply.reads_out, qp.domain.device().capabilities().max_read_depth);
        if asked > most {
            return Err(error!(
                Unsupported,
                "the server wants {asked} reads at once, and the device serves {most}"
            )
            .remedy("lower the server's initiator depth"));
        }
        Ok(Self { reads_in: asked, ..Self::wanted(qp).narrowed(&qp.site.settings, reply) })
    }

    /// These terms, narrowed to the peer's `offer`. NICs round a depth up to a power of two, which
    /// would overrun the peer, so it is rounded down first.
    pub(super) fn narrowed(self, settings: &PathSettings, offer: &Offer) -> Self {
        let reads_out = self.reads_out.min(offer.reads_in);
        Self {
            reads_out: reads_out.checked_ilog2().map_or(0, |log| 1 << log),
            reads_in: self.reads_in.min(offer.reads_out),
            rnr_retries: settings.rnr_retries.unwrap_or(offer.rnr_retries),
            ..self
        }
    }

    /// The request or reply that states these terms for `qp`.
    pub(super) fn offer(self, qp: &Qp, private_data: &[u8]) -> Offer {
        Offer {
            qp_number: qp.site.endpoint.number,
            has_srq: qp.srq.is_some(),
            reads_in: self.reads_in,
            reads_out: self.reads_out,
            retries: self.retries,
            rnr_retries: Self::wanted(qp).rnr_retries,
            private_data: private_data.into(),
        }
    }

    /// Completes the connection manager's `path`. A setting that was made overrides it.
    pub(super) fn apply(self, site: &Site, path: AgreedPath) -> Result<Path> {
        let AgreedPath { mut vector, mtu, remote_number, send_psn, receive_psn, .. } = path;
        let settings = &site.settings;
        let is_ours = site.endpoint.addresses.iter().any(|address| address.gid == path.local);
        if settings.gid.is_some() && !is_ours {
            return Err(error!(
                Unreachable,
                "the path is by {}, which the setting gid excludes", path.local
            ));
        }
        // Bit 15 says only whether the port is a full member of the partition.
        if let Some(key) =
            settings.partition_key.filter(|key| (key ^ path.partition_key) & 0x7FFF != 0)
        {
            return Err(error!(InvalidInput, "the path is not in partition {key:#06x}")
                .remedy("use the address of an IPoIB interface in that partition"));
        }
        vector.service_level = settings.service_level.unwrap_or(vector.service_level);
        if let Some(route) = &mut vector.route {
            route.traffic_class = settings.traffic_class.unwrap_or(route.traffic_class);
            if settings.udp_source_port.is_some() {
                route.flow_label = settings.flow_label();
            }
        }
        Ok(Path {
            vector,
            mtu,
            remote_number,
            send_psn,
            receive_psn,
            partition_index: Some(path.partition_index).filter(|&index| {
                settings.partition_key.is_none() && index != site.partitions.initial_index()
            }),
            timeout: settings.ack_timeout.map_or(path.timeout, |_| settings.timeout_code()),
            retries: self.retries,
            rnr_retries: self.rnr_retries,
            rnr_timer: settings.rnr_timer_code(),
            // With a depth of 0 a read would wait for ever. This way the peer refuses it.
            reads_out: self.reads_out.max(1),
            reads_in: self.reads_in.max(1),
        })
    }
}

/// Refuses a path that `qp` must not take. The client's kernel chooses its port and MTU, and the
/// two ends have no way to agree on others.
pub(super) fn check_path(qp: &Qp, port: u8, mtu: Option<Mtu>) -> Result<()> {
    let Site { settings, port: own, .. } = &qp.site;
    if let Some(named) = settings.device_port.filter(|&named| named != port) {
        return Err(error!(Unreachable, "the path is by port {port}, and device-port is {named}"));
    }
    let port = if port == own.number { *own } else { qp.domain.device().port(port)? };
    let most = settings.mtu.map_or(port.mtu, |cap| cap.min(port.mtu));
    if let Some(mtu) = mtu.filter(|&mtu| mtu > most) {
        return Err(error!(Unsupported, "the path's MTU is {mtu}, and this end's is {most}")
            .remedy(
                "lower the MTU of the client's network interface, or on `soft` its setting mtu",
            ));
    }
    Ok(())
}
