//! rdma_cm between whole devices, over loopback: how an address and a port find their device.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellpull_base::os::Notifier;
use bellpull_hw_specs::ucma::port_space;
use bellpull_roce::cm::{
    self, Channel, Cm, Error, Event, Id, IdOptions, Terms, Transport, Unreachable, reason,
};
use bellpull_roce::{Device, Options, Progress};

use crate::host::Plain;

const PATIENCE: Duration = Duration::from_secs(60);
const V4: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const V6: IpAddr = IpAddr::V6(Ipv6Addr::LOCALHOST);
const ANY_V4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const ANY_V6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

struct Node {
    device: Device<Plain>,
    notifier: Arc<Notifier>,
    channel: Channel,
    options: IdOptions,
}

impl Node {
    fn open(change: impl FnOnce(&mut Options)) -> Self {
        let mut options = Options::default();
        change(&mut options);
        let device = Device::open(Plain::default(), &options).unwrap();
        let notifier = Arc::new(Notifier::new().unwrap());
        let channel = device.lock().cm().open_channel(notifier.clone());
        Self { device, notifier, channel, options: IdOptions::default() }
    }

    fn plain() -> Self {
        Self::open(|_| {})
    }

    /// An emulated NIC, on 127.77.0.`host`, with the aliases 127.78.0.x.
    fn standing_in(host: u8, aliases: &[u8]) -> Self {
        Self::open(|options| {
            options.address = Some((Ipv4Addr::new(127, 77, 0, host), 0).into());
            options.aliases = aliases.iter().map(|&last| Ipv4Addr::new(127, 78, 0, last)).collect();
        })
    }

