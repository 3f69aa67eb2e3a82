//! The protocol between every mix of releases. File locks belong to open files and not to
//! processes, so pools in one process stand for as many processes.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;

use bellpull_base::record::{Format, Reader, Writer};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK};
use proptest::prelude::*;
use proptest::sample::Index;

use super::table::SEATS;
use crate::pool::handle::Ticket;
use crate::share::{CHILD_PROCESSES, Segment};
use crate::{Allocation, ErrorKind, Pool, lock};

/// A whole number of pages of any size.
const LEN: usize = 64 << 10;

/// What the first release does to a pool's memfd. It shares no code with the product. Do not change
/// it.
struct Released {
    own: File,
    passed: File,
    held: HashMap<u64, usize>,
}

impl Released {
    const HANDLE: Format = Format { kind: 7, version: 1, name: "pool handle" };
    const HOLDS: u64 = 1 << 62;

    fn new(passed: File) -> Self {
        let own = File::open(format!("/proc/thread-self/fd/{}", passed.as_raw_fd())).unwrap();
        Self { own, passed, held: HashMap::new() }
    }

    fn import((handle, fd): (Vec<u8>, OwnedFd)) -> Self {
        let (mut from, passed) = (Reader::new(Self::HANDLE, &handle).unwrap(), File::from(fd));
        assert_eq!(u32::from_le_bytes(from.take().unwrap()), 1);
        assert_eq!(u64::from_le_bytes(from.take().unwrap()), passed.metadata().unwrap().len());
        Self::new(passed)
    }

    /// A creator, and its pool as imported by this release.
    fn create() -> (Self, Pool) {
        let segment = Segment::create(LEN, false).unwrap();
        let fd = || std::os::fd::AsFd::as_fd(&segment).try_clone_to_owned().unwrap();
        let mut handle = Writer::new(Self::HANDLE, 9);
        handle.put(1u32.to_le_bytes()).put(LEN.to_le_bytes()).put(segment.inode.to_le_bytes());
        (Self::new(fd().into()), Pool::import(&handle.finish(), fd()).unwrap())
    }

    fn byte(at: u64, kind: libc::c_int) -> libc::flock {
        libc::flock { l_type: kind as _, l_whence: 0, l_start: at as i64, l_len: 1, l_pid: 0 }
    }

    fn set(&self, byte: u64, kind: libc::c_int) -> bool {
        fcntl(&self.own, FcntlArg::F_OFD_SETLK(&Self::byte(byte, kind))).is_ok()
    }

    fn is_locked(&self, byte: u64) -> bool {
        let mut probe = Self::byte(byte, F_WRLCK);
        fcntl(&self.passed, FcntlArg::F_OFD_GETLK(&mut probe)).unwrap();
        probe.l_type != F_UNLCK as libc::c_short
    }

    fn open(&mut self, serial: u64) -> bool {
        if !self.set(Self::HOLDS + serial, F_RDLCK) {
            return false;
        }
        *self.held.entry(serial).or_default() += 1;
        let offered = self.is_locked(serial);
        if !offered {
            self.release(serial);
        }
        offered
    }

    fn release(&mut self, serial: u64) {
        match self.held.get_mut(&serial) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                self.held.remove(&serial);
                assert!(self.set(Self::HOLDS + serial, F_UNLCK));
            }
        }
    }
}

/// An importer of either release, and what it has open.
enum Importer {
    Current(Pool, Vec<(Ticket, Allocation)>),
    Released(Released, Vec<Ticket>),
}

impl Importer {
    fn new(pool: &Pool, released: bool) -> Self {
        match released {
            true => Self::Released(Released::import(pool.export().unwrap()), Vec::new()),
            false => Self::Current(import(pool), Vec::new()),
        }
    }

    fn open(&mut self, ticket: Ticket) -> bool {
        match self {
            Self::Current(pool, open) => pool
                .open(&ticket.to_bytes())
                .map(|allocation| open.push((ticket, allocation)))
                .inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Revoked, "{error}"))
                .is_ok(),
            Self::Released(released, open) => {
                released.open(ticket.serial).then(|| open.push(ticket)).is_some()
            }
        }
    }

    fn held(&self) -> Vec<Ticket> {
        match self {
            Self::Current(_, open) => open.iter().map(|(ticket, _)| *ticket).collect(),
            Self::Released(_, open) => open.clone(),
        }
    }

    fn release(&mut self, index: usize) {
        match self {
            Self::Current(_, open) => drop(open.swap_remove(index)),
            Self::Released(released, open) => released.release(open.swap_remove(index).serial),
        }
    }

    /// Ends as a killed process does: its files close, and its bits stay set in the table.
    fn die(self) {
        if let Self::Current(pool, open) = self {
            let claims = pool.0.claims.as_ref().unwrap();
            let tickets = Vec::from_iter(open.into_iter().map(|(ticket, _)| ticket));
            let table = claims.table.as_ref().unwrap();
            tickets.into_iter().for_each(|ticket| table.set_held(ticket, true));
        }
    }
}

