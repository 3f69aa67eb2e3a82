//! The guest's wire: a veth pair from rxe0 to a network namespace that has no RDMA device.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::Command;
use std::sync::Mutex;
use std::thread;

use bellpull_tests::Outcome;
use nix::sched::{CloneFlags, setns};

pub const ROCE_PORT: u16 = 4791;
pub const FAR_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
pub const FAR_IPV6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2));

/// What the wire does to rxe's packets and to the far end's, as arguments to netem.
pub type Shape = [&'static str; 2];

pub const CLEAN: Shape = [""; 2];
pub const LOSSY: Shape = ["loss 3%"; 2];
pub const REORDERING: Shape = ["delay 1ms reorder 95% duplicate 2%"; 2];
/// For rxe as the requester. An old ACK that arrives amid the responses to a read makes its
/// completer forget that a read is under way, and fail the queue pair at the next one.
pub const REORDERING_FROM_RXE: Shape = [REORDERING[0], ""];

/// Runs `work` in the far namespace. The sockets and threads that it makes stay there.
pub fn at_the_far_end<T: Send>(work: impl FnOnce() -> Outcome<T> + Send) -> Outcome<T> {
    inside("peer", work)
}

/// Runs `work` in a namespace that `ip netns add` made.
pub fn inside<T: Send>(name: &str, work: impl FnOnce() -> Outcome<T> + Send) -> Outcome<T> {
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            setns(File::open(format!("/run/netns/{name}"))?, CloneFlags::CLONE_NEWNET)?;
            work()
        });
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The caller must have the wire to itself.
pub fn shape(shape: Shape) -> Outcome {
    static CURRENT: Mutex<Option<Shape>> = Mutex::new(None);
    let mut current = CURRENT.lock()?;
    let last = current.take();
    let links = [("", "near"), ("-netns peer", "far")];
    for (end, ((namespace, link), netem)) in links.into_iter().zip(shape).enumerate() {
        if last.is_some_and(|last| last[end] == netem) {
            continue;
        }
        // Adding before deleting leaves nothing of the last shape, whether or not there was one.
        run(&format!("tc {namespace} qdisc replace dev {link} root pfifo"))?;
        match netem {
            "" => run(&format!("tc {namespace} qdisc delete dev {link} root"))?,
            _ => run(&format!("tc {namespace} qdisc replace dev {link} root netem {netem}"))?,
        }
    }
    *current = Some(shape);
    Ok(())
}

/// Runs a command whose words need no quoting.
pub fn run(line: &str) -> Outcome {
    let words: Vec<_> = line.split_whitespace().collect();
    let status = Command::new(words[0]).args(&words[1..]).status()?;
    assert!(status.success(), "{line}: {status}");
    Ok(())
}
