//! rdma_cm between three devices, on a virtual clock and a hostile network.
//!
//! A seed decides the weather, what each application does and when, and which hosts die. Each end
//! keeps a record, against which its peer's events are judged.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bellpull_base::simulation::{Simulation, Weather};
use bellpull_roce::cm::{
    self, Agreement, Channel, Cm, Event, Id, IdOptions, MAX_SERVICE_TIME, MAX_SILENCE, Readiness,
    State, Terms, reason,
};
use bellpull_roce::{Device, Options, Progress};
use fastrand::Rng;

use crate::host::Plain;

const HOSTS: usize = 3;
const SERVICE: u16 = 7471;
/// A simulation's timers expire up to 50 ms late, and so may each of a message's tries.
const SLACK: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
struct Flag(AtomicBool);

impl Readiness for Flag {
    fn set(&self, is_ready: bool) {
        assert_ne!(self.0.swap(is_ready, Relaxed), is_ready);
    }
}

struct Host {
    device: Device<Plain>,
    channel: Channel,
    flag: Arc<Flag>,
    ends: BTreeMap<Id, End>,
}

/// An application's view of one end.
#[derive(Debug)]
struct End {
    /// The index of its record.
    call: usize,
    is_client: bool,
    heard: Vec<&'static str>,
    /// Since when it has been in its state.
    since: (State, Duration),
}

/// What is known of one attempt to connect.
#[derive(Debug, Default)]
struct Call {
    asked: Terms,
    /// The runs of a host that it has been delivered to.
    delivered_to: Vec<usize>,
    granted: Vec<(Terms, Agreement)>,
    is_confirmed: bool,
}

struct Story<'a> {
    world: &'a Simulation,
    random: Rng,
    ips: [IpAddr; HOSTS],
    hosts: Vec<Host>,
    /// A number for each host, which changes when it restarts.
    runs: [usize; HOSTS],
    calls: Vec<Call>,
    tally: &'a mut BTreeMap<&'static str, u32>,
}

impl Host {
    fn start(ip: IpAddr, udp_port: u16) -> Self {
        let mut options = Options::default();
        (options.address, options.progress) = (Some((ip, udp_port).into()), Progress::Manual);
        let (device, flag) = (Device::open(Plain::default(), &options).unwrap(), Arc::default());
        let channel = device.lock().cm().open_channel(Arc::<Flag>::clone(&flag));
        let host = Self { device, channel, flag, ends: BTreeMap::new() };
        host.cm(|cm| {
            let listener = cm.create_id(channel, IdOptions::default()).unwrap();
            cm.bind(listener, (ip, SERVICE).into()).unwrap();
            cm.listen(listener, 2).unwrap();
        });
        host
    }

    fn cm<T>(&self, call: impl FnOnce(&mut Cm<'_>) -> T) -> T {
        call(&mut self.device.lock().cm())
    }
}

impl Story<'_> {
    fn restart(&mut self, host: usize) {
        let udp_port = self.random.choice([4791, 5000, 5001]).unwrap();
        self.runs[host] = self.runs.iter().max().unwrap() + 1;
        let started = Host::start(self.ips[host], udp_port);
        match self.hosts.get_mut(host) {
            Some(dead) => *dead = started,
            None => self.hosts.push(started),
        }
    }

    fn invent_terms(&mut self, call: usize, room: usize) -> Terms {
        let random = &mut self.random;
        let mut private_data: Vec<_> =
            std::iter::repeat_with(|| random.u8(..)).take(room).collect();
        private_data[..8].copy_from_slice(&call.to_be_bytes());
        Terms {
            // Now and then one that another connection has, which makes that stale.
            qpn: if random.u8(..8) == 0 { 2 } else { random.u32(3..1 << 24) },
            qkey: 0,
            responder_resources: random.u8(..),
            initiator_depth: random.u8(..),
            retries: if room == cm::MAX_REQUEST_DATA { random.u8(..8) } else { 0 },
            rnr_retries: random.u8(..8),
            flow_control: random.bool(),
            srq: random.bool(),
            private_data,
        }
    }

    fn connect(&mut self, from: usize, to: SocketAddr, qpn: Option<u32>) -> Id {
        let call = self.calls.len();
        let mut asked = self.invent_terms(call, cm::MAX_REQUEST_DATA);
        asked.qpn = qpn.unwrap_or(asked.qpn);
        let host = &mut self.hosts[from];
        let id = host.cm(|cm| {
            let id = cm.create_id(host.channel, IdOptions::default()).unwrap();
            cm.resolve(id, None, to).unwrap();
            cm.connect(id, &asked).map(|()| id).unwrap()
        });
        let since = (State::ReqSent, self.world.age());
        host.ends.insert(id, End { call, is_client: true, heard: Vec::new(), since });
        self.calls.push(Call { asked, ..Call::default() });
        id
    }

