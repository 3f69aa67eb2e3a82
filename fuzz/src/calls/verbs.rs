//! The verbs API, on two devices of any kinds.

use bellpull::verbs::{
    Access, Buffer, BufferPool, CompletionQueue, CqOptions, Endpoint, Fault, FrozenBuffer,
    ProtectionDomain, QpId, Region, Registration, Remote, Request,
};

use super::Limbo;
use crate::support::book::{Book, Posted};
use crate::support::medley::Medley;
use crate::support::world::{self, HOME, Nic, Simulation};
use crate::support::{GUARD, Input, assert_guarded, contents, traffic};

const LEN: usize = 2048;
const FAULTS: [Fault; 5] = [
    Fault::PortUp,
    Fault::PortDown,
    Fault::QueuePairFatal,
    Fault::CompletionQueueOverrun,
    Fault::MalformedCompletion,
];

struct Queue {
    cq: CompletionQueue,
    qps: Vec<QpId>,
    book: Book,
}

/// All that the program holds on one device.
struct Side {
    nic: Nic,
    domains: Vec<ProtectionDomain>,
    queues: Vec<Queue>,
    /// Of regions that only they keep mapped, so that a late access is a crash.
    locals: Vec<Registration>,
    /// Of parts of `watched`.
    windows: Vec<Registration>,
    watched: Region,
    /// The bytes of `watched` that a peer was ever allowed to change.
    writable: Vec<bool>,
    pools: Vec<BufferPool>,
    /// Buffers that are the program's, and full of guard bytes.
    held: Vec<Buffer>,
    frozen: Vec<FrozenBuffer>,
    /// What the peer has been told, however stale.
    public: Public,
    limbo: Limbo,
}

#[derive(Default)]
struct Public {
    keys: Vec<Remote>,
    endpoints: Vec<(QpId, Endpoint)>,
}

/// Each request ends once, and no device touches memory that is not its to touch.
pub fn tell(world: &Simulation, input: &mut Input<'_>) {
    let [mut a, mut b] = [0, 1].map(|number| Side::open(input, number));
    world::drive(world, &[&a.nic, &b.nic]);
    a.connect(input, &mut b.public);
    b.connect(input, &mut a.public);
    while input.more() {
        let (here, there) = if input.any() { (&mut b, &mut a) } else { (&mut a, &mut b) };
        match input.below(16) {
            0..6 => _ = here.post(input, &mut there.public),
            6..9 => world::wait(world, input),
            9 | 10 => _ = here.poll(input),
            11 | 12 => _ = here.create(input),
            13 => _ = here.connect(input, &mut there.public),
            _ => _ = here.destroy(input),
        }
    }
    (0..8).for_each(|_| world.idle());
    a.close();
    b.close();
}

/// The same for datagrams, shared receives and resets, on one device.
pub fn tell_a_medley(world: &Simulation, input: &mut Input<'_>) {
    let nic = Nic::open(world::any_device(input), world::address(HOME, 0));
    world::drive(world, &[&nic]);
    let mut medley = Medley::new(&nic.device, input);
    while input.more() {
        match input.below(16) {
            0..11 => medley.step(input),
            11..15 => world::wait(world, input),
            _ => _ = nic.device.inject(input.pick(&FAULTS[..3])),
        }
    }
    medley.close();
}

impl Side {
    fn open(input: &mut Input<'_>, number: u16) -> Self {
        let nic = Nic::open(world::any_device(input), world::address(HOME, number));
        let mut side = Self {
            domains: vec![nic.device.create_pd().unwrap()],
            queues: Vec::new(),
            locals: Vec::new(),
            windows: Vec::new(),
            watched: Region::from(vec![GUARD; LEN]),
            writable: vec![false; LEN],
            pools: Vec::new(),
            held: Vec::new(),
            frozen: Vec::new(),
            public: Public::default(),
            limbo: Limbo::default(),
            nic,
        };
        (0..4).for_each(|kind| side.make(input, kind).unwrap());
        side
    }

    fn create(&mut self, input: &mut Input<'_>) -> Option<()> {
        let kind = input.below(8);
        self.make(input, kind)
    }

    fn make(&mut self, input: &mut Input<'_>, kind: usize) -> Option<()> {
        if kind == 7 {
            self.domains.push(self.nic.device.create_pd().unwrap());
        }
        let domain = input.among(&mut self.domains)?;
        let all = Access::READ | Access::WRITE | Access::ATOMIC;
        match kind {
            0 => {
                let cq = self.nic.device.create_cq(&CqOptions::with_depth(32)).unwrap();
                self.queues.push(Queue { cq, qps: Vec::new(), book: Book::default() });
            }
            1 => {
                let Queue { cq, qps, .. } = input.among(&mut self.queues)?;
                let id = cq.create_qp(domain, &traffic::qp_options(input)).ok()?;
                self.public.endpoints.push((id, cq.qp(id).unwrap().endpoint().clone()));
                qps.push(id);
            }
            2 => {
                let local = domain.register(&Region::new(LEN).unwrap(), .., all).unwrap();
                self.public.keys.push(local.remote());
                self.locals.push(local);
            }
            3 => self.pools.push(domain.create_buffers(4, 300).unwrap()),
            4 => {
                let rights = input.pick(&[Access::WRITE, Access::READ, Access::NONE, all]);
                let range = input.range(LEN);
                let window = domain.register(&self.watched, range.clone(), rights).ok()?;
                if rights.contains(Access::WRITE) {
                    self.writable[range].fill(true);
                }
                self.public.keys.push(window.remote());
                self.windows.push(window);
            }
            5 => {
                let buffer = input.among(&mut self.pools)?.take();
                self.hold(buffer);
            }
            6 => self.frozen.push(input.take_from(&mut self.held)?.freeze()),
            _ => {}
        }
        Some(())
    }