fn import(pool: &Pool) -> Pool {
    let (handle, fd) = pool.export().unwrap();
    Pool::import(&handle, fd).unwrap()
}

fn export(allocation: &Allocation) -> Ticket {
    Ticket::from_bytes(&allocation.export().unwrap()).unwrap()
}

fn has_offer_locks(pool: &Pool) -> bool {
    pool.0.claims.as_ref().unwrap().locks.is_locked(super::locks::ALL_OFFERS).unwrap()
}

#[derive(Clone, Debug)]
enum Step {
    Allocate,
    Free(Index),
    Arrive { released: bool },
    Die(Index),
    Open(Index, Index),
    Release(Index, Index),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => Just(Step::Allocate),
        3 => any::<Index>().prop_map(Step::Free),
        1 => any::<bool>().prop_map(|released| Step::Arrive { released }),
        1 => any::<Index>().prop_map(Step::Die),
        6 => any::<(Index, Index)>().prop_map(|(who, what)| Step::Open(who, what)),
        2 => any::<(Index, Index)>().prop_map(|(who, what)| Step::Release(who, what)),
    ]
}

proptest! {
    /// An allocation opens exactly while it lives, and a range is free exactly when nobody has it.
    #[test]
    fn any_mix_of_importers_is_safe_and_leaks_nothing(
        steps in prop::collection::vec(step(), 0..120),
    ) {
        let _no_child = CHILD_PROCESSES.read();
        const RANGES: usize = 4;
        let pool = Pool::new(LEN).unwrap();
        let mut live: Vec<(Ticket, Allocation)> = Vec::new();
        let (mut ever, mut importers) = (Vec::new(), Vec::<Importer>::new());
        for step in steps {
            match step {
                Step::Allocate => {
                    let held = importers.iter().flat_map(Importer::held);
                    let used = held.chain(live.iter().map(|(ticket, _)| *ticket));
                    let mut used = Vec::from_iter(used.map(|ticket| ticket.offset));
                    used.sort_unstable();
                    used.dedup();
                    let allocation = pool.allocate(LEN / RANGES);
                    prop_assert_eq!(allocation.is_ok(), used.len() < RANGES);
                    if let Ok(allocation) = allocation {
                        let ticket = export(&allocation);
                        prop_assert!(!used.contains(&ticket.offset));
                        ever.push(ticket);
                        live.push((ticket, allocation));
                    }
                }
                Step::Free(what) if !live.is_empty() => {
                    live.swap_remove(what.index(live.len()));
                }
                Step::Arrive { released } => importers.push(Importer::new(&pool, released)),
                Step::Die(who) if !importers.is_empty() => {
                    importers.swap_remove(who.index(importers.len())).die();
                }
                Step::Open(who, what) if !importers.is_empty() && !ever.is_empty() => {
                    let ticket = *what.get(&ever[ever.len().saturating_sub(2 * RANGES)..]);
                    let lives = live.iter().any(|(other, _)| *other == ticket);
                    prop_assert_eq!(who.get_mut(&mut importers).open(ticket), lives);
                }
                Step::Release(who, what) if !importers.is_empty() => {
                    let importer = who.get_mut(&mut importers);
                    if let count @ 1.. = importer.held().len() {
                        importer.release(what.index(count));
                    }
                }
                _ => {}
            }
        }
    }
}

#[test]
fn offers_are_file_locks_only_while_a_released_importer_may_read_them() {
    let _no_child = CHILD_PROCESSES.read();
    let pool = Pool::new(LEN).unwrap();
    let mut allocations = Vec::from_iter((0..100).map(|_| pool.allocate(64).unwrap()));
    let (imported, tickets) = (import(&pool), Vec::from_iter(allocations.iter().map(export)));
    let _opened = imported.open(&tickets[0].to_bytes()).unwrap();
    assert!(!has_offer_locks(&pool));

    // One descriptor goes to both releases, and the current one closes its copy.
    allocations.retain(|allocation| export(allocation).serial % 3 != 1);
    let (handle, fd) = pool.export().unwrap();
    let mut released = Released::import((handle.clone(), fd.try_clone().unwrap()));
    let _current = Pool::import(&handle, fd).unwrap();
    allocations.pop();
    for serial in 0..100 {
        assert_eq!(released.open(serial), serial % 3 != 1 && serial != 99, "{serial}");
    }

    drop(released);
    allocations.pop();
    assert!(!has_offer_locks(&pool));
}

