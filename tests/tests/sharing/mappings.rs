//! Who gets to map a peer's memory, and how a mapping ends.

use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::Command;
use std::time::Duration;

use bellpull::ErrorKind::*;
use bellpull::{
    Access, Accumulation, Engine, Grant, Memory, MemoryOptions, Path, Pool, PoolOptions, Server,
};
use bellpull_tests::{Case, Outcome, PATIENCE, Stop, cases};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Uid, geteuid, seteuid, setuid};

use crate::child::{Child, Line, fork, in_fork};
use crate::{ALL, eventually, open, options, refused, shared};

pub const ON_EACH_DEVICE: &[Case<str>] =
    cases![consent_decides_the_path, a_revoked_range_is_reused_once_acknowledged];
pub const ONCE: &[Case<str>] = cases![
    a_view_keeps_to_its_key,
    a_stopped_importer_holds_a_range_until_it_resumes,
    a_stopped_importer_holds_a_range_until_it_dies,
    a_range_is_held_though_its_engine_closes,
    a_dead_owner_is_an_error_and_no_sigbus,
    a_forked_child_has_no_mapping_and_ends_none,
    a_forked_child_does_not_hide_a_death,
    another_user_needs_leave_from_both_sides,
    a_pool_goes_to_another_user_only_if_allowed,
    another_network_namespace_uses_rdma_and_says_why,
];
pub const ROLES: &[Case<Line>] = cases![visitor, owner, stranger, near_namespace];

const LEN: usize = 64 << 10;
const NOBODY: u32 = 65534;

/// Connects to the address that it is told, and does as it is asked with the key `memory`.
fn visitor(parent: &Line) -> Outcome {
    let mut options = options(&parent.hear_text()?);
    let address = loop {
        match &*parent.hear_text()? {
            "become nobody" => setuid(Uid::from_raw(NOBODY))?,
            "trust root" => options.share_with_users.push(0),
            "unshare" => unshare(CloneFlags::CLONE_NEWNET)?,
            "configure" => ip("address add 192.0.2.2/24 dev far, link set far up")?,
            address => break address.to_owned(),
        }
        parent.say("done")?;
    };
    let mut worker = Engine::open(&options)?.worker()?;
    let id = worker.connect(address)?;
    let key = worker.peer(id)?.look_up("memory")?;
    parent.say(format!("{}, view: {}", worker.peer(id)?.path(&key), key.view().is_some()))?;
    let mut state = Some((worker, key));
    loop {
        let (command, (worker, key)) = (parent.hear_text()?, state.as_mut().unwrap());
        let start = key.view().map_or(std::ptr::null_mut(), |view| view.as_ptr());
        let done = match &*command {
            "put" => worker.peer(id)?.put(key, 0, 7u64).wait(),
            "force p2p" => worker.peer(id)?.set_path(Path::P2p),
            "scribble" => {
                // SAFETY: the key lives, so the address is mapped, and no reference covers it.
                unsafe { start.write_volatile(0xff) };
                Ok(())
            }
            "fork and drop" => {
                assert!(in_fork(|| {
                    // SAFETY: it touches no memory, and fails if none is mapped there.
                    let mapped = unsafe { libc::msync(start.cast(), 1, libc::MS_ASYNC) } == 0;
                    drop(state.take());
                    !mapped
                })?);
                Ok(())
            }
            "fork and linger" => {
                let mut fds = [PollFd::new(parent.0.as_fd(), PollFlags::empty())];
                // It ends when the test hangs up.
                fork(|| poll(&mut fds, None::<u16>).is_ok())?;
                Ok(())
            }
            other => panic!("no such command: {other}"),
        };
        parent.say(done.map_or_else(|error| format!("{:?}", error.kind()), |()| "done".into()))?;
    }
}

fn ip(commands: &str) -> Outcome {
    for command in commands.split(", ") {
        let mut ip = Command::new("ip");
        let status =
            ip.env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin").args(command.split(' ')).status();
        if !status.is_ok_and(|status| status.success()) {
            return Err(Stop::HostLacks(format!("`ip {command}` fails")));
        }
    }
    Ok(())
}

