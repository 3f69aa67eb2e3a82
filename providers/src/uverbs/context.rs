//! A uverbs context, and the commands that carry a vendor's data.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use bellpull_base::ErrorExt;
use bellpull_base::os::Process;
use bellpull_hw_specs::uverbs::{self as abi, atomic_cap, attr, cmd, method, object, qp_type};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::events::{Events, Subject};
use super::shortage::Resources;
use super::watch::Watched;
use super::{Call, Channel, FailedRequests, Inbox};
use crate::pages::Pages;
use crate::provider::{Handle, QpInit, Transport};
use crate::seam::{Kernel, Observer, Protection};
use crate::verbs::{Atomicity, Capabilities, CqId, QpId, SrqId};
use crate::{Error, Result};

/// What the common commands need to know about a kernel driver.
#[derive(Debug)]
pub(crate) struct Vendor {
    pub name: &'static str,
    pub driver_id: u32,
    pub abi_versions: &'static [u32],
    /// The size of its response to `ALLOC_PD`, which must have somewhere to go.
    pub pd_response_len: usize,
    /// The most retries that still end.
    pub max_retries: u8,
    /// Whether it answers EIO when the card has no room for an object.
    pub is_full_with_eio: bool,
    /// Whether a context's first protection domain also takes one of the card's doorbell pages.
    pub doorbell_page_comes_with_pd: bool,
    /// The size of its part of `MODIFY_SRQ`. To set a limit, that is all zeroes.
    pub modify_srq_len: usize,
    /// Whether a queue pair that was moved to ERR may flush its shared receive at any time until
    /// the last-WQE event, and is sure to raise that event.
    pub flushes_until_last_wqe: bool,
}

#[derive(Debug)]
pub(crate) struct Context {
    pub(super) events: Events,
    pub(super) kernel: Arc<dyn Kernel>,
    pub(super) vendor: &'static Vendor,
    pub(super) watched: Watched,
    /// The device's limits, as they were when it was opened.
    pub(super) attributes: abi::QueryDeviceResp,
    pub(super) has_had_pd: AtomicBool,
    /// How many interrupt vectors the device has for completion events.
    vectors: u32,
    /// The vector of the next completion queue, modulo `vectors`.
    next_vector: AtomicU32,
    takes_writes: AtomicBool,
    process: Process,
}

/// Makes the context, and the file for its events.
///
/// The write-style command does both, but is only for kernels before 5.6. From 6.15, Linux takes the
/// attribute that names that command for a list of descriptors, and answers EBADF.
fn get_context(
    kernel: &dyn Kernel,
    driver_id: u32,
    request: &[u8],
    response: &mut [u8],
) -> io::Result<abi::GetContextResp> {
    // SAFETY: none of these calls gives the device any memory.
    let run = |call: Call<'_>| unsafe { call.run(kernel, driver_id) };
    let mut reply = abi::GetContextResp::default();
    let call = Call::new(object::DEVICE, method::GET_CONTEXT)
        .output(attr::GET_CONTEXT_NUM_COMP_VECTORS, reply.num_comp_vectors.as_mut_bytes());
    match run(call.vendor(request, response)) {
        Err(cause) if cause.raw_os_error() == Some(libc::EPROTONOSUPPORT) => {
            let core = abi::GetContext::default();
            let call = Call::command(cmd::GET_CONTEXT, core.as_bytes(), reply.as_mut_bytes());
            run(call.vendor(request, response))?;
        }
        outcome => {
            outcome?;
            let call = Call::new(object::ASYNC_EVENT, method::ASYNC_EVENT_ALLOC);
            reply.async_fd = run(call.object(attr::ASYNC_EVENT_ALLOC_FD_HANDLE, 0))?;
        }
    }
    Ok(reply)
}

