//! Two chips on one wire, with rings that are plain lists.

use std::collections::VecDeque;
use std::net::Ipv6Addr;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use bellpull_base::clock;
use bellpull_roce::{
    DatagramSettings, Destination, MacHeader, Mtu, Operation, Options, Path, QpConfig, Received,
    Receiving, RecvCompletion, RecvWqe, Remote, Rights, Route, SendCompletion, SendWqe, Sending,
    Sge, Start, Status,
};

use super::*;
use crate::nic::{
    AsyncEvent, EventSink, Holder, Key, Overrun, PageList, QpAttributes, Sabotage, State,
    Translation,
};

const RESERVED_LKEY: u32 = u32::MAX;
const FAST_KEY: u32 = 0x1234;
const QKEY: u32 = 0x8001_0000;
const QPN: u32 = 0x77;

/// A local operation registers [`FAST_KEY`] on two pages, in reverse order.
#[derive(Debug, Default)]
pub(crate) struct Lists {
    sends: Vec<SendWqe>,
    receives: VecDeque<Sge>,
    /// How many sends had completed at each local operation.
    executed: Vec<usize>,
    sent: Vec<Status>,
    received: Vec<Result<Received, Status>>,
}

#[derive(Debug)]
pub(crate) struct Nowhere;

impl Sabotage for Nowhere {
    fn overrun(&mut self) {}
    fn garble(&mut self) {}
}

impl EventSink for Nowhere {
    fn notify(&self) {}
    fn raise(&self, _: AsyncEvent) {}
}

impl Rings for Lists {
    const QPN_BITS: u32 = 24;
    type Cq = Nowhere;

    fn depths(&self) -> QpConfig {
        QpConfig { send_depth: 16, recv_depth: Some(16) }
    }

    fn assign(&mut self, _: u32) {}

    fn doorbell_page(&self) -> u32 {
        0
    }

    fn fetch_send(&mut self, Start { position, .. }: Start, wqe: &mut SendWqe) -> bool {
        let posted = self.sends.get(position as usize);
        posted.map(|posted| *wqe = SendWqe { next: position + 1, ..posted.clone() }).is_some()
    }

    fn execute(&mut self, _: &SendWqe, keys: &mut GuestKeys, by: Holder) -> Result<(), Status> {
        self.executed.push(self.sent.len());
        let key = Key {
            variant: FAST_KEY as u8,
            is_valid: true,
            is_fast: true,
            pdn: by.pdn,
            permissions: Permissions { local_write: true, remote: Rights::ALL, relaxed: false },
            start: 0,
            len: 0x2000,
            translation: Translation::Pages(PageList::new(12, vec![0x3000, 0x2000]).unwrap()),
        };
        keys.insert(FAST_KEY >> 8, key);
        Ok(())
    }

    fn reserved_lkey(&self) -> Option<u32> {
        Some(RESERVED_LKEY)
    }

    fn complete_send(&mut self, _: &mut Nowhere, done: SendCompletion) -> Result<(), Overrun> {
        self.sent.push(done.status);
        Ok(())
    }

    fn has_recv(&self) -> bool {
        !self.receives.is_empty()
    }

    fn take_recv(&mut self, wqe: &mut RecvWqe) -> bool {
        self.receives.pop_front().map(|sge| wqe.sges.push(sge)).is_some()
    }

    fn complete_recv(&mut self, _: &mut Nowhere, done: RecvCompletion) -> Result<(), Overrun> {
        self.received.push(done.outcome);
        Ok(())
    }

    fn reset(&mut self) {
        *self = Self::default();
    }
}

struct End {
    nic: Nic<Lists, Wired<Lists>>,
    memory: GuestMemory,
    qpn: u32,
    path: Path,
}

