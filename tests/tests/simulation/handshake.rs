//! Connecting two hosts by the real sessions, over a stream that behaves as TCP would.
//!
//! The stream splits bytes anywhere. It keeps their order, turns a loss into a retransmission
//! timeout, and stalls while the hosts are partitioned. The sessions carry the workers' real
//! records and keys, so the rest of the story tests what the handshake agreed.

use std::collections::VecDeque;
use std::time::Duration;

use bellpull::session::{Event, Query, QuestionId, Session};
use bellpull::{Error, ErrorKind, PeerId, Result, Secret};
use bellpull_base::ErrorExt;
use bellpull_base::simulation::{Simulation, Weather};
use fastrand::Rng;

use crate::host::{Host, Settings};

const CLIENT: usize = 0;
const SERVER: usize = 1;
const KEY_NAME: &str = "memory";
const LATENCY: Duration = Duration::from_micros(50);
/// Linux's least retransmission timeout. It doubles at each further loss.
const RTO: Duration = Duration::from_millis(200);
/// A segment is not lost again once its retransmission timeout has grown to this.
const MAX_RTO: Duration = Duration::from_secs(10);

/// What goes wrong in one handshake, besides the weather.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mishap {
    /// The client knows another secret, or none.
    WrongSecret(Option<&'static str>),
    /// The server's application takes this long to accept the client.
    SlowAccept(Duration),
    /// The stream is reset once it has carried this many bytes.
    Reset(usize),
}

/// One direction of the stream: each segment, and when it arrives. `None` is the end of the stream.
type Segments = VecDeque<(Duration, Option<Vec<u8>>)>;

/// One end: its session, and how far its application has got.
struct End {
    host: usize,
    session: Session,
    incoming: Segments,
    has_shut_down: bool,
    next_tick: Duration,
    peer: Option<PeerId>,
    question: Option<QuestionId>,
    /// The other end's packed key.
    key: Option<Vec<u8>>,
}

struct Handshake<'a> {
    world: &'a Simulation,
    random: &'a mut Rng,
    hosts: &'a mut [Host],
    settings: &'a Settings,
    weather: Weather,
    mishap: Option<Mishap>,
    ends: [End; 2],
    /// When the server will accept the client, once the client has made its offer.
    accept_at: Option<Duration>,
    bytes_carried: usize,
}

/// Connects `route`'s client to its server, and tells whether that worked. If not, both workers are
/// left as they were. If it is `fair`, nothing but the weather gets in the way.
pub fn connect(
    world: &Simulation,
    random: &mut Rng,
    (hosts, settings): (&mut [Host], &Settings),
    route: [usize; 2],
    fair: bool,
) -> Result<bool> {
    let mut weather = Weather::default();
    world.change_weather(|it| weather = it.clone());
    let mishap = match random.u8(..8) {
        _ if fair => None,
        0 => Some(Mishap::WrongSecret(random.bool().then_some("wrong"))),
        1 => Some(Mishap::SlowAccept(settings.timeout.mul_f64(2.0 * random.f64()))),
        2 => Some(Mishap::Reset(random.usize(..900))),
        _ => None,
    };
    let (client_secret, server_secret) = match mishap {
        Some(Mishap::WrongSecret(secret)) => (secret, Some("right")),
        _ => [random.bool().then_some("right"); 2].into(),
    };
    let mut nonce = || random.u128(..).to_le_bytes();
    let sessions = [
        (route[CLIENT], Session::client(client_secret.map(Secret::new).transpose()?, nonce())),
        (route[SERVER], Session::server(server_secret.map(Secret::new).transpose()?, nonce())),
    ];
    let ends = sessions.map(|(host, session)| End {
        host,
        session,
        incoming: Segments::new(),
        has_shut_down: false,
        // An engine's ticks are in no step with its connections.
        next_tick: world.age() + Session::tick_period(settings.timeout).mul_f64(random.f64()),
        peer: None,
        question: None,
        key: None,
    });
    let (accept_at, bytes_carried) = (None, 0);
    let mut handshake = Handshake {
        world,
        random,
        hosts,
        settings,
        weather,
        mishap,
        ends,
        accept_at,
        bytes_carried,
    };
    handshake.run()?;
    handshake.judge();
    handshake.finish()
}

