//! What one open of the node owns: a context and its objects, as `struct ib_uverbs_file`.

/// Looks a handle up, and takes its object apart if it is of the right kind.
macro_rules! lookup {
    ($file:expr, $handle:expr, $pattern:pat => $parts:expr) => {
        match &mut $file.entry($handle)?.object {
            $pattern => $parts,
            _ => return Err(refuse(EINVAL, "a handle names an object of another kind")),
        }
    };
}

mod ah;
mod srq;

use std::fmt::Debug;
use std::sync::Arc;

use bellpull_hw_specs::uverbs::{
    AllocPdResp, CreateCqResp, DestroyCqResp, DestroyQpResp, ModifyQp, QpCap, QueryDeviceResp,
    QueryPortResp, QueryQpResp, RegMrResp, ResizeCq, ResizeCqResp, atomic_cap, qp_state, qp_type,
};
use bellpull_roce::{DatagramSettings, Mtu, Path};
use nix::errno::Errno::{EBUSY, EINVAL, ENOENT, ENOMEM, EOPNOTSUPP};
use slab::Slab;

pub(super) use self::srq::NewSrq;
use super::events::{Files, Kind, Queue, Source};
use super::memory::Region;
use super::{Bundle, Card, CqInit, Driver, Port, QpInit, Udata, silicon, transition};
use crate::nic::{Parts, SharedQueue};
use crate::quota::{Allocation, Counted};
use crate::user::{Caller, Result, refuse, require};

pub(super) const COMP_VECTORS: u32 = 4;

/// How many objects one open may hold.
const MOST_OBJECTS: usize = 1 << 20;

/// A request for a completion queue, in either dialect.
#[derive(Debug)]
pub(super) struct NewCq {
    pub(super) user_handle: u64,
    pub(super) cqe: u32,
    pub(super) comp_vector: u32,
    pub(super) flags: u32,
    pub(super) channel: Option<i64>,
    pub(super) event_fd: Option<i64>,
}

/// A request for a queue pair, in either dialect.
#[derive(Debug)]
pub(super) struct NewQp {
    pub(super) user_handle: u64,
    pub(super) qp_type: u8,
    pub(super) pd: i64,
    pub(super) send_cq: i64,
    pub(super) recv_cq: i64,
    pub(super) srq: Option<i64>,
    pub(super) cap: QpCap,
    pub(super) signals_all: bool,
    /// Whether it has a creation flag that the core knows. Neither card takes any.
    pub(super) has_flags: bool,
    pub(super) event_fd: Option<i64>,
}

#[derive(Debug)]
pub(super) struct CreatedQp {
    pub(super) handle: u32,
    pub(super) qpn: u32,
    pub(super) cap: QpCap,
}

#[derive(Debug)]
enum Object {
    Pd { pdn: u32 },
    Ah { path: Path, _vendor: Box<dyn Debug + Send> },
    Mr { key: u32 },
    Cq { cqn: u32, channel: Arc<Source>, events: Arc<Source> },
    Qp { qpn: u32, is_ud: bool, attributes: Box<QueryQpResp>, events: Arc<Source> },
    Srq { queue: Arc<dyn SharedQueue>, events: Arc<Source> },
    Vendor { kind: u16, number: u32 },
}

#[derive(Debug)]
struct Entry {
    object: Object,
    /// The handles of the objects that this one keeps busy.
    uses: Vec<i64>,
    users: u32,
    /// Its room on the card, if the firmware counts its kind.
    allocation: Option<Allocation>,
}

/// Handles of every kind share one table, and a freed one is the next to be used.
#[derive(Debug)]
pub(crate) struct File<D: Driver> {
    pub(crate) card: Arc<Card<D>>,
    /// The memory behind the node's mappings.
    backing: Arc<std::fs::File>,
    pub(super) context: Option<D::Context>,
    objects: Slab<Entry>,
    event_files: Files,
    /// The first asynchronous event file, where events go unless their object names another.
    default_events: Option<Arc<Queue>>,
}

impl<D: Driver> File<D> {
    pub(super) fn new(card: Arc<Card<D>>, backing: Arc<std::fs::File>) -> Self {
        let (objects, event_files) = Default::default();
        Self { card, backing, context: None, objects, event_files, default_events: None }
    }

    pub(super) fn context(&self) -> Result<&D::Context> {
        self.context.as_ref().ok_or_else(no_context)
    }

