//! The commands for a queue pair.

use std::sync::Arc;

use bellpull_roce::{DatagramSettings, Path, QpConfig, QpState, Receiving, Sending};

use super::{Carrier, Cause, EventSink, Holder, Locked, Nic, Refused, Rings, SharedQueue};

/// What a queue pair is made of.
#[derive(Debug)]
pub(crate) struct Parts<R> {
    pub(crate) rings: R,
    /// Where its receives come from, if not from its rings.
    pub(crate) shared: Option<Arc<dyn SharedQueue>>,
    pub(crate) pdn: u32,
    pub(crate) send_cqn: u32,
    pub(crate) recv_cqn: u32,
    pub(crate) events: Arc<dyn EventSink>,
}

impl<R: Rings> Parts<R> {
    pub(super) fn depths(&self) -> QpConfig {
        let own = self.rings.depths();
        QpConfig { recv_depth: own.recv_depth.filter(|_| self.shared.is_none()), ..own }
    }

    pub(super) fn holder(&self) -> Holder {
        Holder { pdn: self.pdn, reserved_lkey: self.rings.reserved_lkey() }
    }
}

/// The most bytes that the silicon and a firmware keep for a queue pair, without its page lists.
/// `reads` is how many reads and atomics it may have outstanding in each direction.
pub(crate) fn footprint(rings: &impl Rings, reads: u8) -> usize {
    /// Its contexts, the WQEs in hand, and the list of its unplaced writes.
    const FIXED: usize = 8 << 10;
    /// The transport has a record of each send WQE in flight, and lets only so many be.
    const PER_WQE: usize = 48;
    const MOST_WQES: usize = 1024;
    const PER_READ: usize = 96;
    let wqes = MOST_WQES.min(rings.depths().send_depth as usize);
    FIXED + wqes * PER_WQE + usize::from(reads) * PER_READ
}

/// The states that a command can give a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    #[default]
    Reset,
    Init,
    Rtr,
    Rts,
    Error,
}

/// All that a queue pair's commands have set so far, but for its path.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QpAttributes {
    pub(crate) state: State,
    pub(crate) receiving: Receiving,
    pub(crate) sending: Sending,
    /// Present for a queue pair with no connection: UD, or one that only changes keys.
    pub(crate) datagrams: Option<DatagramSettings>,
}

impl<R: Rings, C: Carrier<R>> Nic<R, C> {
    pub(crate) fn destroy_qp(&self, qpn: u32) {
        let mut nic = self.carrier.enter();
        disconnect(&mut nic, qpn);
        if nic.destroy_qp(qpn).is_ok() {
            nic.host_mut().remove(qpn);
        }
    }

    /// Shows a queue pair's rings, and whether it is in the error state.
    pub(crate) fn query_qp(&self, qpn: u32, look: impl FnOnce(&R, bool)) {
        let nic = self.carrier.enter();
        if let (Some(&slot), Ok(status)) = (nic.host().slots.get(&qpn), nic.status(qpn)) {
            look(&nic.host().pairs[slot].parts.rings, status.state == QpState::Error);
        }
    }

    /// Gives a queue pair the state and attributes that the front end has approved. `path` is called
    /// only for a connection's move to RTR.
    pub(crate) fn modify_qp<E: From<Refused>>(
        &self,
        qpn: u32,
        next: &QpAttributes,
        path: impl FnOnce() -> Result<Path, E>,
    ) -> Result<(), E> {
        let mut nic = self.carrier.enter();
        let state = nic.status(qpn).map_err(Refused::from)?.state;
        let QpAttributes { mut receiving, sending, .. } = *next;
        let answers = receiving.read_depth > 0;
        receiving.rights.read &= answers;
        receiving.rights.atomic &= answers && nic.host().atomics;
        let done = match (state, next.state, next.datagrams) {
            (_, State::Reset, _) => {
                disconnect(&mut nic, qpn);
                nic.reset(qpn).map(|()| nic.host_mut().reset(qpn))
            }
            (_, State::Error, _) => nic.fail(qpn).map(|()| nic.host_mut().failed(qpn)),
            (QpState::Idle, State::Init, _) => Ok(()),
            (_, State::Rtr | State::Rts, Some(settings)) => nic.open_datagrams(qpn, settings),
            (QpState::Idle, State::Rtr, None) => {
                let mut path = path()?;
                nic.open_path(&mut path).map_err(|error| {
                    Cause::Unreachable
                        .because(format_args!("QP {qpn:#x} cannot be connected: {error}"))
                })?;
                nic.connect(qpn, path, receiving)
            }
            (QpState::Receiving | QpState::Sending, State::Rts, None) => nic
                .set_rights(qpn, receiving.rights)
                .and_then(|()| nic.set_rnr_timer(qpn, receiving.rnr_timer)),
            // The queue pair has failed since the front end last looked.
            _ => {
                return Err(Cause::WrongState
                    .because("the queue pair has failed; reset it first")
                    .into());
            }
        };
        let starts = (state, next.state) == (QpState::Receiving, State::Rts);
        let done = done.and_then(|()| if starts { nic.start(qpn, sending) } else { Ok(()) });
        Ok(done.map_err(Refused::from)?)
    }
}

/// Gives back what the carrier holds for a queue pair's path.
fn disconnect<R: Rings>(nic: &mut impl Locked<R>, qpn: u32) {
    if let Some(path) = nic.path(qpn) {
        nic.close_path(&path);
    }
}
