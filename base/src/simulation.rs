//! A clock, random numbers and a datagram network in memory, which all follow from one seed.
//!
//! With the `simulation` feature, a test can put its thread in a [`Simulation`]. Then
//! [`clock`](crate::clock), [`os::random`](crate::os::random) and the sockets of software devices
//! all use it, so that a run repeats exactly.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv6Addr, SocketAddrV6};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{fmt, mem};

/// Each look at the clock takes this long, so that a loop which watches it comes to an end.
const CLOCK_READ: Duration = Duration::from_micros(1);
const LATENCY: Duration = Duration::from_micros(5);
/// While nothing is sent, each idle step of the clock is twice the last, within these bounds. So a
/// timer expires late by no more than its own length, although the simulation knows of no timers.
const STRIDES: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(50));

thread_local! {
    static CURRENT: RefCell<Option<Simulation>> = const { RefCell::new(None) };
}

/// What the network does to packets. Each chance is from 0 to 1, and the default does nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weather {
    /// The chance that a packet is dropped.
    pub loss: f64,
    /// The chance that it arrives once more, later.
    pub duplication: f64,
    /// The chance that it is held back, so that later ones pass it.
    pub reordering: f64,
    /// The chance that one of its bits is flipped.
    pub corruption: f64,
    /// The longest that a packet is held back.
    pub straggle: Duration,
    /// Nothing passes from the first address of such a pair to the second.
    pub cuts: Vec<(Ipv6Addr, Ipv6Addr)>,
}

/// The simulated world of one thread. Clones share it.
///
/// A device that is opened in it must have manual progress, and an address and port of its own.
#[derive(Clone)]
pub struct Simulation(Rc<RefCell<State>>);

struct State {
    now: Instant,
    stride: Duration,
    random: fastrand::Rng,
    weather: Weather,
    /// By destination, time of arrival and order of sending: each packet's source and bytes.
    in_flight: BTreeMap<(SocketAddrV6, Instant, u64), (SocketAddrV6, Vec<u8>)>,
    sent: u64,
    history: DefaultHasher,
    epoch: Instant,
    others: Rc<dyn Fn()>,
}

impl Simulation {
    /// Runs `story` with this thread in a new world.
    #[cfg(feature = "simulation")]
    pub fn run<T>(seed: u64, story: impl FnOnce(&Self) -> T) -> T {
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                CURRENT.take();
            }
        }
        let epoch = Instant::now();
        let simulation = Self(Rc::new(RefCell::new(State {
            now: epoch,
            stride: STRIDES.0,
            random: fastrand::Rng::with_seed(seed),
            weather: Weather::default(),
            in_flight: BTreeMap::new(),
            sent: 0,
            history: DefaultHasher::new(),
            epoch,
            others: Rc::new(|| ()),
        })));
        CURRENT.set(Some(simulation.clone()));
        let _leave = Leave;
        story(&simulation)
    }

    /// The calling thread's simulation. Without the feature, this is the constant `None`.
    #[inline(always)]
    pub fn current() -> Option<Self> {
        if cfg!(feature = "simulation") {
            CURRENT.try_with(|it| it.borrow().clone()).ok()?
        } else {
            None
        }
    }

    /// Changes the weather, for the packets that are sent from now on.
    pub fn change_weather(&self, change: impl FnOnce(&mut Weather)) {
        change(&mut self.0.borrow_mut().weather);
    }

    /// Sets what other threads would do while this one is [`idle`](Self::idle), such as driving
    /// devices.
    pub fn meanwhile(&self, others: impl Fn() + 'static) {
        let previous = mem::replace(&mut self.0.borrow_mut().others, Rc::new(others));
        // Dropped outside the borrow: the closure may own devices, which read the clock as they
        // close.
        drop(previous);
    }

    /// Lets time pass, at most until the next packet arrives, and gives the others their turn.
    pub fn idle(&self) {
        let others = {
            let state = &mut *self.0.borrow_mut();
            let arrivals = state.in_flight.keys().map(|&(_, at, _)| at);
            let next = arrivals.filter(|&at| at > state.now);
            state.now = next.fold(state.now + state.stride, Instant::min);
            state.stride = (2 * state.stride).min(STRIDES.1);
            state.others.clone()
        };
        others();
    }

    /// How long the world has existed.
    pub fn age(&self) -> Duration {
        let state = self.0.borrow();
        state.now - state.epoch
    }

    /// A digest of the time, the ends, the length and the base header of every packet so far.
    pub fn history(&self) -> u64 {
        self.0.borrow().history.finish()
    }

    pub(crate) fn now(&self) -> Instant {
        let mut state = self.0.borrow_mut();
        state.now += CLOCK_READ;
        state.now
    }

    pub(crate) fn random(&self) -> u64 {
        self.0.borrow_mut().random.u64(..)
    }

    /// Gives the network a packet, from its base header to its ICRC.
    pub fn send(&self, source: SocketAddrV6, destination: SocketAddrV6, packet: &[u8]) {
        let state = &mut *self.0.borrow_mut();
        // Later headers hold addresses in memory, which the kernel chooses.
        let seen = (state.now - state.epoch, source, destination, packet.len(), packet.get(..12));
        seen.hash(&mut state.history);
        state.stride = STRIDES.0;

        let State { random, weather, .. } = state;
        if weather.cuts.contains(&(*source.ip(), *destination.ip())) || random.f64() < weather.loss
        {
            return;
        }
        for copy in 0..1 + u8::from(random.f64() < weather.duplication) {
            let mut due = state.now + LATENCY;
            if copy > 0 || random.f64() < weather.reordering {
                due += weather.straggle.mul_f64(random.f64());
            }
            let mut bytes = packet.to_vec();
            if random.f64() < weather.corruption && !bytes.is_empty() {
                bytes[random.usize(..packet.len())] ^= 1 << random.u8(..8);
            }
            state.sent += 1;
            state.in_flight.insert((destination, due, state.sent), (source, bytes));
        }
    }

    /// Takes the next packet that has arrived at `local`, and tells its source.
    pub fn receive(&self, local: SocketAddrV6) -> Option<(SocketAddrV6, Vec<u8>)> {
        let state = &mut *self.0.borrow_mut();
        let arrived = (local, state.epoch, 0)..=(local, state.now, u64::MAX);
        let first = *state.in_flight.range(arrived).next()?.0;
        state.in_flight.remove(&first)
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation")
            .field("age", &self.age())
            .field("weather", &self.0.borrow().weather)
            .finish_non_exhaustive()
    }
}
