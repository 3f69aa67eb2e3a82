//! Bellpull's side, through the verbs API.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bellpull_hw_specs::uverbs::{wc_opcode, wc_status};
use bellpull_models::{Machine, Model};
use bellpull_providers::{
    self as verbs, Access, Buffer, CompletionQueue, CqOptions, Device, DeviceOptions, GidChoice,
    IncomingPayload, Mtu, Operation, OutgoingPayload, Payload, QpId, QpOptions, QueuePair, Region,
    Registration, Remote, Sink, Source, SrqId, SrqOptions, Status,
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
    /// The shared queue's buffers that are not posted, by address.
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
        let (mut srq, mut buffers) = (None, BTreeMap::new());
        if let Some(depth) = setup.srq_depth {
            srq = Some(cq.create_srq(&domain, &SrqOptions::with_depth(depth))?);
            let pool = domain.create_buffers(depth as usize, BUFFER as usize)?;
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
            cq.create_qp(&domain, &options)
        };
        let qps = [create(0)?, create(1)?];
        let ends = [cq.qp(qps[0])?.endpoint().clone(), cq.qp(qps[1])?.endpoint().clone()];
        cq.qp(qps[0])?.connect(&ends[1])?;
        cq.qp(qps[1])?.connect(&ends[0])?;
        let address = registration.remote().address;
        let names = Names {
            qps: ends.map(|end| end.number),
            key: registration.local_key(),
            address,
            // The API does not tell a pool's key, so it is taken from the kernel's answer.
            buffers_key: 0,
            buffers_address: buffers.keys().next().copied().unwrap_or(0),
        };
        self.session = Some(Session { cq, qps, srq, buffers, names, _registration: registration });
        Ok(names)
    }

    fn post(&mut self, posts: &[Post]) -> Result<()> {
        let Session { cq, qps, srq, buffers, names, .. } = self.session()?;
        for post in posts {
            match post {
                Post::Receive { qp, id, segments } => match &sinks(names, segments)[..] {
                    &[one] if id.is_multiple_of(2) => {
                        cq.qp(qps[*qp])?.post_receive(*id, one).map_err(|it| it.error)?
                    }
                    list => cq.qp(qps[*qp])?.post_receive(*id, list).map_err(|it| it.error)?,
                },
                &Post::SharedReceive { id, buffer, len } => {
                    let address = names.buffers_address + u64::from(buffer * BUFFER);
                    let mut buffer =
                        buffers.remove(&address).context("a buffer has not come back")?;
                    buffer.set_len(len as usize)?;
                    let mut srq = cq.srq(srq.context("there is no shared queue")?)?;
                    srq.post_receive(id, buffer).map_err(|it| it.error)?;
                }
                Post::Send { qp, batch } => send(cq.qp(qps[*qp])?, names, batch)?,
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

/// The three ways to post.
enum Way<'a, 'b> {
    Post(&'a mut QueuePair<'b>),
    Write(&'a mut QueuePair<'b>),
    Batch(&'a mut verbs::Batch<'b>),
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
        self.flag_and_post(it, request)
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
        let request = request.id(it.id).signaled(it.signaled);
        let request = if it.fenced { request.fenced() } else { request };
        let request = if it.solicited { request.solicited() } else { request };
        let posted = match self {
            Self::Post(qp) => qp.post(request),
            Self::Write(qp) => qp.post_deferred(request),
            Self::Batch(batch) => batch.post(request),
        };
        Ok(posted.map_err(|refused| refused.error)?)
    }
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
        Operation::Receive => wc_opcode::RECV,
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
