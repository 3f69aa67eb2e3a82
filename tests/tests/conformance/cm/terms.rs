//! rdma_cm: peers whose terms no Bellpull program would state, and paths that settings exclude.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use bellpull::ErrorKind;
use bellpull::verbs::cm::{Link, Listener};
use bellpull::verbs::{self, DeviceOptions, GidChoice, QpOptions};
use bellpull_base::os::Notifier;
use bellpull_roce::cm::{Channel, Event, Id, IdOptions, Terms};
use bellpull_roce::{self as roce, Denied, DmaTarget};
use bellpull_tests::{Outcome, PATIENCE, Stop};

use super::{Scene, address_of, expect};
use crate::addresses::exchange;
use crate::events::is_readable;
use crate::rig::{End, Rig};

const HOME: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

/// A device that has no queue pairs.
struct Bare;

impl roce::Host for Bare {
    type Qp = std::convert::Infallible;

    fn fetch_send(&mut self, qp: Self::Qp, _: roce::Start, _: &mut roce::SendWqe) -> bool {
        match qp {}
    }
    fn complete_send(&mut self, _: Self::Qp, _: roce::SendCompletion) {}
    fn take_recv(&mut self, qp: Self::Qp, _: &mut roce::RecvWqe) -> bool {
        match qp {}
    }
    fn complete_recv(&mut self, _: Self::Qp, _: roce::RecvCompletion) {}
    fn check(&mut self, qp: Self::Qp, _: DmaTarget, _: u32) -> Result<(), Denied> {
        match qp {}
    }
    fn read(&mut self, qp: Self::Qp, _: DmaTarget, _: &mut [u8]) -> Result<(), Denied> {
        match qp {}
    }
    fn write(&mut self, qp: Self::Qp, _: DmaTarget, _: &[u8]) -> Result<(), Denied> {
        match qp {}
    }
    fn atomic(&mut self, qp: Self::Qp, _: DmaTarget, _: roce::Atomic) -> Result<u64, Denied> {
        match qp {}
    }
    fn event(&mut self, _: Self::Qp, _: roce::Event) {}
}

/// A connection manager that says whatever it is told to.
struct Stranger {
    device: roce::Device<Bare>,
    notifier: Arc<Notifier>,
    channel: Channel,
    id: Id,
}

impl Stranger {
    fn new() -> Outcome<Self> {
        let mut options = roce::Options::default();
        options.address = Some(HOME.into());
        let (device, notifier) = (roce::Device::open(Bare, &options)?, Arc::new(Notifier::new()?));
        let channel = device.lock().cm().open_channel(notifier.clone());
        let options = IdOptions { max_mtu: roce::Mtu::from_code(1).unwrap(), ..Default::default() };
        let id = device.lock().cm().create_id(channel, options)?;
        Ok(Self { device, notifier, channel, id })
    }

    fn listen(&self) -> Outcome<SocketAddr> {
        let mut nic = self.device.lock();
        nic.cm().bind(self.id, HOME.into())?;
        nic.cm().listen(self.id, 0)?;
        Ok(nic.cm().local_addr(self.id).expect("it is bound"))
    }

    fn next(&self) -> (Id, Event) {
        assert!(is_readable(&*self.notifier, PATIENCE), "the stranger heard nothing");
        self.device.lock().cm().next_event(self.channel).expect("an event")
    }
}

fn depths(responder_resources: u8, initiator_depth: u8) -> Terms {
    Terms { qpn: 0x77, responder_resources, initiator_depth, ..Default::default() }
}

fn reads_in_and_out(link: &Link) -> Option<(u8, u8)> {
    link.terms().map(|terms| (terms.reads_in, terms.reads_out))
}

/// The client offers 4 each way. The first reply is like nvmet's, and the others ask for too many.
pub fn a_reply_with_unequal_depths(rig: &Rig) -> Outcome {
    for (serves, asks) in [(0, 2), (2, 16), (2, u8::MAX)] {
        let server = Stranger::new()?;
        let End { mut cq, id, .. } = rig.near.end(|it| it.path_settings.read_depth = Some(4))?;
        let mut link = Link::connect(&mut cq, id, server.listen()?, &[])?;
        assert!(is_readable(&link, PATIENCE) && !link.poll_established(&mut cq)?);
        let (request, _) = server.next();
        server.device.lock().cm().accept(request, &depths(serves, asks))?;

        let outcome = link.wait_established(&mut cq, PATIENCE);
        if asks == u8::MAX {
            expect(outcome, ErrorKind::Unsupported, "wants 255 reads at once");
            assert!(matches!(server.next(), (_, Event::Rejected { .. })));
        } else {
            outcome?;
            assert_eq!(reads_in_and_out(&link), Some((asks, serves)));
        }
    }
    Ok(())
}

pub fn a_request_with_unequal_depths(rig: &Rig) -> Outcome {
    let End { mut cq, id, device, .. } = rig.far.end(|it| it.path_settings.read_depth = Some(4))?;
    let (client, mut listener) = (Stranger::new()?, Listener::bind(&device, HOME)?);
    client.device.lock().cm().resolve(client.id, None, listener.local_addr())?;
    client.device.lock().cm().connect(client.id, &depths(2, 8))?;

    let mut link = listener.wait(PATIENCE)?.expect("a request");
    assert_eq!(reads_in_and_out(&link), Some((8, 2)));
    link.accept(&mut cq, id, &[])?;
    assert_eq!(reads_in_and_out(&link), Some((4, 2)));
    let (_, Event::Reply(reply)) = client.next() else { panic!("no reply came") };
    assert_eq!((reply.responder_resources, reply.initiator_depth), (4, 2));
    Ok(())
}

pub fn a_request_to_another_gid_is_refused(rig: &Rig) -> Outcome {
    let ipv6 = address_of(&rig.far, &rig.far.open()?, true)?;
    let named = |it: &mut QpOptions| it.path_settings.gid = Some(GidChoice::Address(ipv6.into()));
    let mut scene = Scene::with(rig, false, |_| {}, named)?;
    if scene.listener.local_addr().ip() == ipv6 {
        return Err(Stop::HostLacks(format!("{} has one kind of address", rig.far.label)));
    }
    let [_ours, mut theirs] = scene.request(&[])?;
    let outcome = theirs.accept(&mut scene.server.cq, scene.server.id, &[]);
    expect(outcome, ErrorKind::Unreachable, "the setting gid excludes");
    Scene::with(rig, true, |_| {}, named)?.connect().map(drop)
}

/// The path is in the default partition, of which the port is both a full and a limited member.
pub fn the_path_must_be_in_the_named_partition(rig: &Rig) -> Outcome {
    let mut options = DeviceOptions::named(&rig.near.label);
    options.model = Some("infiniband,pkeys=0xffff+0x7fff+0x8012".into());
    for key in [0x7FFF, 0x8012] {
        let mut named = QpOptions::default();
        named.path_settings.partition_key = Some(key);
        let client = End::new(verbs::open(&options)?, &QpOptions::default())?;
        let server = End::new(verbs::open(&options)?, &named)?;
        let listener = Listener::bind(&server.device, HOME)?;
        let mut scene = Scene { rig, client, server, listener };
        let mut links = scene.request(&[])?;
        let outcome = links[1].accept(&mut scene.server.cq, scene.server.id, &[]);
        if key == 0x8012 {
            expect(outcome, ErrorKind::InvalidInput, "not in partition 0x8012");
        } else {
            outcome?;
            scene.establish(&mut links)?;
            exchange(&mut scene.client, &scene.server)?;
        }
    }
    Ok(())
}
