//! The life of the function. A driver enables it, lends it pages, settles its capabilities and
//! initialises it, and later undoes all that.

use std::time::Instant;

use bellpull_hw_specs::mlx5::ifc::{
    manage_pages_in, manage_pages_out, op, query_adapter_out, query_adapter_param_block,
    query_hca_cap_out, query_issi_out, query_pages_out, set_issi_in, status,
};

use super::capabilities;
use super::command::{Command, Failure, Outcome, check, fill, require};
use super::port::Port;
use super::running::Running;
use crate::mlx5::qp::Qp;
use crate::mlx5::umr;
use crate::pci::Slot;

/// How many pages it asks for to boot, and again to initialise. A card keeps its contexts in them.
pub(super) const PAGES_PER_STAGE: usize = 4;
/// The version of the command interface in which a shared receive queue is an RMP.
const ISSI: u32 = 1;

#[derive(Debug)]
enum Stage {
    Disabled,
    Enabled,
    Running(Box<Running>),
}

#[derive(Debug)]
pub(super) struct Hca {
    slot: Slot<Qp>,
    powered_on: Instant,
    stage: Stage,
    pages: Vec<u64>,
}

impl Hca {
    pub(super) fn new(slot: Slot<Qp>, powered_on: Instant) -> Self {
        Self { slot, powered_on, stage: Stage::Disabled, pages: Vec::new() }
    }

    pub(super) fn running(&mut self) -> Option<&mut Running> {
        if let Stage::Running(running) = &mut self.stage { Some(running) } else { None }
    }

    pub(super) fn execute(&mut self, command: Command<'_>, output: &mut [u8]) -> Outcome {
        let too_early = |what| Failure::new(status::BAD_SYS_STATE_ERR, what);
        let (options, page) = (&self.slot.options, command.modifier >> 1);
        match (command.opcode, &mut self.stage) {
            // A driver that has crashed, or been replaced by kexec, has undone nothing.
            (op::ENABLE_HCA, _) => self.restart(Stage::Enabled),
            (_, Stage::Disabled) => return Err(too_early("ENABLE_HCA must come first")),
            (op::DISABLE_HCA, _) => self.restart(Stage::Disabled),
            (op::NOP, _) => {}
            (op::QUERY_ISSI, _) => query_issi_out::SUPPORTED_ISSI_DW0.set(output, 1_u32 << ISSI),
            (op::SET_ISSI, Stage::Enabled) => {
                check(set_issi_in::CURRENT_ISSI.get(command.input) == ISSI, "only ISSI 1 exists")?;
            }
            (op::QUERY_PAGES, _) => {
                let wanted = PAGES_PER_STAGE * command.modifier.min(2) as usize;
                let lacking = wanted.saturating_sub(self.pages.len());
                query_pages_out::NUM_PAGES.set(output, lacking as u32);
            }
            (op::MANAGE_PAGES, _) => self.manage_pages(command, output)?,
            (op::QUERY_ADAPTER, _) => {
                let adapter = query_adapter_out::QUERY_ADAPTER_STRUCT.of_mut(output);
                fill(adapter, &[(query_adapter_param_block::IEEE_VENDOR_ID, 0x02c9)]);
                query_adapter_param_block::VSD_CONTD_PSID.put(adapter, b"BELLPULL_MODEL");
            }
            (op::QUERY_HCA_CAP, _) => {
                capabilities::query(options, page, query_hca_cap_out::CAPABILITY.of_mut(output))?;
            }
            (op::SET_HCA_CAP, Stage::Enabled) => {
                let wanted = query_hca_cap_out::CAPABILITY.of(command.input);
                capabilities::approve(options, page, wanted)?;
            }
            (op::INIT_HCA, Stage::Enabled) => {
                let has_pages = self.pages.len() == 2 * PAGES_PER_STAGE;
                require(has_pages, status::BAD_SYS_STATE_ERR, "it lacks pages that it asked for")?;
                self.stage = Stage::Running(Running::new(&self.slot, self.powered_on).into());
            }
            (op::TEARDOWN_HCA, Stage::Running(running)) => {
                for name in running.card.objects.names().take(8) {
                    crate::log!(WARN, "the driver has left {name} behind");
                }
                self.stop(Stage::Enabled);
            }
            (op::SET_ISSI | op::SET_HCA_CAP | op::INIT_HCA, _) => {
                return Err(too_early("TEARDOWN_HCA must come first"));
            }
            (_, Stage::Running(running)) => running.execute(command, output)?,
            (op::ACCESS_REG, _) => Port::new(&self.slot).access_register(command, output)?,
            (_, Stage::Enabled) => return Err(too_early("INIT_HCA must come first")),
        }
        Ok(())
    }

    /// Forgets every object.
    fn stop(&mut self, next: Stage) {
        self.slot.nic.reset(&self.slot.memory, &self.slot.options);
        self.stage = next;
    }

    /// Forgets the pages too.
    fn restart(&mut self, next: Stage) {
        self.stop(next);
        self.pages.clear();
    }

    fn manage_pages(&mut self, command: Command<'_>, output: &mut [u8]) -> Outcome {
        const CANNOT_GIVE: u32 = 0;
        const GIVE: u32 = 1;
        const TAKE: u32 = 2;
        let count = manage_pages_in::INPUT_NUM_ENTRIES.get(command.input) as usize;
        match command.modifier {
            CANNOT_GIVE => {}
            GIVE => {
                let input = command.body(manage_pages_in::SIZE + count * size_of::<u64>())?;
                let is_wanted = self.pages.len() + count <= 2 * PAGES_PER_STAGE;
                check(is_wanted, "it gives more pages than were asked for")?;
                self.pages.extend(umr::pages(manage_pages_in::PAS.of(input)).take(count));
            }
            // They are in use for as long as it runs.
            TAKE if self.running().is_some() => {}
            TAKE => {
                let list = manage_pages_out::PAS.of_mut(output).as_chunks_mut().0;
                let count = count.min(list.len()).min(self.pages.len());
                for (entry, page) in list.iter_mut().zip(self.pages.drain(..count)) {
                    *entry = page.to_be_bytes();
                }
                manage_pages_out::OUTPUT_NUM_ENTRIES.set(output, count as u32);
            }
            _ => return Err(command.unknown()),
        }
        Ok(())
    }
}
