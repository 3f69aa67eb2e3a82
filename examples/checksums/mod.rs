//! The service that `rpc` and `rpc_tokio` both offer.
//!
//! A call is one message, an id and then its argument. The answer repeats the id, and adds the
//! argument's checksum.

use bellpull::{Engine, Message, MessageOptions, Worker, WorkerOptions};

use crate::processes::Outcome;

/// A worker for either end.
pub fn worker(engine: &Engine) -> bellpull::Result<Worker> {
    let mut options = WorkerOptions::default();
    options.messages = Some(MessageOptions::default());
    engine.worker_with(&options)
}

pub fn checksum(bytes: &[u8]) -> [u8; 8] {
    bytes.iter().fold(0u64, |sum, &byte| sum.rotate_left(5) ^ u64::from(byte)).to_le_bytes()
}

/// Reads a call where it has landed, and answers it without ever waiting.
pub fn answer(mut call: Message<'_>) -> Outcome {
    let (call, mut client) = call.split();
    let (id, argument) = call.split_first_chunk().ok_or("a call has no id")?;
    let answer = [*id, checksum(argument)];
    drop(client.send(answer.as_flattened()).queue()?);
    Ok(())
}
