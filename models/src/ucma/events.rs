//! The manager's events, as `GET_EVENT` gives them.

use std::mem::offset_of;

use bellpull_hw_specs::ucma::*;
use bellpull_roce::cm::{Event, Id, MAX_REJECT_DATA, Terms, Transport};
use nix::errno::Errno::{EAGAIN, ETIMEDOUT};
use zerocopy::IntoBytes;

use super::{Call, Context, Refusal, Result};

const TIMED_OUT: i32 = -(ETIMEDOUT as i32);

impl Call<'_, '_> {
    pub(super) fn get_event(&mut self) -> Result<()> {
        self.need_room(offset_of!(EventResp, reserved))?;
        let GetEvent { response } = self.request()?;
        while let Some((id, event)) = self.cm.peek_event(self.channel).cloned() {
            // A request counts as an event of its listener.
            let owner = if let Event::Request { listener, .. } = event { listener } else { id };
            let uid = self.context(owner).uid;
            let is_delivered = uid != 0 || owner != id;
            if is_delivered {
                // An event that stayed at the head would keep every other ID from its own.
                let record = self.record(id, &event).unwrap_or_else(|Refusal(errno, why)| {
                    crate::log!(WARN, "rdma_cm cannot describe a peer: {why}");
                    let status = -(errno as i32);
                    EventResp { event: event::ADDR_ERROR, status, ..Default::default() }
                });
                self.respond(response, &EventResp { uid, id: id.0, ..record })?;
            }
            self.cm.next_event(self.channel);
            match event {
                Event::Request { .. } => _ = self.tables.contexts.insert(id, Context::default()),
                Event::Posted { kind, .. } if kind != event::DEVICE_REMOVAL => {
                    self.context(id).outcomes_waiting -= 1;
                }
                Event::Unreachable(why) => crate::log!(WARN, "rdma_cm gives up on a peer: {why}"),
                _ => {}
            }
            if is_delivered {
                let reported = &mut self.context(owner).events_reported;
                *reported = reported.wrapping_add(1);
                // Linux wakes every thread that waits, for each event.
                self.cm.wake_another(self.channel);
                return Ok(());
            }
        }
        Err(Refusal(EAGAIN, String::new()))
    }

    /// As `cma_ib_handler` and `cma_sidr_rep_handler`.
    fn record(&mut self, id: Id, event: &Event) -> Result<EventResp> {
        let is_datagram = self.cm.options(id)?.transport == Transport::Datagram;
        let only_data =
            |private_data: &[u8]| Terms { private_data: private_data.into(), ..Terms::default() };
        let (event, status, terms) = match event {
            Event::Request { terms, .. } => (event::CONNECT_REQUEST, 0, terms.clone()),
            Event::Reply(terms) => (event::CONNECT_RESPONSE, 0, terms.clone()),
            Event::Resolved(terms) => (event::ESTABLISHED, 0, terms.clone()),
            Event::Established => (event::ESTABLISHED, 0, Terms::default()),
            Event::Rejected { reason, private_data } if is_datagram => {
                (event::UNREACHABLE, (*reason).into(), only_data(private_data))
            }
            Event::Rejected { reason, private_data } => {
                let mut terms = only_data(private_data);
                terms.private_data.resize(MAX_REJECT_DATA, 0);
                (event::REJECTED, (*reason).into(), terms)
            }
            Event::Unreachable(_) => (event::UNREACHABLE, TIMED_OUT, Terms::default()),
            &Event::Disconnected { timed_out } => {
                (event::DISCONNECTED, if timed_out { TIMED_OUT } else { 0 }, Terms::default())
            }
            Event::TimewaitExit => (event::TIMEWAIT_EXIT, 0, Terms::default()),
            &Event::Posted { kind, status } => (kind, status, Terms::default()),
        };
        let mut private_data = [0; MAX_PRIVATE_DATA];
        private_data[..terms.private_data.len()].copy_from_slice(&terms.private_data);
        let private_data_len = terms.private_data.len() as u8;

        let mut record = EventResp { event, status, ..Default::default() };
        if is_datagram {
            let agreement = self.cm.agreement(id).filter(|_| event == event::ESTABLISHED);
            let ah_attr =
                agreement.map(|it| self.address_vector(id, &it)).transpose()?.unwrap_or_default();
            let Terms { qpn: qp_num, qkey, .. } = terms;
            let param =
                UdParam { qp_num, qkey, ah_attr, private_data, private_data_len, reserved: [0; 7] };
            let union = &mut record.as_mut_bytes()[offset_of!(EventResp, conn)..];
            union[..size_of::<UdParam>()].copy_from_slice(param.as_bytes());
        } else {
            record.conn = ConnParam {
                qp_num: terms.qpn,
                private_data,
                private_data_len,
                srq: terms.srq.into(),
                responder_resources: terms.initiator_depth,
                initiator_depth: terms.responder_resources,
                flow_control: terms.flow_control.into(),
                retry_count: terms.retries,
                rnr_retry_count: terms.rnr_retries,
                ..Default::default()
            };
        }
        Ok(record)
    }
}