    /// The driver and its context, for a command that is about to create an object.
    pub(crate) fn driver(&mut self) -> Result<(&D, &mut D::Context)> {
        require(self.objects.len() < MOST_OBJECTS, ENOMEM, "the context has too many objects")?;
        Ok((&self.card.driver, self.context.as_mut().ok_or_else(no_context)?))
    }

    fn entry(&mut self, handle: i64) -> Result<&mut Entry> {
        let unknown = |errno| refuse(errno, format_args!("no object has the handle {handle}"));
        let index = usize::try_from(handle).map_err(|_| unknown(EINVAL))?;
        self.objects.get_mut(index).ok_or_else(|| unknown(ENOENT))
    }

    fn insert(&mut self, object: Object, uses: &[i64]) -> u32 {
        for &used in uses {
            self.objects[used as usize].users += 1;
        }
        self.objects.insert(Entry { object, uses: uses.to_vec(), users: 0, allocation: None })
            as u32
    }

    /// As `insert`, for an object that keeps its room on the card until it is destroyed.
    fn insert_counted(&mut self, object: Object, uses: &[i64], allocation: Allocation) -> u32 {
        let handle = self.insert(object, uses);
        self.objects[handle as usize].allocation = Some(allocation);
        handle
    }

    /// Destroys an object. Once this returns, the device is done with its memory.
    fn remove(&mut self, handle: i64) -> Result<()> {
        require(self.entry(handle)?.users == 0, EBUSY, "another object still uses this one")?;
        let Entry { object, uses, .. } = self.objects.remove(handle as usize);
        for used in uses {
            self.objects[used as usize].users -= 1;
        }
        match object {
            Object::Mr { key } => self.card.nic.deregister(key),
            Object::Cq { cqn, .. } => self.card.nic.destroy_cq(cqn),
            Object::Qp { qpn, .. } => self.card.nic.destroy_qp(qpn),
            Object::Ah { path, .. } => self.card.nic.release_path(&path),
            Object::Pd { .. } | Object::Srq { .. } | Object::Vendor { .. } => {}
        }
        Ok(())
    }

    /// The last `close`. Each round destroys what the one before has left unused.
    pub(super) fn release(&mut self) {
        while !self.objects.is_empty() {
            let unused = self.objects.iter().filter(|(_, entry)| entry.users == 0);
            for handle in unused.map(|(handle, _)| handle as i64).collect::<Vec<_>>() {
                let _ = self.remove(handle);
            }
        }
        (self.context, self.default_events, self.event_files) = Default::default();
    }

    /// Destroys every object, and then says so. Linux comes to the event file last, as the oldest.
    pub(super) fn disassociate(&mut self) {
        let events = Source::new(self.default_events.clone(), 0);
        self.release();
        events.report(bellpull_hw_specs::uverbs::event::DEVICE_FATAL);
    }

    /// Raises an event of the device or of a port.
    pub(super) fn raise(&self, event: u32, element: u64) {
        Source::new(self.default_events.clone(), element).report(event);
    }

    pub(super) fn get_context(&mut self, udata: Udata<'_>) -> Result<()> {
        require(self.context.is_none(), EINVAL, "the file has a context already")?;
        self.context = Some(self.card.driver.alloc_context(&self.backing, udata)?);
        Ok(())
    }

    pub(super) fn create_event_file(&mut self, caller: Caller, kind: Kind) -> Result<u32> {
        self.context()?;
        let fd = self.event_files.create(caller, kind)?;
        if kind == Kind::Async && self.default_events.is_none() {
            self.default_events = Some(self.event_files.find(caller, kind, fd.into())?);
        }
        Ok(fd)
    }

    fn async_source(
        &mut self,
        caller: Caller,
        fd: Option<i64>,
        user_handle: u64,
    ) -> Result<Arc<Source>> {
        let named = fd.map(|fd| self.event_files.find(caller, Kind::Async, fd)).transpose()?;
        Ok(Source::new(named.or_else(|| self.default_events.clone()), user_handle))
    }

    pub(super) fn port(&self) -> Result<&Port> {
        self.context().map(|_| &*self.card.port)
    }

    pub(super) fn query_device(&self, caller: Caller) -> Result<QueryDeviceResp> {
        self.context()?;
        let attributes = self.card.driver.attributes();
        let atomic_cap = match self.card.nic.has_atomics() {
            false => atomic_cap::NONE,
            // No instruction of ours can reach a word in another process.
            true if caller.is_foreign() => atomic_cap::HCA,
            true => attributes.atomic_cap,
        };
        Ok(QueryDeviceResp {
            atomic_cap,
            node_guid: self.card.guid.into(),
            sys_image_guid: self.card.guid.into(),
            phys_port_cnt: 1,
            ..attributes
        })
    }

