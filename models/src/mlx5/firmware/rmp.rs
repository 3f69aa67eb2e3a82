//! The commands for receive memory pools (RMPs), which verbs calls shared receive queues.

use std::collections::HashMap;
use std::sync::Arc;

use bellpull_hw_specs::mlx5::SEGMENT;
use bellpull_hw_specs::mlx5::ifc::{modify_sq_in, rmpc, wq, wq_state};

use super::Card;
use super::command::{Buffer, Command, Outcome, check, record};
use super::objects::{Kind, Name, cost_of};
use crate::mlx5::srq::{Context, Srq};
use crate::mlx5::{MAX_QP_SIZE, MAX_RECV_WQE_SIZE};
use crate::nic::SharedQueue;

#[derive(Debug, Default)]
pub(super) struct SharedQueues(HashMap<u32, Arc<dyn SharedQueue>>);

fn work_queue(command: Command<'_>) -> Outcome<&[u8]> {
    Ok(rmpc::WQ.of(modify_sq_in::CTX.of(command.body(modify_sq_in::SIZE)?)))
}

impl SharedQueues {
    pub(super) fn get(&self, number: u32) -> Outcome<&Arc<dyn SharedQueue>> {
        self.0.get(&number).ok_or_else(|| Name(Kind::Rmp, number).missing())
    }

    pub(super) fn create(
        &mut self,
        card: &mut Card,
        command: Command<'_>,
        output: &mut [u8],
    ) -> Outcome {
        const LINKED_LIST: u32 = 0;
        let context = work_queue(command)?;
        let is_plain = wq::WQ_TYPE.get(context) == LINKED_LIST && !wq::WQ_SIGNATURE.is_set(context);
        check(is_plain, "an RMP is a linked list, with no signatures")?;
        let (log_entries, stride) =
            (wq::LOG_WQ_SZ.get(context), 1 << wq::LOG_WQ_STRIDE.get(context));
        check(log_entries <= MAX_QP_SIZE.ilog2(), "the RMP is too large")?;
        check((2 * SEGMENT..=MAX_RECV_WQE_SIZE).contains(&stride), "no entry has that size")?;
        let list = Buffer::of_wq(context).ring(&card.slot.memory, stride << log_entries)?;
        let record = record(&card.slot.memory, wq::DBR_ADDR.get64(context))?;
        let pdn = wq::PD.get(context);

        let srqn =
            card.objects.create(Kind::Rmp, &[Name(Kind::Pd, pdn)], cost_of(&list), output)?;
        let (max_sge, events) = ((stride / SEGMENT - 1) as u32, card.events.sink(srqn, None));
        let queue = Srq::new(Context { srqn, pdn, list, stride, max_sge, record, events });
        self.0.insert(srqn, Arc::new(queue));
        Ok(())
    }

    /// All that can change is the limit, or low water mark.
    pub(super) fn modify(&self, command: Command<'_>) -> Outcome {
        const LWM: u64 = 1;
        let (queue, limit) = (self.get(command.number)?, wq::LWM.get(work_queue(command)?));
        check(modify_sq_in::MODIFY_BITMASK.get64(command.input) == LWM, "only lwm can be set")?;
        Ok(queue.arm(limit)?)
    }

    pub(super) fn query(&self, number: u32, output: &mut [u8]) -> Outcome {
        let (queue, context) = (self.get(number)?, modify_sq_in::CTX.of_mut(output));
        rmpc::STATE.set(context, wq_state::RDY);
        wq::LWM.set(rmpc::WQ.of_mut(context), queue.query().limit);
        Ok(())
    }

    pub(super) fn destroy(&mut self, card: &mut Card, number: u32) -> Outcome {
        card.objects.destroy(Kind::Rmp, number)?;
        self.0.remove(&number);
        Ok(())
    }
}