impl Context {
    pub fn open(
        kernel: Arc<dyn Kernel>,
        vendor: &'static Vendor,
        request: &[u8],
        response: &mut [u8],
    ) -> Result<Arc<Self>> {
        let reply = get_context(&*kernel, vendor.driver_id, request, response)
            .map_err(|cause| Error::os(format_args!("open it as {}", vendor.name), cause))?;
        // SAFETY: the kernel opened this descriptor for us.
        let events = Events::new(unsafe { Channel::adopt(reply.async_fd) }?)?;
        let mut context = Self {
            events,
            kernel,
            vendor,
            watched: Watched::default(),
            attributes: abi::QueryDeviceResp::default(),
            has_had_pd: false.into(),
            vectors: reply.num_comp_vectors.max(1),
            // Processes with one queue each, such as a job's ranks, then spread out too.
            next_vector: std::process::id().into(),
            takes_writes: true.into(),
            process: Process::current(),
        };
        context.attributes =
            context.query_device().map_err(|cause| Error::os("query the device", cause))?;
        Ok(Arc::new(context))
    }

    fn query_device(&self) -> io::Result<abi::QueryDeviceResp> {
        self.command(cmd::QUERY_DEVICE, &abi::QueryDevice::default())
    }

    /// Once a device is being removed, the kernel answers EIO to every command. A firmware's
    /// refusal can be EIO too, but then the device still answers a query.
    pub(super) fn is_removed(&self) -> bool {
        self.query_device().is_err_and(|cause| cause.raw_os_error() == Some(libc::EIO))
    }

    /// Whether this is a forked child's copy. A drop there must not even log its refusal, since one
    /// of the parent's threads may have held the logger's lock.
    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    pub fn check_process(&self) -> io::Result<()> {
        if self.is_inherited() {
            return Err(io::Error::other("the device was opened before a fork; open it again"));
        }
        Ok(())
    }

    /// Makes a call. A forked child shares the context, and is kept from its parent's objects.
    ///
    /// # Safety
    ///
    /// As for [`Call::run`].
    pub unsafe fn call(&self, call: Call<'_>) -> io::Result<Handle> {
        self.check_process()?;
        // SAFETY: the caller's promise.
        unsafe { call.run(&*self.kernel, self.vendor.driver_id) }
    }

    /// Runs a command that has no vendor data and gives the device no memory.
    pub fn command<R: FromBytes + IntoBytes>(
        &self,
        command: u32,
        request: &(impl IntoBytes + Immutable),
    ) -> io::Result<R> {
        let mut response = R::new_zeroed();
        // SAFETY: commands that give the device memory go through `call`.
        unsafe { self.call(Call::command(command, request.as_bytes(), response.as_mut_bytes())) }?;
        Ok(response)
    }

    /// As `command`, without the check for a fork, which would double the cost of a doorbell. A
    /// child cannot get this far, as it has not inherited the rings.
    pub fn post_send(&self, request: &abi::PostSend) -> io::Result<()> {
        #[derive(IntoBytes, Immutable)]
        #[repr(C)]
        struct Message(abi::CmdHdr, abi::PostSend);

        let mut response = abi::PostSendResp::default();
        if self.takes_writes.load(Relaxed) {
            let (in_words, out_words) = (size_of::<Message>() / 4, size_of_val(&response) / 4);
            let (in_words, out_words) = (in_words as u16, out_words as u16);
            let response = (&raw mut response).expose_provenance() as u64;
            let header = abi::CmdHdr { command: cmd::POST_SEND, in_words, out_words };
            let message = Message(header, abi::PostSend { response, ..*request });
            // SAFETY: the response has the room that the header says, and the device gets no memory.
            if unsafe { self.kernel.write(message.as_bytes()) }.is_ok() {
                return Ok(());
            }
            // Linux refuses `write` once the process has changed its credentials.
            self.takes_writes.store(false, Relaxed);
        }
        let call = Call::command(cmd::POST_SEND, request.as_bytes(), response.as_mut_bytes());
        // SAFETY: the command gives the device no memory.
        unsafe { call.run(&*self.kernel, self.vendor.driver_id) }.map(drop)
    }