/// Memory that is published as `memory`.
struct Offer {
    memory: Memory,
    grant: Grant,
    server: Server,
}

impl Offer {
    fn new(engine: &Engine, memory: Memory) -> Outcome<Self> {
        let grant = memory.grant(.., ALL)?;
        grant.publish("memory")?;
        Ok(Self { memory, grant, server: engine.listen("127.0.0.1:0")?.serve()? })
    }

    /// A visitor that first does `steps`, and what it says of its path.
    fn visit(&self, device: &str, steps: &[&str]) -> Outcome<(Child, String)> {
        let child = Child::start("visitor")?;
        child.say(device)?;
        steps.iter().try_for_each(|step| child.ask(step).map(drop))?;
        let path = child.ask(self.server.local_addr().to_string())?;
        assert_eq!(child.ask("put")?, "done");
        assert_eq!(self.memory.load(0)?, 7);
        self.memory.store(0, 0)?;
        Ok((child, path))
    }
}

/// A pool whose only range another process has mapped. Nothing but the grant holds it here.
fn lend(engine: &Engine, device: &str) -> Outcome<(Pool, Grant, Server, Child)> {
    let pool = Pool::new(LEN)?;
    let offer = Offer::new(engine, engine.register_allocation(&pool.allocate(LEN)?, &shared())?)?;
    let (child, path) = offer.visit(device, &[])?;
    assert!(path.starts_with("p2p") && path.ends_with("view: true"), "{path}");
    Ok((pool, offer.grant, offer.server, child))
}

/// The range comes back, and the former importer can no longer reach it.
fn reuse(pool: &Pool, child: &Child) -> Outcome {
    let next = eventually(|| pool.allocate(LEN))?;
    assert_eq!(child.ask("scribble")?, "done");
    assert_ne!(child.ask("put")?, "done");
    assert_eq!(next.region().word(0)?.load(), 0);
    Ok(())
}

fn consent_decides_the_path(device: &str) -> Outcome {
    let engine = open(device)?;
    let pooled = Pool::new(LEN)?.allocate(LEN)?;
    let pooled = engine.register_allocation(&pooled, &MemoryOptions::default())?;
    for private in [engine.allocate(LEN)?, pooled] {
        let offer = Offer::new(&engine, private)?;
        let (child, path) = offer.visit(device, &[])?;
        assert_eq!(path, "rdma (its owner does not share the memory), view: false");
        assert_eq!(child.ask("force p2p")?, "done");
        assert_eq!(child.ask("put")?, "Unreachable");
    }
    let offer = Offer::new(&engine, engine.allocate_with(LEN, &shared())?)?;
    let (_child, path) = offer.visit(device, &[])?;
    assert!(path.starts_with("p2p") && path.ends_with("view: true"), "{path}");
    Ok(())
}

fn a_revoked_range_is_reused_once_acknowledged(device: &str) -> Outcome {
    let (pool, grant, _server, child) = lend(&open(device)?, device)?;
    refused(pool.allocate(1), Exhausted, "no room");
    grant.revoke()?;
    pool.allocate(LEN)?;
    assert_eq!(child.ask("put")?, "Revoked");
    reuse(&pool, &child)
}

fn a_view_keeps_to_its_key(device: &str) -> Outcome {
    let (engine, pool) = (open(device)?, Pool::new(LEN)?);
    let _before = pool.allocate(100)?;
    let memory = engine.register_allocation(&pool.allocate(1000)?, &shared())?;
    let (writable, readable) = (memory.grant(8..40, ALL)?, memory.grant(13..20, Access::READ)?);
    let server = engine.listen("127.0.0.1:0")?.serve()?;
    let mut worker = open(device)?.worker()?;
    let id = worker.connect(server.local_addr())?;
    let mut peer = worker.peer(id)?;
    let keys = (peer.unpack(&writable.pack())?, peer.unpack(&readable.pack())?);
    let (view, narrow) = (keys.0.view().unwrap(), keys.1.view().unwrap());

    view.write(5, b"seven b")?;
    let mut seen = [0; 7];
    narrow.read(0, &mut seen)?;
    assert_eq!(&seen, b"seven b");
    view.store(24, 9)?;
    assert_eq!((view.load(24)?, memory.load(32)?), (9, 9));
    for offset in [26, 32, usize::MAX - 3] {
        refused(view.write(offset, &seen), OutOfBounds, "key's 32 bytes");
        refused(view.read(offset, &mut seen), OutOfBounds, "key's 32 bytes");
        refused(view.fetch_add(offset, 1), OutOfBounds, "key's 32 bytes");
    }
    refused(view.load(4), Misaligned, "offset 4");
    refused(view.compare_swap(4, 0, 1), Misaligned, "offset 4");
    refused(narrow.write(0, b"x"), PermissionDenied, "WRITE");

    writable.revoke()?;
    refused(view.read(0, &mut seen), Revoked, "revoked");
    refused(view.store(0, 1), Revoked, "revoked");
    narrow.read(0, &mut seen)?;
    assert_eq!(&seen, b"seven b");
    Ok(())
}

