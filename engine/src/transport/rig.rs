//! For tests: a connection to itself, on a `soft` device that moves only when it is polled.

use std::time::{Duration, Instant};

use super::{Completed, Connection, LaneIx, LinkIx, RailIx, Rails, Results, SlotId, Wr};
use crate::verbs::{
    self, Access, Buffer, DeviceOptions, Progress, Region, Registration, Remote, Request,
};
use crate::wire::{Offer, Protocol};
use crate::{PeerOptions, WorkerOptions};

const PATIENCE: Duration = Duration::from_secs(30);

/// The queue pairs are dropped first, since they use the memory of the other fields.
pub(crate) struct Rig {
    pub rails: Rails,
    pub connection: Connection,
    pub told: Told,
    /// The memory that its WRs are aimed at.
    pub region: Region,
    registration: Registration,
}

/// What the completions have brought, in order.
#[derive(Default)]
pub(crate) struct Told {
    pub placed: Vec<SlotId>,
    pub words: Vec<(SlotId, u64)>,
}

impl Results for Told {
    fn set_buffer(&mut self, slot: SlotId, _: Buffer) {
        panic!("{slot:?} has asked for no buffer");
    }

    fn set_word(&mut self, slot: SlotId, word: u64) {
        assert!(!self.placed.contains(&slot), "{slot:?} has ended before its word came");
        self.words.push((slot, word));
    }

    fn on_placed(&mut self, slot: SlotId) {
        self.placed.push(slot);
    }
}

impl Rig {
    /// Without `places_before_ack`, the lanes take the device for a NIC, and flush with reads.
    pub fn new(options: &PeerOptions, credits: u32, places_before_ack: bool) -> Self {
        let mut device = DeviceOptions::named("soft");
        (device.address, device.progress) = (Some(([127, 0, 0, 1], 0).into()), Progress::Manual);
        let domains = [verbs::open(&device).unwrap().create_pd().unwrap()];
        let worker = WorkerOptions { max_peers: 1, max_outstanding: credits, ..Default::default() };
        let mut rails = Rails::new(&domains, &worker).unwrap();

        let (mut connection, link) = (Connection::default(), LinkIx(0));
        let (devices, count) = ((&mut rails, &domains[..]), options.queue_pairs as usize);
        let mut lanes =
            connection.create_lanes(link, devices, 0..count, options, PATIENCE).unwrap();
        lanes.iter_mut().for_each(|lane| lane.places_before_ack = places_before_ack);
        let offer = Offer::new(1, 1, lanes);
        connection.join(link, &mut rails, (&offer, &offer), Protocol::default(), PATIENCE).unwrap();

        let region = Region::new(4096).unwrap();
        let registration = domains[0].register(&region, .., Access::READ | Access::WRITE).unwrap();
        Self { rails, connection, told: Told::default(), region, registration }
    }

    /// With so many lanes, and room for all that a short test posts.
    pub fn with_lanes(queue_pairs: u32) -> Self {
        Self::new(&PeerOptions { queue_pairs, ..Default::default() }, 100, false)
    }

    pub fn remote(&self, offset: usize) -> Remote {
        self.registration.remote().at(offset as u64)
    }

    /// Posts a write that nobody waits for.
    pub fn write(&mut self, lane: LaneIx) {
        let (wr, to) = (Wr { bytes: 8, is_planned: true, ..Wr::default() }, self.remote(0));
        let mut sender = self.connection.sender(&mut self.rails, lane).unwrap();
        assert!(sender.takes(wr, 0));
        sender.post(wr, Request::write(&[0; 8], to)).unwrap();
    }

    /// Gives the connection its next completion. Tells whether there was one.
    pub fn poll(&mut self) -> bool {
        let rail = &mut self.rails[RailIx::FIRST];
        let Some(completion) = rail.cq.poll().unwrap() else { return false };
        let (_, lane) = rail.route(completion.queue_pair).unwrap();
        let completed = self.connection.complete(rail, lane, completion, &mut self.told);
        assert_ne!(completed, Completed::Failed);
        true
    }

    /// Posts the flushes that are wanted, and polls, until `is_done`.
    pub fn drive_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !is_done(self) {
            assert!(Instant::now() < deadline, "it never happened");
            self.connection.post_flushes(&mut self.rails).unwrap();
            self.poll();
        }
    }

    /// Waits until every WR is placed.
    pub fn flush(&mut self) {
        self.connection.want_all();
        self.drive_until(|rig| rig.connection.lanes().iter().all(|lane| lane.window().is_idle()));
    }
}