    /// What the kernel reports. The rest is for the provider to fill in.
    pub fn capabilities(&self) -> Capabilities {
        let device = &self.attributes;
        let read_depth = device.max_qp_rd_atom.min(device.max_qp_init_rd_atom);
        Capabilities {
            ports: device.phys_port_cnt,
            firmware: self.kernel.attribute("fw_ver").unwrap_or_default().trim().to_owned(),
            atomics: match device.atomic_cap {
                atomic_cap::HCA => Atomicity::Device,
                atomic_cap::GLOB => Atomicity::Global,
                _ => Atomicity::Unsupported,
            },
            max_queue_pairs: device.max_qp,
            max_queue_depth: device.max_qp_wr.min(1 << 24),
            max_srq_depth: if device.max_srq == 0 { 0 } else { device.max_srq_wr.min(1 << 24) },
            max_cq_depth: device.max_cqe.min(1 << 24),
            max_segments: device.max_sge.min(device.max_sge_rd),
            max_read_depth: read_depth.try_into().unwrap_or(u8::MAX),
            ..Capabilities::default()
        }
    }

    pub fn map(&self, offset: u64, len: usize, protection: Protection) -> Result<Pages> {
        self.kernel.map(offset, len, protection).map(Pages::adopt).map_err(|cause| {
            Error::os(format_args!("map {len} bytes of the device at {offset:#x}"), cause)
        })
    }

    pub fn observer(&self) -> Option<Arc<dyn Observer>> {
        crate::trace::observer(self.kernel.observer())
    }

    /// Has `inbox` told when a command or an event fails the queue pair, until it is destroyed.
    /// `requests` is asked for the cause that such an event reports.
    pub fn watch(
        &self,
        qp: Handle,
        id: QpId,
        inbox: Arc<Inbox>,
        requests: Arc<dyn FailedRequests>,
    ) {
        self.watched.add(qp, id, inbox, requests);
    }

