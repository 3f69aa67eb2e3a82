//! The commands for completion queues.

use std::collections::HashMap;

use bellpull_hw_specs::mlx5::ifc::{cqc, create_cq_in};

use super::Card;
use super::command::{Buffer, Command, Outcome, check, record};
use super::objects::{Kind, Name, cost_of};
use crate::mlx5::MAX_CQ_SIZE;
use crate::mlx5::cq::{Context, Cq};
use crate::nic::{Alarm, Dma};

/// The event queue and the cost of each. The chip has the rest.
#[derive(Debug, Default)]
pub(super) struct CompletionQueues(HashMap<u32, (Name, usize)>);

/// The ring that a command describes, and the size of its entries.
fn ring(card: &Card, command: Command<'_>) -> Outcome<(Dma, usize)> {
    let input = command.body(create_cq_in::SIZE)?;
    let context = create_cq_in::CQ_CONTEXT.of(input);
    let (log_entries, size) = (cqc::LOG_CQ_SIZE.get(context), cqc::CQE_SZ.get(context));
    check(log_entries <= MAX_CQ_SIZE.ilog2(), "the CQ is too large")?;
    check(size <= 1 && !cqc::CQE_COMP_EN.is_set(context), "CQEs are not padded or compressed")?;
    let buffer = Buffer {
        list: create_cq_in::PAS.of(input),
        log_page_size: cqc::LOG_PAGE_SIZE.get(context),
        page_offset: cqc::PAGE_OFFSET.get(context),
    };
    let stride = 64 << size;
    Ok((buffer.ring(&card.slot.memory, stride << log_entries)?, stride))
}

impl CompletionQueues {
    pub(super) fn create(
        &mut self,
        card: &mut Card,
        command: Command<'_>,
        output: &mut [u8],
    ) -> Outcome {
        let (ring, stride) = ring(card, command)?;
        let context = create_cq_in::CQ_CONTEXT.of(command.input);
        let uar = card.objects.find(Kind::Uar, cqc::UAR_PAGE.get(context))?;
        let record = record(&card.slot.memory, cqc::DBR_ADDR.get64(context))?;
        let (eq, cost) = (Name(Kind::Eq, cqc::C_EQN_OR_APU_ELEMENT.get(context)), cost_of(&ring));

        let cqn = card.objects.create(Kind::Cq, &[eq], cost, output)?;
        let (events, options) = (card.events.sink(cqn, Some(eq.1)), &card.slot.options);
        let alarm = Alarm::new(events.clone());
        let context = Context {
            cqn,
            ring,
            stride,
            record,
            uar,
            ignore_overrun: cqc::OI.is_set(context),
            posted_doorbells: true,
            is_kernels: card.events.has_queue_on(uar),
            powered_on: card.powered_on,
            is_roce: !options.infiniband,
            events,
        };
        card.slot.nic.create_cq(cqn, Cq::new(context, alarm, options.seed));
        self.0.insert(cqn, (eq, cost));
        Ok(())
    }

    pub(super) fn modify(&mut self, card: &mut Card, command: Command<'_>) -> Outcome {
        const MODERATE: u32 = 0;
        const RESIZE: u32 = 1;
        let name = Name(Kind::Cq, command.number);
        let (eq, cost) = self.0.get_mut(&command.number).ok_or_else(|| name.missing())?;
        match command.modifier {
            // Moderation allows an event to be late, and here none is.
            MODERATE => Ok(()),
            RESIZE => {
                let (ring, stride) = ring(card, command)?;
                // The larger ring is paid for, whichever it ends up with.
                let larger = cost_of(&ring).max(*cost);
                card.objects.change(name, &[*eq], larger)?;
                *cost = larger;
                Ok(card.slot.nic.change_cq(command.number, |cq| cq.resize(ring, stride))?)
            }
            _ => Err(command.unknown()),
        }
    }

    pub(super) fn destroy(&mut self, card: &mut Card, cqn: u32) -> Outcome {
        card.objects.destroy(Kind::Cq, cqn)?;
        card.slot.nic.destroy_cq(cqn);
        self.0.remove(&cqn);
        Ok(())
    }
}
