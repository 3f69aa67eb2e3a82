//! A program's instructions, each with the source functions that were inlined to make it.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::tool::{self, AARCH64_ADDR2LINE, AARCH64_OBJDUMP, ADDR2LINE, OBJDUMP};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cpu {
    X86_64,
    Aarch64,
}

#[derive(Clone, Debug)]
pub struct Function {
    pub name: String,
    pub code: Vec<Instruction>,
}

#[derive(Clone, Debug)]
pub struct Instruction {
    pub address: u64,
    /// With single spaces, such as `dmb oshst`.
    pub text: String,
    /// Each function's own name and its file, innermost first. The innermost name is not
    /// to be trusted, as addr2line may give the symbol's.
    frames: Vec<(String, String)>,
}

/// Disassembles Bellpull's functions in a program that has line tables.
pub fn read(program: &Path) -> Result<(Cpu, Vec<Function>)> {
    let elf = fs::read(program).with_context(|| format!("cannot read {}", program.display()))?;
    let (cpu, mut objdump, addr2line) =
        match elf.get(18..20).filter(|_| elf.starts_with(b"\x7fELF")) {
            Some([62, 0]) => (Cpu::X86_64, OBJDUMP.command()?, ADDR2LINE),
            Some([183, 0]) => (Cpu::Aarch64, AARCH64_OBJDUMP.command()?, AARCH64_ADDR2LINE),
            _ => bail!("{} is a program for neither x86-64 nor aarch64", program.display()),
        };
    objdump.args(["--disassemble", "--demangle", "--no-show-raw-insn"]);
    objdump.args((cpu == Cpu::X86_64).then_some("-Mintel"));
    let mut functions = parse(&tool::text(objdump.arg(program))?);
    let crates = ["bellpull_base", "bellpull_providers", "hot_paths"];
    functions.retain(|it| crates.iter().any(|name| it.name.contains(name)));

    let mut addresses: File = tempfile::tempfile()?;
    let code = functions.iter().flat_map(|function| &function.code);
    addresses
        .write_all(code.map(|it| format!("{:#x}\n", it.address)).collect::<String>().as_bytes())?;
    addresses.rewind()?;
    let options = ["--addresses", "--functions", "--inlines", "--demangle", "--exe"];
    let origins = tool::text(addr2line.command()?.args(options).arg(program).stdin(addresses))?;

    let mut lines = origins.lines().peekable();
    for instruction in functions.iter_mut().flat_map(|function| &mut function.code) {
        ensure!(lines.next().is_some(), "addr2line stops at {:#x}", instruction.address);
        while let Some(function) = lines.next_if(|line| !line.starts_with("0x")) {
            let file = lines.next().unwrap_or_default();
            instruction.frames.push((own_name(function).into(), file.into()));
        }
    }
    Ok((cpu, functions))
}

fn parse(listing: &str) -> Vec<Function> {
    let mut functions = Vec::<Function>::new();
    for line in listing.lines() {
        if let Some((_, name)) = line.strip_suffix(">:").and_then(|line| line.split_once(" <")) {
            functions.push(Function { name: name.into(), code: Vec::new() });
        } else if let Some((address, text)) = line.split_once(":\t")
            && let (Ok(address), Some(function)) =
                (u64::from_str_radix(address.trim(), 16), functions.last_mut())
        {
            let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
            function.code.push(Instruction { address, text, frames: Vec::new() });
        }
    }
    functions
}

/// The bare name in a path such as `a::b::field<u8>`.
fn own_name(function: &str) -> &str {
    function.split('<').next().and_then(|path| path.rsplit("::").next()).unwrap_or(function)
}

impl Instruction {
    pub fn is_from(&self, function: &str) -> bool {
        self.frames.iter().any(|(name, _)| name == function)
    }

    /// `path` is a file or a folder in the source of the providers or of the base crate.
    pub fn is_in(&self, path: &str) -> bool {
        let paths = ["providers", "base"].map(|folder| format!("{folder}/src/{path}"));
        self.frames.iter().any(|(_, file)| paths.iter().any(|path| file.contains(path)))
    }

    fn split(&self) -> (&str, &str) {
        self.text.split_once(' ').unwrap_or((&self.text, ""))
    }

    /// Whether it reads memory other than the stack into a register.
    pub fn is_load(&self, cpu: Cpu) -> bool {
        let (mnemonic, operands) = self.split();
        let loads = match cpu {
            Cpu::X86_64 => {
                mnemonic.starts_with("mov") && operands.contains(']') && !self.is_store(cpu)
            }
            Cpu::Aarch64 => mnemonic.starts_with("ld"),
        };
        loads && !self.is_on_stack()
    }

    /// Whether it moves data to memory other than the stack.
    pub fn is_store(&self, cpu: Cpu) -> bool {
        let (mnemonic, operands) = self.split();
        let stores = match cpu {
            Cpu::X86_64 => mnemonic.starts_with("mov") && operands.contains("],"),
            Cpu::Aarch64 => mnemonic.starts_with("st"),
        };
        stores && !self.is_on_stack()
    }

    fn is_on_stack(&self) -> bool {
        ["[rsp", "[sp", "[x29"].iter().any(|base| self.text.contains(base))
    }
}

impl Function {
    /// Where control can go from each instruction. `None` is out of the function, or unknown.
    pub fn successors(&self) -> Vec<Vec<Option<usize>>> {
        let place = |address| self.code.binary_search_by_key(&address, |it| it.address).ok();
        let edges = |(index, instruction): (usize, &Instruction)| {
            let (mnemonic, operands) = instruction.split();
            let next = Some(index + 1).filter(|&next| next < self.code.len());
            let target = operands.split_once(" <").and_then(|(before, _)| {
                place(u64::from_str_radix(before.rsplit(' ').next()?, 16).ok()?)
            });
            match mnemonic {
                "ret" | "br" => vec![None],
                "ud2" | "int3" | "brk" | "udf" => vec![],
                "jmp" | "b" => vec![target],
                "cbz" | "cbnz" | "tbz" | "tbnz" => vec![target, next],
                _ if mnemonic.starts_with('j') || mnemonic.starts_with("b.") => vec![target, next],
                _ => vec![next],
            }
        };
        self.code.iter().enumerate().map(edges).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn branches_of_both_cpus_are_followed() {
        let x86_64 = ["jne 2 <f+0x2>", "jmp 0 <f>", "call 9 <g>", "jmp rax", "ret"];
        let aarch64 = ["tbz w8, #0, 2 <f+0x2>", "b 0 <f>", "bl 9 <g>", "br x8", "ret"];
        for code in [x86_64, aarch64] {
            let lines: String =
                (0..).zip(code).map(|(at, text)| format!("  {at}:\t{text}\n")).collect();
            let edges = parse(&format!("0000 <f>:\n{lines}"))[0].successors();
            assert_eq!(edges, [&[Some(2), Some(1)][..], &[Some(0)], &[Some(3)], &[None], &[None]]);
        }
    }
}
