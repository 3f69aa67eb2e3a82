//! A thread of rank 0's that knows every rank: where it listens, how far it has come, and whether
//! it lives. When one fails, the hub tells the rest why and hangs up, which ends their waits.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use bellpull_base::record;

use crate::wire::{Note, Step};
use crate::{Event, Listener, PeerId, PeerOptions, Result, Server, Worker, WorkerOptions};

/// Room for clients that are not, or not yet, ranks.
pub(super) const SPARE_PEERS: u32 = 64;
/// A neighbour can notice a death before the hub does. So a complaint waits this long for its cause.
const INQUEST: Duration = Duration::from_millis(100);
/// The most ranks that an error lists.
const LISTED: usize = 8;

pub(super) struct Hub {
    team: u64,
    /// By rank.
    seats: Vec<Option<Seat>>,
    ranks: HashMap<PeerId, usize>,
    meeting: Option<Meeting>,
    phase: Phase,
}

struct Seat {
    peer: PeerId,
    address: SocketAddr,
    has_arrived: bool,
}

/// A step that some ranks have come to.
struct Meeting {
    step: Step,
    first: usize,
    arrivals: usize,
}

enum Phase {
    Forming,
    /// It failed while it formed, which those who come late must hear too.
    Stillborn(String),
    Running,
    Over,
}

impl Hub {
    pub fn start(listener: Listener, size: usize, options: &PeerOptions) -> Result<Server> {
        let (team, seats) = (record::random()?, (0..size).map(|_| None).collect());
        let mut hub =
            Self { team, seats, ranks: HashMap::new(), meeting: None, phase: Phase::Forming };
        let max_peers = size as u32 + SPARE_PEERS;
        let worker = WorkerOptions { max_peers, max_outstanding: 64, ..WorkerOptions::default() };
        listener
            .serve_by(&worker, options, move |worker: &mut Worker, event| hub.handle(worker, event))
    }

    fn handle(&mut self, worker: &mut Worker, event: Event) -> Result<()> {
        let (Event::Message(peer) | Event::Disconnected(peer)) = event else { return Ok(()) };
        // Each note is answered or ends its sender, so the window of answers bounds this loop.
        while let Some(message) = worker.peer(peer)?.try_receive() {
            let note = message.ok().map(|bytes| Note::from_bytes(&bytes));
            match (self.ranks.get(&peer).copied(), note) {
                (None, Some(Ok(Note::Hello { rank, size, port }))) => {
                    self.seat(worker, peer, rank as usize, size as usize, port)?;
                }
                (Some(rank), note) if !matches!(self.phase, Phase::Over) => {
                    let served = match note {
                        Some(Ok(note)) => self.serve(worker, peer, rank, note),
                        Some(Err(error)) => Err(format!("rank {rank}: {error}")),
                        None => Err(died(rank)),
                    };
                    served.unwrap_or_else(|reason| self.fail(worker, reason));
                }
                _ => return worker.abort(peer),
            }
        }
        Ok(())
    }

    fn seat(
        &mut self,
        worker: &mut Worker,
        peer: PeerId,
        rank: usize,
        size: usize,
        port: u16,
    ) -> Result<()> {
        let ip = worker.peer(peer)?.control_address().map(|address| address.ip());
        let ours = self.seats.len();
        let refusal = match (&self.phase, self.seats.get_mut(rank).filter(|_| size == ours), ip) {
            (Phase::Forming, Some(seat @ None), Some(ip)) => {
                *seat = Some(Seat { peer, address: SocketAddr::new(ip, port), has_arrived: false });
                self.ranks.insert(peer, rank);
                tell(worker, peer, &Note::Welcome { team: self.team });
                return Ok(());
            }
            (Phase::Forming, None, _) => {
                Note::Refused(format!("its team has {ours} ranks, not {size}"))
            }
            (Phase::Forming, ..) => Note::Refused(format!("another process is rank {rank}")),
            (Phase::Stillborn(reason), ..) => Note::Failed(reason.clone()),
            // It belongs to the job's next team, and will look again.
            (Phase::Running | Phase::Over, ..) => return worker.abort(peer),
        };
        tell(worker, peer, &refusal);
        worker.abort(peer)
    }

