//! Posting and polling as a user's release build has them, for `cargo xtask barriers` to read.

use std::hint::black_box;

use bellpull_providers::{
    Completion, CompletionQueue, QueuePair, Remote, Request, Result, Sink, Source,
};

#[inline(never)]
fn post_inline(qp: &mut QueuePair<'_>, bytes: &[u8], to: Remote) -> bool {
    qp.post(Request::write(bytes, to)).is_ok()
}

#[inline(never)]
fn post_atomic(qp: &mut QueuePair<'_>, previous: Sink<'_>, word: Remote) -> bool {
    qp.post(Request::fetch_add(previous, word, 1)).is_ok()
}

#[inline(never)]
fn post_batch(qp: &mut QueuePair<'_>, sources: &[Source<'_>]) -> bool {
    let mut batch = qp.batch();
    sources.iter().all(|&source| batch.post(Request::send(source)).is_ok())
}

#[inline(never)]
fn post_receive(qp: &mut QueuePair<'_>, into: Sink<'_>) -> bool {
    qp.post_receive(0, into).is_ok()
}

#[inline(never)]
fn poll(cq: &mut CompletionQueue) -> Result<Option<Completion>> {
    cq.poll()
}

#[inline(never)]
fn arm(cq: &mut CompletionQueue) -> Result<()> {
    cq.arm()
}

/// Keeps the functions in the program, and runs none.
fn main() {
    black_box([
        post_inline as *const (),
        post_atomic as *const (),
        post_batch as *const (),
        post_receive as *const (),
        poll as *const (),
        arm as *const (),
    ]);
}
