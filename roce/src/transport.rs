//! All the queue pairs of a device, and whose turn it is.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::hash::{BuildHasherDefault, Hasher};
use std::net::Ipv6Addr;
use std::time::Instant;

use crate::context::Stop;
use crate::datagram::{Datagram, Datagrams};
use crate::packet::{DatagramHeader, Header, Kind};
use crate::qp::{Common, Qp};
use crate::timers::Timers;
use crate::{
    Counters, DatagramSettings, GsoBatch, Host, MAX_INLINE, MAX_SGE, MacHeader, Notice, Path,
    QpConfig, QpError, QpState, QpStatus, Receiving, Rights, RnrTimer, SendWqe, Sending,
};

/// How many turns with no packet to show for them end a call of [`Transport::poll_transmit`].
const MOST_SILENT_TURNS: u32 = 16;

/// The RC and UD protocols, with no socket and no clock.
///
/// `handle_*` methods take input, and `poll_*` methods give output. After any input or control
/// operation, call [`poll_transmit`](Self::poll_transmit) for as long as
/// [`may_transmit`](Self::may_transmit), and arrange to call
/// [`handle_timeout`](Self::handle_timeout) at [`poll_timeout`](Self::poll_timeout).
///
/// Only control operations allocate, and an idle queue pair costs no time.
pub struct Transport<H: Host> {
    common: Common<H>,
    slots: Vec<Slot<H::Qp>>,
    vacant: Vec<usize>,
    numbers: HashMap<u32, usize, BuildHasherDefault<NumberHasher>>,
    /// The slots that may have something to send, each at most once.
    ready: VecDeque<usize>,
    timers: Timers,
    budget: Budget,
    /// The Ethernet header of the packet in hand, from a link that shows it.
    pub(crate) arriving: MacHeader,
}

struct Slot<Name> {
    qp: Option<Qp<Name>>,
    is_ready: bool,
    /// What the budget has on record for it.
    flight: u64,
}

/// The socket buffer, shared among the requesters. It holds the responses to our reads, and
/// stands in for the peer's, whose size we cannot know.
struct Budget {
    size: u64,
    flight: u64,
    /// How many requesters have anything in flight.
    users: u64,
}

impl Budget {
    /// An equal part for a requester that now holds `own`, as far as the others leave room.
    fn share(&self, own: u64) -> u64 {
        let equal = self.size / (self.users + u64::from(own == 0));
        equal.min(self.size.saturating_sub(self.flight - own))
    }

    fn update(&mut self, before: u64, after: u64) {
        self.flight = self.flight - before + after;
        self.users = self.users - u64::from(before > 0) + u64::from(after > 0);
    }
}

impl<H: Host> Transport<H> {
    /// A transport with no queue pairs, whose socket can hold `buffer` bytes of packets.
    pub fn new(host: H, buffer: usize) -> Self {
        let wqe = SendWqe {
            sges: Vec::with_capacity(MAX_SGE),
            inline: Vec::with_capacity(MAX_INLINE),
            ..SendWqe::default()
        };
        Self {
            common: Common { host, counters: Counters::default(), wqe },
            slots: Vec::new(),
            vacant: Vec::new(),
            numbers: HashMap::default(),
            ready: VecDeque::new(),
            timers: Timers::default(),
            budget: Budget { size: buffer as u64, flight: 0, users: 0 },
            arriving: MacHeader::default(),
        }
    }

    /// The host.
    pub fn host(&self) -> &H {
        &self.common.host
    }

    /// The host.
    pub fn host_mut(&mut self) -> &mut H {
        &mut self.common.host
    }

    /// The counters. Those that only a link can know are zero.
    pub fn counters(&self) -> Counters {
        self.common.counters
    }

    /// Adds an idle queue pair, which the host knows as `name`.
    pub fn create_qp(&mut self, number: u32, name: H::Qp, config: QpConfig) -> Result<(), QpError> {
        // 0 and 1 are for management, and the last number is for multicast.
        if !(2..0xFF_FFFF).contains(&number) {
            return Err(QpError::Unavailable(number));
        }
        self.add_qp(number, name, config)
    }

    /// Adds QP1, for a host whose own software takes the management datagrams.
    pub fn create_gsi_qp(&mut self, name: H::Qp, config: QpConfig) -> Result<(), QpError> {
        self.add_qp(1, name, config)
    }

