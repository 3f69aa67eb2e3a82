//! uverbs commands going into the models: a real provider's, replayed out of order and altered.

mod arena;
mod invented;
mod tape;

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileTypeExt;
use std::sync::LazyLock;

use bellpull::verbs::CqOptions;
use bellpull_hw_specs::uverbs::{Attr, attr_flag};
use bellpull_models::Model;
use bellpull_providers::seam::Protection;
use nix::sys::memfd::{MFdFlags, memfd_create};
use zerocopy::IntoBytes;

use self::arena::{Arena, pointer};
use self::tape::{Argument, Call, record};
use crate::support::Input;
use crate::support::world::{self, HOME, MODELS, Variant};

const VARIANTS: [Variant; 5] =
    [MODELS[0], MODELS[1], MODELS[2], MODELS[5], (Model::Mlx5, "infiniband,cqe-v0")];

#[rustfmt::skip]
const FILES: &[&str] = &[
    "ports/1/", "gids/", "gid_attrs/types/", "gid_attrs/ndevs/", "pkeys/", "state", "link_layer",
    "node_guid", "fw_ver", "device/", "18446744073709551616",
];

static TAPES: LazyLock<[Vec<Call>; 5]> = LazyLock::new(|| VARIANTS.map(record));

pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let index = input.below(VARIANTS.len());
    let (variant, tape) = (VARIANTS[index], &TAPES[index]);
    world::run(0, |_| {
        let before = world::descriptors();
        replay(input, variant, tape);
        for fd in world::descriptors().into_iter().filter(|fd| !before.contains(fd)) {
            // SAFETY: the model is gone, and what it handed out is the caller's to close.
            let file = unsafe { File::from_raw_fd(fd) };
            assert!(file.metadata().unwrap().file_type().is_fifo(), "{file:?} is no event file");
        }
    });
}

/// Each command succeeds or gives an errno, and keeps to its buffers. The card outlives them all.
fn replay(input: &mut Input<'_>, variant: Variant, tape: &[Call]) {
    let arena = Arena::new();
    let file = File::from(memfd_create(c"dma-buf", MFdFlags::MFD_CLOEXEC).unwrap());
    file.set_len(1 << 16).unwrap();
    let machine = world::start_model(variant, world::address(HOME, 0));
    let node = machine.clone().open().unwrap();
    // SAFETY: the arena outlives the node.
    let send = |call: &Call| unsafe { arena.send(&*node, call) };

    let (honest, rest) = tape.split_at(input.below(tape.len() + 1));
    honest.iter().for_each(|call| send(call).unwrap_or_else(|errno| panic!("{errno}: {call:x?}")));
    let mut rest = rest.iter().cycle().chain(tape.iter().cycle());
    while input.more() {
        let mut call = match input.below(16) {
            0..6 => rest.next().unwrap().clone(),
            6..10 => tape[input.below(tape.len())].clone(),
            10 | 11 => invented::command(input, &tape[0]),
            12 | 13 => invented::method(input, &tape[0], file.as_raw_fd()),
            14 => {
                let offset = input.number(1 << 12) << input.pick(&[12, 0]);
                let len = input.number(1 << 13);
                let protection = input.pick(&[Protection::ReadWrite, Protection::Read]);
                let mapping = node.map(offset, len as usize, protection);
                assert!(!mapping.is_ok_and(|mapping| mapping.len() as u64 != len));
                continue;
            }
            _ => {
                assert!(!node.attribute(&input.text(FILES)).is_ok_and(|it| !it.ends_with('\n')));
                machine.step();
                continue;
            }
        };
        while input.any() {
            alter(input, &mut call);
        }
        _ = send(&call);
    }
    drop(node);

    let device = world::provide(variant.0, machine.open().unwrap());
    device.create_cq(&CqOptions::with_depth(1)).unwrap();
}

fn alter(input: &mut Input<'_>, call: &mut Call) {
    match (input.below(16), input.among(&mut call.arguments)) {
        (0..9, Some(argument)) if argument.bytes.is_empty() => {
            input.patch(argument.attr.data.as_mut_bytes());
        }
        (0..9, Some(argument)) => input.patch(&mut argument.bytes),
        (9, Some(argument)) => input.edit(&mut argument.bytes),
        (10, Some(argument)) => input.patch(argument.attr.as_mut_bytes()),
        (11, Some(argument)) => {
            let word = input.below(argument.bytes.len() / 8);
            let place = argument.bytes.chunks_exact_mut(8).nth(word);
            let place = place.unwrap_or(argument.attr.data.as_mut_bytes());
            place.copy_from_slice(pointer(input.number(arena::FIELD) as u32).as_bytes());
        }
        (12, _) => _ = input.take_from(&mut call.arguments),
        (13, _) => input.patch(call.header.as_mut_bytes()),
        _ => {
            let attr_id = input.below(16) as u16 | input.pick(&[0, 0x1000]);
            let (len, data) = (input.pick(&[0, 4, 8]), input.number(15));
            let attr = Attr { attr_id, len, flags: attr_flag::MANDATORY, attr_data: 0, data };
            call.arguments.push(Argument { attr, bytes: Vec::new() });
        }
    }
}
