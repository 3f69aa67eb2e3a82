//! A run from start to end: the guests boot, run the command side by side, and are judged.

use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::{Result, anyhow, bail, ensure};

use crate::cache::Cache;
use crate::initramfs::Initramfs;
use crate::kernel::Kernel;
use crate::machine::{Event, Machine, Parts, Reporter};
use crate::nic::{Nic, Station};
use crate::qemu::Qemu;
use crate::relay::EndMark;
use crate::tool::{MODPROBE, RDMA};
use crate::{Options, note, script};

/// The status when the time limit passes, as with `timeout`.
const TIMED_OUT: u8 = 124;
/// How long a run may then take to pass on what is left of its output.
const GRACE: Duration = Duration::from_secs(10);
/// What a shell reports of a process that SIGPIPE has killed.
const CLOSED_PIPE: u8 = 141;

/// The taint flags for a bad page, an oops and a warning. See Linux's `include/linux/panic.h`.
const FAULT_TAINTS: u32 = 1 << 5 | 1 << 7 | 1 << 9;

/// Internal: runs the command in a guest with `nic`, and in a second if there is a `peer`. Returns
/// the first status that is not 0. The process must then exit, since the time limit still applies to it.
pub fn run(options: &Options, nic: Nic, peer: Option<Nic>) -> Result<u8> {
    ensure!(cfg!(target_arch = "x86_64"), "the guest runs the host's programs, and is x86-64");
    let has_peer = peer.is_some();
    let nics = Vec::from_iter([nic].into_iter().chain(peer));
    // What cannot be fetched is missed before anything is.
    MODPROBE.path()?;
    if nics.iter().any(|nic| nic.card().is_none()) {
        RDMA.path()?;
    }
    let cache = Cache::of_user()?;
    let has_card = nics.iter().any(|nic| nic.card().is_some());
    let qemu = Qemu::find(options.qemu.as_deref(), has_card, &cache)?;
    let kernel = Kernel::find(options.kernel.as_deref(), &cache)?;
    let removal = nics.iter().enumerate().find_map(|(at, nic)| Some((at, nic.card()?.removal?)));

    let mut guests = Vec::new();
    for ((index, nic), wire) in (0..).zip(nics).zip(<[_; 2]>::from(UnixDatagram::pair()?)) {
        let (station, wire) = (Station { index, has_peer }, has_peer.then_some(wire));
        guests.push((station, assemble(options, &kernel, &cache, nic, station, wire)?));
    }
    options.time_limit.into_iter().for_each(exit_soon_after);
    let (sender, events) = mpsc::sync_channel(16);
    let mut machines = Vec::new();
    let booted = guests.into_iter().try_for_each(|(station, parts)| {
        let reporter = Reporter(station, sender.clone());
        Machine::boot(&qemu, &kernel, options, parts, reporter).map(|it| machines.push(it))
    });
    let outcome = booted.and_then(|()| supervise(&machines, events, options.time_limit, removal));

    machines.iter_mut().for_each(Machine::kill);
    if let (Ok(None), Some(limit)) = (&outcome, options.time_limit) {
        note(format_args!("bellpull vm: stopped after {limit:?}; --timeout allows more"));
    }
    let shows_console = !matches!(outcome, Ok(Some(0 | CLOSED_PIPE)));
    machines.into_iter().for_each(|machine| machine.finish(shows_console));
    Ok(outcome?.unwrap_or(TIMED_OUT))
}

/// A reader of the output that has stalled would otherwise hold the process up for ever, in the midst
/// of a write.
fn exit_soon_after(limit: Duration) {
    thread::spawn(move || {
        thread::sleep(limit.saturating_add(GRACE));
        process::exit(TIMED_OUT.into());
    });
}

fn assemble(
    options: &Options,
    kernel: &Kernel,
    cache: &Cache,
    nic: Nic,
    station: Station,
    wire: Option<UnixDatagram>,
) -> Result<Parts> {
    let (initramfs, end) = (Initramfs::new(cache)?, EndMark::random());
    let [network_driver, rdma_driver] = nic.drivers(station.has_peer);
    initramfs.add_modules(kernel, &[options.modules, &[network_driver]].concat(), rdma_driver)?;
    initramfs.add("settings", &script::settings(options, kernel, &nic, station, &end)?)?;
    initramfs.add("job", &script::job(options, &nic, station)?)?;
    if let Some(interface) = &options.interface {
        initramfs.add("interface", interface.script.as_bytes())?;
    }
    Ok(Parts { nic, wire, initramfs: initramfs.finish()?, end })
}

