//! The same calls as bare sends and receives on `soft`: the least that the engine's could cost there.
//!
//! Each message goes inline, few sends are signaled, and the server posts a receive again only once its
//! answer is posted. There is no flow control, since the window never outruns the receives.

use anyhow::{Context, Result, bail, ensure};
use bellpull::verbs::{
    self, Buffer, CompletionQueue, CqOptions, DeviceOptions, Endpoint, QpId, QpOptions, Request,
};

use crate::call::{self, LEN};
use crate::load::{Client, Load, SPAN, WINDOW};
use crate::server::{Line, Server};

/// One send in this many is signaled, which frees the places of those before it.
const SIGNAL_EVERY: u64 = 64;
const SEND_DEPTH: u32 = 256;
const RECEIVES: u32 = 2 * WINDOW as u32;
/// So many empty polls take over ten seconds. Counting them spares the loop a clock.
const PATIENT_POLLS: u32 = 50_000_000;

const SENT: u64 = 0;
const RECEIVED: u64 = 1;

struct End {
    cq: CompletionQueue,
    qp: QpId,
    sent: u64,
    received: u64,
}

impl End {
    fn connect(line: &Line) -> Result<Self> {
        let device = verbs::open(&DeviceOptions::named("soft"))?;
        let (domain, mut cq) = (device.create_pd()?, device.create_cq(&CqOptions::default())?);
        let mut options = QpOptions::default();
        (options.limits.send_depth, options.limits.receive_depth) = (SEND_DEPTH, RECEIVES);
        let id = cq.create_qp(&domain, &options)?;
        let (mut qp, pool) = (cq.qp(id)?, domain.create_buffers(RECEIVES as usize, LEN)?);
        std::iter::from_fn(|| pool.take()).try_for_each(|it| qp.post_receive(RECEIVED, it))?;
        line.tell(&qp.endpoint().to_bytes())?;
        qp.connect(&Endpoint::from_bytes(&line.hear()?)?)?;
        // Neither end sends until both are connected.
        line.tell(&[])?;
        line.hear()?;
        Ok(Self { cq, qp: id, sent: 0, received: 0 })
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        self.sent += 1;
        let is_signaled = self.sent.is_multiple_of(SIGNAL_EVERY);
        Ok(self.cq.qp(self.qp)?.post(Request::send(message).id(SENT).signaled(is_signaled))?)
    }

    /// The buffer of the next message, and that message's length.
    #[inline(always)]
    fn receive(&mut self) -> Result<(Buffer, usize)> {
        for _ in 0..PATIENT_POLLS {
            let Some(done) = self.cq.poll()? else { continue };
            ensure!(done.status.is_success(), "a request has failed: {}", done.status);
            if done.id == RECEIVED {
                self.received += 1;
                return Ok((done.buffer.context("a receive has no buffer")?, done.len as usize));
            }
        }
        bail!("the other end has gone quiet")
    }

    #[inline(always)]
    fn repost(&mut self, buffer: Buffer) -> Result<()> {
        Ok(self.cq.qp(self.qp)?.post_receive(RECEIVED, buffer)?)
    }
}

impl Client for End {
    #[inline(always)]
    fn call(&mut self, number: u64) -> Result<()> {
        self.send(&call::request(number))
    }

    #[inline(always)]
    fn take_answer(&mut self) -> Result<()> {
        let (buffer, len) = self.receive()?;
        call::check(&buffer[..len], self.received - 1)?;
        self.repost(buffer)
    }
}

/// Answers calls until an empty message comes.
pub fn serve() -> Result<()> {
    let mut end = End::connect(&Line::to_client()?)?;
    while let (buffer, len @ 1..) = end.receive()? {
        end.send(&call::answer(call::check_request(&buffer[..len])?))?;
        end.repost(buffer)?;
    }
    Ok(())
}

pub fn run() -> Result<()> {
    let (server, line) = Server::start(&["verbs"])?;
    let mut load = Load::new(End::connect(&line)?);
    load.measure(SPAN)?;
    load.client.send(&[])?;
    server.join(|| drop(load.client.cq.poll()))
}
