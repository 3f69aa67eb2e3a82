//! The ways in which a good command is spoilt, one at a time.

use std::net::{Ipv4Addr, Ipv6Addr};

use bellpull_hw_specs::uverbs::{IoctlHdr, attr_flag};
use fastrand::Rng;

use crate::cases::{Breadth, Case};
use crate::fields::Name::*;
use crate::fields::{Field, Name, Value};
use crate::memory::PAGE;
use crate::message::{Attribute, Kind, Message};

/// The fixture's objects.
const HANDLES: [Name; 6] = [Pd, Mr, Cq, Srq, Qp, Ah];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    Usual,
    /// Straight after the same command.
    Again,
    /// On a node that has just been opened.
    BeforeContext,
}

pub struct Change {
    pub label: String,
    pub command: Message,
    pub moment: Moment,
    /// Whether the fixture must be built anew if the command succeeds.
    pub may_spoil: bool,
}

impl Change {
    pub const NONE: &str = "as it is";

    pub fn new(label: impl Into<String>, command: Message) -> Self {
        Self { label: label.into(), command, moment: Moment::Usual, may_spoil: false }
    }
}

pub fn of(case: &Case, random: &mut Rng) -> Vec<Change> {
    let command = &case.command;
    let mut changes = vec![Change::new(Change::NONE, command.clone())];
    if case.breadth >= Breadth::Fields {
        changes.extend(of_fields(command, random));
    }
    if case.breadth >= Breadth::Attributes {
        changes.extend(of_attributes(command));
        let at = |moment, label| Change { moment, ..Change::new(label, command.clone()) };
        changes.extend([at(Moment::Again, "again"), at(Moment::BeforeContext, "with no context")]);
    }
    if case.breadth >= Breadth::Header {
        changes.extend(of_header(command));
    }
    changes
}

fn of_header(command: &Message) -> [Change; 7] {
    let change = |label, header: fn(&mut IoctlHdr)| {
        Change::new(format!("header with a bad {label}"), Message { header, ..command.clone() })
    };
    [
        change("length", |it| it.length += 16),
        change("num_attrs", |it| it.num_attrs -= 1),
        change("object_id", |it| it.object_id = 0xfff),
        change("method_id", |it| it.method_id = 0xfff),
        change("driver_id", |it| it.driver_id += 1),
        change("reserved1", |it| it.reserved1 = 1),
        change("reserved2", |it| it.reserved2 = 1),
    ]
}

fn of_attributes(command: &Message) -> Vec<Change> {
    let mut changes = Vec::new();
    for (index, attribute) in command.attributes.iter().enumerate() {
        let mut add = |flaw: &str, spoil: &dyn Fn(&mut Vec<Attribute>)| {
            let mut command = command.clone();
            spoil(&mut command.attributes);
            changes.push(Change::new(format!("{} {flaw}", attribute.name), command));
        };
        add("is missing", &|all| drop(all.remove(index)));
        add("comes twice", &|all| all.push(attribute.clone()));
        add("has a reserved bit", &|all| all[index].reserved = 1);
        add("is long", &|all| all[index].len += 8);
        if attribute.len > 0 {
            add("is short by 1", &|all| all[index].len -= 1);
            add("is short by half", &|all| all[index].len /= 2);
        }
        if attribute.kind == Kind::Input {
            add("has more fields", &|all| {
                (all[index].len, all[index].padding) = (attribute.len + 8, 1)
            });
        }
        if attribute.kind == Kind::Output || attribute.len > 8 {
            add("dangles", &|all| all[index].dangles = true);
        }
    }
    for (label, flags) in [("mandatory", attr_flag::MANDATORY), ("optional", 0)] {
        let mut command = command.clone().input(0xfff, "unknown", 0);
        command.attributes.last_mut().expect("one was added").flags = flags;
        changes.push(Change::new(format!("with an unknown {label} attribute"), command));
    }
    changes
}

fn of_fields(command: &Message, random: &mut Rng) -> Vec<Change> {
    let given =
        command.attributes.iter().filter(|it| matches!(it.kind, Kind::Input | Kind::Object));
    let mut changes = Vec::new();
    for field in given.flat_map(|it| &it.fields.0).filter(|field| field.varies) {
        let mut tried = vec![field.value];
        for (label, mut value) in values(field, random) {
            if value.name.is_none() {
                value.number &= u128::MAX >> (128 - 8 * field.width);
            }
            if !tried.contains(&value) {
                tried.push(value);
                let label = format!("{} {}", field.name, label.unwrap_or(format!("= {value}")));
                let may_spoil = HANDLES.map(Value::from).contains(&value);
                let command = command.clone().set(&field.name, value);
                changes.push(Change { may_spoil, ..Change::new(label, command) });
            }
        }
    }
    changes
}