impl End {
    /// With `qpn` 1 its queue pair is UD, and otherwise it is connected to the same number.
    fn new(socket: Option<UnixDatagram>, qpn: u32, path: Path, loss: f64) -> Self {
        let ((memory, _), mut link) = (GuestMemory::flat(0x8000), Options::default());
        link.faults.loss = loss;
        let wire = Wire::open(socket, path.mac_header.source, &link).unwrap();
        let nic = Nic::on_wire(wire, &memory, &ModelOptions::default());
        nic.create_cq(1, Nowhere);
        nic.create_qp(qpn, parts()).unwrap();
        for state in [State::Init, State::Rtr, State::Rts] {
            let attributes = QpAttributes {
                state,
                receiving: Receiving { rights: Rights::ALL, ..Receiving::default() },
                sending: Sending { timeout: 10, retries: 7, ..Sending::default() },
                datagrams: (qpn == 1).then_some(DatagramSettings {
                    qkey: QKEY,
                    pkey: 0xffff,
                    mtu: Mtu::MIN,
                }),
            };
            nic.modify_qp(qpn, &attributes, || Ok::<_, Refused>(path)).unwrap();
        }
        nic.change_qp(qpn, |it| it.receives.extend([physical(0x4000, 0x1000); 2]));
        Self { nic, memory, qpn, path }
    }

    fn post(&self, operation: Operation, len: u32) {
        let destination = Some(Destination { route: Route::from(&self.path), qp: 1, qkey: QKEY });
        let wqe =
            SendWqe { operation, sges: vec![physical(0, len)], destination, ..SendWqe::default() };
        self.nic.ring_sq(
            self.qpn,
            |_| true,
            |rings| {
                rings.sends.push(wqe);
                Ok(())
            },
        );
    }

    fn rings<T>(&self, look: impl FnOnce(&mut Lists) -> T) -> T {
        self.nic.change_qp(self.qpn, look).unwrap()
    }
}

fn parts() -> Parts<Lists> {
    let (rings, events) = (Lists::default(), Arc::new(Nowhere));
    Parts { rings, shared: None, pdn: 3, send_cqn: 1, recv_cqn: 1, events }
}

fn physical(address: u64, len: u32) -> Sge {
    Sge { address, len, key: RESERVED_LKEY }
}

fn path(gids: [&str; 2], from: usize, to: usize) -> Path {
    let (gid, mac) =
        (|end: usize| gids[end].parse::<Ipv6Addr>().unwrap(), |end| [2, 0, 0, 0, 0, end as u8]);
    let mac_header = MacHeader { destination: mac(to), source: mac(from), vlan: 5 };
    Path { mac_header, ..Path::new(gid(from), gid(to), 0, QPN, Mtu::MIN) }
}

const IPV4: [&str; 2] = ["::ffff:192.0.2.1", "::ffff:192.0.2.2"];
const IPV6: [&str; 2] = ["fe80::1", "fe80::2"];

fn pair(qpn: u32, gids: [&str; 2], loss: f64) -> [End; 2] {
    let (a, b) = UnixDatagram::pair().unwrap();
    [End::new(Some(a), qpn, path(gids, 0, 1), loss), End::new(Some(b), qpn, path(gids, 1, 0), loss)]
}

/// Steps the chips until all their sends have completed, and once more for the receivers.
fn settle(ends: &[End]) {
    let start = clock::now();
    loop {
        let is_done = ends.iter().all(|end| end.rings(|it| it.sent.len() == it.sends.len()));
        ends.iter().for_each(|end| _ = end.nic.step());
        if is_done {
            return;
        }
        assert!(clock::since(start).as_secs() < 60, "the sends never complete");
    }
}

#[test]
fn a_key_is_registered_in_its_turn_and_invalidated_by_the_peer() {
    for (gids, loss) in [(IPV4, 0.0), (IPV6, 0.1)] {
        let ends @ [host, target] = &pair(QPN, gids, loss);
        host.post(Operation::Send(None), 600);
        host.post(Operation::Local, 0);
        host.post(Operation::Send(None), 8);
        settle(ends);
        assert_eq!(
            host.rings(|it| (it.executed.clone(), it.sent.clone())),
            (vec![1], vec![Status::Success; 3])
        );

        let write = Operation::Write(Remote { address: 0xe00, key: FAST_KEY }, None);
        target.memory.write(0, &[[1_u8; 0x200], [2; 0x200]]).unwrap();
        target.post(write, 0x400);
        target.post(Operation::SendInvalidate(FAST_KEY), 600);
        target.post(write, 8);
        settle(ends);
        assert_eq!(
            [0x3e00, 0x2000].map(|at| host.memory.get(at)),
            [Ok([1_u8; 0x200]), Ok([2; 0x200])]
        );
        let received = host.rings(|it| it.received[0]).unwrap();
        assert_eq!((received.len, received.invalidated), (600, Some(FAST_KEY)));
        let sent = target.rings(|it| it.sent.clone());
        assert_eq!(sent, [Status::Success, Status::Success, Status::RemoteAccess]);
    }
}

