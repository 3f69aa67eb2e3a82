//! `/dev/infiniband/rdma_cm`, as Linux's `ucma.c` and `cma.c` serve it.
//!
//! The IDs, their ports and the protocol are those of [`bellpull_roce::cm`]. What is added here is
//! the kernel's interface to them: [`commands`] change an ID, [`queries`] describe one, and
//! [`events`] hands out what has happened. As in Linux, no command touches a queue pair.

mod commands;
mod events;
mod queries;

use std::collections::HashMap;
use std::fmt::Debug;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io, thread};

use bellpull_base::clock::Stopwatch;
use bellpull_base::os::Notifier;
use bellpull_hw_specs::ucma::{CmdHdr, cmd, event};
use bellpull_providers::seam::{Protection, Ucma};
use bellpull_roce::Mtu;
use bellpull_roce::cm::{self, Channel, Cm, Id, Readiness};
use nix::errno::Errno::{self, *};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::lock;
use crate::user::{Caller, Process};
use crate::uverbs::{Card, Driver, Port};

/// How long a card that is switched off waits for its peers to confirm. It covers four tries.
const LINGER: Duration = Duration::from_millis(250);

/// Internal: one open of a model's `rdma_cm` by another process. Dropping it is the last `close`.
pub trait CmSession: Debug + Send {
    /// Performs a `write` of the command at this address in the process. It never blocks: with no
    /// event, `GET_EVENT` fails with `EAGAIN`.
    ///
    /// If it `spares_events`, `DESTROY_ID` fails with `EBUSY` while the next event is that ID's.
    fn write(&self, address: u64, len: u64, spares_events: bool) -> io::Result<()>;
}

/// What the kernel keeps for all of a card's channels. It is locked before the NIC.
#[derive(Debug, Default)]
pub(crate) struct Tables {
    contexts: HashMap<Id, Context>,
    channels: HashMap<FileName, Channel>,
}

/// What an ID has beside that which the manager keeps: `struct ucma_context`.
#[derive(Debug, Default)]
struct Context {
    /// The application's name for it. Without one, its events are dropped.
    uid: u64,
    events_reported: u32,
    /// How many outcomes of resolving wait in the channel.
    outcomes_waiting: u8,
    route: Route,
    /// A `timeout` for its own queue pair, whatever the two ends agree on.
    ack_timeout: Option<u8>,
    /// Whether it is bound to the wildcard of `AF_IB`.
    is_native: bool,
}

/// How far resolving has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Route {
    #[default]
    Unknown,
    Address(Mtu),
    Path(Mtu),
}

/// What tells a channel's file from all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum FileName {
    /// In this process it is an eventfd, and all of those have one inode.
    Descriptor(i32),
    Inode(u64),
}

impl FileName {
    fn of(caller: Caller, fd: i32) -> io::Result<Self> {
        let inode = fs::metadata(caller.descriptor(fd))?.ino();
        Ok(if caller.is_foreign() { Self::Inode(inode) } else { Self::Descriptor(fd) })
    }
}

/// A command's errno, and the reason that a kernel would keep to itself.
#[derive(Debug)]
struct Refusal(Errno, String);

type Result<T> = std::result::Result<T, Refusal>;

fn ensure(condition: bool, errno: Errno, why: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(Refusal(errno, why.into())) }
}

impl From<cm::Error> for Refusal {
    fn from(error: cm::Error) -> Self {
        let errno = match &error {
            cm::Error::Unknown => ENOENT,
            cm::Error::WrongState(_) | cm::Error::BadAddress(_) | cm::Error::TooLong(_) => EINVAL,
            // Unlike TCP, `cma_check_port` says "in use" only if neither address is a wildcard.
            cm::Error::InUse { by_wildcard: false, .. } => EADDRINUSE,
            cm::Error::InUse { .. } => EADDRNOTAVAIL,
            cm::Error::NotLocal(_) => ENODEV,
            cm::Error::NoRoute(_) => ENETUNREACH,
            cm::Error::Exhausted(_) => ENOMEM,
            cm::Error::Socket(_, cause) => cause.raw_os_error().map_or(EINVAL, Errno::from_raw),
        };
        Self(errno, error.to_string())
    }
}

/// One command, and all that it may touch.
struct Call<'a, 'nic> {
    cm: &'a mut Cm<'nic>,
    tables: &'a mut Tables,
    port: &'a Port,
    guid: u64,
    is_removed: bool,
    caller: Caller,
    channel: Channel,
    spares_events: bool,
    header: CmdHdr,
    /// All that was written behind the header.
    request: &'a [u8],
}

