//! Accumulates, by each method.

use bellpull::verbs::DeviceKind;
use bellpull::{Accumulation, Reduce};
use bellpull_tests::{Outcome, assert_same, is_emulated, pattern};
use fastrand::Rng;

use crate::child::{Child, Part};
use crate::reference::{Place, Shape, TYPES};
use crate::rig::{ALL, Setting, contents, kind_of, rounds};

/// The thresholds are a word, and the 32 words that are in flight at once.
pub fn by_atomics_matches_the_reference(setting: &Setting) -> Outcome {
    matches_the_reference(setting, &[8, 16, 256, 512])
}

/// The thresholds are a word, an inline request, a small bounce buffer, a strip and a hold.
pub fn under_a_lock_matches_the_reference(setting: &Setting) -> Outcome {
    matches_the_reference(&setting.locked(), &[8, 64, 2 << 10, 8 << 10, 64 << 10])
}

/// Every operation on every type, contiguous or strided on each side. For each type the counts
/// take turns: 0, 1, and one element either side of each threshold of bytes.
fn matches_the_reference(setting: &Setting, thresholds: &[usize]) -> Outcome {
    const GUARD: usize = 16;
    let (target, mut origin) = setting.pair(3 * (64 << 10) + 4096)?;
    let mut rng = Rng::with_seed(6);
    for kind in TYPES {
        let around = thresholds.iter().map(|bytes| bytes / kind.width);
        let mut counts: Vec<_> = around.flat_map(|count| count - 1..=count + 1).collect();
        counts.extend([0, 1]);
        rng.shuffle(&mut counts);
        let cases = kind.operations().iter().flat_map(|&op| (0..4).map(move |sides| (op, sides)));
        for ((op, sides), &count) in cases.zip(counts.iter().cycle()) {
            if is_emulated() && rng.usize(..16) > 0 {
                continue;
            }
            let [far, near] = [1, 2].map(|side| shape(&mut rng, count, sides & side != 0));
            let offset = GUARD + kind.width * rng.usize(..8);
            let mut expected = pattern(rng.u64(..), offset + kind.width * far.extent() + GUARD);
            for element in far.elements() {
                kind.store(&mut expected, offset + kind.width * element, kind.draw(&mut rng));
            }
            target.memory.write(0, &expected)?;
            let data: Vec<_> = (0..near.extent()).map(|_| kind.draw(&mut rng)).collect();
            let mut previous = rng.bool().then(|| vec![0; far.blocks * far.block]);

            let (mut peer, key) = origin.peer()?;
            let (place, layouts) = (Place { peer: &mut peer, key, offset }, [far, near]);
            (kind.accumulate)(
                place,
                op,
                layouts.map(Shape::layout),
                &data,
                previous.as_deref_mut(),
            )?;

            let apply = |(there, here)| {
                kind.apply(&mut expected, offset + kind.width * there, op, data[here])
            };
            let due: Vec<_> = far.elements().zip(near.elements()).map(apply).collect();
            let what = format!("{op:?} of {} at {offset}, {far:?} from {near:?}", kind.name);
            let mut found = vec![0; expected.len()];
            target.memory.read(0, &mut found)?;
            assert_same(&found, &expected, &what);
            assert!(previous.is_none_or(|previous| previous == due), "what preceded {what}");
        }
    }
    Ok(())
}

/// `count` elements. One hold of a lock covers 256 blocks, so some have just that many, or one more.
fn shape(rng: &mut Rng, count: usize, strided: bool) -> Shape {
    let mut divisors: Vec<_> = (1..=count.min(300)).filter(|n| count.is_multiple_of(*n)).collect();
    divisors.drain(..divisors.len().saturating_sub(2));
    match rng.choice(divisors).filter(|_| strided) {
        Some(blocks) => Shape { blocks, block: count / blocks, gap: rng.usize(1..3) },
        None => Shape { blocks: 1, block: count, gap: 0 },
    }
}

/// In elements of 32 bits. The long one takes two holds of a lock, or several windows of atomics.
fn lengths(method: Accumulation) -> [usize; 2] {
    if method == Accumulation::Locked { [3, 16_400] } else { [3, 101] }
}

const METHODS: [(&str, Accumulation); 2] =
    [("memory", Accumulation::Atomics), ("locked", Accumulation::Locked)];

/// Software devices drop one packet in twenty at each end. A kernel's device drops none.
fn lossy(setting: &Setting, seed: u64) -> Outcome<Setting> {
    let is_software = matches!(kind_of(&setting.open()?), DeviceKind::Embedded | DeviceKind::Model);
    Ok(setting.with(|s| {
        let device = &mut s.engine.devices[0];
        (device.loss, device.seed) = (is_software.then_some(0.05), Some(seed));
    }))
}

pub fn four_processes_under_loss(setting: &Setting) -> Outcome {
    let target = lossy(setting, 0)?.target(4096)?;
    let locked = target.engine.allocate_with(128 << 10, &setting.locked().memory)?;
    let grant = locked.grant(.., ALL)?;
    grant.publish("locked")?;
    let address = target.server.local_addr();
    let spawn = |rank| Child::spawn("accumulate::contender", setting, address, rank);
    let mut children = (1..=4).map(spawn).collect::<Outcome<Vec<_>>>()?;
    children.iter_mut().try_for_each(Child::ready)?;
    target.memory.store(4088, 1)?;
    children.into_iter().try_for_each(Child::join)?;
    target.memory.store(4088, 0)?;

    for (memory, (name, method)) in [&target.memory, &locked].into_iter().zip(METHODS) {
        let covering = |index| lengths(method).iter().filter(|&&len| index < len).count();
        let total = |index| ((1 + 2 + 3 + 4) * rounds(TURNS) * covering(index)) as u32;
        let totals = (0..memory.len() / 4).flat_map(|index| total(index).to_le_bytes());
        assert_same(&contents(memory), &totals.collect::<Vec<_>>(), name);
    }
    Ok(())
}

const TURNS: usize = 4;

pub fn contender(part: &Part) -> Outcome {
    let mut origin = lossy(&part.setting, part.rank)?.origin(part.target)?;
    let (mut peer, key) = origin.peer()?;
    let keys = METHODS.map(|(name, method)| (peer.look_up(name).unwrap(), method));
    println!("ready");
    while peer.get_value::<u64>(key, 4088).wait()? == 0 {
        std::thread::yield_now();
    }
    for (key, method) in keys {
        for turn in 0..2 * rounds(TURNS) {
            let data = vec![part.rank as u32; lengths(method)[(turn + part.rank as usize) % 2]];
            origin.peer()?.0.accumulate(&key, 0, Reduce::Sum, &data).wait()?;
        }
    }
    Ok(origin.worker.close(origin.id)?)
}