fn a_stopped_importer_holds_a_range_until_it_resumes(device: &str) -> Outcome {
    let mut options = options(device);
    options.timeout = Some(Duration::from_secs(2));
    let (pool, grant, _server, child) = lend(&Engine::open(&options)?, device)?;
    child.stop()?;
    refused(grant.revoke(), TimedOut, &format!("process {} has kept its mapping", child.pid()));
    refused(pool.allocate(1), Exhausted, "no room");
    child.resume()?;
    reuse(&pool, &child)
}

fn a_stopped_importer_holds_a_range_until_it_dies(device: &str) -> Outcome {
    let (pool, grant, _server, mut child) = lend(&open(device)?, device)?;
    child.stop()?;
    drop(grant);
    refused(pool.allocate(1), Exhausted, "no room");
    child.kill()?;
    eventually(|| pool.allocate(LEN)).map(drop)
}

fn a_range_is_held_though_its_engine_closes(device: &str) -> Outcome {
    let (pool, grant, server, child) = lend(&open(device)?, device)?;
    child.stop()?;
    drop((grant, server));
    refused(pool.allocate(1), Exhausted, "still use 65536");
    child.resume()?;
    reuse(&pool, &child)
}

fn owner(parent: &Line) -> Outcome {
    let (engine, mut options) = (open(&parent.hear_text()?)?, shared());
    options.accumulation = Accumulation::Locked;
    let offer = Offer::new(&engine, engine.allocate_with(LEN, &options)?)?;
    parent.ask(offer.server.local_addr().to_string()).map(drop)
}

fn a_dead_owner_is_an_error_and_no_sigbus(device: &str) -> Outcome {
    let (mut child, mut worker) = (Child::start("owner")?, open(device)?.worker()?);
    let id = worker.connect(child.ask(device)?)?;
    let key = worker.peer(id)?.look_up("memory")?;
    let (view, data) = (key.view().unwrap(), vec![1; LEN]);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let deadline = std::time::Instant::now() + PATIENCE;
            let mut writes = std::iter::repeat_with(|| view.write(0, &data));
            writes.find(|write| write.is_err() || std::time::Instant::now() > deadline).unwrap()
        });
        child.kill()?;
        refused(writer.join().unwrap(), Revoked, "its owner has gone");
        Ok(())
    })
}

fn a_forked_child_has_no_mapping_and_ends_none(device: &str) -> Outcome {
    let (pool, grant, _server, child) = lend(&open(device)?, device)?;
    assert_eq!(child.ask("fork and drop")?, "done");
    assert_eq!(child.ask("put")?, "done");
    child.stop()?;
    drop(grant);
    refused(pool.allocate(1), Exhausted, "no room");
    child.resume()?;
    reuse(&pool, &child)
}

fn a_forked_child_does_not_hide_a_death(device: &str) -> Outcome {
    let (pool, grant, _server, mut child) = lend(&open(device)?, device)?;
    assert_eq!(child.ask("fork and linger")?, "done");
    child.kill()?;
    grant.revoke()?;
    pool.allocate(LEN)?;
    Ok(())
}

fn require_root() -> Outcome {
    geteuid().is_root().then_some(()).ok_or(Stop::HostLacks("root, to be two users".into()))
}

