//! Keys, offsets and memory that are not what they seem.

use bellpull::verbs::{Mtu, Region};
use bellpull::{ErrorKind, Peer, PeerOptions, Reduce, RemoteKey, Scalar};
use bellpull_tests::{Outcome, assert_same, cases, pattern};
use memmap2::MmapMut;

use crate::Cases;
use crate::rig::{LEN, Setting, Visit};

pub const CASES: Cases = cases![
    a_damaged_key_or_a_wild_offset_is_only_an_error,
    a_misaligned_atomic_is_refused_at_each_offset_and_width,
    memory_that_is_mapped_anew_gives_its_new_bytes,
    sizes_around_two_different_mtus_arrive_whole,
];

fn a_damaged_key_or_a_wild_offset_is_only_an_error(setting: &Setting) -> Outcome {
    let (site, mut worker) = (setting.site()?, setting.worker()?);
    let (visit, packed) = (Visit::new(&mut worker, site.address())?, site.grant.pack());
    let mut peer = worker.peer(visit.id)?;
    for at in 0..packed.len() {
        let mut altered = packed.clone();
        altered[at] ^= 1 << (at % 8);
        for damaged in [&altered[..], &packed[..at]] {
            assert_eq!(peer.unpack(damaged).unwrap_err().kind(), ErrorKind::Malformed);
        }
    }
    for offset in [LEN - 7, LEN, LEN + 8, usize::MAX / 2 + 1, usize::MAX - 7, usize::MAX] {
        let errors = [
            peer.put(&visit.key, offset, u64::MAX).post().err(),
            peer.get(&visit.key, offset, &mut [0u8; 8]).wait().err(),
            peer.fetch_add(&visit.key, offset, 1).wait().err(),
        ];
        assert_eq!(
            errors.map(|error| error.map(|it| it.kind())),
            [Some(ErrorKind::OutOfBounds); 3]
        );
    }
    assert_same(&site.contents()?, &vec![0; LEN], "the target's memory");
    Ok(visit.assert_works(&mut worker)?)
}

fn add_at_each_offset<T: Scalar>(peer: &mut Peer<'_>, key: &RemoteKey, one: T) {
    for offset in 0..16 {
        let refusal = peer.atomic(key, offset, Reduce::Sum, one).wait().err();
        let expected = (offset % size_of::<T>() != 0).then_some((ErrorKind::Misaligned, false));
        assert_eq!(refusal.map(|error| (error.kind(), error.may_have_applied())), expected);
    }
}

fn a_misaligned_atomic_is_refused_at_each_offset_and_width(setting: &Setting) -> Outcome {
    let (site, mut worker) = (setting.site()?, setting.worker()?);
    let visit = Visit::new(&mut worker, site.address())?;
    let mut peer = worker.peer(visit.id)?;
    add_at_each_offset(&mut peer, &visit.key, 1u8);
    add_at_each_offset(&mut peer, &visit.key, 1u16);
    add_at_each_offset(&mut peer, &visit.key, 1u32);
    add_at_each_offset(&mut peer, &visit.key, 1u64);
    assert_eq!(site.contents()?[..16], [4, 1, 2, 1, 3, 1, 2, 1].repeat(2));
    Ok(())
}

fn memory_that_is_mapped_anew_gives_its_new_bytes(setting: &Setting) -> Outcome {
    let (site, mut worker) = (setting.site()?, setting.worker()?);
    let (visit, mut place) = (Visit::new(&mut worker, site.address())?, MmapMut::map_anon(LEN)?);
    let (start, rights) = (place.as_mut_ptr(), libc::PROT_READ | libc::PROT_WRITE);
    for seed in 0..3 {
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: it replaces our own pages, which nothing borrows and no request uses.
        assert_eq!(unsafe { libc::mmap(start.cast(), LEN, rights, flags, -1, 0) }, start.cast());
        // SAFETY: the pages stay until this round's memory is dropped, after its put has ended.
        let memory = worker.engine().register(unsafe { Region::from_raw_parts(start, LEN, ()) })?;
        memory.write(0, &pattern(seed, LEN))?;
        worker.peer(visit.id)?.put(&visit.key, 0, memory.span(..)?).wait()?;
        assert_same(&site.contents()?, &pattern(seed, LEN), seed);
    }
    Ok(())
}

fn sizes_around_two_different_mtus_arrive_whole(setting: &Setting) -> Outcome {
    let (site, mut worker) = (setting.site()?, setting.worker()?);
    let mut narrow = PeerOptions::default();
    narrow.path_settings.mtu = Mtu::new(1024);
    let id = worker.connect_with(site.address(), &narrow)?;
    let mut peer = worker.peer(id)?;
    let key = peer.look_up("memory")?;
    for len in [1023, 1024, 1025, 4095, 4096, 4097] {
        let (data, mut found) = (pattern(len as u64, len), vec![0; len]);
        peer.put(&key, 0, &data).wait()?;
        peer.get(&key, 0, &mut found).wait()?;
        assert_same(&found, &data, len);
    }
    assert_eq!(Some(peer.connections()[0].mtu), narrow.path_settings.mtu);
    Ok(())
}
