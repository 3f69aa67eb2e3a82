//! rdma_cm, between two devices of any kinds.

use std::net::SocketAddr;
use std::time::Duration;

use bellpull::ErrorKind;
use bellpull::verbs::cm::{Link, Listener};
use bellpull::verbs::{
    CompletionQueue, CqOptions, DeviceKind, Fault, ProtectionDomain, QpId, QpOptions, Request,
};

use super::Limbo;
use crate::support::world::{self, HOME, Nic, Simulation};
use crate::support::{Input, traffic};

const PORTS: [u16; 2] = [7000, 7001];
/// More than the connection manager gives a silent peer.
const DEADLINE: Duration = Duration::from_secs(20);

/// A link, and what it has said so far.
struct Held {
    link: Link,
    /// Whether it has a queue pair: it is a client's, or was accepted.
    is_under_way: bool,
    was_established: bool,
    was_closed: bool,
}

struct Side {
    nic: Nic,
    domain: ProtectionDomain,
    cq: CompletionQueue,
    /// With those that were destroyed.
    qps: Vec<QpId>,
    listeners: Vec<Listener>,
    links: Vec<Held>,
    limbo: Limbo,
}

/// Private data arrive whole, a link never goes back on its word, and every handshake ends.
pub fn tell(world: &Simulation, input: &mut Input<'_>) {
    let mut sides = [0, 1].map(|number| Side::open(input, number));
    world::drive(world, &[&sides[0].nic, &sides[1].nic]);
    connect_cleanly(&mut sides).unwrap();
    sides[1].listen(input);
    while input.more() {
        let side = &mut sides[input.below(2)];
        match input.below(16) {
            0..3 => _ = side.connect(input),
            3..6 => _ = side.answer(input),
            6..9 => side.poll(),
            9..12 => world::wait(world, input),
            12 => side.listen(input),
            13 => _ = side.use_queue_pair(input),
            _ => _ = side.end(input),
        }
    }

    // A request that nobody answers may rightly wait for longer.
    for side in &mut sides {
        side.listeners.clear();
        side.links.retain(|held| held.is_under_way);
        side.limbo = Limbo::default();
    }
    let start = world.age();
    while sides.iter().any(|side| !side.links.is_empty()) {
        for Side { links, cq, .. } in &mut sides {
            links.retain_mut(|held| held.poll(cq));
        }
        assert!(world.age() - start < DEADLINE, "a handshake never ends");
        world.idle();
    }
}

/// Any later handshake may rightly fail. This one must not, and its links go on into the story.
fn connect_cleanly([client, server]: &mut [Side; 2]) -> bellpull::Result<()> {
    let mut options = QpOptions::default();
    let far = server.cq.create_qp(&server.domain, &options)?;
    if client.nic.device.kind() == DeviceKind::Embedded {
        options.path_settings.mtu = Some(server.nic.device.port(1)?.mtu);
    }
    let near = client.cq.create_qp(&client.domain, &options)?;
    let mut listener = Listener::bind(&server.nic.device, (HOME, PORTS[0]))?;
    let mut ours = Link::connect(&mut client.cq, near, listener.local_addr(), &[1])?;
    ours.poll_established(&mut client.cq)?;
    let mut theirs = listener.wait(DEADLINE)?.expect("a request");
    theirs.accept(&mut server.cq, far, &[2, 2])?;
    for (side, qp, mut link) in [(client, near, ours), (server, far, theirs)] {
        link.wait_established(&mut side.cq, DEADLINE)?;
        side.qps.push(qp);
        side.links.push(Held::new(link, true));
    }
    Ok(())
}

/// Bytes whose first says how many they are, so that the receiver can check them. There is always
/// one, or data that were lost would look like none.
fn private_data(input: &mut Input<'_>, most: usize) -> Vec<u8> {
    let len = input.pick(&[1, 2, most, most + 1, 9]);
    vec![len as u8; len]
}

/// `is_due` says that the peer's request or reply has come.
fn check_private_data(link: &Link, is_due: bool) {
    let (data, rest) =
        link.private_data().split_at(link.private_data().first().map_or(0, |&len| len.into()));
    assert!(!is_due || !data.is_empty(), "the private data were lost");
    assert!(data.iter().all(|&byte| usize::from(byte) == data.len()), "{data:?}");
    assert!(rest.iter().all(|&byte| byte == 0), "{rest:?}");
}

impl Held {
    fn new(link: Link, is_under_way: bool) -> Self {
        Self { link, is_under_way, was_established: false, was_closed: false }
    }