    /// Creates a completion queue of at least `entries`, and a channel for its events alone.
    /// `attribute` is the id and the value of an ioctl attribute of the vendor's, if it needs one.
    ///
    /// # Safety
    ///
    /// The `pinned` bytes that `request` names must be kept until the queue is destroyed.
    pub unsafe fn create_cq(
        &self,
        id: CqId,
        entries: u32,
        pinned: usize,
        attribute: Option<(u16, u32)>,
        request: &[u8],
        response: &mut [u8],
    ) -> Result<(Handle, Channel)> {
        let created: abi::CreateCompChannelResp = self
            .command(cmd::CREATE_COMP_CHANNEL, &abi::CreateCompChannel::default())
            .map_err(|cause| Error::os("create a completion channel", cause))?;
        // SAFETY: the command opened this descriptor for us.
        let channel = unsafe { Channel::adopt(created.fd) }?;
        let core = abi::CreateCq {
            user_handle: id.0,
            cqe: entries,
            comp_vector: self.next_vector.fetch_add(1, Relaxed) % self.vectors,
            comp_channel: channel.as_fd().as_raw_fd(),
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        let mut create = |core| unsafe { self.send_create_cq(core, attribute, request, response) };
        let created = match create(core) {
            // mlx5 sets up a vector's interrupt and event queue when the vector is first used, and
            // either can be lacking. The kernel's own queues keep the first in use.
            Err(cause) if cause.raw_os_error() != Some(libc::ENOMEM) && core.comp_vector != 0 => {
                create(abi::CreateCq { comp_vector: 0, ..core })
            }
            created => created,
        };
        let handle = created.map_err(|cause| {
            let action = format_args!("create a completion queue of {entries}");
            self.creation_error(action, Resources::Cqs, pinned, cause)
        })?;
        self.events.add(handle, Subject::Cq(id.0));
        Ok((handle, channel))
    }

    /// Uses the write-style command, which every kernel has, unless there is an attribute. Only
    /// the ioctl method can carry one.
    ///
    /// # Safety
    ///
    /// As for [`create_cq`](Self::create_cq).
    unsafe fn send_create_cq(
        &self,
        core: abi::CreateCq,
        attribute: Option<(u16, u32)>,
        request: &[u8],
        response: &mut [u8],
    ) -> io::Result<Handle> {
        let mut reply = abi::CreateCqResp::default();
        let Some((id, value)) = attribute else {
            let call = Call::command(cmd::CREATE_CQ, core.as_bytes(), reply.as_mut_bytes());
            // SAFETY: the caller's promise.
            unsafe { self.call(call.vendor(request, response)) }?;
            return Ok(reply.cq_handle);
        };
        let call = Call::new(object::CQ, method::CQ_CREATE)
            .object(attr::CREATE_CQ_HANDLE, 0)
            .object(attr::CREATE_CQ_COMP_CHANNEL, core.comp_channel as u32)
            .input_value(attr::CREATE_CQ_CQE, core.cqe.as_bytes())
            .input_value(attr::CREATE_CQ_USER_HANDLE, core.user_handle.as_bytes())
            .input_value(attr::CREATE_CQ_COMP_VECTOR, core.comp_vector.as_bytes())
            .input_value(id, value.as_bytes())
            .output(attr::CREATE_CQ_RESP_CQE, reply.cqe.as_mut_bytes());
        // SAFETY: the caller's promise.
        unsafe { self.call(call.vendor(request, response)) }
    }

    /// Creates a shared receive queue for `max_wr` receives of one SGE each.
    ///
    /// # Safety
    ///
    /// The `pinned` bytes that `request` names must be kept until the queue is destroyed.
    pub unsafe fn create_srq(
        &self,
        (pd_handle, id): (Handle, SrqId),
        max_wr: u32,
        pinned: usize,
        request: &[u8],
        response: &mut [u8],
    ) -> Result<Handle> {
        let core = abi::CreateSrq {
            user_handle: id.0,
            pd_handle,
            max_wr,
            max_sge: 1,
            ..Default::default()
        };
        let mut reply = abi::CreateSrqResp::default();
        let call = Call::command(cmd::CREATE_SRQ, core.as_bytes(), reply.as_mut_bytes());
        // SAFETY: the caller's promise.
        unsafe { self.call(call.vendor(request, response)) }.map_err(|cause| {
            let action = format_args!("create a shared receive queue of {max_wr}");
            self.creation_error(action, Resources::Srqs, pinned, cause)
        })?;
        self.events.add(reply.srq_handle, Subject::Srq(id.0));
        Ok(reply.srq_handle)
    }

    /// Creates a queue pair that completes on `cq`, and returns its handle and number.
    ///
    /// # Safety
    ///
    /// The `pinned` bytes that `request` names must be kept until the queue pair is destroyed.
    pub unsafe fn create_qp(
        &self,
        cq: Handle,
        &QpInit { pd, id, transport, limits, srq }: &QpInit,
        pinned: usize,
        request: &[u8],
        response: &mut [u8],
    ) -> Result<(Handle, u32)> {
        let core = abi::CreateQp {
            user_handle: id.to_bits(),
            pd_handle: pd,
            send_cq_handle: cq,
            recv_cq_handle: cq,
            max_send_wr: limits.send_depth,
            max_recv_wr: limits.receive_depth,
            max_send_sge: limits.send_segments,
            max_recv_sge: limits.receive_segments,
            max_inline_data: limits.inline,
            qp_type: if transport == Transport::Ud { qp_type::UD } else { qp_type::RC },
            srq_handle: srq.unwrap_or(0),
            is_srq: srq.is_some().into(),
            ..Default::default()
        };
        let mut reply = abi::CreateQpResp::default();
        let call = Call::command(cmd::CREATE_QP, core.as_bytes(), reply.as_mut_bytes());
        // SAFETY: the caller's promise.
        unsafe { self.call(call.vendor(request, response)) }.map_err(|cause| {
            let action = format_args!("create a queue pair with {limits:?}");
            self.creation_error(action, Resources::Qps, pinned, cause)
        })?;
        self.events.add(reply.qp_handle, Subject::Qp(id.to_bits()));
        if srq.is_some() {
            self.events.expect_last_wqe(id);
        }
        Ok((reply.qp_handle, reply.qpn))
    }
}
