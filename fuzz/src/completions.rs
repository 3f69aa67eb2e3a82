//! CQEs going into the mlx5 and bnxt providers: a model writes them, and the input spoils them.

use bellpull::verbs::{Access, CompletionQueue, CqOptions, ProtectionDomain, QpId, Region};
use bellpull_base::racy;
use bellpull_providers::fuzzing::completion_ring;

use crate::support::book::Book;
use crate::support::medley::Medley;
use crate::support::world::{self, HOME, MODELS, Nic, Simulation};
use crate::support::{Input, traffic};

const BUFFERS: usize = 8;

pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let story = if input.any() { poll_a_medley } else { poll };
    world::run(0, |world| story(world, input));
}

/// As [`poll`], with datagrams, shared receives and resets.
fn poll_a_medley(world: &Simulation, input: &mut Input<'_>) {
    let nic = Nic::open(Some(input.pick(&MODELS)), world::address(HOME, 0));
    world::drive(world, &[&nic]);
    let mut medley = Medley::new(&nic.device, input);
    while input.more() {
        match input.below(8) {
            0..5 => medley.step(input),
            5 | 6 => world::wait(world, input),
            _ => {
                spoil(input, &medley.cq);
                medley.book.device_lies = true;
            }
        }
    }
    medley.close();
}

/// Whatever the ring holds, each request ends once, and every buffer comes back.
fn poll(world: &Simulation, input: &mut Input<'_>) {
    let nic = Nic::open(Some(input.pick(&MODELS)), world::address(HOME, 0));
    world::drive(world, &[&nic]);
    let domain = nic.device.create_pd().unwrap();
    let rights = Access::READ | Access::WRITE | Access::ATOMIC;
    let memory = domain.register(&Region::new(512).unwrap(), .., rights).unwrap();
    let buffers = domain.create_buffers(BUFFERS, 64).unwrap();
    let mut cq = nic.device.create_cq(&CqOptions::with_depth(31)).unwrap();
    let (mut pair, mut book) = (connect(input, &mut cq, &domain), Book::default());

    while input.more() {
        let qp = input.pick(&pair);
        match input.below(16) {
            0..5 => {
                let (queue, local) = ((cq.qp(qp).unwrap(), &mut book), (&memory, buffers.take()));
                traffic::post(input, queue, local, memory.remote());
            }
            5..7 => world::wait(world, input),
            7..11 => {
                spoil(input, &cq);
                book.device_lies = true;
            }
            11 | 12 => _ = book.drain(&mut cq),
            13 => {
                cq.arm().unwrap();
                assert!(!cq.dump(qp).unwrap().is_empty());
            }
            14 => cq.qp(qp).unwrap().abort().unwrap(),
            _ => {
                pair.iter().for_each(|&qp| _ = book.destroy(&mut cq, qp));
                pair = connect(input, &mut cq, &domain);
            }
        }
    }
    pair.iter().for_each(|&qp| _ = book.destroy(&mut cq, qp));
    assert_eq!(buffers.available(), BUFFERS);
}

fn connect(input: &mut Input<'_>, cq: &mut CompletionQueue, pd: &ProtectionDomain) -> [QpId; 2] {
    let mut options = traffic::qp_options(input);
    options.limits.send_depth = options.limits.send_depth.min(15);
    let [a, b] = [(); 2].map(|()| cq.create_qp(pd, &options).unwrap());
    for (here, there) in [(a, b), (b, a)] {
        let endpoint = cq.qp(there).unwrap().endpoint().clone();
        cq.qp(here).unwrap().connect(&endpoint).unwrap();
    }
    [a, b]
}

/// Puts a changed copy of an entry near the next in its own place, or in a neighbour's.
fn spoil(input: &mut Input<'_>, cq: &CompletionQueue) {
    let (ring, len, next, size) = completion_ring(cq).unwrap();
    let entry = |ahead: isize| {
        ring.wrapping_add((next + len).wrapping_add_signed(ahead * size as isize) % len)
    };
    let to = input.pick(&[0, 0, 1, 2, 3]);
    let (from, mut bytes) = (input.pick(&[to, to, to - 1, to + 1, to - 2]), vec![0; size]);
    // SAFETY: the entry is in the queue's ring, which its driver too reads only through `racy`.
    unsafe { racy::read(entry(from), &mut bytes) };
    // Half of an mlx5's entry is unused, and a bnxt's is half as long.
    input.patch(&mut bytes[size - 32..]);
    // SAFETY: as above, and the ring is writable.
    unsafe { racy::write(entry(to), &bytes) };
}
