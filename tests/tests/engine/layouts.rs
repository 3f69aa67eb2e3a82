//! Strided and vectored transfers, against a byte-by-byte model.

use bellpull::Layout;
use bellpull_tests::{Outcome, assert_same, pattern};
use fastrand::Rng;

use crate::reference::Shape;
use crate::rig::{Setting, contents, rounds};

const LEN: usize = 1 << 16;

pub fn strided(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.with(|s| s.peer.depth = 16).pair(LEN)?;
    let local = origin.worker.engine().allocate(LEN)?;
    let pool = origin.worker.engine().create_buffers(1, LEN)?;
    let mut rng = Rng::with_seed(1);
    for round in 0..rounds(120) {
        let [a, b, c] =
            [6, 5, 5].map(|most| rng.usize(..most) + usize::from(!round.is_multiple_of(10)));
        let scale = [1, 2, 9, 33][rng.usize(..4)];
        let far = Shape { blocks: a * b, block: c * scale, gap: rng.usize(..3) };
        let near = Shape { blocks: c * a, block: b * scale, gap: rng.usize(..3) };
        let (offset, remote, layout) = (rng.usize(..9), far.layout(), near.layout());
        let (theirs, ours) = (pattern(rng.u64(..), LEN), pattern(rng.u64(..), LEN));
        target.memory.write(0, &theirs)?;
        local.write(0, &ours)?;
        let mut buffer = pool.take().unwrap();
        buffer.copy_from_slice(&ours);
        let mut halves: Vec<_> = ours.chunks(2).map(|h| u16::from_le_bytes([h[0], h[1]])).collect();

        let (mut peer, key) = origin.peer()?;
        let form = round % 6;
        let (mut found, unit) = (ours.clone(), if matches!(form, 0 | 3) { 2 } else { 1 });
        match form {
            0 => peer.put_strided(key, offset, remote, &halves, layout).wait()?,
            1 => peer.put_strided(key, offset, remote, local.span(..)?, layout).wait()?,
            2 => drop(peer.put_strided(key, offset, remote, buffer, layout).wait()?),
            3 => {
                peer.get_strided(key, offset, remote, &mut halves, layout).wait()?;
                found = halves.iter().flat_map(|half| half.to_le_bytes()).collect();
            }
            4 => {
                peer.get_strided(key, offset, remote, local.span(..)?, layout).wait()?;
                found = contents(&local);
            }
            _ => found = peer.get_strided(key, offset, remote, buffer, layout).wait()?.to_vec(),
        }

        let (mut theirs, mut ours) = (theirs, ours);
        for (there, here) in far.elements().zip(near.elements()) {
            let there = &mut theirs[offset + unit * there..][..unit];
            let here = &mut ours[unit * here..][..unit];
            if form < 3 { there.copy_from_slice(here) } else { here.copy_from_slice(there) }
        }
        let what = format!("form {form}, {far:?} and {near:?}");
        assert_same(&target.bytes(), &theirs, &what);
        assert_same(&found, &ours, &what);
    }
    Ok(())
}

pub fn vectored(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.with(|s| s.peer.depth = 16).pair(4 * LEN)?;
    let local = origin.worker.engine().allocate(4 * LEN)?;
    let mut rng = Rng::with_seed(2);
    for count in [0, 1, 2, 15, 16, 17, 40] {
        let mut places: Vec<_> = (0..count).map(|index| 5000 * index + rng.usize(..9)).collect();
        rng.shuffle(&mut places);
        let piece = |at| (at, pattern(rng.u64(..), [0, 3, 8, 64, 65, 4500][rng.usize(..6)]));
        let pieces: Vec<_> = places.into_iter().map(piece).collect();
        let mut expected = vec![0; 4 * LEN];
        target.memory.write(0, &expected)?;
        local.write(0, &expected)?;
        pieces.iter().for_each(|(at, data)| expected[*at..][..data.len()].copy_from_slice(data));

        let (mut peer, key) = origin.peer()?;
        let slices: Vec<_> = pieces.iter().map(|(at, data)| (*at, data)).collect();
        peer.put_vectored(key, &slices).wait()?;
        assert_same(&target.bytes(), &expected, "a put of slices");

        let (mut peer, key) = origin.peer()?;
        let mut found: Vec<_> =
            pieces.iter().map(|(at, data)| (*at, vec![0; data.len()])).collect();
        let mut slices: Vec<_> = found.iter_mut().map(|(at, data)| (*at, data)).collect();
        peer.get_vectored(key, &mut slices).wait()?;
        assert!(found == pieces, "a get of {count} slices");

        let span = |(at, data): &(usize, Vec<u8>)| (*at, local.span(*at..at + data.len()).unwrap());
        let mut spans: Vec<_> = pieces.iter().map(span).collect();
        peer.get_vectored(key, &mut spans).wait()?;
        assert_same(&contents(&local), &expected, "a get of spans");
        target.memory.write(0, &vec![0; 4 * LEN])?;
        peer.put_vectored(key, &spans).wait()?;
        assert_same(&target.bytes(), &expected, "a put of spans");
    }
    let (mut peer, key) = origin.peer()?;
    let nothing = Layout::strided(0, 5, 9);
    Ok(peer.put_strided(key, 4 * LEN, nothing, &[0u8; 0], nothing).wait()?)
}
