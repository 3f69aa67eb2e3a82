//! Sequences of safe API calls, with drops and forgets in any order.

mod cm;
mod engine;
mod operations;
mod verbs;

use std::any::Any;

use crate::support::{Input, world};

pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    match input.below(5) {
        0 => world::run(0, |world| verbs::tell(world, input)),
        1 => world::run(0, |world| verbs::tell_a_medley(world, input)),
        2 => world::run(0, |world| engine::tell(world, input, false)),
        4 => world::run(0, |world| cm::tell(world, input)),
        // An engine that shares memory names a socket by chance, unlike any other process's.
        _ => world::run(std::process::id().into(), |world| engine::tell(world, input, true)),
    }
}

/// Things that were forgotten. They are dropped last, or a long run would exhaust the process.
#[derive(Default)]
struct Limbo(Vec<Box<dyn Any>>);

impl Limbo {
    /// Drops or forgets a thing.
    fn lose(&mut self, input: &mut Input<'_>, thing: impl Any) {
        if input.one_in(3) {
            self.0.push(Box::new(thing));
        }
    }

    fn lose_one(&mut self, input: &mut Input<'_>, things: &mut Vec<impl Any>) {
        let thing = input.take_from(things);
        self.lose(input, thing);
    }
}
