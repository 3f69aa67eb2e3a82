//! What can go wrong in the silicon.

use bellpull_roce::QpState;

use super::{AsyncEvent, Carrier, Locked, Nic, Rings};

/// What a completion queue can be made to do wrong.
pub(crate) trait Sabotage {
    /// Reports an overrun, and takes no more entries.
    fn overrun(&mut self);

    /// Writes an entry of a type that does not exist.
    fn garble(&mut self);

    /// See [`Rings::is_spared`].
    fn is_spared(&self) -> bool {
        false
    }
}

impl<R: Rings, C: Carrier<R>> Nic<R, C> {
    pub(crate) fn set_unplugged(&self, unplugged: bool) {
        self.carrier.enter().set_unplugged(unplugged);
    }

    pub(crate) fn sabotage_cqs(&self, how: fn(&mut R::Cq)) {
        let mut nic = self.carrier.enter();
        nic.host_mut().cqs.values_mut().filter(|cq| !cq.is_spared()).for_each(how);
    }

    pub(crate) fn fail_qps(&self) {
        let mut nic = self.carrier.enter();
        for (qpn, slot) in nic.host().slots.clone() {
            let is_spared = nic.host().pairs[slot].parts.rings.is_spared();
            if !is_spared && nic.status(qpn).is_ok_and(|status| status.state != QpState::Error) {
                nic.host().pairs[slot].parts.events.raise(AsyncEvent::QpFatal);
                let _ = nic.fail(qpn);
                nic.host_mut().failed(qpn);
            }
        }
    }
}