    /// Returns whether the handshake is still going on.
    fn poll(&mut self, cq: &mut CompletionQueue) -> bool {
        let outcome = self.link.poll_established(cq);
        let is_established = matches!(outcome, Ok(true));
        assert!(is_established || !self.was_established, "{outcome:?} after it was established");
        assert!(!is_established || self.link.terms().is_some());
        let is_closed = matches!(self.link.poll_closed(), Ok(true));
        assert!(is_closed || !self.was_closed, "a closed link has opened again");
        (self.was_established, self.was_closed) = (is_established, is_closed);
        check_private_data(&self.link, is_established && self.link.reject_reason().is_none());
        matches!(outcome, Ok(false))
    }
}

impl Side {
    fn open(input: &mut Input<'_>, number: u16) -> Self {
        let nic = Nic::open(world::any_device(input), world::address(HOME, number));
        let (domain, cq) = (nic.device.create_pd(), nic.device.create_cq(&CqOptions::default()));
        let (qps, listeners, links, limbo) = Default::default();
        Self { domain: domain.unwrap(), cq: cq.unwrap(), qps, listeners, links, limbo, nic }
    }

    fn listen(&mut self, input: &mut Input<'_>) {
        let ip = input.pick(&[HOME, [0, 0, 0, 0].into(), [192, 0, 2, 9].into()]);
        self.listeners.extend(Listener::bind(&self.nic.device, (ip, input.pick(&PORTS))).ok());
    }

    /// Usually a new one.
    fn any_qp(&mut self, input: &mut Input<'_>) -> Option<QpId> {
        if input.one_in(4) {
            return input.among(&mut self.qps).copied();
        }
        let mut options = traffic::qp_options(input);
        // The MTU is the route's, and a lower cap is refused.
        options.path_settings.mtu = options.path_settings.mtu.filter(|_| input.one_in(4));
        let id = self.cq.create_qp(&self.domain, &options).ok()?;
        self.qps.push(id);
        Some(id)
    }

    fn connect(&mut self, input: &mut Input<'_>) -> Option<()> {
        let (qp, data) = (self.any_qp(input)?, private_data(input, Link::MAX_CONNECT_DATA));
        let address = SocketAddr::new(HOME, input.pick(&PORTS));
        let mut held = Held::new(Link::connect(&mut self.cq, qp, address, &data).ok()?, true);
        assert!(data.len() <= Link::MAX_CONNECT_DATA);
        if !input.one_in(4) {
            held.poll(&mut self.cq);
        }
        self.links.push(held);
        Some(())
    }

    fn answer(&mut self, input: &mut Input<'_>) -> Option<()> {
        let wait = Duration::from_millis(input.pick(&[1, 0]));
        if let Some(Ok(Some(link))) = input.among(&mut self.listeners).map(|it| it.wait(wait)) {
            check_private_data(&link, true);
            self.links.insert(0, Held::new(link, false));
        }
        let qp = self.any_qp(input)?;
        let Held { link, is_under_way, .. } = input.among(&mut self.links)?;
        match input.below(4) {
            0 | 1 => link.accept(&mut self.cq, qp, &private_data(input, Link::MAX_ACCEPT_DATA)),
            2 => link.reject(&private_data(input, Link::MAX_REJECT_DATA)),
            _ => return None,
        }
        .ok()?;
        assert!(!std::mem::replace(is_under_way, true), "a request was answered twice");
        Some(())
    }

    fn poll(&mut self) {
        self.links.iter_mut().for_each(|held| _ = held.poll(&mut self.cq));
        while let Ok(Some(_)) = self.nic.device.next_event() {}
        while let Ok(Some(_)) = self.cq.poll() {}
    }

    fn use_queue_pair(&mut self, input: &mut Input<'_>) -> Option<()> {
        let id = *input.among(&mut self.qps)?;
        match input.below(6) {
            0 | 1 => self.cq.qp(id).ok()?.post_receive(0, ()).ok(),
            2 => self.cq.qp(id).ok()?.post(Request::send(())).ok(),
            3 => self.cq.qp(id).ok()?.abort().ok(),
            4 => self.cq.reset_qp(id).ok(),
            _ => self.cq.destroy_qp(id).ok(),
        }
    }

    fn end(&mut self, input: &mut Input<'_>) -> Option<()> {
        let timeout = Duration::from_millis(input.pick(&[0, 1, 100]));
        match input.below(8) {
            0 => self.limbo.lose_one(input, &mut self.links),
            1 => self.limbo.lose_one(input, &mut self.listeners),
            2 | 3 => input.among(&mut self.links)?.link.disconnect().ok()?,
            4 => _ = input.among(&mut self.links)?.link.wait_closed(timeout),
            5 => {
                let Held { link, was_established, .. } = input.among(&mut self.links)?;
                let kind = link.wait_established(&mut self.cq, timeout).err()?.kind();
                assert!(!*was_established && kind != ErrorKind::Io, "{kind:?}");
            }
            _ => {
                let fault = input.pick(&[Fault::PortUp, Fault::PortDown, Fault::Removal]);
                self.nic.device.inject(fault).ok()?;
            }
        }
        Some(())
    }
}