/// Returns the run's status, or none if its time ran out. `removal` says which guest loses its
/// card, and how long after the command starts.
fn supervise(
    machines: &[Machine],
    events: Receiver<(Station, Event)>,
    time_limit: Option<Duration>,
    removal: Option<(usize, Duration)>,
) -> Result<Option<u8>> {
    let after = |time| Instant::now().checked_add(time);
    let (deadline, mut unplugging) = (time_limit.and_then(after), None);
    let mut progress = Progress { guests: vec![Guest::default(); machines.len()], status: 0 };
    loop {
        if let Some((_, machine)) = unplugging.take_if(|(due, _)| *due <= Instant::now()) {
            Machine::unplug(machine);
        }
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Ok(None);
        }
        let next = deadline.into_iter().chain(unplugging.map(|(due, _)| due)).min();
        let wait = next.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        let (station, event) = match events.recv_timeout(wait) {
            Err(RecvTimeoutError::Timeout) => continue,
            received => received?,
        };
        let step = progress.advance(station.index.into(), event);
        match step.map_err(|error| anyhow!("{}{error:#}", station.label()))? {
            Step::Wait => {}
            Step::Start => {
                unplugging = removal.and_then(|(at, time)| Some((after(time)?, &machines[at])));
                machines.iter().for_each(Machine::proceed);
            }
            Step::Inspect => {
                unplugging = None;
                machines.iter().for_each(Machine::proceed);
            }
            Step::End(status) => return Ok(Some(status)),
        }
    }
}

/// How far the guests have come. It knows no clock and no process.
struct Progress {
    guests: Vec<Guest>,
    status: u8,
}

#[derive(Clone, Default)]
struct Guest {
    is_ready: bool,
    has_exited: bool,
    drained_streams: u8,
    is_sound: bool,
}

#[derive(Debug, PartialEq)]
enum Step {
    Wait,
    /// Start the command in every guest.
    Start,
    /// Ask every guest for its kernel's taint flags. A command that still runs is given up.
    Inspect,
    End(u8),
}

impl Progress {
    fn advance(&mut self, index: usize, event: Event) -> Result<Step> {
        let guest = &mut self.guests[index];
        match event {
            Event::Ready => {
                guest.is_ready = true;
                if self.guests.iter().all(|guest| guest.is_ready) {
                    return Ok(Step::Start);
                }
            }
            // A guest that has succeeded stays up for its peer. After one has failed, its peer
            // might wait for ever.
            Event::Exited(status) if self.status == 0 => {
                (guest.has_exited, self.status) = (true, status);
                if status != 0 || self.guests.iter().all(|guest| guest.has_exited) {
                    return Ok(Step::Inspect);
                }
            }
            Event::Exited(_) => {}
            Event::Tainted(flags) => {
                ensure!(flags & FAULT_TAINTS == 0, "the kernel has warned of a fault: see above");
                guest.is_sound = true;
            }
            Event::Drained(Ok(())) => guest.drained_streams += 1,
            Event::Drained(Err(error)) if error.kind() == ErrorKind::BrokenPipe => {
                return Ok(Step::End(CLOSED_PIPE));
            }
            Event::Drained(Err(error)) => bail!("cannot pass on the command's output: {error}"),
            Event::Failed(error) => return Err(error),
        }
        let is_over = self.guests.iter().all(|guest| guest.is_sound && guest.drained_streams == 2);
        Ok(if is_over { Step::End(self.status) } else { Step::Wait })
    }
}

#[cfg(test)]
mod tests {
    use Event::{Drained, Exited, Ready, Tainted};
    use Step::{End, Inspect, Start, Wait};

    use super::*;

    fn two_guests() -> impl FnMut(usize, Event) -> Result<Step> {
        let mut progress = Progress { guests: vec![Guest::default(); 2], status: 0 };
        assert_eq!(progress.advance(1, Ready).unwrap(), Wait);
        assert_eq!(progress.advance(0, Ready).unwrap(), Start);
        move |index, event| progress.advance(index, event)
    }

    #[test]
    fn a_run_ends_only_when_both_guests_are_done_and_heard() {
        let mut advance = two_guests();
        assert_eq!(advance(0, Exited(0)).unwrap(), Wait);
        assert_eq!(advance(1, Exited(0)).unwrap(), Inspect);
        // An unsigned module is no fault.
        let rest = [0, 1]
            .map(|at| [Tainted(1 << 13), Drained(Ok(())), Drained(Ok(()))].map(|it| (at, it)));
        let steps =
            Vec::from_iter(rest.into_iter().flatten().map(|(at, it)| advance(at, it).unwrap()));
        assert_eq!(steps, [Wait, Wait, Wait, Wait, Wait, End(0)]);
    }

    #[test]
    fn the_first_failure_gives_the_status_and_waits_for_no_peer() {
        let mut advance = two_guests();
        assert_eq!(advance(1, Exited(7)).unwrap(), Inspect);
        assert_eq!(advance(0, Exited(0)).unwrap(), Wait);
        let rest =
            [0, 1].map(|at| [Drained(Ok(())), Drained(Ok(())), Tainted(0)].map(|it| (at, it)));
        let last = rest.into_iter().flatten().map(|(at, it)| advance(at, it).unwrap()).last();
        assert_eq!(last, Some(End(7)));
    }

    #[test]
    fn a_warning_fails_a_command_that_succeeded() {
        let mut advance = two_guests();
        assert_eq!([0, 1].map(|at| advance(at, Exited(0)).unwrap()), [Wait, Inspect]);
        assert!(advance(1, Tainted(512)).unwrap_err().to_string().contains("warned"));
    }
}
