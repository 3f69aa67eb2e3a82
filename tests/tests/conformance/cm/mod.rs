//! rdma_cm: a client at the near end, a server at the far end, and the steps between them.

pub mod failures;
pub mod links;
pub mod terms;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use bellpull::verbs::cm::{Link, Listener};
use bellpull::verbs::{Device, DeviceKind, GidKind, LinkLayer, QpOptions, Status};
use bellpull::{Error, ErrorKind};
use bellpull_tests::{Outcome, PATIENCE, Stop};

use crate::events::is_readable;
use crate::rig::{End, Rig};
use crate::target::Target;

/// A client, and a server that listens.
struct Scene<'a> {
    rig: &'a Rig,
    client: End,
    server: End,
    listener: Listener,
}

/// An address at which `device` can listen, of the family that is wanted if it has both.
fn address_of(target: &Target, device: &Device, wants_ipv6: bool) -> Outcome<IpAddr> {
    let is_software = matches!(device.kind(), DeviceKind::Embedded | DeviceKind::Model);
    if is_software && device.port(1)?.link_layer == LinkLayer::InfiniBand {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let gids = target.within(|| Ok(device.gids(1)?))?;
    let ips = gids.iter().filter(|it| it.kind == GidKind::RoceV2).map(|it| it.gid.ip());
    let routable = ips.filter(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    let best = routable.max_by_key(|ip| (ip.is_ipv6() == wants_ipv6, ip.is_loopback()));
    best.ok_or_else(|| Stop::HostLacks(format!("{} has no IP address", device.name())))
}

impl<'a> Scene<'a> {
    fn new(rig: &'a Rig) -> Outcome<Self> {
        Self::with(rig, false, |_| {}, |_| {})
    }

    fn with(
        rig: &'a Rig,
        wants_ipv6: bool,
        client: impl Fn(&mut QpOptions),
        server: impl Fn(&mut QpOptions),
    ) -> Outcome<Self> {
        let server = rig.far.end(server)?;
        // The client chooses the MTU, and on loopback `soft` has more than a model.
        let mtu = server.device.port(1)?.mtu;
        let client = rig.near.end(|options| {
            options.path_settings.mtu = Some(mtu);
            client(options);
        })?;
        // A client that has only IPv6 decides.
        let wants_ipv6 = wants_ipv6 || address_of(&rig.near, &client.device, false)?.is_ipv6();
        let (ip, device) = (address_of(&rig.far, &server.device, wants_ipv6)?, &server.device);
        let listener = rig.far.within(|| Ok(Listener::bind(device, (ip, 0))?))?;
        Ok(Self { rig, client, server, listener })
    }

    /// Takes the client as far as its request. No call blocks.
    fn dial(&mut self, address: SocketAddr, data: &[u8]) -> Outcome<Link> {
        let End { cq, id, .. } = &mut self.client;
        self.rig.near.within(|| {
            let mut link = Link::connect(cq, *id, address, data)?;
            while link.local_addr().port() == 0 {
                assert!(is_readable(&link, PATIENCE), "the address was never resolved");
                assert!(!link.poll_established(cq)?);
            }
            Ok(link)
        })
    }

    /// Replaces the listener. Linux forgets a request as it rejects it, so a repeat that crosses the
    /// rejection waits at the old listener as a request of its own.
    fn listen_anew(&mut self) -> Outcome<SocketAddr> {
        let (ip, device) = (self.listener.local_addr().ip(), &self.server.device);
        self.listener = self.rig.far.within(|| Ok(Listener::bind(device, (ip, 0))?))?;
        Ok(self.listener.local_addr())
    }

    /// The client's link, and the server's request.
    fn request(&mut self, data: &[u8]) -> Outcome<[Link; 2]> {
        let address = self.listen_anew()?;
        let ours = self.dial(address, data)?;
        Ok([ours, self.listener.wait(PATIENCE)?.expect("a request")])
    }

    fn accept(&mut self, request: &mut Link, data: &[u8]) -> Outcome {
        Ok(request.accept(&mut self.server.cq, self.server.id, data)?)
    }

    fn establish(&mut self, [ours, theirs]: &mut [Link; 2]) -> Outcome {
        ours.wait_established(&mut self.client.cq, PATIENCE)?;
        Ok(theirs.wait_established(&mut self.server.cq, PATIENCE)?)
    }

    fn connect(&mut self) -> Outcome<[Link; 2]> {
        let mut links = self.request(&[])?;
        self.accept(&mut links[1], &[])?;
        self.establish(&mut links).map(|()| links)
    }

    fn ends(&mut self) -> impl Iterator<Item = &mut End> {
        [&mut self.client, &mut self.server].into_iter()
    }

    /// Makes both queue pairs as new.
    fn renew(&mut self) -> Outcome {
        for (target, end) in [(&self.rig.near, &mut self.client), (&self.rig.far, &mut self.server)]
        {
            target.within(|| Ok(end.cq.reset_qp(end.id)?))?;
            while end.cq.poll()?.is_some() {}
        }
        Ok(())
    }
}

/// `data`, as it arrives in a message that has `room`.
fn padded(data: &[u8], room: usize) -> Vec<u8> {
    [data, &vec![0; room - data.len()]].concat()
}

#[track_caller]
fn expect<T: std::fmt::Debug>(outcome: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = outcome.expect_err(words);
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[track_caller]
fn expect_flushed(end: &mut End, id: u64) {
    let done = end.next();
    assert_eq!((done.id, done.status), (id, Status::Flushed));
}