fn another_user_needs_leave_from_both_sides(device: &str) -> Outcome {
    require_root()?;
    for (trusted, steps, outcome) in [
        (&[][..], &["trust root", "become nobody"][..], "0 does not share memory with user 65534"),
        (&[NOBODY], &["become nobody"], "65534 does not share memory with user 0"),
        (&[NOBODY], &["trust root", "become nobody"], "the memory is mapped"),
    ] {
        let mut options = options(device);
        options.share_with_users = trusted.to_vec();
        let engine = Engine::open(&options)?;
        let offer = Offer::new(&engine, engine.allocate_with(LEN, &shared())?)?;
        let ((_child, path), mapped) = (offer.visit(device, steps)?, outcome.ends_with("mapped"));
        assert!(path.contains(outcome) && path.ends_with(&format!("view: {mapped}")), "{path}");
        assert_eq!(path.starts_with("rdma"), !mapped);
    }
    Ok(())
}

fn stranger(parent: &Line) -> Outcome {
    let address = SocketAddr::from_abstract_name(parent.hear()?)?;
    seteuid(Uid::from_raw(NOBODY))?;
    let socket = UnixStream::connect_addr(&address)?;
    parent.say("connected")?;
    let allocation = Pool::receive(&socket, PATIENCE)?.open(&parent.hear()?)?;
    parent.say(allocation.region().word(0)?.load().to_string())
}

fn a_pool_goes_to_another_user_only_if_allowed(_: &str) -> Outcome {
    require_root()?;
    let name = format!("bellpull-test-{}", std::process::id());
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    let child = Child::start("stranger")?;
    assert_eq!(child.ask(name)?, "connected");
    let (socket, _) = listener.accept()?;
    refused(Pool::new(LEN)?.send(&socket), PermissionDenied, "PoolOptions::share_with_users");

    let mut options = PoolOptions::default();
    options.share_with_users.push(NOBODY);
    let pool = Pool::with_options(LEN, &options)?;
    let allocation = pool.allocate(8)?;
    allocation.region().word(0)?.store(42);
    pool.send(&socket)?;
    assert_eq!(child.ask(allocation.export()?)?, "42");
    Ok(())
}

/// Makes two namespaces with a cable between them, and reports what a visitor in the far one says.
fn near_namespace(parent: &Line) -> Outcome {
    let run = || {
        let user = geteuid();
        let mut isolated = Ok(());
        if !user.is_root() {
            isolated = unshare(CloneFlags::CLONE_NEWUSER)
                .map_err(std::io::Error::from)
                .and_then(|()| std::fs::write("/proc/self/uid_map", format!("0 {user} 1")));
        }
        isolated
            .and_then(|()| Ok(unshare(CloneFlags::CLONE_NEWNET)?))
            .map_err(|cause| Stop::HostLacks(format!("network namespaces: {cause}")))?;
        let child = Child::start("visitor")?;
        child.say("soft")?;
        child.ask("unshare")?;
        ip(&format!("link add name near type veth peer name far netns {}", child.pid()))?;
        ip("address add 192.0.2.1/24 dev near, link set near up")?;
        child.ask("configure")?;

        let engine = open("soft")?;
        let offer = engine.allocate_with(LEN, &shared())?;
        let grant = offer.grant(.., ALL)?;
        grant.publish("memory")?;
        let server = engine.listen("192.0.2.1:0")?.serve()?;
        let path = child.ask(server.local_addr().to_string())?;
        assert_eq!((&*child.ask("put")?, offer.load(0)?), ("done", 7));
        Ok(path)
    };
    match run() {
        Err(Stop::HostLacks(what)) => parent.say(format!("lacks {what}")),
        path => parent.say(path?),
    }
}

fn another_network_namespace_uses_rdma_and_says_why(_: &str) -> Outcome {
    let path = Child::start("near_namespace")?.hear_text()?;
    if let Some(what) = path.strip_prefix("lacks ") {
        return Err(Stop::HostLacks(what.into()));
    }
    let why = "its owner is on another host, or in another network namespace";
    assert_eq!(path, format!("rdma ({why}), view: false"));
    Ok(())
}