impl Call<'_, '_> {
    fn run(&mut self) -> Result<()> {
        match self.header.cmd {
            cmd::CREATE_ID => self.create_id(),
            cmd::DESTROY_ID => self.destroy_id(),
            cmd::MIGRATE_ID => self.migrate_id(),
            cmd::SET_OPTION => self.set_option(),
            cmd::BIND_IP => self.bind_ip(),
            cmd::BIND => self.bind(),
            cmd::LISTEN => self.listen(),
            cmd::RESOLVE_IP => self.resolve_ip(),
            cmd::RESOLVE_ADDR => self.resolve_addr(),
            cmd::RESOLVE_ROUTE => self.resolve_route(),
            cmd::CONNECT => self.connect(),
            cmd::ACCEPT => self.accept(),
            cmd::NOTIFY => self.notify(),
            cmd::REJECT => self.reject(),
            cmd::DISCONNECT => self.disconnect(),
            cmd::QUERY_ROUTE => self.query_route(),
            cmd::QUERY => self.query(),
            cmd::INIT_QP_ATTR => self.init_qp_attr(),
            cmd::GET_EVENT => self.get_event(),
            cmd::GET_OPTION => Err(Refusal(ENOSYS, "Linux has never served GET_OPTION".into())),
            cmd::JOIN_IP_MCAST | cmd::JOIN_MCAST | cmd::LEAVE_MCAST => {
                Err(Refusal(EOPNOTSUPP, "the model has no multicast".into()))
            }
            _ => Err(Refusal(EINVAL, "Linux 6.12 has no such command".into())),
        }
    }

    /// The request. Linux would read on past a short one, into whatever the caller has there.
    fn request<T: FromBytes>(&self) -> Result<T> {
        let short = |_| Refusal(EFAULT, "the request is cut short".into());
        T::read_from_prefix(self.request).map(|(request, _)| request).map_err(short)
    }

    fn need_room(&self, least: usize) -> Result<()> {
        ensure(
            usize::from(self.header.out_len) >= least,
            ENOSPC,
            "its response has too little room",
        )
    }

    /// Writes as much of a response as has room.
    fn respond(
        &self,
        address: u64,
        response: &(impl IntoBytes + Immutable + ?Sized),
    ) -> Result<()> {
        let len = response.as_bytes().len().min(self.header.out_len.into());
        let span = self.caller.buffer(address, len, Protection::ReadWrite);
        span.map_err(|errno| Refusal(errno, "its response is not writable".into()))?
            .write(0, response);
        Ok(())
    }

    /// As `_ucma_find_context`.
    fn find(&self, id: u32, channel: Channel) -> Result<Id> {
        let id = Id(id);
        ensure(self.tables.contexts.contains_key(&id), ENOENT, "there is no such ID")?;
        ensure(self.cm.channel(id) == Some(channel), EINVAL, "the ID is on another channel")?;
        Ok(id)
    }

    /// As `ucma_get_ctx`.
    fn id(&self, id: u32) -> Result<Id> {
        let id = self.find(id, self.channel)?;
        let is_closed = self.is_removed && self.cm.gid(id).is_some();
        ensure(!is_closed, ENXIO, "the ID's device has been removed").map(|()| id)
    }

    /// As `ucma_get_ctx_dev`.
    fn id_on_device(&self, id: u32) -> Result<Id> {
        let id = self.id(id)?;
        ensure(self.cm.gid(id).is_some(), EINVAL, "the ID is bound to no device").map(|()| id)
    }

    fn context(&mut self, id: Id) -> &mut Context {
        self.tables.contexts.entry(id).or_default()
    }
}

/// An open channel: `struct ucma_file`.
#[derive(Debug)]
struct File<D: Driver> {
    card: Arc<Card<D>>,
    channel: Channel,
    name: FileName,
}

impl<D: Driver> File<D> {
    fn open(card: &Arc<Card<D>>, name: FileName, readiness: Arc<dyn Readiness>) -> Self {
        let mut tables = lock(&card.ucma);
        let channel = card.nic.with_cm(|cm| cm.open_channel(readiness));
        tables.channels.insert(name, channel);
        Self { card: card.clone(), channel, name }
    }

    /// As `ucma_write`.
    fn write(&self, caller: Caller, message: &[u8], spares_events: bool) -> io::Result<()> {
        let Err(Refusal(errno, why)) = self.command(caller, message, spares_events) else {
            return Ok(());
        };
        // These two only say to try again.
        if ![EAGAIN, EBUSY].contains(&errno) {
            let verb =
                verb(u32::read_from_prefix(message).map_or(u32::MAX, |(command, _)| command));
            crate::log!(WARN, "rdma_cm refuses to {verb}: {why} ({errno:?})");
        }
        Err(errno.into())
    }

    fn command(&self, caller: Caller, message: &[u8], spares_events: bool) -> Result<()> {
        let parts = CmdHdr::read_from_prefix(message).ok();
        let (header, request) = parts
            .filter(|(header, request)| request.len() >= header.in_len.into())
            .ok_or_else(|| Refusal(EINVAL, "less was written than the header says".into()))?;
        let (card, tables) = (&self.card, &mut *lock(&self.card.ucma));
        // How often a program looks for events is a matter of timing, and Linux always lets go.
        if ![cmd::GET_EVENT, cmd::DESTROY_ID].contains(&header.cmd) {
            ensure(card.health.spares_command(), ENOMEM, "a fault was injected")?;
        }
        card.nic.with_cm(|cm| {
            let (port, guid, is_removed) = (&card.port, card.guid, card.health.is_removed());
            let channel = self.channel;
            Call {
                cm,
                tables,
                port,
                guid,
                is_removed,
                caller,
                channel,
                spares_events,
                header,
                request,
            }
            .run()
        })
    }
}

