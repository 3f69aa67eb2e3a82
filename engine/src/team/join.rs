//! Finding the hub, and taking a seat there.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bellpull_base::clock::Stopwatch;
use bellpull_base::{ErrorExt, error, text};
use nix::errno::Errno;

use super::hub::{Hub, SPARE_PEERS};
use super::launcher::RankInfo;
use super::member::Member;
use super::{Team, TeamOptions};
use crate::engine::FOR_EVER;
use crate::wire::{Note, Step};
use crate::{
    Engine, Error, ErrorKind, ListenOptions, PeerId, PeerOptions, Result, Secret, Server, Worker,
    WorkerOptions,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// The pause between looks for rank 0 doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// A process on its way into a team.
struct Newcomer<'a> {
    info: &'a RankInfo,
    worker: Worker,
    listen: ListenOptions,
    /// For connections that carry no operations of this side's.
    idle: PeerOptions,
}

struct Seat {
    team: u64,
    hub: PeerId,
    hub_ip: IpAddr,
    server: Server,
}

impl Team {
    /// Joins the team that `options`, or else the launcher, describe. It returns when every rank
    /// has joined.
    pub fn join(engine: &Engine, options: &TeamOptions) -> Result<Self> {
        let info = RankInfo::find(options, &|name| text::variable(name, |text| Ok(text.into())))?;
        let timeout = match options.timeout {
            Some(timeout) => Some(timeout),
            None => text::variable("BELLPULL_TEAM_TIMEOUT", text::duration)?,
        };
        let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT).min(FOR_EVER);
        if timeout.is_zero() {
            return Err(error!(InvalidInput, "the team's timeout is 0, which no rank can meet"));
        }

        let own = options.peer.secret.as_ref().map_or(&[][..], |secret| &secret.0);
        let secret = Some(Secret::new([b"team ", info.job.as_bytes(), b"\0", own].concat())?);
        let peer = PeerOptions { secret: secret.clone(), ..options.peer.clone() };
        let max_peers = info.size as u32 + SPARE_PEERS;
        let mut newcomer = Newcomer {
            info: &info,
            worker: engine.worker_with(&WorkerOptions { max_peers, ..WorkerOptions::default() })?,
            listen: ListenOptions { secret, ..ListenOptions::default() },
            idle: PeerOptions { depth: 8, queue_pairs: 1, ..peer.clone() },
        };
        let mut hub_server = None;
        if info.rank == 0 {
            let listener = info.venue.listen(engine, &info.job, &newcomer.listen)?;
            hub_server = Some(Hub::start(listener, info.size, &newcomer.idle)?);
        }
        let Seat { team, hub, hub_ip, server } = match &hub_server {
            Some(hub) => newcomer.sit_at_home(hub.local_addr())?,
            None => newcomer.search(timeout)?,
        };

        let mut member = Member {
            team,
            rank: info.rank,
            size: info.size,
            timeout,
            worker: newcomer.worker,
            hub,
            hub_ip,
            peers: vec![None; info.size],
            peer_options: peer,
            failure: None,
            _server: server,
            _hub_server: hub_server,
        };
        member.meet(Step::Join)?;
        Self::new(member)
    }
}

impl Newcomer<'_> {
    fn sit_at_home(&mut self, mut address: SocketAddr) -> Result<Seat> {
        if address.ip().is_unspecified() {
            let ipv6 = std::net::Ipv6Addr::LOCALHOST.into();
            address.set_ip(if address.is_ipv4() { [127, 0, 0, 1].into() } else { ipv6 });
        }
        self.sit(address)?
    }

    /// Tries each address at which the hub may be, until it is there.
    fn search(&mut self, timeout: Duration) -> Result<Seat> {
        let RankInfo { venue, job, .. } = self.info;
        let (stopwatch, ports) = (Stopwatch::start(), venue.ports(job));
        let mut pause = Duration::from_millis(1);
        // Anything says more than that nobody listens.
        let mut clue = None;
        loop {
            let ips = venue.resolve().map_err(|error| clue = Some(error)).unwrap_or_default();
            let addresses = ports.iter().flat_map(|&port| ips.iter().map(move |&ip| (ip, port)));
            for address in addresses.take_while(|_| stopwatch.elapsed() < timeout) {
                match self.sit(address.into())? {
                    Ok(seat) => return Ok(seat),
                    Err(error) if error.raw_os_error() == Some(Errno::ECONNREFUSED as i32) => {}
                    Err(error)
                        if error.kind() == ErrorKind::PermissionDenied && ports.len() == 1 =>
                    {
                        return Err(error.remedy("another job meets there, or the secrets differ"));
                    }
                    Err(error) => clue = Some(error),
                }
            }
            let Some(left) = timeout.checked_sub(stopwatch.elapsed()) else {
                let error = error!(
                    TimedOut,
                    "rank 0 was not found in {timeout:?} at {venue}, on TCP ports {ports:?}"
                );
                return Err(match clue {
                    Some(clue) => error.remedy(clue),
                    None => error.remedy("check that it runs there, or set BELLPULL_RENDEZVOUS"),
                });
            };
            std::thread::sleep(pause.min(left));
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    /// The inner error is why the hub is not at `address` now. The outer is final.
    fn sit(&mut self, address: SocketAddr) -> Result<Result<Seat>> {
        let hub = match self.worker.connect_with(address, &self.idle) {
            Ok(hub) => hub,
            Err(error) => return Ok(Err(error)),
        };
        let (engine, &RankInfo { rank, size, ref venue, .. }) =
            (self.worker.engine().clone(), self.info);
        let max_peers = size as u32 + SPARE_PEERS;
        let worker = WorkerOptions { max_peers, max_outstanding: 1024, ..WorkerOptions::default() };
        let listener = engine.listen_with((venue.bind_for_peers(address.ip()), 0), &self.listen)?;
        let server = listener.serve_with(&worker, &self.idle)?;

        let port = server.local_addr().port();
        let hello = Note::Hello { rank: rank as u32, size: size as u32, port };
        let mut peer = self.worker.peer(hub)?;
        let answer = peer
            .send_message(&hello.to_bytes())
            .and_then(|()| peer.receive_message(engine.timeout()));
        match answer.ok().flatten().map(|bytes| Note::from_bytes(&bytes)).transpose()? {
            Some(Note::Welcome { team }) => {
                self.worker.peer(hub)?.set_name("rank 0".into());
                Ok(Ok(Seat { team, hub, hub_ip: address.ip(), server }))
            }
            Some(Note::Refused(why)) => {
                Err(error!(InvalidInput, "rank 0 at {address} refused: {why}"))
            }
            Some(Note::Failed(why)) => Err(team_failed(why)),
            _ => {
                self.worker.abort(hub)?;
                Ok(Err(error!(
                    Unreachable,
                    "the team at {address} has formed without this process"
                )))
            }
        }
    }
}

pub(super) fn team_failed(why: impl std::fmt::Display) -> Error {
    error!(PeerFailed, "the team has failed: {why}")
}