    /// Does what an end's peer is waiting for, if anything.
    fn agree(&mut self, host: usize, id: Id) {
        let call = self.hosts[host].ends[&id].call;
        let granted = self.invent_terms(call, cm::MAX_ACCEPT_DATA);
        let record = &mut self.calls[call];
        self.hosts[host].cm(|cm| match cm.state(id).unwrap() {
            State::ReqReceived => {
                cm.accept(id, &granted).unwrap();
                record.granted.push((granted, cm.agreement(id).unwrap()));
            }
            State::RepReceived => {
                cm.establish(id).unwrap();
                record.is_confirmed = true;
            }
            State::DreqReceived => cm.disconnect(id).unwrap(),
            _ => {}
        });
    }

    fn act(&mut self, may_die: bool) {
        let host = self.random.usize(..HOSTS);
        let id = self.random.choice(self.hosts[host].ends.keys()).copied();
        match (self.random.u8(..32), id) {
            (0..14, Some(id)) => self.agree(host, id),
            (14, Some(id)) => {
                _ = self.hosts[host].cm(|cm| cm.reject(id, reason::CONSUMER_DEFINED, b"no"))
            }
            (15 | 16, Some(id)) => self.hosts[host].cm(|cm| cm.disconnect(id)).unwrap(),
            (17, Some(id)) => {
                self.hosts[host].cm(|cm| cm.destroy_id(id));
                self.hosts[host].ends.remove(&id);
            }
            (18, _) if may_die => self.restart(host),
            (19..23, _) => {
                let port = if self.random.u8(..8) == 0 { SERVICE + 1 } else { SERVICE };
                let to = self.ips[self.random.usize(..HOSTS)];
                self.connect(host, (to, port).into(), None);
            }
            _ => {
                let millis = self.random.choice([0, 1, 40, 300]).unwrap();
                self.wait(Duration::from_millis(millis), false);
            }
        }
    }

    /// Lets time pass. An `eager` application agrees to everything at once.
    fn wait(&mut self, time: Duration, eager: bool) {
        let end = self.world.age() + time;
        while self.world.age() <= end {
            self.world.idle();
            for host in 0..HOSTS {
                self.hosts[host].device.poll();
                while self.hosts[host].flag.0.load(Relaxed) {
                    let channel = self.hosts[host].channel;
                    let (id, event) = self.hosts[host].cm(|cm| cm.next_event(channel)).unwrap();
                    self.judge(host, id, event);
                    if eager {
                        self.agree(host, id);
                    }
                }
                self.check_deadlines(host);
            }
        }
    }

    fn judge(&mut self, host: usize, id: Id, event: Event) {
        if let Event::Request { terms, .. } = &event {
            let call = usize::from_be_bytes(*terms.private_data.first_chunk().unwrap());
            let record = &mut self.calls[call];
            assert_eq!(*terms, record.asked);
            assert!(!record.delivered_to.contains(&self.runs[host]), "a request came twice");
            record.delivered_to.push(self.runs[host]);
            let since = (State::ReqReceived, self.world.age());
            let end = End { call, is_client: false, heard: Vec::new(), since };
            assert!(self.hosts[host].ends.insert(id, end).is_none());
        }
        let ours = self.hosts[host].cm(|cm| cm.agreement(id)).unwrap();
        let end = self.hosts[host].ends.get_mut(&id).unwrap();
        let record = &self.calls[end.call];
        let (word, may_follow): (_, &[_]) = match &event {
            Event::Request { .. } => ("request", &[""]),
            Event::Reply(terms) => {
                let (_, theirs) = record.granted.iter().find(|(it, _)| it == terms).unwrap();
                assert_mirrored(&ours, theirs, &record.asked, terms);
                ("reply", &[""])
            }
            Event::Established => {
                assert!(record.is_confirmed && !end.is_client);
                ("established", &["request"])
            }
            Event::Rejected { reason: reason::STALE_CONNECTION, .. } => {
                ("stale", &["", "request", "reply", "established"])
            }
            Event::Rejected { .. } => ("rejected", &["", "request", "reply", "established"]),
            Event::Unreachable(_) => ("unreachable", &["", "request"]),
            Event::Disconnected { timed_out: true } => ("abandoned", &["reply", "established"]),
            // Straight after the request, if the RTU was lost.
            Event::Disconnected { .. } => ("disconnected", &["request", "reply", "established"]),
            Event::TimewaitExit => ("timewait", &["disconnected", "abandoned"]),
            other => panic!("{other:?}"),
        };
        assert!(may_follow.contains(end.heard.last().unwrap_or(&"")), "{event:?} after {end:?}");
        end.heard.push(word);
        *self.tally.entry(word).or_default() += 1;
        if word == "reply" && ours.path.dlid == 0 {
            *self.tally.entry("through port 4791").or_default() += 1;
        }
    }

    fn check_deadlines(&mut self, host: usize) {
        let (Host { device, ends, .. }, now) = (&mut self.hosts[host], self.world.age());
        let mut nic = device.lock();
        let cm = nic.cm();
        for (&id, end) in ends {
            let state = cm.state(id).unwrap();
            if state != end.since.0 {
                end.since = (state, now);
            }
            let limit = match state {
                State::ReqSent | State::RepSent => MAX_SERVICE_TIME + MAX_SILENCE,
                State::DreqSent | State::Timewait => MAX_SILENCE,
                _ => continue,
            };
            assert!(now - end.since.1 < limit + SLACK, "{end:?} still waits at {now:?}");
        }
    }