    fn cm<T>(&self, call: impl FnOnce(&mut Cm<'_>) -> T) -> T {
        call(&mut self.device.lock().cm())
    }

    fn listen(&self, ip: IpAddr, port: u16) -> Result<(Id, u16), Error> {
        self.cm(|cm| {
            let id = cm.create_id(self.channel, self.options)?;
            cm.bind(id, (ip, port).into())?;
            cm.listen(id, 0)?;
            Ok((id, cm.local_addr(id).unwrap().port()))
        })
    }

    fn connect(&self, ip: IpAddr, port: u16, qpn: u32) -> Id {
        self.cm(|cm| {
            let id = cm.create_id(self.channel, self.options).unwrap();
            cm.resolve(id, None, (ip, port).into()).unwrap();
            cm.connect(id, &terms(qpn)).unwrap();
            id
        })
    }

    /// Sleeps on the channel's descriptor, so it is the device's own thread that does the work.
    fn next(&self) -> (Id, Event) {
        let start = Instant::now();
        loop {
            self.device.sleep(self.notifier.as_fd(), PATIENCE);
            assert!(start.elapsed() < PATIENCE);
            if let Some(next) = self.cm(|cm| cm.next_event(self.channel)) {
                return next;
            }
        }
    }

    fn request(&self) -> (Id, Terms) {
        match self.next() {
            (id, Event::Request { terms, .. }) => (id, terms),
            other => panic!("{other:?}"),
        }
    }

    fn assert_nobody_listens(&self, ip: IpAddr, port: u16) {
        let id = self.connect(ip, port, 99);
        let (owner, event) = self.next();
        assert_eq!(owner, id);
        assert!(
            matches!(event, Event::Rejected { reason: reason::INVALID_SERVICE_ID, .. }),
            "{event:?}"
        );
    }
}

fn terms(qpn: u32) -> Terms {
    Terms { qpn, private_data: qpn.to_be_bytes().into(), ..Terms::default() }
}

/// Connects and disconnects, and checks that each end's path leads to the other's device.
fn converse(client: &Node, server: &Node, ip: IpAddr, port: u16) {
    let qpn = 0x100 + u32::from(client.device.lid());
    let active = client.connect(ip, port, qpn);
    let (passive, asked) = server.request();
    assert_eq!(asked.private_data[..4], qpn.to_be_bytes());
    server.cm(|cm| cm.accept(passive, &terms(7))).unwrap();
    assert!(matches!(client.next(), (id, Event::Reply(Terms { qpn: 7, .. })) if id == active));
    client.cm(|cm| cm.establish(active)).unwrap();
    assert_eq!(server.next(), (passive, Event::Established));

    let view = |node: &Node, id| {
        node.cm(|cm| (cm.agreement(id).unwrap().path, [cm.local_addr(id), cm.peer_addr(id)]))
    };
    let ((there, [ours, theirs]), (back, seen)) = (view(client, active), view(server, passive));
    assert_eq!((there.source, there.destination), (back.destination, back.source));
    assert_eq!((there.dlid, back.dlid), (server.device.lid(), client.device.lid()));
    assert_eq!((theirs, seen), (Some(SocketAddr::new(ip, port)), [theirs, ours]));

    client.cm(|cm| cm.disconnect(active)).unwrap();
    assert_eq!(server.next(), (passive, Event::Disconnected { timed_out: false }));
    server.cm(|cm| cm.destroy_id(passive));
    assert_eq!(client.next(), (active, Event::Disconnected { timed_out: false }));
    client.cm(|cm| cm.destroy_id(active));
    assert_eq!(client.device.lock().counters().rejected, 0);
}

#[test]
fn every_address_of_the_host_leads_to_the_device_that_listens() {
    let (client, server, bystander) = (Node::plain(), Node::plain(), Node::plain());
    bystander.listen(ANY_V6, 0).unwrap();
    let (_, port) = server.listen(ANY_V6, 0).unwrap();
    let gids = client.device.gids().iter().filter(|local| !local.gid.is_unicast_link_local());
    let ips: Vec<_> = gids.map(|local| local.gid.to_canonical()).collect();
    assert!(ips.contains(&V4));
    for ip in ips {
        converse(&client, &server, ip, port);
    }
    assert_eq!(bystander.cm(|cm| cm.next_event(bystander.channel)), None);
}

#[test]
fn a_port_has_one_owner_on_the_host_and_is_free_as_soon_as_that_lets_go() {
    let (first, second) = (Node::plain(), Node::plain());
    let (mut id, port) = first.listen(V4, 0).unwrap();
    for (owner, rival) in [(&first, &second), (&second, &first)].into_iter().cycle().take(20) {
        for (node, ip) in [(owner, V4), (owner, ANY_V4), (rival, V4), (rival, ANY_V4)] {
            assert!(matches!(node.listen(ip, port), Err(Error::InUse { .. })));
        }
        owner.cm(|cm| cm.destroy_id(id));
        id = rival.listen(V4, port).unwrap().0;
    }
    assert!(matches!(first.listen(V4, 4791), Err(Error::InUse { .. })));
    assert!(matches!(first.listen([192, 0, 2, 99].into(), 0), Err(Error::NotLocal(_))));
}

#[test]
fn a_closed_port_and_one_that_is_only_bound_both_reject_at_once() {
    let (client, server) = (Node::plain(), Node::plain());
    let (id, port) = server.cm(|cm| {
        let id = cm.create_id(server.channel, IdOptions::default()).unwrap();
        cm.bind(id, (V4, 0).into()).unwrap();
        (id, cm.local_addr(id).unwrap().port())
    });
    client.assert_nobody_listens(V4, port);
    server.cm(|cm| cm.destroy_id(id));
    client.assert_nobody_listens(V4, port);
    assert!(server.cm(|cm| cm.is_empty()));
    if client.device.gids().iter().any(|local| local.gid.is_loopback()) {
        client.assert_nobody_listens(V6, port);
    }
}

#[test]
fn a_request_outlives_its_listener_but_not_its_device() {
    let (client, server) = (Node::plain(), Node::plain());
    let (listener, port) = server.listen(V4, 0).unwrap();
    let active = client.connect(V4, port, 5);
    server.request();
    server.cm(|cm| cm.destroy_id(listener));
    // The client repeats its request, and gets an MRA.
    let start = Instant::now();
    while client.device.lock().counters().packets_received == 0 {
        assert!(start.elapsed() < PATIENCE);
        client.device.sleep(client.notifier.as_fd(), Duration::from_millis(5));
    }
    assert_eq!(client.cm(|cm| cm.next_event(client.channel)), None);
    drop(server);
    assert_eq!(client.next(), (active, Event::Unreachable(Unreachable::Gone)));
}

#[test]
fn loss_and_manual_progress_only_delay_a_connection() {
    let client = Node::open(|options| {
        options.progress = Progress::Manual;
        (options.faults.seed, options.faults.duplication) = (1, 0.5);
    });
    let server = Node::plain();
    let (_, port) = server.listen(V4, 0).unwrap();
    server.device.lock().set_unplugged(true);
    let active = client.connect(V4, port, 5);
    while client.device.lock().counters().packets_sent < 3 {
        client.device.sleep(client.notifier.as_fd(), PATIENCE);
    }
    server.device.lock().set_unplugged(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (passive, _) = server.request();
            server.cm(|cm| cm.reject(passive, reason::CONSUMER_DEFINED, b"no")).unwrap();
        });
        let mut private_data = b"no".to_vec();
        private_data.resize(cm::MAX_REJECT_DATA, 0);
        let rejected = Event::Rejected { reason: reason::CONSUMER_DEFINED, private_data };
        assert_eq!(client.next(), (active, rejected));
    });
    assert_eq!(server.cm(|cm| cm.next_event(server.channel)), None);
}

