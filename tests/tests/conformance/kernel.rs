//! What only a real kernel shows: links that come and go, and the limits of an ordinary user.

use std::thread;

use bellpull::ErrorKind;
use bellpull::verbs::{self, Access, DeviceEvent, Operation, PortState, Region, Remote, Request};
use bellpull_tests::Outcome;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::events::next_event;
use crate::rig::Rig;
use crate::target::Target;
use crate::wire::run;

fn why_unusable(name: &str) -> Option<String> {
    let device = verbs::devices(&verbs::DeviceOptions::default())
        .expect("the settings are valid")
        .into_iter()
        .find(|device| device.name == name);
    device.expect("a listed device").unusable.map(|error| error.to_string())
}

/// A second rxe device, under a name that says nothing, on a link that starts bare.
pub fn port_events(_: &Rig) -> Outcome {
    run("ip link add spare type dummy")?;
    run("rdma link add renamed type rxe netdev spare")?;
    assert!(why_unusable("renamed").is_some_and(|why| why.contains("port 1 is down")));
    let device = Target::named("renamed").open()?;

    run("ip link set spare up")?;
    while next_event(&device)? != DeviceEvent::PortUp(1) {}
    assert_eq!(device.port(1)?.state, PortState::Active);

    run("ip address add 198.51.100.1/24 dev spare")?;
    while !device.gids(1)?.iter().any(|entry| entry.gid.to_string() == "198.51.100.1") {
        while next_event(&device)? != DeviceEvent::AddressChanged(1) {}
    }
    assert_eq!(why_unusable("renamed"), None);

    run("ip link set spare down")?;
    while next_event(&device)? != DeviceEvent::PortDown(1) {}
    assert_eq!(device.port(1)?.state, PortState::Down);
    drop(device);
    run("rdma link delete renamed")?;
    run("ip link delete spare")
}

fn as_nobody<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    const NOBODY: libc::uid_t = 65534;
    let demoted = || {
        // SAFETY: it takes no pointer. Unlike the C library's call, it changes this thread alone.
        assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, NOBODY, NOBODY, NOBODY) }, 0);
        work()
    };
    thread::scope(|scope| scope.spawn(demoted).join().expect("no panic"))
}

/// The quickest way to ring rxe is closed to such a user.
pub fn doorbell_after_a_change_of_user(rig: &Rig) -> Outcome {
    let (mut a, _b) = rig.pair()?;
    for id in 0..2 {
        as_nobody(|| a.qp().post(Request::write((), Remote::default()).id(id)))?;
        a.expect(id, Operation::Write, 0);
    }
    Ok(())
}

/// The device is opened by root and used by nobody, as in a daemon that drops its privileges.
pub fn locked_memory_limit(rig: &Rig) -> Outcome {
    let (domain, region) = (rig.near.open()?.create_pd()?, Region::new(1 << 20)?);
    let (usual, most) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    setrlimit(Resource::RLIMIT_MEMLOCK, 65536, most)?;
    let [small, large] =
        as_nobody(|| [8192, 1 << 20].map(|len| domain.register(&region, ..len, Access::READ)));
    setrlimit(Resource::RLIMIT_MEMLOCK, usual, most)?;

    drop(small?);
    let error = large.expect_err("a registration beyond the limit");
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    for words in ["pins 1048576 bytes", "has pinned 8192", "limit is 65536", "ulimit -l"] {
        assert!(error.to_string().contains(words), "{error}");
    }
    Ok(())
}