#[test]
fn a_send_that_invalidates_no_key_fails() {
    let ends = pair(QPN, IPV4, 0.0);
    ends[0].post(Operation::SendInvalidate(FAST_KEY), 8);
    settle(&ends);
    assert_eq!(ends[0].rings(|it| it.sent[0]), Status::RemoteInvalidRequest);
    assert_eq!(ends[1].rings(|it| it.received[0]), Err(Status::RemoteInvalidRequest));
}

#[test]
fn qp1_gets_its_datagrams_with_their_senders_mac() {
    let ends = pair(1, IPV4, 0.0);
    ends[0].post(Operation::Send(None), 256);
    settle(&ends);
    let origin = ends[1].rings(|it| it.received[0]).unwrap().origin.unwrap();
    assert_eq!((origin.qp, origin.mac_header), (1, ends[0].path.mac_header));
}

#[test]
fn ethernet_and_infiniband_loop_back_with_no_cable() {
    for lid in [None, Some(9)] {
        let end = End::new(None, QPN, Path { dlid: lid.unwrap_or(0), ..path(IPV6, 0, 0) }, 0.0);
        end.nic.wire().lid = lid;
        end.memory.write(0, b"loopback").unwrap();
        end.post(Operation::Send(None), 8);
        settle(std::slice::from_ref(&end));
        assert_eq!(end.memory.get(0x4000), Ok(*b"loopback"));
    }
}

#[test]
fn a_send_from_memory_that_is_no_longer_mapped_fails() {
    let ends = pair(QPN, IPV4, 0.0);
    ends[0].post(Operation::Send(None), 8);
    ends[0].memory.unmap(0..0x1000).unwrap();
    settle(&ends);
    assert_eq!(ends[0].rings(|it| it.sent[0]), Status::LocalProtection);
}

#[test]
fn a_step_does_only_some_of_the_work_that_sends_nothing() {
    for qpn in [QPN, 1] {
        for (operation, posted) in [(Operation::Nop, 4000), (Operation::Local, 100)] {
            let end = End::new(None, qpn, path(IPV6, 0, 0), 0.0);
            (0..posted).for_each(|_| end.post(operation, 0));
            let next = end.nic.step();
            let done = end.rings(|it| it.sent.len());
            assert!((1..posted / 2).contains(&done), "{done} of {operation:?} on QP {qpn}");
            assert!(next.is_some_and(|next| next <= clock::now()), "the rest is forgotten");
            settle(std::slice::from_ref(&end));
            assert_eq!(end.rings(|it| it.sent.clone()), vec![Status::Success; posted]);
        }
    }
}

#[test]
fn a_step_flushes_only_some_queue_pairs() {
    let (End { nic, .. }, qpns) = (End::new(None, QPN, path(IPV6, 0, 0), 0.0), 0x100..0x200);
    let failed = QpAttributes { state: State::Error, ..QpAttributes::default() };
    for qpn in qpns.clone() {
        nic.create_qp(qpn, parts()).unwrap();
        nic.modify_qp::<Refused>(qpn, &failed, || unreachable!()).unwrap();
        nic.change_qp(qpn, |it| it.receives.push_back(physical(0, 8)));
    }
    let flushed =
        || qpns.clone().filter(|&it| nic.change_qp(it, |it| !it.has_recv()).unwrap()).count();
    nic.step();
    assert!((1..qpns.len() / 2).contains(&flushed()), "{}", flushed());
    qpns.clone().for_each(|_| _ = nic.step());
    assert_eq!(flushed(), qpns.len());
}