#[test]
fn a_released_importer_of_a_reopened_memfd_keeps_what_it_holds() {
    let _no_child = CHILD_PROCESSES.read();
    let pool = Pool::new(LEN).unwrap();
    let allocation = pool.allocate(LEN).unwrap();
    let (ticket, (_, fd)) = (export(&allocation), pool.export().unwrap());
    let reopened = File::open(format!("/proc/self/fd/{}", fd.as_raw_fd())).unwrap();
    let mut released = Released::new(reopened);
    assert!(released.open(ticket.serial));
    drop((fd, allocation));
    assert!(pool.allocate(1).is_err() && !released.open(ticket.serial));
    released.release(ticket.serial);
    pool.allocate(LEN).unwrap();
}

#[test]
fn a_released_creator_is_heard_and_sees_our_holds() {
    let _no_child = CHILD_PROCESSES.read();
    let (creator, pool) = Released::create();
    let ticket = |serial| Ticket { pool: 9, serial, offset: 0, len: 64 }.to_bytes();
    let refusal = |serial| pool.open(&ticket(serial)).unwrap_err().kind();
    assert!(creator.set(5, F_RDLCK) && creator.set(7, F_RDLCK));
    let opened = pool.open(&ticket(5)).unwrap();
    assert_eq!((pool.capacity(), refusal(6)), (LEN, ErrorKind::Revoked));

    assert!(creator.set(5, F_UNLCK));
    assert_eq!(refusal(5), ErrorKind::Revoked);
    assert!(creator.is_locked(Released::HOLDS + 5) && !creator.is_locked(Released::HOLDS + 6));
    drop(opened);
    assert!(!creator.is_locked(Released::HOLDS + 5));

    drop(creator);
    assert_eq!(refusal(7), ErrorKind::Revoked);
}

#[test]
fn importers_beyond_the_last_seat_use_file_locks() {
    let _no_child = CHILD_PROCESSES.read();
    let pool = Pool::new(LEN).unwrap();
    let allocation = pool.allocate(LEN).unwrap();
    let (bytes, _seated) =
        (allocation.export().unwrap(), Vec::from_iter((1..SEATS).map(|_| import(&pool))));
    let last = import(&pool);
    assert!(!last.0.claims.as_ref().unwrap().has_table());
    let opened = last.open(&bytes).unwrap();
    drop(allocation);
    assert_eq!(last.open(&bytes).unwrap_err().kind(), ErrorKind::Revoked);
    assert!(pool.allocate(1).is_err() && last.capacity() == LEN);
    drop(opened);
    last.open(&pool.allocate(LEN).unwrap().export().unwrap()).unwrap();
}

/// The creator stamps each allocation with its serial. An importer that has opened one must go on
/// seeing that stamp, however its opening raced with the free.
#[test]
fn an_open_that_races_with_a_free_never_gets_a_reused_range() {
    let _no_child = CHILD_PROCESSES.read();
    let pool = Pool::new(LEN).unwrap();
    let (imported, latest) = (import(&pool), Mutex::new(None));
    std::thread::scope(|scope| {
        let importer = scope.spawn(|| {
            let mut opened = 0;
            while opened < 2000 {
                let Some(ticket): Option<Ticket> = *lock(&latest) else { continue };
                let Ok(allocation) = imported.open(&ticket.to_bytes()) else { continue };
                let stamp = allocation.region().word(0).unwrap();
                (0..200).for_each(|_| assert_eq!(stamp.load(), ticket.serial));
                opened += 1;
            }
        });
        while !importer.is_finished() {
            let allocation = pool.allocate(64).unwrap();
            let ticket = export(&allocation);
            allocation.region().word(0).unwrap().store(ticket.serial);
            *lock(&latest) = Some(ticket);
            // With one CPU, this lets the importer run while the allocation lives.
            if ticket.serial.is_multiple_of(4096) {
                std::thread::yield_now();
            }
        }
    });
}
