//! What must hold on every path through a function.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};

use super::listing::{Cpu, Function, Instruction};

pub const VENDORS: [&str; 2] = ["mlx5", "bnxt"];

/// An access that a NIC depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Doorbell,
    BlueFlame,
    /// The doorbell record that announces a WQE.
    Record,
    /// The load that finds a CQE to be new.
    Ownership,
    /// A load from the rest of it.
    CqeField,
}

/// The instruction of each barrier. On x86-64 only the compiler needs the last two.
struct Barriers {
    mmio: &'static str,
    to_device: Option<&'static str>,
    from_device: Option<&'static str>,
}

impl Cpu {
    fn barriers(self) -> Barriers {
        match self {
            Self::X86_64 => Barriers { mmio: "sfence", to_device: None, from_device: None },
            Self::Aarch64 => Barriers {
                mmio: "dsb st",
                to_device: Some("dmb oshst"),
                from_device: Some("dmb oshld"),
            },
        }
    }

    pub fn is_barrier(self, instruction: &Instruction) -> bool {
        let Barriers { mmio, to_device, from_device } = self.barriers();
        [Some(mmio), to_device, from_device].contains(&Some(&instruction.text))
    }
}

pub fn vendor(instruction: &Instruction) -> Option<&'static str> {
    VENDORS.into_iter().find(|vendor| instruction.is_in(vendor))
}

pub fn access(cpu: Cpu, it: &Instruction) -> Option<Access> {
    vendor(it)?;
    let is_post = it.is_in("mlx5/send_queue.rs") || it.is_in("mlx5/receive_queue.rs");
    match (it.is_store(cpu), it.is_load(cpu) && it.is_in("racy")) {
        (true, _) if it.is_in("mmio/barrier.rs") && it.is_from("push") => Some(Access::BlueFlame),
        (true, _) if it.is_in("mmio/barrier.rs") => Some(Access::Doorbell),
        (true, _) if it.is_from("set_record") && is_post => Some(Access::Record),
        (_, true) if it.is_from("peek") => Some(Access::Ownership),
        (_, true) if it.is_from("field") => Some(Access::CqeField),
        _ => None,
    }
}

/// A function's instructions, and the ways between them in one direction.
struct Paths<'a> {
    code: &'a [Instruction],
    edges: Vec<Vec<Option<usize>>>,
}

impl Paths<'_> {
    fn reversed(&self) -> Self {
        let mut edges = vec![Vec::new(); self.code.len()];
        for (from, targets) in self.edges.iter().enumerate() {
            targets.iter().flatten().for_each(|&to| edges[to].push(Some(from)));
        }
        // The entry, and the targets of jump tables. Nothing comes through padding.
        for (index, sources) in edges.iter_mut().enumerate() {
            let is_padding =
                self.code[index].text.contains("nop") || self.code[index].text == "xchg ax,ax";
            sources.extend((index == 0 || sources.is_empty() && !is_padding).then_some(None));
        }
        Self { code: self.code, edges }
    }

    /// What the paths from `start` first meet of which `ends` is true. `None` is the function's edge.
    fn first(
        &self,
        start: usize,
        ends: impl Fn(&Instruction) -> bool,
    ) -> Vec<Option<&Instruction>> {
        let (mut found, mut seen, mut pending) =
            (Vec::new(), HashSet::new(), self.edges[start].clone());
        while let Some(place) = pending.pop() {
            match place {
                _ if !seen.insert(place) => {}
                Some(index) if !ends(&self.code[index]) => pending.extend(&self.edges[index]),
                _ => found.push(place.map(|index| &self.code[index])),
            }
        }
        found
    }
}

pub fn check(cpu: Cpu, function: &Function) -> Result<()> {
    let Barriers { mmio, to_device, from_device } = cpu.barriers();
    let onward = Paths { code: &function.code, edges: function.successors() };
    let back = onward.reversed();
    let kind = |it: &Instruction| access(cpu, it);
    let writes_memory = |it: &Instruction| {
        it.is_store(cpu)
            && vendor(it).is_some()
            && !matches!(kind(it), Some(Access::Doorbell | Access::BlueFlame))
    };

    for (index, instruction) in function.code.iter().enumerate() {
        let Some(access) = kind(instruction) else { continue };
        let Instruction { address, text, .. } = instruction;
        let place = || format!("{access:?} `{text}` at {address:#x} in {}", function.name);
        let fenced = |paths: &Paths, barrier: &str, side: &str| {
            for end in paths.first(index, |it| it.text == barrier || writes_memory(it)) {
                match end {
                    Some(it) if it.text == barrier => {}
                    Some(it) => bail!(
                        "{}: no `{barrier}` parts it from {:#x}, {side} it",
                        place(),
                        it.address
                    ),
                    None => bail!("{}: a path has no `{barrier}` {side} it", place()),
                }
            }
            Ok(())
        };
        ensure!(has_its_width(cpu, access, &function.code, index), "{}: wrong width", place());
        match (access, to_device, from_device) {
            (Access::Doorbell | Access::BlueFlame, ..) => {
                fenced(&back, mmio, "before")?;
                fenced(&onward, mmio, "after")?;
            }
            (Access::Record, Some(barrier), _) => fenced(&back, barrier, "before")?,
            // The path on which the entry is not new needs none.
            (Access::Ownership, _, Some(barrier)) => {
                let reads_cqe = |it: &Instruction| {
                    matches!(kind(it), Some(Access::Ownership | Access::CqeField))
                };
                let ends = onward.first(index, |it| it.text == barrier || reads_cqe(it));
                let mut ends = ends.into_iter().flatten();
                let early = ends.clone().any(|it| kind(it) == Some(Access::CqeField));
                ensure!(
                    !early && ends.any(|it| it.text == barrier),
                    "{}: no `{barrier}` after it",
                    place()
                );
            }
            _ => {}
        }
    }
    Ok(())
}

fn has_its_width(cpu: Cpu, kind: Access, code: &[Instruction], index: usize) -> bool {
    let text = &code[index].text;
    match (kind, cpu) {
        (Access::Doorbell, Cpu::X86_64) => text.starts_with("mov QWORD PTR"),
        // With no offset after the bracket, which would be a writeback.
        (Access::Doorbell, Cpu::Aarch64) => text.starts_with("str x") && text.ends_with(']'),
        (Access::Record, Cpu::X86_64) => text.starts_with("mov DWORD PTR"),
        (Access::Record, Cpu::Aarch64) => text.starts_with("stlr w"),
        (Access::BlueFlame, Cpu::X86_64) => {
            let earlier = code[..index].iter().rev().take_while(|it| access(cpu, it) == Some(kind));
            let block = code[index - earlier.count()..].iter();
            let block: Vec<_> = block.take_while(|it| access(cpu, it) == Some(kind)).collect();
            let offsets = ["],", "+0x10],", "+0x20],", "+0x30],"];
            block.len() == offsets.len()
                && block.iter().zip(offsets).all(|(it, offset)| {
                    it.text.starts_with("movaps XMMWORD PTR") && it.text.contains(offset)
                })
        }
        (Access::BlueFlame, Cpu::Aarch64) => text.starts_with("st1 {v0.2d-v3.2d}"),
        (Access::Ownership | Access::CqeField, _) => true,
    }
}
