//! Sending and receiving messages on the data path.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::time::{Duration, Instant};

use bellpull_base::{ErrorExt, clock, error};

use super::data::Side;
use super::op::Issue;
use super::{Data, Op, OpKind, Peer};
use crate::memory::OwnedSpan;
use crate::transport::Wr;
use crate::verbs::{Access, Buffer};
use crate::wire::Announcement;
use crate::worker::{Body, Ended, Job, LinkMut, Long, Posting};
use crate::{Grant, Memory, PeerId, Result, Span, Worker};

/// A message that has been [received](Worker::receive). It derefs to its bytes, which stay where they
/// landed until it is dropped.
pub struct Message<'a> {
    worker: &'a mut Worker,
    sender: PeerId,
    /// Present until the drop, which leaves nothing for the compiler to drop after it.
    body: ManuallyDrop<Option<Body>>,
}

impl Peer<'_> {
    /// Sends `data` as one message, for [`Worker::receive`] at the other end. Both workers need
    /// [`WorkerOptions::messages`](crate::WorkerOptions::messages).
    ///
    /// A peer's messages are received in the order in which they were sent. One is complete when it is
    /// in the peer's memory, whether or not it has been taken. If the peer has too many that it has
    /// not taken, the call waits, until the engine's timeout.
    ///
    /// A [short](crate::MessageOptions::short) message is copied. A longer one is fetched by the peer's
    /// worker, from a [`Span`] in place and otherwise from a copy. Only [`queue`](Op::queue) returns
    /// before that is done.
    #[doc(alias("ucp_am_send_nbx", "ibv_post_send", "active message"))]
    #[inline(always)]
    pub fn send<'a, D: Data>(
        &'a mut self,
        data: D,
    ) -> Op<'a, impl OpKind<Output = D::Output> + use<'a, D>> {
        Op::new(self, Send(data))
    }
}

#[cfg(feature = "tokio")]
impl Peer<'_> {
    /// Sends a message without waiting, or gives `None` while the backlog is full. One that cannot
    /// leave at once is queued, and has a request.
    pub(crate) fn begin_send(
        &mut self,
        message: &[u8],
    ) -> Option<Result<Option<crate::Request<()>>>> {
        let mut begin = || {
            // A request would cost a completion for each message.
            if self.link.outbound()?.is_short(message.len())? && !self.link.has_waiting_jobs() {
                match self.send(message).within(Duration::ZERO).post() {
                    Err(error) if error.kind() == crate::ErrorKind::QueueFull => {}
                    posted => return posted.map(|()| Some(None)),
                }
            }
            (!self.is_backed_up()).then(|| self.send(message).queue().map(Some)).transpose()
        };
        begin().transpose()
    }

    pub(crate) fn is_backed_up(&self) -> bool {
        self.link.check_backlog_room().is_err()
    }
}

impl Worker {
    /// Takes the next message from any peer, driving the worker for up to `timeout` until there is one.
    /// To wait for other things too, see [`Event::Received`](crate::Event::Received).
    ///
    /// ```
    /// # use bellpull::{Engine, EngineOptions, MessageOptions, WorkerOptions};
    /// # use std::time::Duration;
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// let mut options = WorkerOptions::default();
    /// options.messages = Some(MessageOptions::default());
    /// let mut worker = engine.worker_with(&options)?;
    /// # let id = worker.loopback()?;
    /// worker.peer(id)?.send("ping").post()?;
    ///
    /// // At the other end, an echo.
    /// if let Some(mut message) = worker.receive(Duration::from_secs(5))? {
    ///     let (bytes, mut sender) = message.split();
    ///     sender.send(bytes).post()?;
    /// }
    /// # assert_eq!(worker.receive(Duration::from_secs(5))?.as_deref(), Some(&b"ping"[..]));
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    #[doc(alias("ucp_worker_set_am_recv_handler", "ibv_post_recv"))]
    #[inline(always)]
    pub fn receive(&mut self, timeout: Duration) -> Result<Option<Message<'_>>> {
        // A message that is returned from a call is moved through memory, which costs as much as all the
        // rest. So a short one is taken here, also after a wait.
        let mut has_waited = false;
        let found = loop {
            if let Some((sender, body)) = self.take_short() {
                return Ok(Some(Message::new(self, sender, body)));
            }
            if has_waited {
                break self.take_message();
            }
            if !self.wait_for_message(timeout)? {
                return Ok(None);
            }
            has_waited = true;
        };
        Ok(found.map(|(sender, body)| Message::new(self, sender, body)))
    }

    pub(crate) fn require_messages(&self) -> Result<()> {
        if !self.takes_messages() {
            return Err(error!(InvalidInput, "the worker takes no messages")
                .remedy("create it with `WorkerOptions::messages`"));
        }
        Ok(())
    }

    /// Tells whether one has come.
    #[inline(never)]
    fn wait_for_message(&mut self, timeout: Duration) -> Result<bool> {
        self.require_messages()?;
        let will_wait = !timeout.is_zero();
        Ok(self.poll_for_message(will_wait).is_some()
            || will_wait && self.drive_for(timeout, Self::await_message).is_some())
    }
}

