//! Bellpull's side, through the verbs API.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bellpull_hw_specs::uverbs::{wc_opcode, wc_status};
use bellpull_models::{Machine, Model};
use bellpull_providers::{
    self as verbs, Access, AddressHandle, Buffer, CompletionQueue, CqOptions, DatagramQueuePair,
    Device, DeviceOptions, GidChoice, IncomingPayload, Mtu, Operation, OutgoingPayload, Payload,
    QpId, QpOptions, QueuePair, Region, Registration, Remote, Sink, Source, SrqId, SrqOptions,
    Status,
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::player::{Completion, Names, Player};
use crate::script::{BUFFER, Data, MEMORY, Post, Request, Segment, Setup};

pub struct Ours {
    model: Model,
    machine: Arc<dyn Machine>,
    // Declared before `region`, which its requests name by raw address.
    session: Option<Session>,
    region: Region,
}

struct Session {
    cq: CompletionQueue,
    qps: [QpId; 2],
    srq: Option<SrqId>,
    /// For datagrams, the way to each queue pair.
    handles: Option<[AddressHandle; 2]>,
    /// The buffers that are not posted, by address.
    buffers: BTreeMap<u64, Buffer>,
    names: Names,
    _registration: Registration,
}

impl Ours {
    pub fn new(model: Model, machine: Arc<dyn Machine>) -> Result<Self> {
        Ok(Self { model, machine, session: None, region: Region::new(MEMORY as usize)? })
    }

    pub fn device(&self) -> Result<Device> {
        let (model, node, options) =
            (self.model, self.machine.clone().open()?, DeviceOptions::default());
        Ok(bellpull_providers::open_model(
            model.name(),
            model.driver(),
            Model::ABI_VERSION,
            node,
            &options,
        )?)
    }

    fn session(&mut self) -> Result<&mut Session> {
        self.session.as_mut().context("the device is not open")
    }
}

impl Player for Ours {
    fn open(&mut self, setup: &Setup, _: &Names) -> Result<Names> {
        let device = self.device()?;
        let domain = device.create_pd()?;
        let access = Access::READ | Access::WRITE | Access::ATOMIC;
        let registration = domain.register(&self.region, .., access)?;
        let mut cq = device.create_cq(&CqOptions::with_depth(setup.cq_depth))?;
        let share = |depth| {
            let mut options = SrqOptions::with_depth(depth);
            options.datagrams = setup.datagrams.is_some();
            cq.create_srq(&domain, &options)
        };
        let (srq, mut buffers) = (setup.srq_depth.map(share).transpose()?, BTreeMap::new());
        if setup.buffers > 0 {
            let (count, size) = (setup.buffers as usize + 1, BUFFER as usize);
            let pool = match setup.datagrams {
                Some(_) => domain.create_datagram_buffers(count, size),
                None => domain.create_buffers(count, size),
            }?;
            buffers.extend(std::iter::from_fn(|| pool.take()).map(by_address));
        }
        let mut create = |index: usize| {
            let mut options = QpOptions::default();
            options.limits = setup.limits[index];
            options.access = access;
            options.srq = srq;
            options.first_psn = Some(setup.first_psns[index]);
            options.path_settings.gid = Some(GidChoice::Index(3));
            options.path_settings.mtu = Mtu::new(setup.mtu);
            options.path_settings.ack_timeout = Some(Duration::from_secs(4));
            options.path_settings.rnr_retries = Some(0);
            let Some(it) = setup.datagrams else { return cq.create_qp(&domain, &options) };
            options.path_settings.service_level = Some(it.service_level);
            options.path_settings.traffic_class = Some(it.traffic_class);
            options.path_settings.udp_source_port =
                (it.flow_label != 0).then_some(0xC000 | it.flow_label);
            cq.create_datagram_qp(&domain, &options, it.qkeys[index])
        };
        let qps = [create(0)?, create(1)?];
        let (ends, handles) = if let Some(it) = setup.datagrams {
            let ends = [
                cq.datagram_qp(qps[0])?.endpoint().clone(),
                cq.datagram_qp(qps[1])?.endpoint().clone(),
            ];
            let first = cq.datagram_qp(qps[1])?.resolve(&ends[0], it.qkeys[0])?;
            let second = first.with_queue_pair(ends[1].number, it.qkeys[1])?;
            (ends, Some([first, second]))
        } else {
            let ends = [cq.qp(qps[0])?.endpoint().clone(), cq.qp(qps[1])?.endpoint().clone()];
            cq.qp(qps[0])?.connect(&ends[1])?;
            cq.qp(qps[1])?.connect(&ends[0])?;
            (ends, None)
        };
        // The pool has a spare buffer, so that there is always a second.
        let [first, second] = [0, 1].map(|index| buffers.keys().nth(index).copied().unwrap_or(0));
        let [.., high, low] = ends[0].addresses[0].gid.octets();
        let address = registration.remote().address;
        let names = Names {
            qps: ends.map(|end| end.number),
            key: registration.local_key(),
            address,
            // The API does not tell a pool's key, so it is taken from the kernel's answer.
            buffers_key: 0,
            buffers_address: first,
            buffers_stride: second - first,
            host: handles.as_ref().map_or(0, |_| u16::from_be_bytes([high, low])),
        };
        self.session =
            Some(Session { cq, qps, srq, handles, buffers, names, _registration: registration });
        Ok(names)
    }

    fn post(&mut self, posts: &[Post]) -> Result<()> {
        let Session { cq, qps, srq, handles, buffers, names, .. } = self.session()?;
        for post in posts {
            match post {
                Post::Receive { qp, id, segments } => match &sinks(names, segments)[..] {
                    &[one] if id.is_multiple_of(2) => {
                        cq.qp(qps[*qp])?.post_receive(*id, one).map_err(|it| it.error)?
                    }
                    list => cq.qp(qps[*qp])?.post_receive(*id, list).map_err(|it| it.error)?,
                },
                &Post::BufferReceive { qp, id, buffer, len } => {
                    let mut buffer = buffers
                        .remove(&names.buffer(buffer))
                        .context("a buffer has not come back")?;
                    buffer.set_len(len as usize)?;
                    let posted = match *srq {
                        Some(srq) => cq.srq(srq)?.post_receive(id, buffer),
                        None => cq.datagram_qp(qps[qp])?.post_receive(id, buffer),
                    };
                    posted.map_err(|it| it.error)?;
                }
                Post::Send { qp, batch } => match handles {
                    Some(to) => {
                        send_datagrams(cq.datagram_qp(qps[*qp])?, &to[1 - qp], names, batch)?
                    }
                    None => send(cq.qp(qps[*qp])?, names, batch)?,
                },
            }
        }
        Ok(())
    }

    fn arm(&mut self, solicited_only: bool) -> Result<bool> {
        let cq = &mut self.session()?.cq;
        let events = poll(&mut [PollFd::new(cq.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO)?;
        if solicited_only { cq.arm_solicited() } else { cq.arm() }?;
        Ok(events > 0)
    }

    fn poll(&mut self) -> Result<Vec<Completion>> {
        let Session { cq, qps, buffers, .. } = self.session()?;
        let mut completions = Vec::new();
        while let Some(it) = cq.poll()? {
            completions.push(Completion {
                id: it.id,
                qp: usize::from(it.queue_pair == qps[1]),
                status: status(it.status),
                opcode: Some(opcode(it.operation)),
                len: Some(it.len),
                immediate: it.immediate,
                sender: it.sender().map(|sender| sender.number),
            });
            buffers.extend(it.buffer.map(by_address));
        }
        Ok(completions)
    }

    fn abort(&mut self) -> Result<()> {
        let Session { cq, qps, .. } = self.session()?;
        qps.iter().try_for_each(|&qp| Ok(cq.qp(qp)?.abort()?))
    }

    fn close(&mut self) -> Result<()> {
        self.session = None;
        Ok(())
    }
}

fn by_address(buffer: Buffer) -> (u64, Buffer) {
    (buffer.as_ptr().addr() as u64, buffer)
}

/// The ways to post.
enum Way<'a, 'b> {
    Post(&'a mut QueuePair<'b>),
    Write(&'a mut QueuePair<'b>),
    Batch(&'a mut verbs::Batch<'b>),
    PostDatagram(&'a mut DatagramQueuePair<'b>, &'a AddressHandle),
    WriteDatagram(&'a mut DatagramQueuePair<'b>, &'a AddressHandle),
}

/// Ids choose between calls that mean the same, so that each is compared.
fn send(mut qp: QueuePair<'_>, names: &Names, batch: &[Request]) -> Result<()> {
    match batch {
        [first, _, ..] if first.id.is_multiple_of(2) => {
            let mut open = qp.batch();
            batch.iter().try_for_each(|request| Way::Batch(&mut open).submit(names, request))
        }
        _ => (1..).zip(batch).try_for_each(|(count, request)| match count == batch.len() {
            true => Way::Post(&mut qp).submit(names, request),
            false => Way::Write(&mut qp).submit(names, request),
        }),
    }
}

fn send_datagrams(
    mut qp: DatagramQueuePair<'_>,
    to: &AddressHandle,
    names: &Names,
    batch: &[Request],
) -> Result<()> {
    (1..).zip(batch).try_for_each(|(count, request)| match count == batch.len() {
        true => Way::PostDatagram(&mut qp, to).submit(names, request),
        false => Way::WriteDatagram(&mut qp, to).submit(names, request),
    })
}

impl Way<'_, '_> {
    fn submit(self, names: &Names, request: &Request) -> Result<()> {
        let (address, key) = names.locate(&request.remote);
        let remote = Remote { address, key };
        let unlisted = request.id % 4 < 2;
        match (&request.data, request.operation) {
            (&Data::Inline { len, first }, _) => {
                let bytes: Vec<_> = (0..len).map(|at| first.wrapping_add((7 * at) as u8)).collect();
                self.outgoing(request, remote, &bytes[..])
            }
            (
                Data::Segments(list),
                Operation::Read | Operation::FetchAdd | Operation::CompareSwap,
            ) => match &sinks(names, list)[..] {
                &[one] if unlisted => self.incoming(request, remote, one),
                list => self.incoming(request, remote, list),
            },
            (Data::Segments(list), _) => match &sources(names, list)[..] {
                &[one] if unlisted => self.outgoing(request, remote, one),
                list => self.outgoing(request, remote, list),
            },
        }
    }

    fn outgoing(self, it: &Request, to: Remote, data: impl OutgoingPayload) -> Result<()> {
        use verbs::Request as New;
        let request = match it.operation {
            Operation::Write => New::write(data, to),
            Operation::WriteWithImmediate => New::write_with_immediate(data, to, it.immediate),
            Operation::Send => New::send(data),
            _ => New::send_with_immediate(data, it.immediate),
        };
        let posted = match self {
            Self::PostDatagram(qp, to) => qp.post(flagged(it, request), to),
            Self::WriteDatagram(qp, to) => qp.post_deferred(flagged(it, request), to),
            _ => return self.flag_and_post(it, request),
        };
        Ok(posted.map_err(|refused| refused.error)?)
    }

    fn incoming(self, it: &Request, from: Remote, into: impl IncomingPayload) -> Result<()> {
        use verbs::Request as New;
        let request = match it.operation {
            Operation::Read => New::read(into, from),
            Operation::FetchAdd => New::fetch_add(into, from, it.operand),
            _ => New::compare_swap(into, from, it.compare, it.operand),
        };
        self.flag_and_post(it, request)
    }

    fn flag_and_post(self, it: &Request, request: verbs::Request<impl Payload>) -> Result<()> {
        let request = flagged(it, request);
        let posted = match self {
            Self::Post(qp) => qp.post(request),
            Self::Write(qp) => qp.post_deferred(request),
            Self::Batch(batch) => batch.post(request),
            _ => bail!("a datagram can only be sent"),
        };
        Ok(posted.map_err(|refused| refused.error)?)
    }
}

fn flagged<P: Payload>(it: &Request, request: verbs::Request<P>) -> verbs::Request<P> {
    let request = request.id(it.id).signaled(it.signaled);
    let request = if it.fenced { request.fenced() } else { request };
    if it.solicited { request.solicited() } else { request }
}

fn sources(names: &Names, segments: &[Segment]) -> Vec<Source<'static>> {
    let source = |segment: &Segment| {
        let (address, key) = names.locate(segment);
        // SAFETY: the key is that of a region that outlives the queues, or else of nothing.
        unsafe { Source::from_raw(address, segment.len, key) }
    };
    segments.iter().map(source).collect()
}

fn sinks(names: &Names, segments: &[Segment]) -> Vec<Sink<'static>> {
    let sink = |segment: &Segment| {
        let (address, key) = names.locate(segment);
        // SAFETY: as for a source, and no reference to a region's bytes exists.
        unsafe { Sink::from_raw(address, segment.len, key) }
    };
    segments.iter().map(sink).collect()
}

fn opcode(operation: Operation) -> u32 {
    match operation {
        Operation::Write | Operation::WriteWithImmediate => wc_opcode::RDMA_WRITE,
        Operation::Send | Operation::SendWithImmediate => wc_opcode::SEND,
        Operation::Read => wc_opcode::RDMA_READ,
        Operation::FetchAdd => wc_opcode::FETCH_ADD,
        Operation::CompareSwap => wc_opcode::COMP_SWAP,
        Operation::Receive | Operation::ReceiveDatagram => wc_opcode::RECV,
        _ => wc_opcode::RECV_RDMA_WITH_IMM,
    }
}

fn status(status: Status) -> u32 {
    match status {
        Status::Success => wc_status::SUCCESS,
        Status::LocalLength => wc_status::LOC_LEN_ERR,
        Status::LocalOperation => wc_status::LOC_QP_OP_ERR,
        Status::LocalProtection => wc_status::LOC_PROT_ERR,
        Status::Flushed => wc_status::WR_FLUSH_ERR,
        Status::RemoteInvalidRequest => wc_status::REM_INV_REQ_ERR,
        Status::RemoteAccess => wc_status::REM_ACCESS_ERR,
        Status::RemoteOperation => wc_status::REM_OP_ERR,
        // No script provokes the others, so they must equal nothing.
        _ => u32::MAX,
    }
}