impl Handshake<'_> {
    /// Runs until each end has the other's key, or has closed.
    fn run(&mut self) -> Result<()> {
        let (start, timeout) = (self.world.age(), self.settings.timeout);
        // A server waits once for the offer and once for the confirmation, and accepts in between.
        let server_limit = 2 * timeout.max(Duration::from_secs(1)) + 2 * timeout + RTO;
        // Then each end's look-up takes one round trip, or silence ends the session.
        let longest_delay = LATENCY + self.weather.straggle + 2 * MAX_RTO;
        let limit = server_limit + 2 * longest_delay + timeout.max(Duration::from_secs(1));
        while self.ends.iter().any(|end| end.key.is_none() && end.session.closed().is_none()) {
            self.world.idle();
            let elapsed = self.world.age() - start;
            let [client, server] = self.ends.each_mut().map(|end| &mut end.session);
            assert!(elapsed < limit, "the handshake hangs: {client:?}, {server:?}");
            assert!(elapsed < server_limit || server.is_open() || server.closed().is_some());
            if elapsed >= timeout && !client.is_open() {
                client.close(Error::new(ErrorKind::TimedOut, "the client's deadline has passed"));
            }
            for side in [CLIENT, SERVER] {
                self.receive(side)?;
                self.act(side)?;
                self.transmit(side);
            }
        }
        Ok(())
    }

    fn receive(&mut self, side: usize) -> Result<()> {
        let now = self.world.age();
        while self.ends[side].incoming.front().is_some_and(|&(arrival, _)| arrival <= now) {
            let End { session, incoming, .. } = &mut self.ends[side];
            match incoming.pop_front().unwrap().1 {
                Some(bytes) => session.handle_input(&bytes),
                None => session.handle_eof(),
            }
            while let Some(event) = self.ends[side].session.poll_event() {
                self.handle(side, event)?;
            }
        }
        Ok(())
    }

    fn handle(&mut self, side: usize, event: Event) -> Result<()> {
        let end = &mut self.ends[side];
        let host = &mut self.hosts[end.host];
        match (side, event) {
            (CLIENT, Event::Welcomed) => {
                let (peer, record) = host.worker.offer(&self.settings.peer)?;
                end.peer = Some(peer);
                end.session.offer(record)?;
            }
            (CLIENT, Event::Offered) => {
                host.worker.join(end.peer.unwrap(), &end.session.take_record().unwrap())?;
                end.session.confirm()?;
            }
            (SERVER, Event::Offered) => {
                let delay =
                    if let Some(Mishap::SlowAccept(it)) = self.mishap { it } else { LATENCY };
                self.accept_at = Some(self.world.age() + delay);
            }
            (SERVER, Event::Opened) => assert!(self.ends[CLIENT].session.is_open()),
            (_, Event::Asked(question, Query::LookUp(name))) if name == KEY_NAME => {
                end.session.answer(question, Some(host.grant.pack()));
            }
            (_, Event::Answered) => {
                end.key = end.session.take_answer(end.question.unwrap()).unwrap();
            }
            (_, event) => panic!("side {side} did not expect {event:?}"),
        }
        Ok(())
    }

    /// Does what is due by the clock.
    fn act(&mut self, side: usize) -> Result<()> {
        let (now, timeout, end) = (self.world.age(), self.settings.timeout, &mut self.ends[side]);
        if now >= end.next_tick {
            end.next_tick += Session::tick_period(timeout);
            end.session.handle_tick(timeout);
        }
        if side == SERVER
            && self.accept_at.take_if(|at| *at <= now).is_some()
            && end.session.closed().is_none()
        {
            let worker = &mut self.hosts[end.host].worker;
            let (peer, record) = worker.offer(&self.settings.peer)?;
            end.peer = Some(peer);
            worker.join(peer, &end.session.take_record().unwrap())?;
            end.session.offer(record)?;
        }
        if end.question.is_none() {
            end.question = end.session.ask(&Query::LookUp(KEY_NAME.into()));
        }
        Ok(())
    }

    fn transmit(&mut self, side: usize) {
        while let output @ [_, ..] = self.ends[side].session.output() {
            let len = output.len().min(self.random.choice([7, 60, 1460, 1460]).unwrap());
            let segment = output[..len].to_vec();
            self.ends[side].session.consume_output(len);
            self.bytes_carried += len;
            match self.mishap {
                Some(Mishap::Reset(after)) if self.bytes_carried > after => {
                    [CLIENT, SERVER].into_iter().for_each(|side| self.send(side, None));
                }
                _ => self.send(side, Some(segment)),
            }
        }
        let end = &mut self.ends[side];
        if end.session.closed().is_some() && !std::mem::replace(&mut end.has_shut_down, true) {
            self.send(side, None);
        }
    }

    fn send(&mut self, from: usize, segment: Option<Vec<u8>>) {
        if self.is_partitioned() {
            return;
        }
        let mut delay = LATENCY + self.weather.straggle.mul_f64(self.random.f64());
        let mut timeout = RTO;
        while self.random.f64() < self.weather.loss && timeout < MAX_RTO {
            delay += timeout;
            timeout *= 2;
        }
        // A segment that is due sooner than the one before it waits behind that one.
        self.ends[1 - from].incoming.push_back((self.world.age() + delay, segment));
    }

    /// TCP needs both directions, so a cut in either stalls it.
    fn is_partitioned(&self) -> bool {
        let [a, b] = self.ends.each_ref().map(|end| self.settings.gid(end.host));
        self.weather.cuts.iter().any(|&cut| cut == (a, b) || cut == (b, a))
    }

    /// Checks that each end has failed only for a cause, and with the error for that cause.
    fn judge(&self) {
        let is_slow = self.weather.loss > 0.0
            || self.is_partitioned()
            || matches!(self.mishap, Some(Mishap::SlowAccept(_)));
        let is_stranger = matches!(self.mishap, Some(Mishap::WrongSecret(_)));
        let is_reset = matches!(self.mishap, Some(Mishap::Reset(_)));
        for error in self.ends.iter().filter_map(|end| end.session.closed()) {
            let has_cause = match error.kind() {
                ErrorKind::PermissionDenied => is_stranger,
                // A refusal for a timeout reaches the other end as `Unreachable`.
                ErrorKind::TimedOut | ErrorKind::Unreachable => is_slow,
                ErrorKind::PeerFailed => is_slow || is_stranger || is_reset,
                _ => false,
            };
            assert!(has_cause, "{error}, with {:?}", self.mishap);
        }
        assert!(!is_stranger || self.ends[SERVER].peer.is_none(), "a stranger got queue pairs");
    }

    fn finish(self) -> Result<bool> {
        let is_connected = self.ends.iter().all(|end| end.key.is_some());
        for [end, other] in
            [[CLIENT, SERVER], [SERVER, CLIENT]].map(|it| it.map(|side| &self.ends[side]))
        {
            match (end.peer, &end.key) {
                (Some(peer), Some(key)) if is_connected => {
                    Host::add_link(self.hosts, [end.host, other.host], peer, key)?;
                }
                (Some(peer), _) => self.hosts[end.host].worker.abort(peer)?,
                (None, _) => {}
            }
        }
        Ok(is_connected)
    }
}