#[test]
fn an_emulated_nic_reaches_its_nearest_listener() {
    let [left, right] = [(1, [1, 9]), (2, [2, 9])].map(|(host, it)| Node::standing_in(host, &it));
    let (_, port) = left.listen(ANY_V6, 0).unwrap();
    right.listen(ANY_V6, port).unwrap();
    for ip in [V4, V6, [127, 0, 1, 1].into()] {
        converse(&Node::standing_in(3, &[2, 9]), &right, ip, port);
        converse(&Node::standing_in(4, &[3, 9]), &left, ip, port);
    }
    converse(&Node::standing_in(5, &[1]), &right, [127, 77, 0, 2].into(), port);
    Node::standing_in(6, &[1]).assert_nobody_listens([127, 77, 0, 7].into(), port);

    let own = right.connect(V4, port, 5);
    assert_ne!(right.request().0, own);
}

#[test]
fn an_emulated_nic_with_one_alias_asks_nobody_else() {
    let stranger = Node::plain();
    let (_, port) = stranger.listen(V4, 0).unwrap();
    Node::standing_in(8, &[8]).assert_nobody_listens(V4, port);
}

#[test]
fn a_refusal_that_is_read_late_does_not_stop_a_later_request() {
    let (client, server) = (Node::open(|it| it.progress = Progress::Manual), Node::plain());
    let (listener, port) = server.listen(V4, 0).unwrap();
    server.cm(|cm| cm.destroy_id(listener));
    let early = client.connect(V4, port, 5);
    server.listen(V4, port).unwrap();
    let late = client.connect(V4, port, 6);
    let (passive, _) = server.request();
    assert!(matches!(client.next(), (id, Event::Rejected { .. }) if id == early));
    server.cm(|cm| cm.accept(passive, &terms(7))).unwrap();
    assert!(matches!(client.next(), (id, Event::Reply(_)) if id == late));
}

#[test]
fn a_datagram_service_names_its_queue_pair() {
    let (mut client, mut server) = (Node::plain(), Node::plain());
    let options =
        IdOptions { space: port_space::UDP, transport: Transport::Datagram, ..client.options };
    (client.options, server.options) = (options, options);
    let (_, port) = server.listen(V4, 0).unwrap();
    let active = client.connect(V4, port, 5);
    let (passive, asked) = server.request();
    assert_eq!(asked.private_data[..4], 5_u32.to_be_bytes());
    server.cm(|cm| cm.accept(passive, &Terms { qkey: 0x1234, ..terms(7) })).unwrap();
    assert!(matches!(client.next().1, Event::Resolved(Terms { qpn: 7, qkey: 0x1234, .. })));
    assert_eq!(client.cm(|cm| cm.agreement(active)).unwrap().path.dlid, server.device.lid());
}