    fn ends(&self) -> Vec<(usize, Id)> {
        let of = |host: usize| self.hosts[host].ends.keys().map(move |&id| (host, id));
        (0..HOSTS).flat_map(of).collect()
    }

    fn state(&self, (host, id): (usize, Id)) -> State {
        self.hosts[host].cm(|cm| cm.state(id)).unwrap()
    }

    fn tell(&mut self) {
        (0..HOSTS).for_each(|host| self.restart(host));
        let loss = self.random.choice([0.0, 0.0, 0.1, 0.4, 0.9]).unwrap();
        let [duplication, reordering] = [(); 2].map(|()| self.random.choice([0.0, 0.3]).unwrap());
        let straggle = Duration::from_millis(150);
        self.world.change_weather(|it| {
            *it = Weather { loss, duplication, reordering, straggle, ..it.clone() }
        });
        let may_die = self.random.bool();
        (0..150).for_each(|_| self.act(may_die));

        // Once the applications have had their say, nobody is left waiting.
        for (host, id) in self.ends() {
            self.agree(host, id);
            if self.random.bool() {
                self.hosts[host].cm(|cm| cm.disconnect(id)).unwrap();
            }
        }
        self.wait(3 * (MAX_SILENCE + SLACK), true);
        let mut established = vec![0; self.calls.len()];
        for end @ (host, id) in self.ends() {
            let state = self.state(end);
            assert!(matches!(state, State::Established | State::Closed), "{state:?}");
            established[self.hosts[host].ends[&id].call] += u8::from(state == State::Established);
        }
        if loss == 0.0 && !may_die {
            assert!(!established.contains(&1), "one end of a connection is left alone");
        }

        self.world.change_weather(|it| *it = Weather::default());
        for host in 0..HOSTS {
            let id = self.connect(host, (self.ips[(host + 1) % HOSTS], SERVICE).into(), Some(1));
            self.wait(Duration::from_millis(1), true);
            let is_stale = self.hosts[host].ends[&id].heard == ["stale"];
            assert!(self.state((host, id)) == State::Established || is_stale);
        }
        for host in &mut self.hosts {
            host.cm(|cm| cm.close_channel(host.channel));
            host.ends.clear();
            assert!(!host.flag.0.load(Relaxed));
        }
        self.wait(2 * (MAX_SILENCE + SLACK), false);
        assert!(self.hosts.iter().all(|host| host.cm(|cm| cm.is_empty())), "something is left");
    }
}

fn assert_mirrored(client: &Agreement, server: &Agreement, asked: &Terms, granted: &Terms) {
    let (there, back) = (client.path, server.path);
    assert_eq!(
        (there.source, there.destination, there.mtu),
        (back.destination, back.source, back.mtu)
    );
    assert_eq!((there.dest_qp, back.dest_qp), (granted.qpn, asked.qpn));
    assert_eq!((client.send_psn, client.recv_psn), (server.recv_psn, server.send_psn));
    assert_eq!(client.initiator_depth, server.responder_resources);
    assert_eq!(client.responder_resources, server.initiator_depth);
    assert_eq!([client.retries, server.retries], [asked.retries; 2]);
    assert_eq!((client.rnr_retries, server.rnr_retries), (granted.rnr_retries, asked.rnr_retries));
    assert_eq!(client.ack_timeout, server.ack_timeout);
}

/// Returns a digest of its packets.
fn tell(seed: u64, tally: &mut BTreeMap<&'static str, u32>) -> u64 {
    Simulation::run(seed, |world| {
        let mut random = Rng::with_seed(seed);
        let is_ipv6 = random.bool();
        let ips = std::array::from_fn(|host| match is_ipv6 {
            true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1 + host as u16).into(),
            false => Ipv4Addr::new(192, 0, 2, 1 + host as u8).into(),
        });
        let (hosts, runs, calls) = Default::default();
        Story { world, random, ips, hosts, runs, calls, tally }.tell();
        world.history()
    })
}

/// `BELLPULL_SEEDS=0..10000` chooses others.
#[test]
fn both_ends_agree_every_wait_ends_and_nothing_is_left() {
    let seeds = std::env::var("BELLPULL_SEEDS").unwrap_or("0..40".into());
    let (start, end) = seeds.split_once("..").expect("BELLPULL_SEEDS is like 0..1000");
    let (seeds, mut tally) = (start.parse().unwrap()..end.parse().unwrap(), BTreeMap::new());
    for seed in seeds.clone() {
        println!("seed {seed}");
        tell(seed, &mut tally);
    }
    println!("{tally:#?}");
    assert!(tally.len() == 10 || seeds.count() < 40, "the stories have gone tame");
}

#[test]
fn a_seed_tells_the_same_story_twice() {
    let [first, again, other] = [1, 1, 2].map(|seed| tell(seed, &mut BTreeMap::new()));
    assert!(first == again && first != other);
}
