//! Each kind of memory can be registered and used, or is refused with the reason.

use std::sync::Arc;
use std::time::Instant;

use bellpull::ErrorKind;
use bellpull::verbs::{Access, DeviceKind, Operation, Region, Registration, Request};
use bellpull_tests::{Outcome, PATIENCE, Stop, assert_same, pattern};

use crate::rig::{End, Rig, contents};

const READ_WRITE: Access = Access::READ.union(Access::WRITE);

/// Writes `bytes` to the end of `key`, and reads them back.
fn there_and_back(a: &mut End, key: &Registration, bytes: &[u8]) -> Outcome {
    let (len, there) = (bytes.len(), key.remote().at((key.len() - bytes.len()) as u64));
    let (out, back) = (a.memory(bytes, Access::NONE)?, a.memory(&vec![0; len], Access::NONE)?);
    a.qp().post(Request::write(out.source(..)?, there).signaled(false))?;
    a.qp().post(Request::read(back.sink(..)?, there))?;
    a.expect(0, Operation::Read, len);
    assert_same(&back.bytes(), bytes, "what was read back");
    Ok(())
}

/// Registers all but the first byte, and uses the last pages.
fn serves_a_peer(rig: &Rig, region: &Region, access: Access) -> Outcome {
    let (mut a, b) = rig.pair()?;
    let (bytes, mut expected) = (pattern(1, 9000), contents(region));
    there_and_back(&mut a, &b.domain.register(region, 1.., access)?, &bytes)?;
    expected[region.len() - bytes.len()..].copy_from_slice(&bytes);
    assert_same(&contents(region), &expected, "the region");
    Ok(())
}

pub fn huge_pages(rig: &Rig) -> Outcome {
    // The bytes that are used straddle two pages.
    match Region::with_huge_pages((2 << 20) + 5000) {
        Ok(region) => serves_a_peer(rig, &region, READ_WRITE),
        Err(error) => {
            assert!(error.to_string().contains("huge pages"), "{error}");
            Err(Stop::HostLacks(error.to_string()))
        }
    }
}

pub fn handed_over(rig: &Rig) -> Outcome {
    let memory = pattern(2, 10_001).into_boxed_slice();
    let address = memory.as_ptr();
    let region = Region::from(memory);
    assert_eq!(region.as_ptr().cast_const(), address);
    serves_a_peer(rig, &region, READ_WRITE | Access::RELAXED_ORDERING)
}

pub fn by_pointer(rig: &Rig) -> Outcome {
    let mut memory = pattern(3, 12_345);
    // SAFETY: the vector is left alone until the region and all that uses it are gone.
    let region = unsafe { Region::from_raw_parts(memory.as_mut_ptr().add(3), 12_000, ()) };
    serves_a_peer(rig, &region, READ_WRITE)?;
    drop(region);
    assert_eq!(memory[12_003..], pattern(3, 12_345)[12_003..]);
    Ok(())
}

pub fn dma_buf(rig: &Rig) -> Outcome {
    const SIZE: u64 = 1 << 16;
    let (mut a, b) = rig.pair()?;
    let (exported, memory) = bellpull_tests::dma_buf(b.device.kind(), SIZE as usize)?;
    let registered = b.domain.register_dma_buf(&exported, 4096 + 8.., READ_WRITE);
    if matches!(b.device.kind(), DeviceKind::Kernel | DeviceKind::Embedded) {
        let error = registered.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains("NIC"),
            "{error:?}"
        );
        return a.settle(&b);
    }
    let (bytes, mut found) = (pattern(4, 9000), vec![0; 9000]);
    there_and_back(&mut a, &registered?, &bytes)?;
    std::os::unix::fs::FileExt::read_exact_at(&memory, &mut found, SIZE - 9000)?;
    assert_same(&found, &bytes, "the exporter's memory");
    Ok(())
}

/// A send waits for its receive, so its memory is read long after its owner has dropped it.
pub fn dropped_in_flight(rig: &Rig) -> Outcome {
    const LEN: usize = 10_000;
    let (mut a, mut b) = rig.pair()?;
    let (source, spare) =
        (a.memory(&pattern(5, LEN), Access::NONE)?, a.memory(&[0; LEN], Access::NONE)?);
    let target = b.memory(&[0; LEN], Access::READ)?;
    a.qp().post(Request::send(source.source(..)?))?;
    a.qp().post(Request::read(spare.sink(..)?, target.remote()))?;
    drop((source, spare));
    // Had that memory been freed, these would take its addresses and its keys.
    let successors = [a.memory(&[1; LEN], Access::NONE)?, a.memory(&[1; LEN], Access::NONE)?];

    b.qp().post_receive(0, target.sink(..)?)?;
    b.expect(0, Operation::Receive, LEN);
    a.expect(0, Operation::Send, LEN);
    a.expect(0, Operation::Read, LEN);
    assert_same(&target.bytes(), &pattern(5, LEN), "the message");
    successors.iter().for_each(|memory| assert_same(&memory.bytes(), &[1; LEN], "other memory"));
    Ok(())
}

pub fn a_polling_loop_frees_what_was_dropped(rig: &Rig) -> Outcome {
    let (mut a, mut b) = rig.pair()?;
    let (backing, watch) = (Region::new(8)?, Arc::new(()));
    // SAFETY: the owner keeps the bytes mapped, and no reference to them is ever made.
    let region = unsafe { Region::from_raw_parts(backing.as_ptr(), 8, (backing, watch.clone())) };
    let source = a.domain.register(&region, .., Access::NONE)?;
    a.qp().post(Request::send(source.source(..)?))?;
    drop((source, region));
    a.cq.free_dropped_memory();
    assert_eq!(Arc::strong_count(&watch), 2, "it was freed in flight");

    let inbox = b.memory(&[0; 8], Access::NONE)?;
    b.qp().post_receive(0, inbox.sink(..)?)?;
    let start = Instant::now();
    while a.cq.poll()?.is_none() {
        assert!(start.elapsed() < PATIENCE, "the send never completes");
        std::thread::yield_now();
    }
    assert_eq!(Arc::strong_count(&watch), 2, "a poll frees nothing");
    a.cq.free_dropped_memory();
    assert_eq!(Arc::strong_count(&watch), 1);
    Ok(())
}