impl<D: Driver> Drop for File<D> {
    fn drop(&mut self) {
        if self.card.nic.is_inherited() {
            return std::mem::forget(self.card.clone());
        }
        let tables = &mut *lock(&self.card.ucma);
        tables.channels.remove(&self.name);
        self.card.nic.with_cm(|cm| {
            tables.contexts.retain(|&id, _| cm.channel(id) != Some(self.channel));
            cm.close_channel(self.channel);
        });
    }
}

/// What a command does, for a log.
fn verb(command: u32) -> &'static str {
    match command {
        cmd::CREATE_ID => "create an ID",
        cmd::DESTROY_ID => "destroy an ID",
        cmd::MIGRATE_ID => "migrate an ID",
        cmd::SET_OPTION => "set an option",
        cmd::BIND_IP | cmd::BIND => "bind",
        cmd::LISTEN => "listen",
        cmd::RESOLVE_IP | cmd::RESOLVE_ADDR => "resolve an address",
        cmd::RESOLVE_ROUTE => "resolve a route",
        cmd::CONNECT => "connect",
        cmd::ACCEPT => "accept",
        cmd::NOTIFY => "take a notification",
        cmd::REJECT => "reject",
        cmd::DISCONNECT => "disconnect",
        cmd::QUERY_ROUTE | cmd::QUERY => "describe an ID",
        cmd::INIT_QP_ATTR => "give a queue pair's attributes",
        cmd::GET_EVENT => "give an event",
        _ => "run a command",
    }
}

/// A channel of this process.
#[derive(Debug)]
struct Local<D: Driver> {
    // Declared first, so that its name is free before the descriptor is.
    file: File<D>,
    notifier: Arc<Notifier>,
}

impl<D: Driver> AsFd for Local<D> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}

impl<D: Driver> Ucma for Local<D> {
    unsafe fn write(&self, message: &[u8]) -> io::Result<()> {
        if self.file.card.nic.is_inherited() {
            return Err(EACCES.into());
        }
        // SAFETY: it serves this message alone, for whose addresses our caller answers.
        self.file.write(unsafe { Caller::vouches() }, message, false)
    }
}

/// A channel of another process.
#[derive(Debug)]
struct Foreign<D: Driver> {
    file: File<D>,
    process: Process,
}

impl<D: Driver> CmSession for Foreign<D> {
    fn write(&self, address: u64, len: u64, spares_events: bool) -> io::Result<()> {
        self.process.begin_command();
        // SAFETY: nothing that a command makes of it outlasts this call.
        let caller = unsafe { Caller::is(&self.process) };
        let mut message = vec![0; len.min(size_of::<CmdHdr>() as u64 + 0xffff) as usize];
        caller.buffer(address, message.len(), Protection::Read)?.read(0, &mut message);
        self.file.write(caller, &message, spares_events)
    }
}

impl<D: Driver> Card<D> {
    pub(crate) fn open_ucma(self: &Arc<Self>) -> io::Result<Box<dyn Ucma>> {
        if self.nic.is_inherited() {
            return Err(EIO.into());
        }
        let notifier = Arc::new(Notifier::new()?);
        let name = FileName::Descriptor(notifier.as_fd().as_raw_fd());
        Ok(Box::new(Local { file: File::open(self, name, notifier.clone()), notifier }))
    }

    /// Opens a channel for a process that knows it as `fd`.
    pub(crate) fn serve_ucma(
        self: &Arc<Self>,
        process: Process,
        fd: i32,
        readiness: Arc<dyn Readiness>,
    ) -> io::Result<Box<dyn CmSession>> {
        // SAFETY: the caller is not used beyond this line.
        let name = FileName::of(unsafe { Caller::is(&process) }, fd)?;
        Ok(Box::new(Foreign { file: File::open(self, name, readiness), process }))
    }

    /// As `cma_process_remove`. An ID that listens on a wildcard hears nothing.
    pub(crate) fn remove_from_cm(&self) {
        let _commands = lock(&self.ucma);
        self.nic.with_cm(|cm| {
            for id in cm.ids().collect::<Vec<_>>() {
                cm.abandon(id);
                if cm.gid(id).is_some() {
                    cm.post(id, event::DEVICE_REMOVAL, 0);
                }
            }
        });
    }

    /// Ends every connection, as a kernel does for a process that exits. This kernel is about to
    /// exit too, so it waits a moment in case a DREQ is lost.
    pub(crate) fn hang_up(&self) {
        self.nic
            .with_cm(|cm| cm.ids().collect::<Vec<_>>().into_iter().for_each(|id| cm.abandon(id)));
        let start = Stopwatch::start();
        while self.nic.with_cm(|cm| cm.is_disconnecting()) && !start.left_of(LINGER).is_zero() {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
