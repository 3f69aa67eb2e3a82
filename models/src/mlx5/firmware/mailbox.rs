//! How a command travels: a slot of the command queue, and a chain of blocks in each direction.

use bellpull_hw_specs::mlx5::ifc::{Field, cmd_layout, cmd_prot_block, delivery};

use crate::nic::{DmaFault, GuestMemory};

/// The one type of slot: a command that comes over PCIe.
pub(super) const OVER_PCIE: u32 = 7;
/// How much of the input, and of the output, is in the slot itself.
pub(super) const HEAD: usize = 16;
pub(super) const BLOCK_DATA: usize = cmd_prot_block::DATA.bytes().end;
pub(super) const BLOCK_ALIGNMENT: u64 = 1024;
/// The longest input or output. The page list of the largest completion queue takes half of it.
const LONGEST: usize = 2 << 20;

/// A delivery status, and the reason for it.
struct Undelivered(u8, &'static str);

impl From<DmaFault> for Undelivered {
    fn from(_: DmaFault) -> Self {
        Self(delivery::FW_ERR, "a block is out of the device's reach")
    }
}

fn require(condition: bool, status: u8, reason: &'static str) -> Result<(), Undelivered> {
    if condition { Ok(()) } else { Err(Undelivered(status, reason)) }
}

/// Where a slot describes one direction, and its statuses for what can be wrong there.
struct Direction {
    len: Field,
    first_block: Field,
    bad_len: u8,
    misaligned: u8,
}

const INPUT: Direction = Direction {
    len: cmd_layout::INLEN,
    first_block: cmd_layout::IN_PTR,
    bad_len: delivery::IN_LENGTH_ERR,
    misaligned: delivery::IN_PTR_ALIGN_ERR,
};

const OUTPUT: Direction = Direction {
    len: cmd_layout::OUTLEN,
    first_block: cmd_layout::OUT_PTR,
    bad_len: delivery::OUT_LENGTH_ERR,
    misaligned: delivery::OUT_PTR_ALIGN_ERR,
};

impl Direction {
    /// The message's length, and the address of each of its blocks.
    fn chain(&self, memory: &GuestMemory, slot: &[u8]) -> Result<(usize, Vec<u64>), Undelivered> {
        let len = self.len.get(slot) as usize;
        require((8..=LONGEST).contains(&len), self.bad_len, "its length is impossible")?;
        let (mut blocks, mut next) = (Vec::new(), self.first_block.get64(slot));
        for number in 0..len.saturating_sub(HEAD).div_ceil(BLOCK_DATA) as u32 {
            require(next.is_multiple_of(BLOCK_ALIGNMENT), self.misaligned, "a block is unaligned")?;
            let block: [u8; cmd_prot_block::SIZE] = memory.get(next)?;
            let is_next = cmd_prot_block::BLOCK_NUM.get(&block) == number;
            require(is_next, delivery::BAD_BLK_NUM_ERR, "a block is out of sequence")?;
            let is_its_own = cmd_prot_block::TOKEN.get(&block) == cmd_layout::TOKEN.get(slot);
            require(is_its_own, delivery::TOK_ERR, "a block has another command's token")?;
            blocks.push(std::mem::replace(&mut next, cmd_prot_block::NEXT.get64(&block)));
        }
        Ok((len, blocks))
    }
}

/// Has `execute` turn the input of the slot at `address` into its output, which starts as zeroes.
/// Returns whether the slot was the firmware's, and so has now been handed back.
pub(super) fn serve(
    memory: &GuestMemory,
    address: u64,
    execute: impl FnOnce(&[u8], &mut [u8]),
) -> bool {
    let slot = memory.get::<[u8; cmd_layout::SIZE]>(address).ok();
    let Some(mut slot) = slot.filter(|slot| cmd_layout::OWN.is_set(slot)) else {
        crate::log!(ERROR, "the command at {address:#x} is announced, and not handed over");
        return false;
    };
    let status = deliver(memory, &mut slot, execute).err().map(|Undelivered(status, reason)| {
        crate::log!(ERROR, "a command cannot be delivered: {reason}");
        status
    });
    cmd_layout::STATUS.set(&mut slot, status.unwrap_or(delivery::OK));
    cmd_layout::OWN.set(&mut slot, false);
    let [body @ .., owner] = &slot;
    memory
        .write(address, body)
        .and_then(|()| memory.write(address + body.len() as u64, owner))
        .is_ok()
}

fn deliver(
    memory: &GuestMemory,
    slot: &mut [u8],
    execute: impl FnOnce(&[u8], &mut [u8]),
) -> Result<(), Undelivered> {
    let is_known = cmd_layout::TYPE.get(slot) == OVER_PCIE;
    require(is_known, delivery::CMD_DESCR_ERR, "its slot is of an unknown type")?;
    let ((input_len, sources), (output_len, sinks)) =
        (INPUT.chain(memory, slot)?, OUTPUT.chain(memory, slot)?);

    let mut input = cmd_layout::IN.array::<HEAD>(slot).to_vec();
    input.resize(input_len.max(HEAD), 0);
    for (block, data) in sources.into_iter().zip(input[HEAD..].chunks_mut(BLOCK_DATA)) {
        memory.read(block, data)?;
    }
    let mut output = vec![0; output_len.max(HEAD)];
    execute(&input, &mut output);
    cmd_layout::OUT.put(slot, &output[..HEAD]);
    for (block, data) in sinks.into_iter().zip(output[HEAD..].chunks(BLOCK_DATA)) {
        memory.write(block, data)?;
    }
    Ok(())
}
