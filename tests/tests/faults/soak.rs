//! Mixed operations, connections and kills, under which a process must not grow.
//!
//! One server and one worker on each device live throughout. After each round the process must
//! have the descriptors and threads that it had, and in the last quarter of the run no more memory
//! than in the second.

use std::thread;
use std::time::{Duration, Instant};

use bellpull::{BufferPool, ErrorKind, Path, Reduce, Signal, Worker};
use bellpull_tests::{Outcome, assert_same, cases, devices, pattern};
use fastrand::Rng;

use crate::Cases;
use crate::child::{Child, stream};
use crate::rig::{ALL, Setting, Site, Visit, disconnection, until};
use crate::usage::{self, leaks_nothing};
use crate::wire::Wire;

pub const CASES: Cases = cases![each_kind_of_round_gives_back_what_it_took];

type Round = fn(&mut Station, &mut Rng) -> Outcome;

const ROUNDS: [Round; 4] =
    [Station::visit, Station::lose_origin, Station::lose_target, Station::rubbish];

/// What is measured, and by how much it may grow: buffers and tables reach their sizes by chance.
type Gauge = (&'static str, fn() -> usize, usize);

const GAUGES: [Gauge; 3] = [
    ("heap bytes", usage::heap, 128 << 10),
    ("resident bytes", usage::resident, 4 << 20),
    ("mappings", usage::mappings, 16),
];

struct Station {
    setting: Setting,
    site: Site,
    worker: Worker,
    pool: BufferPool,
    /// The signal for the next process that is lost.
    signal: libc::c_int,
}

impl Station {
    fn new(device: &str) -> Outcome<Self> {
        let setting =
            Setting { timeout: Duration::from_secs(5), ..Setting::new(device, Path::Auto) };
        let (site, worker) = (setting.site()?, setting.worker()?);
        let pool = worker.engine().create_buffers(4, 4096)?;
        Ok(Self { setting, site, worker, pool, signal: libc::SIGKILL })
    }

    fn run(&mut self, round: Round, random: &mut Rng) -> Outcome {
        leaks_nothing(self.setting.device.clone(), || {
            round(self, random)?;
            until("the server is alone", || self.site.server.clients() == 0);
            Ok(())
        })
    }

    fn either_path(&self, random: &mut Rng) -> Setting {
        Setting {
            path: if random.bool() { Path::Rdma } else { Path::Auto },
            ..self.setting.clone()
        }
    }

    fn visit(&mut self, random: &mut Rng) -> Outcome {
        let path = self.either_path(random).path;
        let (id, grant) =
            (self.worker.connect(self.site.address())?, self.site.memory.grant(.., ALL)?);
        let mut peer = self.worker.peer(id)?;
        peer.set_path(path)?;
        let key = peer.unpack(&grant.pack())?;
        for _ in 0..20 {
            let len = 1 << random.u32(..17) | random.usize(..64);
            let (data, mut found) = (pattern(random.u64(..), len), vec![0; len]);
            peer.put_with_signal(&key, 64, &data, Signal::set(&key, 0, 1)).wait()?;
            peer.get(&key, 64, &mut found).wait()?;
            assert_same(&found, &data, "what was put");
            peer.accumulate(&key, 0, Reduce::Sum, &[2u64; 4]).wait()?;
            assert_eq!(peer.fetch_add(&key, 0, 1).wait()?, 3);
            peer.send_message(&data[..len.min(4096)])?;
        }
        while let Some(buffer) = self.pool.take().filter(|_| random.u8(..8) != 0) {
            drop(peer.get(&key, 0, buffer).start()?);
        }
        if random.bool() { self.worker.close(id) } else { self.worker.abort(id) }?;
        self.worker.arm();
        assert_eq!(self.pool.available(), 4);
        Ok(grant.revoke()?)
    }

    fn lose_origin(&mut self, random: &mut Rng) -> Outcome {
        let mut child = Child::origin(&self.either_path(random), &[self.site.address()])?;
        assert_eq!(child.line()?, "putting");
        until("the server has it", || self.site.server.clients() == 1);
        child.signal(self.signal);
        until("the server has let it go", || self.site.server.clients() == 0);
        Ok(())
    }

    fn lose_target(&mut self, random: &mut Rng) -> Outcome {
        let (child, address) = Child::target(&self.either_path(random))?;
        let visits = [Visit::new(&mut self.worker, address)?];
        stream(&mut self.worker, &visits, || child.signal(self.signal));
        assert_eq!(disconnection(&mut self.worker, visits[0].id)?.kind(), ErrorKind::PeerFailed);
        Ok(self.worker.abort(visits[0].id)?)
    }

    fn rubbish(&mut self, random: &mut Rng) -> Outcome {
        let mut wire = Wire::connect(self.site.address())?;
        wire.send(&[&b"junk"[..], &pattern(random.u64(..), random.usize(12..999))].concat())?;
        wire.assert_refused("does not speak")
    }
}

fn each_kind_of_round_gives_back_what_it_took(setting: &Setting) -> Outcome {
    let (mut station, mut random) = (Station::new(&setting.device)?, Rng::with_seed(1));
    ROUNDS.repeat(4).into_iter().try_for_each(|round| station.run(round, &mut random))
}

pub fn run(time: Duration) -> Outcome {
    let mut stations =
        devices().iter().map(|name| Station::new(name)).collect::<Outcome<Vec<_>>>()?;
    let (mut random, mut peaks) = (Rng::with_seed(1), [[0; 4]; GAUGES.len()]);
    let (start, mut rounds) = (Instant::now(), 0);
    while let quarter @ ..4 = (4.0 * start.elapsed().div_duration_f64(time)) as usize {
        let (began, index) = (Instant::now(), random.usize(..stations.len()));
        // A stop takes the whole timeout to show, so it is rare.
        stations[index].signal = if random.u8(..100) == 0 { libc::SIGSTOP } else { libc::SIGKILL };
        stations[index].run(ROUNDS[random.usize(..ROUNDS.len())], &mut random)?;
        rounds += 1;
        for (peaks, (_, measure, _)) in peaks.iter_mut().zip(GAUGES) {
            peaks[quarter] = measure().max(peaks[quarter]);
        }
        // It leaves most of the host to others.
        thread::sleep((4 * began.elapsed()).min(Duration::from_millis(500)));
    }

    let (descriptors, threads) = (usage::descriptors(), usage::threads());
    println!("{rounds} rounds, each leaving {descriptors} descriptors and {threads} threads");
    for (peaks, (name, ..)) in peaks.iter().zip(GAUGES) {
        println!("{name}, the most in each quarter: {peaks:?}");
    }
    for (peaks, (name, _, slack)) in peaks.iter().zip(GAUGES) {
        assert!(peaks[3] > 0, "the run was too short to judge");
        assert!(peaks[3] <= peaks[1] + slack, "{name} grew by more than {slack}");
    }
    Ok(())
}
