//! WQEs and doorbells going into the models, from a driver that gets them wrong.

mod bnxt;
mod mlx5;
#[cfg(target_arch = "x86_64")]
mod stores;

use std::ops::Range;

use bellpull_hw_specs::uverbs::{self, ModifyQp, cmd, qp_state};
use bellpull_models::Model;

use crate::node::{Node, Pages, RIGHTS};
use crate::support::world::{self, HOME, MODELS, Simulation};
use crate::support::{GUARD, Input, assert_guarded};

/// The part of a page that is registered. A request's addresses are offsets into the page.
const WINDOW: Range<usize> = 512..3584;
const MARK: [u8; 8] = *b"the end.";

/// One vendor's driver, with a queue pair that is connected to itself.
trait Driver {
    /// Its node, its queue pair and the page with the window.
    fn parts(&self) -> (&Node, &uverbs::CreateQpResp, &Pages);

    /// Posts a request or a receive, which may be malformed.
    fn post(&mut self, input: &mut Input<'_>);

    /// Does what may leave the device and the driver at odds about the state of the rings.
    fn meddle(&mut self, input: &mut Input<'_>);

    /// Takes every completion, and checks that it is well formed.
    fn poll(&mut self);

    /// Posts a good write of [`MARK`] to the start of the window, behind a fence.
    fn mark(&mut self);
}

pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    #[cfg(target_arch = "x86_64")]
    if input.one_in(16) {
        return stores::decode(input);
    }
    let variant = input.pick(&MODELS);
    let options = &world::model_options(variant, world::address(HOME, 0));
    world::run(0, |world| match variant.0 {
        Model::Mlx5 => abuse(world, input, &mut mlx5::open(options)),
        model => abuse(world, input, &mut bnxt::open(model, options)),
    });
}

/// The model keeps to the window. Its queue pair goes on working or fails, and never stalls.
fn abuse(world: &Simulation, input: &mut Input<'_>, driver: &mut dyn Driver) {
    let machine = driver.parts().0.machine.clone();
    world.meanwhile(move || _ = machine.step());
    let mut meddled = false;
    while input.more() {
        match input.below(8) {
            0..4 => driver.post(input),
            4 | 5 => world::wait(world, input),
            6 => driver.poll(),
            _ => {
                driver.meddle(input);
                meddled = true;
            }
        }
    }

    driver.parts().2.put(WINDOW.start, &[0_u8; 8]);
    driver.mark();
    let has_ended = |_| {
        world.idle();
        driver.poll();
        let (node, qp, page) = driver.parts();
        let query = uverbs::QueryQp { qp_handle: qp.qp_handle, ..Default::default() };
        let found: uverbs::QueryQpResp = node.command(cmd::QUERY_QP, &query).unwrap();
        found.qp_state == qp_state::ERR || page.get::<[u8; 8]>(WINDOW.start) == MARK
    };
    assert!((0..if meddled { 8 } else { 2000 }).any(has_ended) || meddled, "the queue pair stalls");

    let page: [u8; 4096] = driver.parts().2.get(0);
    assert_guarded(&page[..WINDOW.start]);
    assert_guarded(&page[WINDOW.end..]);
}

/// Replaces the driver's registration with one of the window alone, and returns its key.
fn narrow(node: &Node, pd_handle: u32, page: &Pages) -> u32 {
    page.put(0, &[GUARD; 4096]);
    let dereg = |mr_handle| node.command::<()>(cmd::DEREG_MR, &uverbs::DeregMr { mr_handle });
    assert!((0..8).any(|handle| dereg(handle).is_ok()));
    let request = uverbs::RegMr {
        start: page.address(WINDOW.start),
        length: WINDOW.len() as u64,
        hca_va: WINDOW.start as u64,
        pd_handle,
        access_flags: RIGHTS,
        ..Default::default()
    };
    node.command::<uverbs::RegMrResp>(cmd::REG_MR, &request).unwrap().lkey
}

/// Makes every retry come soon, and to an end.
fn impatient(request: &mut ModifyQp) {
    (request.timeout, request.retry_cnt, request.rnr_retry) = (8, 1, 1);
}

/// An address at which `len` bytes usually lie in the window.
fn place(input: &mut Input<'_>, len: u32) -> u64 {
    input.start(WINDOW.len(), len.into()).wrapping_add(WINDOW.start as u64)
}

/// An address and a length.
fn extent(input: &mut Input<'_>) -> (u64, u32) {
    let len = if input.any() { input.number(WINDOW.len()) as u32 } else { 8 };
    (place(input, len), len)
}