    pub(super) fn query_port(&self, port_num: u8) -> Result<QueryPortResp> {
        let mut response = self.port()?.attributes(port_num)?;
        D::query_port(&mut response);
        Ok(response)
    }

    pub(super) fn alloc_pd(&mut self, udata: Udata<'_>) -> Result<AllocPdResp> {
        let pdn = self.card.nic.new_pdn();
        let (driver, context) = self.driver()?;
        driver.alloc_pd(context, pdn, udata)?;
        Ok(AllocPdResp { pd_handle: self.insert(Object::Pd { pdn }, &[]) })
    }

    pub(super) fn dealloc_pd(&mut self, handle: i64) -> Result<()> {
        lookup!(self, handle, Object::Pd { .. } => self.remove(handle))
    }

    /// Registers the process's memory, or with `dma_buf` a part of that file.
    pub(super) fn reg_mr(
        &mut self,
        caller: Caller,
        region: Region,
        dma_buf: Option<i32>,
    ) -> Result<RegMrResp> {
        region.check()?;
        self.driver()?;
        let pdn = lookup!(self, region.pd, Object::Pd { pdn } => *pdn);
        let memory = dma_buf.map_or_else(|| region.pin(caller), |fd| region.attach(caller, fd))?;
        let allocation = self.card.driver.allocate(Counted::Mr)?;
        let key = self.card.nic.register(
            pdn,
            memory,
            region.iova,
            silicon::permissions(region.access),
        )?;
        let mr_handle = self.insert_counted(Object::Mr { key }, &[region.pd], allocation);
        Ok(RegMrResp { mr_handle, lkey: key, rkey: key })
    }

    pub(super) fn dereg_mr(&mut self, handle: i64) -> Result<()> {
        lookup!(self, handle, Object::Mr { .. } => self.remove(handle))
    }

    pub(super) fn create_cq(&mut self, new: NewCq, call: &Bundle<'_>) -> Result<CreateCqResp> {
        require(new.comp_vector < COMP_VECTORS, EINVAL, "there is no such completion vector")?;
        self.context()?;
        let caller = call.udata().caller;
        let channel = new.channel.map(|fd| self.event_files.find(caller, Kind::Completion, fd));
        let channel = Source::new(channel.transpose()?, new.user_handle);
        let events = self.async_source(caller, new.event_fd, new.user_handle)?;
        let cqn = self.card.nic.new_cqn();
        let object = Object::Cq { cqn, channel: channel.clone(), events: events.clone() };

        let init = CqInit { cqn, cqe: new.cqe, flags: new.flags, channel, events };
        let (driver, context) = self.driver()?;
        let (cq, cqe) = driver.create_cq(context, init, call)?;
        let allocation = driver.allocate(Counted::Cq)?;
        self.card.nic.create_cq(cqn, cq);
        Ok(CreateCqResp { cq_handle: self.insert_counted(object, &[], allocation), cqe })
    }

    pub(super) fn resize_cq(
        &mut self,
        request: ResizeCq,
        udata: Udata<'_>,
    ) -> Result<ResizeCqResp> {
        let (cqn, context) = (self.cqn(request.cq_handle.into())?, self.context()?);
        let cqe =
            self.card.nic.change_cq(cqn, |cq| D::resize_cq(context, cq, request.cqe, udata))?;
        Ok(ResizeCqResp { cqe, reserved: 0 })
    }

    pub(super) fn cqn(&mut self, handle: i64) -> Result<u32> {
        Ok(lookup!(self, handle, Object::Cq { cqn, .. } => *cqn))
    }

    pub(super) fn destroy_cq(&mut self, handle: i64) -> Result<DestroyCqResp> {
        let (channel, events) = lookup!(self, handle, Object::Cq { channel, events, .. } => (channel.clone(), events.clone()));
        self.remove(handle)?;
        Ok(DestroyCqResp {
            comp_events_reported: channel.close(),
            async_events_reported: events.close(),
        })
    }