impl<'a> Message<'a> {
    #[inline(always)]
    pub(crate) fn new(worker: &'a mut Worker, sender: PeerId, body: Body) -> Self {
        Self { worker, sender, body: ManuallyDrop::new(Some(body)) }
    }

    /// The peer that sent it.
    #[inline]
    pub fn sender(&self) -> PeerId {
        self.sender
    }

    /// Its bytes and its sender at once, so that an answer can be made from them.
    #[inline(always)]
    pub fn split(&mut self) -> (&[u8], Peer<'_>) {
        let Ok(sender) = self.worker.peer(self.sender) else {
            unreachable!("no peer is closed while the worker is borrowed")
        };
        (bytes(&self.body), sender)
    }
}

#[inline(always)]
fn bytes(body: &Option<Body>) -> &[u8] {
    match body {
        Some(body) => body.bytes(),
        None => &[],
    }
}

impl Deref for Message<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        bytes(&self.body)
    }
}

impl Drop for Message<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(body) = self.body.take() {
            self.worker.recycle(body);
        }
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message({} bytes from {:?})", self.len(), self.sender)
    }
}

struct Send<D>(D);

impl<D: Data> OpKind for Send<D> {
    type Output = D::Output;
}

impl<D: Data> Issue for Send<D> {
    #[inline(always)]
    fn through_mapping(&mut self, link: &mut LinkMut<'_>) -> Option<Result<u64>> {
        let Side::Bytes(bytes) = self.0.side() else { return None };
        let sent = link.try_send_by_ring(bytes)?;
        link.count_operation();
        link.count_mapped_bytes(bytes.len());
        Some(sent.map(|()| 0))
    }

    #[inline(always)]
    fn post_routine(self, link: &mut LinkMut<'_>, wr: Wr) -> Result<Option<Buffer>, Self> {
        match self.0.side() {
            Side::Bytes(bytes) if link.try_send_by_device(wr, bytes) => Ok(self.into_buffer()),
            _ => Err(self),
        }
    }

    fn issue(self, op: &mut Posting<'_>) -> Ended {
        let sent = send(op, self.0.side());
        Ended { result: sent.map(|()| 0), buffer: self.into_buffer() }
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        job(link, self.0.side()).map(Some)
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        self.0.into_buffer().ok()
    }
}

fn send(op: &mut Posting<'_>, side: Side<'_, &[u8]>) -> Result<()> {
    match side {
        Side::Bytes(bytes) if op.link.outbound()?.is_short(bytes.len())? => op.send_short(bytes),
        _ => job(&mut op.link, side).and_then(|job| op.run_job(job, None).result).map(drop),
    }
}

