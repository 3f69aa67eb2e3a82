//! Neighbours that misbehave on the Unix sockets over which memory is passed.

use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use bellpull::{Access, ErrorKind, PeerOptions, Pool};
use bellpull_base::record::{Format, Reader};
use bellpull_tests::{Outcome, PATIENCE, cases};
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr,
};
use nix::unistd::Pid;

use crate::Cases;
use crate::access::forge;
use crate::limits::allow_descriptors;
use crate::rig::Setting;
use crate::usage::descriptors;

pub const ALONE: Cases =
    cases![a_flood_of_descriptors_leaks_none, signals_do_not_prolong_the_wait_for_a_mute_owner];

fn a_flood_of_descriptors_leaks_none(_: &Setting) -> Outcome {
    let (here, there) = UnixStream::pair()?;
    let (bytes, flood) = ([IoSlice::new(b"BP")], [std::io::stderr().as_raw_fd(); 200]);
    let rights = [ControlMessage::ScmRights(&flood)];
    socket::sendmsg::<()>(there.as_raw_fd(), &bytes, &rights, MsgFlags::empty(), None)?;
    let before = descriptors();
    allow_descriptors(100)?;
    let error = Pool::receive(&here, PATIENCE).unwrap_err();
    allow_descriptors(1000)?;
    assert_eq!((error.kind(), descriptors()), (ErrorKind::Exhausted, before), "{error}");
    Ok(())
}

/// A profiler sends signals in this way.
fn signals_do_not_prolong_the_wait_for_a_mute_owner(setting: &Setting) -> Outcome {
    // The owner shares nothing, which leaves its socket's name to one that never answers.
    let (owner, mut worker) = (setting.open()?, setting.worker()?);
    let grant = owner.allocate(4096)?.grant(.., Access::READ)?;
    let flags = |flags: u32| [Access::READ.bits(), flags].map(u32::to_le_bytes).concat();
    let (cpu_atomics, shared) = (4, 2);
    let key = forge(&grant.pack(), &flags(cpu_atomics), &flags(cpu_atomics | shared))?;
    let format = Format { kind: key[2], version: key[3], name: "key" };
    let name = format!("bellpull-{:016x}", Reader::new(format, &key)?.incarnation);
    let mute = socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::empty(), None)?;
    socket::bind(mute.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
    socket::listen(&mute, Backlog::MAXCONN)?;
    let (id, _) = worker.offer(&PeerOptions::default())?;
    worker.join(id, &owner.worker()?.offer(&PeerOptions::default())?.1)?;

    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: the handler does nothing.
    unsafe { signal(Signal::SIGPROF, SigHandler::Handler(ignore)) }?;
    let (start, (waiting, ended)) = (Instant::now(), mpsc::channel::<()>());
    let profiler = thread::spawn(move || {
        while ended.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout) {
            assert!(start.elapsed() < PATIENCE, "it waits for as long as signals come");
            // The kernel prefers the main thread, which is the one that waits.
            kill(Pid::this(), Signal::SIGPROF).unwrap();
        }
    });
    let key = worker.within(Duration::from_millis(500), |worker| worker.peer(id)?.unpack(&key))?;
    drop(waiting);
    profiler.join().expect("no panic");
    let path = worker.peer(id)?.path(&key);
    assert!(path.reason.contains("its owner did not answer"), "{path}");
    Ok(())
}
