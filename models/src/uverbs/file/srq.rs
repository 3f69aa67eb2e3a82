//! Shared receive queues.

use std::sync::Arc;

use bellpull_hw_specs::uverbs::{DestroySrqResp, ModifySrq, QuerySrqResp, srq_mask};
use nix::errno::Errno::EINVAL;

use super::{File, Object};
use crate::nic::SharedQueue;
use crate::user::{Result, refuse, require};
use crate::uverbs::{Driver, SrqInit, Udata};

/// A request for one.
#[derive(Debug)]
pub(in crate::uverbs) struct NewSrq {
    pub(in crate::uverbs) user_handle: u64,
    pub(in crate::uverbs) pd: i64,
    pub(in crate::uverbs) max_wr: u32,
    pub(in crate::uverbs) max_sge: u32,
    pub(in crate::uverbs) event_fd: Option<i64>,
}

impl<D: Driver> File<D> {
    /// Returns its handle, and its capacities.
    pub(in crate::uverbs) fn create_srq(
        &mut self,
        new: NewSrq,
        udata: Udata<'_>,
    ) -> Result<(u32, QuerySrqResp)> {
        self.context()?;
        let pdn = lookup!(self, new.pd, Object::Pd { pdn } => *pdn);
        let events = self.async_source(udata.caller, new.event_fd, new.user_handle)?;
        let init =
            SrqInit { pdn, max_wr: new.max_wr, max_sge: new.max_sge, events: events.clone() };
        let (driver, context) = self.driver()?;
        let (queue, max_wr) = driver.create_srq(context, init, udata)?;
        let capacities = QuerySrqResp { max_wr, ..queue.query().into() };
        Ok((self.insert(Object::Srq { queue, events }, &[new.pd]), capacities))
    }

    pub(super) fn srq(&mut self, handle: i64) -> Result<Arc<dyn SharedQueue>> {
        Ok(lookup!(self, handle, Object::Srq { queue, .. } => queue.clone()))
    }

    pub(in crate::uverbs) fn modify_srq(&mut self, request: ModifySrq) -> Result<()> {
        let queue = lookup!(self, request.srq_handle.into(), Object::Srq { queue, .. } => queue);
        require(request.attr_mask & srq_mask::MAX_WR == 0, EINVAL, "an SRQ cannot be resized")?;
        D::check_srq_mask(request.attr_mask)?;
        if request.attr_mask & srq_mask::LIMIT == 0 {
            Ok(())
        } else {
            Ok(queue.arm(request.srq_limit)?)
        }
    }

    pub(in crate::uverbs) fn query_srq(&mut self, handle: i64) -> Result<QuerySrqResp> {
        Ok(lookup!(self, handle, Object::Srq { queue, .. } => queue.query().into()))
    }

    pub(in crate::uverbs) fn destroy_srq(&mut self, handle: i64) -> Result<DestroySrqResp> {
        let events = lookup!(self, handle, Object::Srq { events, .. } => events.clone());
        self.remove(handle)?;
        Ok(DestroySrqResp { events_reported: events.close() })
    }
}
