//! Compares the vendor's part of each command.
//!
//! The drivers may send a command in different dialects and ask different questions, so what is
//! compared is the driver data of each kind of command, and the methods that only this vendor has.

use anyhow::{Context, Result, ensure};
use bellpull_hw_specs::uverbs::{CreateAh, DRIVER_NS, RegMrResp, attr, cmd, method, object};
use zerocopy::{FromBytes, IntoBytes};

use crate::differences::{self, Tally};
use crate::recorder::Command;

/// The commands whose driver data say something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    GetContext,
    CreateCq,
    CreateQp,
    CreateSrq,
}

impl Kind {
    pub fn of(command: &Command) -> Option<Self> {
        let written = || u32::from(padded::<u8>(command.inputs.get(&attr::WRITE_CMD)));
        match (command.object, command.method) {
            (object::DEVICE, method::GET_CONTEXT) => Some(Self::GetContext),
            (object::CQ, method::CQ_CREATE) => Some(Self::CreateCq),
            (object::QP, method::QP_CREATE) => Some(Self::CreateQp),
            (object::SRQ, method::SRQ_CREATE) => Some(Self::CreateSrq),
            (object::DEVICE, method::INVOKE_WRITE) => match written() {
                cmd::GET_CONTEXT => Some(Self::GetContext),
                cmd::CREATE_CQ => Some(Self::CreateCq),
                cmd::CREATE_SRQ => Some(Self::CreateSrq),
                cmd::CREATE_QP => Some(Self::CreateQp),
                _ => None,
            },
            _ => None,
        }
    }

    fn c_struct(self, is_mlx5: bool) -> &'static str {
        let [mlx5, bnxt] = match self {
            Self::GetContext => ["mlx5_ib_alloc_ucontext_req_v2", "bnxt_re_uctx_req"],
            Self::CreateCq => ["mlx5_ib_create_cq", "bnxt_re_cq_req"],
            Self::CreateSrq => ["mlx5_ib_create_srq", "bnxt_re_srq_req"],
            Self::CreateQp => ["mlx5_ib_create_qp", "bnxt_re_qp_req"],
        };
        if is_mlx5 { mlx5 } else { bnxt }
    }
}

pub fn request<T: FromBytes + IntoBytes>(command: &Command) -> T {
    padded(command.inputs.get(&attr::UHW_IN))
}

pub fn response<T: FromBytes + IntoBytes>(command: &Command) -> T {
    padded(command.outputs.get(&attr::UHW_OUT))
}

/// The lkey of the memory that a write-style command registered last.
pub fn latest_key(commands: &[Command]) -> Option<u32> {
    let latest = commands.iter().rfind(|it| is_written(it, cmd::REG_MR))?;
    Some(padded::<RegMrResp>(latest.outputs.get(&attr::CORE_OUT)).lkey)
}

fn is_written(command: &Command, number: u32) -> bool {
    (command.object, command.method) == (object::DEVICE, method::INVOKE_WRITE)
        && padded::<u32>(command.inputs.get(&attr::WRITE_CMD)) == number
}

/// The address of each handle, less the NIC's own two bytes. On a bnxt no WQE has it.
fn addresses(commands: &[Command]) -> Vec<Vec<u8>> {
    let address = |command: &Command| {
        let mut request: CreateAh = padded(command.inputs.get(&attr::CORE_IN));
        request.dgid[14..].fill(0);
        // On Ethernet the kernel ignores it, and a model takes a port from it.
        request.dlid = 0;
        request.as_bytes()[std::mem::offset_of!(CreateAh, dgid)..].to_vec()
    };
    commands.iter().filter(|it| is_written(it, cmd::CREATE_AH)).map(address).collect()
}

/// To the kernel, bytes that are left off are zeroes.
fn padded<T: FromBytes + IntoBytes>(bytes: Option<&Vec<u8>>) -> T {
    let mut value = T::new_zeroed();
    value
        .as_mut_bytes()
        .iter_mut()
        .zip(bytes.into_iter().flatten())
        .for_each(|(to, from)| *to = *from);
    value
}

pub fn compare(is_mlx5: bool, [theirs, ours]: [&[Command]; 2], tally: &mut Tally) -> Result<()> {
    for kind in [Kind::GetContext, Kind::CreateCq, Kind::CreateQp, Kind::CreateSrq] {
        let [theirs, ours] = [theirs, ours].map(|commands| {
            let commands = commands.iter().filter(|command| Kind::of(command) == Some(kind));
            commands.map(request::<[u8; 256]>).collect::<Vec<_>>()
        });
        ensure!(theirs.len() == ours.len(), "{kind:?} is sent a different number of times");
        for (theirs, ours) in theirs.iter().zip(&ours) {
            compare_fields(kind.c_struct(is_mlx5), theirs, ours, tally)?;
        }
    }
    for command in theirs.iter().chain(ours).filter(|it| it.object < DRIVER_NS) {
        let is_silent = request::<[u8; 256]>(command) == [0; 256];
        ensure!(is_silent || Kind::of(command).is_some(), "unexpected driver data: {command:x?}");
    }
    let [a, b] = [theirs, ours].map(addresses);
    ensure!(a == b, "the address handles:\nrdma-core {a:x?}\nBellpull  {b:x?}");

    let shape = |it: &Command| {
        let outputs: Vec<_> = it.outputs.iter().map(|(&id, bytes)| (id, bytes.len())).collect();
        (it.object, it.method, it.inputs.clone(), outputs)
    };
    let [mut theirs, mut ours] = [theirs, ours].map(|commands| {
        let mut own: Vec<_> =
            commands.iter().filter(|it| it.object >= DRIVER_NS).map(shape).collect();
        own.sort();
        own.dedup();
        own
    });
    theirs.retain(|(object, method, inputs, _)| {
        let difference = differences::of_their_method(is_mlx5, (*object, *method), inputs);
        difference.inspect(|&it| tally.note(it)).is_none()
    });
    ours.retain(|&(object, method, ..)| {
        differences::of_method(is_mlx5, object, method).inspect(|&it| tally.note(it)).is_none()
    });
    ensure!(
        theirs == ours,
        "the vendor's own methods:\nrdma-core {theirs:x?}\nBellpull  {ours:x?}"
    );
    Ok(())
}

fn compare_fields(name: &str, theirs: &[u8], ours: &[u8], tally: &mut Tally) -> Result<()> {
    let layout =
        bellpull_hw_specs::layouts().find(|it| it.name == name).context("no such layout")?;
    let ends = layout.fields.iter().skip(1).map(|&(_, offset)| offset).chain([layout.size]);
    for (&(field, start), end) in layout.fields.iter().zip(ends) {
        let [theirs, ours] = [theirs, ours].map(|it| padded::<u64>(Some(&it[start..end].to_vec())));
        if theirs != ours {
            let difference =
                differences::of_field(name, field, theirs, ours).with_context(|| {
                    format!("{name}.{field} is {theirs:#x} in rdma-core and {ours:#x} in Bellpull")
                })?;
            tally.note(difference);
        }
    }
    ensure!(theirs[layout.size..] == ours[layout.size..], "{name} has grown in rdma-core");
    Ok(())
}