    fn add_qp(&mut self, number: u32, name: H::Qp, config: QpConfig) -> Result<(), QpError> {
        if self.numbers.contains_key(&number) {
            return Err(QpError::Unavailable(number));
        }
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(Slot { qp: None, is_ready: false, flight: 0 });
            self.slots.len() - 1
        });
        self.ready.reserve(self.slots.len() - self.ready.len());
        self.timers.grow(self.slots.len());
        self.slots[slot].qp = Some(Qp::new(name, config));
        self.numbers.insert(number, slot);
        Ok(())
    }

    /// Moves an idle queue pair to RTR.
    pub fn connect(&mut self, number: u32, path: Path, settings: Receiving) -> Result<(), QpError> {
        self.control(number, |qp, _| match qp.state {
            QpState::Idle => {
                qp.responder.start(settings);
                (qp.path, qp.state) = (Some(path), QpState::Receiving);
                Ok(())
            }
            state => Err(QpError::WrongState(state)),
        })?
    }

    /// Moves an idle queue pair to RTR as a UD queue pair, or changes the settings of one that is.
    pub fn open_datagrams(
        &mut self,
        number: u32,
        settings: DatagramSettings,
    ) -> Result<(), QpError> {
        self.control(number, |qp, _| {
            match (qp.state, &mut qp.datagrams) {
                (QpState::Idle, _) => {
                    qp.datagrams = Some(Box::new(Datagrams::new(number, settings)));
                    qp.state = QpState::Receiving;
                }
                (QpState::Receiving | QpState::Sending, Some(open)) => open.settings = settings,
                (state, _) => return Err(QpError::WrongState(state)),
            }
            Ok(())
        })?
    }

    /// Moves a queue pair from RTR to RTS. Of the settings, a UD queue pair uses only the PSN.
    pub fn start(&mut self, number: u32, settings: Sending) -> Result<(), QpError> {
        self.control(number, |qp, _| {
            match (qp.state, qp.path, &mut qp.datagrams) {
                (QpState::Receiving, Some(path), _) => {
                    qp.requester.start(settings, path.mtu, qp.config.send_depth);
                }
                (QpState::Receiving, None, Some(datagrams)) => datagrams.next.psn = settings.psn,
                (state, ..) => return Err(QpError::WrongState(state)),
            }
            qp.state = QpState::Sending;
            Ok(())
        })?
    }

    /// Changes what the peer of a connected queue pair may do.
    pub fn set_rights(&mut self, number: u32, rights: Rights) -> Result<(), QpError> {
        self.control(number, |qp, _| qp.responder.settings.rights = rights)
    }

    /// Changes the delay that a connected queue pair asks for in an RNR NAK.
    pub fn set_rnr_timer(&mut self, number: u32, timer: RnrTimer) -> Result<(), QpError> {
        self.control(number, |qp, _| qp.responder.settings.rnr_timer = timer)
    }

    /// Moves a queue pair to the error state, and flushes both its queues before returning.
    pub fn fail(&mut self, number: u32) -> Result<(), QpError> {
        self.control(number, |qp, common| {
            qp.responder.silence();
            qp.fail(common);
        })
    }

    /// Makes a queue pair idle. Its WQEs are forgotten, and its next one is at position 0.
    pub fn reset(&mut self, number: u32) -> Result<(), QpError> {
        self.control(number, |qp, _| *qp = Qp::new(qp.name, qp.config))
    }

    /// Removes a queue pair without completing its WQEs. The host hears no more of it.
    pub fn destroy_qp(&mut self, number: u32) -> Result<(), QpError> {
        let slot = self.numbers.remove(&number).ok_or(QpError::Unknown(number))?;
        self.slots[slot].qp = None;
        self.vacant.push(slot);
        self.settle(slot);
        Ok(())
    }

    /// A snapshot of a queue pair.
    pub fn status(&self, number: u32) -> Result<QpStatus, QpError> {
        self.qp(number).map(Qp::status).ok_or(QpError::Unknown(number))
    }

    /// The path of a connected queue pair.
    pub fn path(&self, number: u32) -> Option<Path> {
        self.qp(number)?.path
    }

    fn qp(&self, number: u32) -> Option<&Qp<H::Qp>> {
        self.slots[*self.numbers.get(&number)?].qp.as_ref()
    }

    fn control<T>(
        &mut self,
        number: u32,
        change: impl FnOnce(&mut Qp<H::Qp>, &mut Common<H>) -> T,
    ) -> Result<T, QpError> {
        let slot = *self.numbers.get(&number).ok_or(QpError::Unknown(number))?;
        let qp = self.slots[slot].qp.as_mut().ok_or(QpError::Unknown(number))?;
        let result = change(qp, &mut self.common);
        self.settle(slot);
        self.wake(slot);
        Ok(result)
    }

    /// Acts on word from the host. A notice may outlive its queue pair, and is then dropped.
    pub fn handle_notice(&mut self, notice: Notice) {
        let _ = match notice {
            Notice::Fail(number) => self.fail(number),
            Notice::Doorbell(number) => self.control(number, |qp, common| {
                if qp.state == QpState::Error {
                    qp.fail(common);
                }
            }),
        };
    }

    /// Takes in one packet whose ICRC has been checked. `slid` is the UDP port on which its sender
    /// listens, or 0 for 4791. Returns whether the packet was for one of the queue pairs.
    #[inline]
    pub fn handle_packet(
        &mut self,
        now: Instant,
        source: &Ipv6Addr,
        destination: &Ipv6Addr,
        slid: u16,
        packet: &[u8],
    ) -> bool {
        self.common.counters.packets_received += 1;
        if let Some((header, payload)) = Header::parse(packet)
            && let Some(&slot) = self.numbers.get(&header.dest_qp)
            && let Some(qp) = &mut self.slots[slot].qp
            && qp.admits(source, destination, header.pkey)
        {
            let may_send = qp.handle_packet(&mut self.common, now, &header, payload);
            if matches!(header.kind, Kind::Response(..)) || qp.state == QpState::Error {
                self.settle(slot);
            }
            if may_send {
                self.wake(slot);
            }
        } else if !self.handle_datagram(*source, *destination, slid, packet) {
            self.common.counters.rejected += 1;
            return false;
        }
        true
    }

    /// Returns whether the packet is a datagram, and was received.
    #[inline(never)]
    fn handle_datagram(
        &mut self,
        source: Ipv6Addr,
        destination: Ipv6Addr,
        slid: u16,
        packet: &[u8],
    ) -> bool {
        let Some((header, payload)) = DatagramHeader::parse(packet) else { return false };
        let datagram =
            Datagram { source, destination, slid, mac_header: self.arriving, header, payload };
        let qp = self.numbers.get(&header.dest_qp).and_then(|&slot| self.slots[slot].qp.as_mut());
        qp.is_some_and(|qp| qp.handle_datagram(&mut self.common, &datagram))
    }

    /// Serves the timers that have expired.
    #[inline]
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some((_, slot)) = self.timers.first().filter(|&(deadline, _)| deadline <= now) {
            if let Some(qp) = &mut self.slots[slot].qp {
                qp.handle_timeout(&mut self.common, now);
            }
            self.settle(slot);
            self.wake(slot);
        }
    }

    /// When the next timer expires.
    #[inline]
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers.first().map(|(deadline, _)| deadline)
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) has any queue pair to look at.
    #[inline]
    pub fn may_transmit(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Empties `batch` and fills it with the next packets to send. Returns whether there are any.
    ///
    /// Queue pairs take turns by the batch, and those with one route share it while it has room.
    /// WQEs that send nothing fill no batch, so a call does only so many, and leaves the rest.
    pub fn poll_transmit(&mut self, now: Instant, batch: &mut GsoBatch) -> bool {
        batch.clear();
        let mut silent_turns = 0;
        while let Some(slot) = self.ready.pop_front() {
            let Slot { qp, is_ready, flight } = &mut self.slots[slot];
            let (before, share) = (batch.len(), self.budget.share(*flight));
            let stop = qp.as_mut().map(|qp| qp.transmit(&mut self.common, now, batch, share));
            *is_ready = stop == Some(Stop::Full);
            self.settle(slot);
            if stop == Some(Stop::Full) {
                if before > 0 && batch.len() == before {
                    self.ready.push_front(slot);
                } else {
                    self.ready.push_back(slot);
                }
                if !batch.is_empty() {
                    break;
                }
                silent_turns += 1;
                if silent_turns == MOST_SILENT_TURNS {
                    break;
                }
            }
        }
        self.common.counters.packets_sent += batch.len() as u64;
        !batch.is_empty()
    }

    #[inline]
    fn wake(&mut self, slot: usize) {
        if !std::mem::replace(&mut self.slots[slot].is_ready, true) {
            self.ready.push_back(slot);
        }
    }

    /// Brings the timers and the budget up to date with a requester.
    #[inline]
    fn settle(&mut self, slot: usize) {
        let Slot { qp, flight, .. } = &mut self.slots[slot];
        let requester =
            qp.as_ref().filter(|qp| qp.state == QpState::Sending).map(|qp| &qp.requester);
        let after = requester.map_or(0, |requester| requester.flight());
        self.budget.update(std::mem::replace(flight, after), after);
        self.timers.set(slot, requester.and_then(|requester| requester.deadline()));
    }
}

impl<H: Host> fmt::Debug for Transport<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport")
            .field("queue_pairs", &self.numbers.len())
            .field("counters", &self.common.counters)
            .finish_non_exhaustive()
    }
}

/// Hashes queue pair numbers and keys with one multiplication. We choose what goes into such a
/// table, so a peer cannot make it collide.
#[derive(Debug, Default)]
pub struct NumberHasher(u64);

impl Hasher for NumberHasher {
    #[inline]
    fn write_u32(&mut self, number: u32) {
        self.0 = (self.0 ^ u64::from(number)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0.rotate_left(26)
    }
}