    /// The error is why the team fails.
    fn serve(
        &mut self,
        worker: &mut Worker,
        peer: PeerId,
        rank: usize,
        note: Note,
    ) -> Result<(), String> {
        let understood = match note {
            Note::Arrive(step) => return self.arrive(worker, rank, step),
            Note::Failed(reason) => {
                let complaint = || format!("rank {rank}: {reason}{}", self.absent());
                return Err(self.find_dead(worker, rank).map_or_else(complaint, died));
            }
            Note::Locate { rank: other } => {
                let seat = self.seats.get(other as usize).and_then(Option::as_ref);
                seat.is_some_and(|seat| tell(worker, peer, &Note::Address(seat.address)))
            }
            _ => false,
        };
        understood.then_some(()).ok_or_else(|| format!("rank {rank} has broken the protocol"))
    }

    fn arrive(&mut self, worker: &mut Worker, rank: usize, step: Step) -> Result<(), String> {
        let meeting = self.meeting.get_or_insert(Meeting { step, first: rank, arrivals: 0 });
        if meeting.step != step {
            let Meeting { first, step: other, .. } = meeting;
            return Err(format!("rank {first} came to {other}, and rank {rank} to {step}"));
        }
        match &mut self.seats[rank] {
            Some(seat) if !seat.has_arrived => seat.has_arrived = true,
            _ => return Err(format!("rank {rank} came twice to {step}")),
        }
        meeting.arrivals += 1;
        if meeting.arrivals == self.seats.len() {
            self.meeting = None;
            self.phase = if step == Step::Leave { Phase::Over } else { Phase::Running };
            for seat in self.seats.iter_mut().flatten() {
                seat.has_arrived = false;
                tell(worker, seat.peer, &Note::Proceed);
            }
        }
        Ok(())
    }

    /// Another rank than `witness` that has gone, or goes in a moment.
    fn find_dead(&self, worker: &mut Worker, witness: usize) -> Option<usize> {
        worker.drive_for(INQUEST, |worker| {
            let mut others = self.ranks.iter().filter(|&(_, &rank)| rank != witness);
            let dead =
                others.find(|&(&peer, _)| worker.peer(peer).is_ok_and(|it| it.failure().is_some()));
            dead.map(|(_, &rank)| rank)
        })
    }

    /// Whom the present meeting waits for, as the end of a sentence.
    fn absent(&self) -> String {
        let Some(Meeting { step, .. }) = self.meeting else { return String::new() };
        let is_absent = |&rank: &usize| self.seats[rank].as_ref().is_none_or(|s| !s.has_arrived);
        let mut absent = (0..self.seats.len()).filter(is_absent);
        let listed: Vec<_> = absent.by_ref().take(LISTED).collect();
        match absent.count() {
            0 => format!("; ranks {listed:?} had not come to {step}"),
            more => format!("; ranks {listed:?} and {more} more had not come to {step}"),
        }
    }

    fn fail(&mut self, worker: &mut Worker, reason: String) {
        let note = Note::Failed(reason.clone());
        for (peer, _) in self.ranks.drain() {
            tell(worker, peer, &note);
            worker.abort(peer).ok();
        }
        self.phase = match self.phase {
            Phase::Forming => Phase::Stillborn(reason),
            _ => Phase::Over,
        };
    }
}

fn died(rank: usize) -> String {
    format!("rank {rank} has died, or cannot be reached")
}

/// Tells whether the peer had room for it. One that has gone is noticed by its event.
fn tell(worker: &mut Worker, peer: PeerId, note: &Note) -> bool {
    worker.peer(peer).ok().and_then(|peer| peer.try_send(&note.to_bytes())).is_some()
}
