//! The engine: an origin and a target, and all that can happen to what lies between them.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use bellpull::verbs::Region;
use bellpull::{
    Access, Accumulation, BufferPool, Counter, Event, Grant, Memory, MemoryOptions, Path, PeerId,
    RemoteKey, Worker,
};

use super::Limbo;
use super::operations::{self, Collect, Stage};
use crate::support::world::{self, HOME, Nic, Simulation};
use crate::support::{GUARD, Input, assert_guarded, contents, host};

const LEN: usize = 2048;
const BUFFERS: usize = 3;
const ALL: Access = Access::READ.union(Access::WRITE).union(Access::ATOMIC);

struct Story {
    origin: Worker,
    target: Option<Worker>,
    /// The connection's name at the origin and at the target.
    link: Option<[PeerId; 2]>,
    memory: Option<Memory>,
    region: Region,
    /// The bytes of the region that the origin was ever allowed to change.
    writable: Vec<bool>,
    grants: Vec<Grant>,
    keys: Vec<(RemoteKey, Range<usize>)>,
    buffers: BufferPool,
    counter: Counter,
    requests: Vec<Collect>,
    /// The ids of the requests whose end has not been announced.
    unannounced: HashSet<u64>,
    operations: u64,
    /// Nothing has been revoked or cut off, so whatever is allowed must succeed.
    sound: bool,
    /// Nothing is in flight, so an operation's effect can be seen alone.
    quiet: bool,
    limbo: Limbo,
}

/// An operation does what it says, or is refused and does nothing. Every wait ends.
pub fn tell(world: &Simulation, input: &mut Input<'_>, shared: bool) {
    let nics =
        [0, 1].map(|number| Nic::open(world::any_device(input), world::address(HOME, number)));
    world::drive(world, &nics.each_ref());
    let (path, room) = (if shared { Path::Auto } else { Path::Rdma }, input.pick(&[16, 2, 5]));
    let [mut origin, target] = nics.each_ref().map(|nic| host::worker(nic, path, room));
    let mut options = MemoryOptions::default();
    options.shared = shared;
    options.accumulation = input.pick(&[Accumulation::Atomics, Accumulation::Locked]);
    let memory = target.engine().allocate_with(LEN, &options).unwrap();
    memory.write(0, &[GUARD; LEN]).unwrap();

    let mut story = Story {
        buffers: origin.engine().create_buffers(BUFFERS, LEN).unwrap(),
        counter: origin.counter(),
        origin,
        target: Some(target),
        link: None,
        region: memory.region().clone(),
        memory: Some(memory),
        writable: vec![false; LEN],
        grants: Vec::new(),
        keys: Vec::new(),
        requests: Vec::new(),
        unannounced: HashSet::new(),
        operations: 0,
        sound: true,
        quiet: true,
        limbo: Limbo::default(),
    };
    story.connect(input).unwrap();
    story.grant(256..LEN - 256, ALL).unwrap();
    while input.more() {
        match input.below(16) {
            0..9 => _ = story.operate(input),
            9 => {
                world::wait(world, input);
                story.take_events();
            }
            10 | 11 => _ = story.synchronise(input),
            12 => {
                let rights = input.pick(&[ALL, Access::READ, Access::WRITE, Access::ATOMIC]);
                let relaxed = input.pick(&[Access::NONE, Access::RELAXED_ORDERING]);
                story.grant(input.range(LEN), rights | relaxed);
            }
            13 => _ = story.connect(input),
            _ => _ = story.destroy(input),
        }
    }
    story.finish();
}

impl Story {
    fn connect(&mut self, input: &mut Input<'_>) -> Option<()> {
        let target = self.target.as_mut().filter(|_| self.link.is_none())?;
        let mut options = host::peer_options();
        (options.queue_pairs, options.depth) = input.pick(&[(1, 4), (2, 5), (1, 32)]);
        options.max_request = input.pick(&[None, Some(200)]);
        let (there, theirs) = target.offer(&options).ok()?;
        let (here, ours) = self.origin.offer(&options).unwrap();
        self.origin.join(here, &theirs).unwrap();
        target.join(there, &ours).unwrap();
        self.link = Some([here, there]);
        Some(())
    }