/// What is tried in a field. A value that comes from flipping a bit has a label that says which.
fn values(field: &Field, random: &mut Rng) -> Vec<(Option<String>, Value)> {
    let name = field.name.rsplit('.').next().unwrap_or_default();
    let bits: Vec<u32> = match name {
        "attr_mask" => (0..=22).chain([25, 31]).collect(),
        "access_flags" => (0..=10).chain([20, 29, 30]).collect(),
        "flags" | "create_flags" => (0..=13).chain([8 * field.width as u32 - 1]).collect(),
        "qp_access_flags" => (0..=7).chain([31]).collect(),
        "comp_mask" | "lib_caps" => vec![0, 1, 2, 31],
        _ => {
            let values = match field.value.name {
                Some(usual) => instead_of(usual),
                None => numbers(name, field.width, random),
            };
            return values.into_iter().map(|value| (None, value)).collect();
        }
    };
    let flip = |bit: u32| (Some(format!("bit {bit}")), (field.value.number ^ 1 << bit).into());
    bits.into_iter().map(flip).collect()
}

macro_rules! values {
    ($($value:expr),* $(,)?) => {
        vec![$(Value::from($value)),*]
    };
}

fn instead_of(usual: Name) -> Vec<Value> {
    let gid = |address: Ipv6Addr| u128::from_le_bytes(address.octets());
    match usual {
        Channel | Events => values![Channel, Events, 1, 999, -1, 1_u64 << 32],
        Rings | Record => {
            let near = [1, 8, 64, PAGE].map(|offset| usual.plus(offset));
            [values![0, 64, ReadOnly, End, End.plus(-PAGE), -PAGE as u64], near.into()].concat()
        }
        Uar | Cqn | Srqn => values![0xfff0, -1],
        Gid => values![GidV1, Gids.plus(-1), Gids, -1],
        // None of these makes the kernel look for a neighbour, which would take a second.
        Address => values![
            0,
            gid(Ipv6Addr::LOCALHOST),
            gid(Ipv4Addr::UNSPECIFIED.to_ipv6_mapped()),
            gid(Ipv4Addr::new(224, 0, 0, 1).to_ipv6_mapped()),
        ],
        _ => [HANDLES.map(Value::from).into(), values![Stale, -1, 1_u64 << 32 | 999]].concat(),
    }
}

fn numbers(name: &str, width: usize, random: &mut Rng) -> Vec<Value> {
    let around = |limit: Name| [-1, 0, 1].map(|step| limit.plus(step)).into();
    let edges: Vec<Value> = match name {
        _ if name.starts_with("reserved") => return values![1],
        "response" | "user_handle" | "cq_handle" | "qp_handle" | "srq_handle" => {
            return values![-1];
        }
        // The two sides have different numbers of vectors and of GIDs, and other queues' ids differ.
        "comp_vector" => return values![Vectors.plus(-1), Vectors, -1],
        "entry_size" => return values![0, 1, 16, 33, 64, 1024, -1],
        "toggle_type" => return values![2, 1_u64 << 32],
        "qp_type" => return values![0, 1, 2, 3, 4, 5, 8, 9, 10, 0xff, 0x102, 1_u64 << 32 | 2],
        "cqe" => around(MaxCqe),
        "max_send_wr" | "max_recv_wr" => {
            [around(MaxQpWr), values![1 << 15, (1 << 15) + 1]].concat()
        }
        "max_send_sge" | "max_recv_sge" => around(MaxSge),
        "max_wr" => around(MaxSrqWr),
        "max_sge" => [around(MaxSrqSge), values![MaxSrqSge.plus(2)]].concat(),
        "max_rd_atomic" | "max_dest_rd_atomic" => [around(MaxReads), values![3]].concat(),
        "max_inline_data" => values![96, 97, 208, 209],
        "srq_limit" => values![10, 11, 12, 15, 16],
        "sq_wqe_count" | "rq_wqe_count" => values![3, 1 << 15, 1 << 16],
        "rq_wqe_shift" => values![3, 4, 9, 10, 31, 32],
        "sq_slots" => values![255, 257, 1 << 16, (1 << 16) + 1],
        "cqe_size" => values![32, 128],
        "uidx" | "rq_psn" | "sq_psn" | "dest_qp_num" => values![0xff_ffff, 1 << 24],
        "length" => values![4096, 1 << 21, 1_u64 << 43, 1_u64 << 45],
        "hca_va" | "iova" => values![4096, -PAGE as u64],
        "path_mtu" | "cur_qp_state" => values![3, 4, 5, 6, 7],
        "static_rate" => values![23, 24],
        "pkey_index" => values![127, 128],
        _ => Vec::new(),
    };
    // Each magnitude is as likely as any other.
    let drawn = random.u64(..) >> random.u32(64 - 8 * width as u32..64);
    [values![0, 1, 2, -1], edges, values![drawn]].concat()
}
