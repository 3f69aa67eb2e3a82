//! One guest: its QEMU, and the threads that listen to it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Child;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};

use crate::command_line::CommandLine;
use crate::kernel::Kernel;
use crate::nic::{Card, Nic, Port, Station};
use crate::qemu::Qemu;
use crate::relay::{EndMark, relay};
use crate::{Options, console, note};

/// How long a card may take to finish its capture, once QEMU has gone.
const CARD_PATIENCE: Duration = Duration::from_secs(1);

/// What a guest's threads tell the run.
pub(crate) enum Event {
    /// The NIC is up, and the guest waits for [`Machine::proceed`].
    Ready,
    /// The command has ended with this status, and the guest waits again.
    Exited(u8),
    /// The guest's last word: the kernel's taint flags.
    Tainted(u32),
    /// One of the command's two streams has ended.
    Drained(io::Result<()>),
    Failed(anyhow::Error),
}

impl Event {
    /// A line from session.sh.
    fn parse(line: &str) -> Self {
        let event = match line.split_once(' ').unwrap_or((line, "")) {
            ("ready", "") => Some(Self::Ready),
            ("exited", status) => status.parse().ok().map(Self::Exited),
            ("tainted", flags) => flags.parse().ok().map(Self::Tainted),
            ("failed", why) => Some(Self::Failed(anyhow!("{why}"))),
            _ => None,
        };
        event.unwrap_or_else(|| Self::Failed(anyhow!("the guest said {line:?}")))
    }
}

/// Sends one guest's events.
#[derive(Clone)]
pub(crate) struct Reporter(pub Station, pub SyncSender<(Station, Event)>);

impl Reporter {
    fn send(&self, event: Event) {
        // Nobody listens once the run has its outcome.
        self.1.send((self.0, event)).ok();
    }
}

/// All that makes up one guest.
pub(crate) struct Parts {
    pub nic: Nic,
    pub wire: Option<UnixDatagram>,
    pub initramfs: File,
    pub end: EndMark,
}

pub(crate) struct Machine {
    qemu: Child,
    station: Station,
    control: UnixStream,
    console: JoinHandle<VecDeque<String>>,
    relays: [JoinHandle<()>; 2],
    /// Hangs up when the card's thread ends.
    card: Option<Receiver<()>>,
}

impl Machine {
    pub fn boot(
        qemu: &Qemu,
        kernel: &Kernel,
        options: &Options,
        Parts { nic, wire, initramfs, end }: Parts,
        reporter: Reporter,
    ) -> Result<Self> {
        let station = reporter.0;
        let mut line = CommandLine::new(qemu, kernel, options, initramfs);
        let console = line.console()?;
        let (control, stdout, stderr) =
            (line.port("control")?, line.port("stdout")?, line.port("stderr")?);
        let card = match nic {
            Nic::Card(card) => {
                let port = Port { mac: station.mac(), wire };
                Some(serve(card, port, line.card()?, reporter.clone()))
            }
            Nic::Rxe => {
                wire.into_iter().for_each(|wire| line.virtio_net(station.mac(), wire));
                None
            }
        };
        let reports = control.try_clone()?;
        let qemu = line.spawn()?;

        listen_to_session(reports, reporter.clone());
        let verbose = options.verbose;
        let console = thread::spawn(move || {
            let lines = console::lines(BufReader::new(console));
            console::follow(lines, verbose, |line| show(station, &line))
        });
        let copy = |from: UnixStream, to: Box<dyn Write + Send>| {
            let (end, reporter) = (end.clone(), reporter.clone());
            thread::spawn(move || reporter.send(Event::Drained(relay(from, to, &end))))
        };
        let relays = [copy(stdout, Box::new(io::stdout())), copy(stderr, Box::new(io::stderr()))];
        Ok(Self { qemu, station, control, console, relays, card })
    }

    /// Lets session.sh take its next step. If the guest has died, an event says so.
    pub fn proceed(&self) {
        writeln!(&self.control, "proceed").ok();
    }

    /// Has Linux take the card off its bus, as it does when a slot's button is pressed.
    ///
    /// QEMU's `device_del` would ask the same of Linux, but QEMU 11.1 then aborts as it frees a
    /// vfio-user device.
    pub fn unplug(&self) {
        writeln!(&self.control, "unplug").ok();
    }

    /// Cuts the power. The guest has no disk, and so nothing to lose.
    pub fn kill(&mut self) {
        self.qemu.kill().ok();
    }

    /// After [`Self::kill`], waits for what is still on its way out.
    pub fn finish(mut self, shows_console: bool) {
        self.qemu.wait().ok();
        self.relays.into_iter().for_each(|relay| drop(relay.join()));
        // A card that QEMU never reached would wait for ever.
        self.card.map(|card| card.recv_timeout(CARD_PATIENCE));
        let tail = self.console.join().unwrap_or_default();
        if shows_console {
            tail.iter().for_each(|line| show(self.station, line));
        }
    }
}

fn show(station: Station, line: &str) {
    note(format_args!("{}console: {line}", station.label()));
}

fn serve(card: Card, port: Port, listener: UnixListener, reporter: Reporter) -> Receiver<()> {
    let (running, ended) = mpsc::channel();
    thread::spawn(move || {
        let _running = running;
        let outcome = catch_unwind(AssertUnwindSafe(|| (card.serve)(port, listener)));
        if let Err(error) = outcome.unwrap_or_else(|_| Err(io::Error::other("it panicked"))) {
            reporter.send(Event::Failed(anyhow!(error).context("the NIC failed")));
        }
    });
    ended
}

fn listen_to_session(port: UnixStream, reporter: Reporter) {
    thread::spawn(move || {
        console::lines(BufReader::new(port)).for_each(|line| reporter.send(Event::parse(&line)));
        reporter.send(Event::Failed(anyhow!("the guest stopped before its command had ended")));
    });
}