    fn grant(&mut self, range: Range<usize>, access: Access) -> Option<()> {
        let grant = self.memory.as_ref()?.grant(range.clone(), access).ok()?;
        if access.contains(Access::WRITE) || access.contains(Access::ATOMIC) {
            self.writable[range.clone()].fill(true);
        }
        let packed = grant.pack();
        self.grants.push(grant);
        let key = self.origin.peer(self.link?[0]).unwrap().unpack(&packed);
        assert!(key.is_ok() || !self.sound, "{key:?}");
        self.keys.push((key.ok()?, range));
        Some(())
    }

    fn operate(&mut self, input: &mut Input<'_>) -> Option<()> {
        let (key, range) = input.among(&mut self.keys)?;
        let mut expected = contents(&self.region);
        let before = expected.clone();
        self.operations += 1;
        let scene = operations::Scene {
            local: self.origin.engine().allocate(LEN).unwrap(),
            peer: self.origin.peer(self.link?[0]).unwrap(),
            key,
            buffer: self.buffers.take(),
            counter: &self.counter,
            id: self.operations,
        };
        let (meaning, stage) = operations::invent(input, scene, &before[range.clone()]);

        let is_allowed = meaning.is_within && key.access().contains(meaning.needs);
        let must_work = self.sound && is_allowed && key.access().contains(meaning.suffices);
        match stage {
            Stage::Failed(error) => {
                assert!(!must_work, "{meaning:?}: {error}");
                self.quiet &= !error.may_have_applied();
                assert!(!self.quiet || contents(&self.region) == before, "{meaning:?}: {error}");
                return Some(());
            }
            Stage::Complete(fetched) if self.quiet => {
                for (at, bytes) in &meaning.stores {
                    expected[range.start + at..][..bytes.len()].copy_from_slice(bytes);
                }
                assert!(contents(&self.region) == expected, "{meaning:?} did something else");
                assert_eq!(fetched, meaning.fetches);
            }
            Stage::Complete(_) => {}
            Stage::Posted => self.quiet = false,
            Stage::Started(collect) => {
                self.quiet = false;
                self.unannounced.insert(self.operations);
                self.requests.push(collect);
            }
        }
        assert!(is_allowed, "{meaning:?} was not refused");
        Some(())
    }

    fn take_events(&mut self) {
        self.target.iter_mut().for_each(|target| _ = target.progress());
        while let Some(event) = self.origin.next_event(Duration::ZERO) {
            if let Event::Ended(id) = event {
                assert!(self.unannounced.remove(&id), "request {id} ended twice");
            }
        }
    }

    fn synchronise(&mut self, input: &mut Input<'_>) -> Option<()> {
        let result = match input.below(5) {
            0 => self.origin.flush().map(|()| self.quiet |= self.sound),
            1 => self.origin.peer(self.link?[0]).unwrap().flush(),
            2 => self.origin.peer(self.link?[0]).unwrap().fence(),
            3 => input.take_from(&mut self.requests)?(&mut self.origin),
            _ => self.origin.count(&self.counter).map(drop),
        };
        assert!(result.is_ok() || !self.sound, "{result:?}");
        Some(())
    }

    fn destroy(&mut self, input: &mut Input<'_>) -> Option<()> {
        let choice = input.below(8);
        self.sound &= choice < 3;
        match choice {
            0 => self.limbo.lose_one(input, &mut self.requests),
            1 => self.limbo.lose_one(input, &mut self.keys),
            2 => self.limbo.lose(input, self.memory.take()),
            3 => self.limbo.lose_one(input, &mut self.grants),
            4 => self.limbo.lose(input, self.target.take()),
            5 => self.target.as_mut()?.abort(self.link?[1]).ok()?,
            6 => self.origin.abort(self.link.take()?[0]).unwrap(),
            _ => _ = self.origin.close(self.link.take()?[0]),
        }
        Some(())
    }

    fn finish(mut self) {
        let flushed = self.origin.flush();
        assert!(flushed.is_ok() || !self.sound, "{flushed:?}");
        self.take_events();
        for collect in self.requests.drain(..) {
            let result = self.origin.within(Duration::ZERO, collect);
            assert!(result.is_ok() || !self.sound, "{result:?}");
        }
        drop((self.limbo, self.counter, self.origin));
        assert_eq!(self.buffers.available(), BUFFERS, "a buffer has not come back");

        let (mut memory, mut writable) = (contents(&self.region), self.writable.iter());
        memory.retain(|_| writable.next() == Some(&false));
        assert_guarded(&memory);
    }
}