    fn hold(&mut self, buffers: impl IntoIterator<Item = Buffer>) {
        for mut buffer in buffers {
            buffer.set_len(buffer.capacity()).unwrap();
            buffer.fill(GUARD);
            self.held.push(buffer);
        }
    }

    fn connect(&mut self, input: &mut Input<'_>, peer: &mut Public) -> Option<()> {
        let Queue { cq, qps, .. } = input.among(&mut self.queues)?;
        let id = input.among(&mut self.public.endpoints)?.0;
        assert_eq!(cq.qp(id).is_ok(), qps.contains(&id), "{id:?} is stale, or another queue's");
        cq.qp(id).ok()?.connect(&input.among(&mut peer.endpoints)?.1).ok().map(drop)
    }

    fn post(&mut self, input: &mut Input<'_>, peer: &mut Public) -> Option<()> {
        let Queue { cq, qps, book } = input.among(&mut self.queues)?;
        let mut qp = cq.qp(*input.among(qps)?).unwrap();
        let key = *input.among(&mut peer.keys)?;
        let remote = Remote { address: key.address.wrapping_add(input.start(LEN, 8)), ..key };
        if input.one_in(8) {
            let (frozen, id) = (input.among(&mut self.frozen)?, book.new_id());
            qp.post(Request::write(frozen.source(..).unwrap(), remote).id(id)).ok()?;
            let len = frozen.len();
            book.enter(qp.id(), Posted { id, receive: false, signaled: true, len, buffer: None });
            return Some(());
        }
        let buffer = input.among(&mut self.pools).and_then(|pool| pool.take());
        let local = input.among(&mut self.locals)?;
        traffic::post(input, (qp, book), (local, buffer), remote);
        Some(())
    }

    fn poll(&mut self, input: &mut Input<'_>) -> Option<()> {
        while self.nic.device.next_event().unwrap().is_some() {}
        let Queue { cq, book, .. } = input.among(&mut self.queues)?;
        match input.below(4) {
            2 => cq.arm().unwrap(),
            3 => cq.arm_solicited().unwrap(),
            _ => {}
        }
        let buffers = book.drain(cq);
        self.hold(buffers);
        Some(())
    }

    fn destroy(&mut self, input: &mut Input<'_>) -> Option<()> {
        match input.below(12) {
            0 => self.limbo.lose_one(input, &mut self.locals),
            1 => self.limbo.lose_one(input, &mut self.windows),
            2 => self.limbo.lose_one(input, &mut self.pools),
            3 => self.limbo.lose_one(input, &mut self.frozen),
            4 => self.limbo.lose_one(input, &mut self.domains),
            5 => self.limbo.lose_one(input, &mut self.queues),
            6 => assert_guarded(&input.take_from(&mut self.held)?),
            7 => input.take_from(&mut self.locals)?.revoke().unwrap(),
            8 => {
                let Queue { cq, qps, .. } = input.among(&mut self.queues)?;
                cq.qp(*input.among(qps)?).unwrap().abort().unwrap();
            }
            9 => {
                let Queue { cq, qps, book } = input.among(&mut self.queues)?;
                let buffers = book.destroy(cq, input.take_from(qps)?);
                self.hold(buffers);
            }
            10 => {
                let Queue { cq, qps, book } = input.among(&mut self.queues)?;
                let id = *input.among(qps)?;
                let buffers = book.reset(cq, id);
                self.public.endpoints.push((id, cq.qp(id).unwrap().endpoint().clone()));
                self.hold(buffers);
            }
            _ => {
                let fault = input.pick(&FAULTS);
                self.nic.device.inject(fault).ok()?;
                for Queue { book, .. } in &mut self.queues {
                    book.device_lies |= fault == Fault::MalformedCompletion;
                    book.has_overrun |= fault == Fault::CompletionQueueOverrun;
                }
            }
        }
        Some(())
    }

    fn close(mut self) {
        for Queue { cq, qps, book } in &mut self.queues {
            qps.iter().for_each(|&qp| _ = book.destroy(cq, qp));
        }
        self.held.iter().for_each(|buffer| assert_guarded(buffer));
        self.frozen.iter().for_each(|buffer| assert_guarded(buffer));
        let mut memory = contents(&self.watched);
        let mut writable = self.writable.iter();
        memory.retain(|_| writable.next() == Some(&false));
        assert_guarded(&memory);
    }
}
