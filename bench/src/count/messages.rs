//! Sending and receiving short messages, as `peers/count/messages.h` has them.
//!
//! Both ends are in this process and on one NIC, so that either can be counted.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bellpull::{
    Engine, EngineOptions, MessageOptions, Path, PeerId, PeerOptions, Worker, WorkerOptions,
};

use crate::harness::{self, named};

/// The messages in a round. It is half of the widest window, so no counted send waits for a credit.
const ROUND: usize = 32;
/// The rounds that are counted. Each includes a credit, and the completion of the one before.
const ROUNDS: usize = 4;
const LEN: usize = 32;

type Step = fn(&mut End, usize, usize) -> Result<()>;

struct End {
    worker: Worker,
    peer: PeerId,
}

/// Each message starts with its number in the round.
#[inline(always)]
fn send(End { worker, peer }: &mut End, count: usize, len: usize) -> Result<()> {
    let (mut peer, mut bytes) = (worker.peer(*peer)?, [0; LEN]);
    let message = &mut bytes[..len];
    for i in 0..count {
        message[0] = i as u8;
        peer.send(&*message).post()?;
    }
    Ok(())
}

#[inline(always)]
fn receive(End { worker, .. }: &mut End, count: usize, len: usize) -> Result<()> {
    for i in 0..count {
        let message = worker.receive(Duration::ZERO)?.context("a message is missing")?;
        ensure!(message.len() == len && message[0] == i as u8, "a message is wrong");
    }
    Ok(())
}

named! {
    fn count_message_send(end: &mut End, count: usize, len: usize) -> Result<()> {
        send(end, count, len)
    }

    fn count_message_receive(end: &mut End, count: usize, len: usize) -> Result<()> {
        receive(end, count, len)
    }
}

pub fn run(options: &EngineOptions, side: &str) -> Result<()> {
    let steps: [Step; 2] = match side {
        "send" => [count_message_send, receive],
        "receive" => [send, count_message_receive],
        _ => bail!("a message has no side {side}"),
    };
    harness::release();
    let [mut sender, mut receiver] = connect(options)?;
    let mut round = |count| -> Result<()> {
        for (step, end) in steps.into_iter().zip([&mut sender, &mut receiver]) {
            harness::settle();
            step(end, black_box(count), black_box(LEN))?;
        }
        harness::settle();
        while sender.worker.progress() {}
        Ok(())
    };
    // The window starts narrow, and widens as it is used.
    [1; 2 * ROUND].into_iter().chain([ROUND; ROUNDS]).try_for_each(&mut round)?;
    harness::case_begins();
    [ROUND; ROUNDS].into_iter().try_for_each(&mut round)?;
    harness::case_ends(ROUND * ROUNDS);
    harness::release();
    Ok(())
}

fn connect(options: &EngineOptions) -> Result<[End; 2]> {
    let (mut options, mut with_messages) = (options.clone(), WorkerOptions::default());
    options.path = Some(Path::Rdma);
    with_messages.messages = Some(MessageOptions::default());
    let offer = || -> Result<_> {
        let mut worker = Engine::open(&options)?.worker_with(&with_messages)?;
        let (peer, record) = worker.offer(&PeerOptions::default())?;
        Ok((End { worker, peer }, record))
    };
    let [(mut a, from_a), (mut b, from_b)] = [offer()?, offer()?];
    a.worker.join(a.peer, &from_b)?;
    b.worker.join(b.peer, &from_a)?;
    Ok([a, b])
}