fn job(link: &mut LinkMut<'_>, side: Side<'_, &[u8]>) -> Result<Box<dyn Job>> {
    let (engine, len) = (link.engine().clone(), side.len());
    let outbound = link.outbound()?;
    let content = match (side, outbound.is_short(len)?) {
        (Side::Bytes(bytes), true) => Content::Short(bytes.to_vec()),
        (Side::Span(Span { len: 0, .. }), _) => Content::Short(Vec::new()),
        (Side::Span(Span { region: Some(region), start, .. }), true) => {
            let mut bytes = vec![0; len];
            region.read(start, &mut bytes).map(|()| Content::Short(bytes))?
        }
        (Side::Bytes(bytes), false) => {
            let (memory, grant) = outbound.stage(&engine, bytes)?;
            Content::Long { len, grant: Some(grant), staging: Some(memory) }
        }
        (Side::Span(span), _) => {
            let grant = OwnedSpan::new(span).grant(&engine, Access::READ)?;
            Content::Long { len, grant: Some(grant), staging: None }
        }
    };
    Ok(Box::new(Sending { content, number: None, announced_at: None }))
}

struct Sending {
    content: Content,
    /// Its place in the link's sequence, once it has been posted.
    number: Option<u64>,
    announced_at: Option<Instant>,
}

enum Content {
    Short(Vec<u8>),
    /// It lies at the start of the grant's range, which is in `staging` if it is a copy.
    Long {
        len: usize,
        grant: Option<Grant>,
        staging: Option<Memory>,
    },
}

impl Job for Sending {
    fn advance(&mut self, op: &mut Posting<'_>) -> Result<Option<u64>> {
        let (timeout, outbound) = (op.link.engine().timeout(), op.link.outbound()?);
        let next = outbound.sent();
        match (self.number, &mut self.content) {
            (Some(number), Content::Short(_)) if number < next => return Ok(Some(0)),
            (Some(number), Content::Long { grant, staging, .. }) if number < next => {
                staging.take().zip(grant.take()).into_iter().for_each(|it| outbound.keep(it));
                return Ok(Some(0));
            }
            (number, _) if number.map_or(outbound.is_behind(), |number| number > next) => {
                return Err(error!(PeerFailed, "its NIC has lost messages that it had received"));
            }
            _ => {}
        }
        if let (Some(announced_at), Content::Long { len, .. }) = (self.announced_at, &self.content)
        {
            let limit = timeout.saturating_mul(len.div_ceil(1 << 20) as u32);
            return match outbound.long() {
                Long::Declined => {
                    Err(error!(Exhausted, "the peer has had no room for {len} bytes"))
                }
                _ if clock::since(announced_at) < limit => Ok(None),
                _ => Err(error!(PeerFailed, "it has not fetched a long message in {limit:?}")
                    .remedy("its worker must be driven, and must take its messages")),
            };
        }
        match op.link.time_without_credit()? {
            Some(time) if time >= timeout => {
                let name = op.link.name();
                return Err(error!(
                    TimedOut,
                    "{name} has made no room for a message in {timeout:?}"
                ));
            }
            Some(_) => return Ok(None),
            None => {}
        }
        match &self.content {
            Content::Short(bytes) => op.send_short(bytes)?,
            Content::Long { len, grant, .. } => {
                let key = grant.as_ref().map(Grant::pack).unwrap_or_default();
                op.announce(&Announcement::encode(*len, &key))?;
                self.announced_at = Some(clock::now());
            }
        }
        self.number = Some(next);
        Ok(self.announced_at.is_none().then_some(0))
    }

    /// By the next call, the link knows how many messages its peer has received.
    fn rewind(&mut self) -> bool {
        self.announced_at = None;
        true
    }

    /// A long message ends with its receiver's answer, and the receiver may close straight after.
    fn is_confirmed(&self) -> bool {
        matches!(self.content, Content::Long { .. })
    }

    fn can_stop(&self) -> bool {
        self.number.is_none()
    }

    fn copied(&self) -> usize {
        match &self.content {
            Content::Short(bytes) => bytes.len(),
            Content::Long { staging, .. } => staging.as_ref().map_or(0, Memory::len),
        }
    }
}