    pub(super) fn create_qp(&mut self, new: NewQp, udata: Udata<'_>) -> Result<CreatedQp> {
        let lacks = |name| {
            refuse(EOPNOTSUPP, format_args!("the model has RC and UD queue pairs, not {name}"))
        };
        let is_ud = match new.qp_type {
            qp_type::RC => false,
            qp_type::UD => true,
            qp_type::UC => return Err(lacks("UC")),
            8 => return Err(lacks("raw packet")),
            9 | 10 => return Err(lacks("XRC")),
            0xff => return Err(lacks("DC")),
            _ => return Err(refuse(EINVAL, "the type of queue pair is unknown")),
        };
        self.context()?;
        let (recv_cqn, send_cqn) = (self.cqn(new.recv_cq)?, self.cqn(new.send_cq)?);
        let pdn = lookup!(self, new.pd, Object::Pd { pdn } => *pdn);
        let events = self.async_source(udata.caller, new.event_fd, new.user_handle)?;

        let shared = new.srq.map(|srq| self.srq(srq)).transpose()?;
        require(!new.has_flags, EOPNOTSUPP, "the model has no QP creation flags")?;

        let NewQp { mut cap, signals_all, .. } = new;
        let router = is_ud.then(|| self.card.router());
        let init = QpInit { pdn, has_srq: shared.is_some(), signals_all, router };
        let (driver, context) = self.driver()?;
        let rings = driver.create_qp(context, &mut cap, init, udata)?;
        let allocation = driver.allocate(Counted::Qp)?;
        let parts = Parts { rings, shared, pdn, send_cqn, recv_cqn, events: events.clone() };
        let qpn = self.card.nic.create_qp(parts)?;
        D::created_qp(qpn, udata);
        let attributes = QueryQpResp { sq_sig_all: signals_all.into(), ..Default::default() };
        let object = Object::Qp { qpn, is_ud, attributes: attributes.into(), events };
        let uses = [&[new.pd, new.send_cq, new.recv_cq], new.srq.as_slice()].concat();
        Ok(CreatedQp { handle: self.insert_counted(object, &uses, allocation), qpn, cap })
    }

    pub(super) fn modify_qp(&mut self, request: &ModifyQp, udata: Udata<'_>) -> Result<()> {
        let card = self.card.clone();
        let (qpn, is_ud, now) = lookup!(self, request.qp_handle.into(), Object::Qp { qpn, is_ud, attributes, .. } => (*qpn, *is_ud, attributes));
        let mut next = transition::apply::<D>(&card.port, is_ud, now, request)?;
        card.driver.modify_qp(&card.port, request.attr_mask, &mut next, udata)?;
        let datagrams = is_ud.then(|| DatagramSettings {
            qkey: next.qkey,
            pkey: card.port.pkey(next.pkey_index.into()),
            mtu: D::DATAGRAM_MTU.or(Mtu::from_code(card.port.active_mtu)).unwrap_or(Mtu::MIN),
        });
        if let (Some(settings), qp_state::RTR) = (datagrams, next.qp_state) {
            next.path_mtu = settings.mtu.code();
        }
        card.nic
            .modify_qp(qpn, &silicon::qp_attributes(&next, datagrams), || card.path_of(&next))?;
        **now = next;
        Ok(())
    }

    /// Only by a query does the kernel learn that the device has put a queue pair in error.
    pub(super) fn query_qp(&mut self, handle: i64) -> Result<QueryQpResp> {
        let card = self.card.clone();
        let (qpn, now) =
            lookup!(self, handle, Object::Qp { qpn, attributes, .. } => (*qpn, attributes));
        let mut response = **now;
        card.nic.query_qp(qpn, |rings, failed| {
            if failed {
                (now.qp_state, now.cur_qp_state) = (qp_state::ERR, qp_state::ERR);
            }
            response = **now;
            D::query_qp(rings, &card.port, &mut response);
        });
        Ok(response)
    }

    pub(super) fn destroy_qp(&mut self, handle: i64) -> Result<DestroyQpResp> {
        let events = lookup!(self, handle, Object::Qp { events, .. } => events.clone());
        self.remove(handle)?;
        Ok(DestroyQpResp { events_reported: events.close() })
    }

    /// Gives a handle to an object that only the driver understands.
    pub(crate) fn insert_vendor(&mut self, kind: u16, number: u32) -> u32 {
        self.insert(Object::Vendor { kind, number }, &[])
    }

    /// Takes such a handle back, and returns the object's number.
    pub(crate) fn remove_vendor(&mut self, handle: i64, expected: u16) -> Result<u32> {
        let (kind, number) =
            lookup!(self, handle, Object::Vendor { kind, number } => (*kind, *number));
        require(kind == expected, EINVAL, "the handle is of another kind of object")?;
        self.remove(handle).map(|()| number)
    }
}

fn no_context() -> nix::errno::Errno {
    refuse(EINVAL, "the file has no context yet, or has lost it with the device")
}
