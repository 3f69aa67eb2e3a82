//! Address handles.

use bellpull_hw_specs::uverbs::{CreateAh, CreateAhResp, QpDest};
use nix::errno::Errno::EINVAL;

use super::{File, Object};
use crate::user::{Result, refuse, require};
use crate::uverbs::{Driver, PORT_NUMBER, Udata};

impl<D: Driver> File<D> {
    pub(in crate::uverbs) fn create_ah(
        &mut self,
        request: &CreateAh,
        udata: Udata<'_>,
    ) -> Result<CreateAhResp> {
        let CreateAh { dgid, flow_label, sgid_index, traffic_class, dlid, is_global, .. } =
            *request;
        let av = QpDest {
            dgid,
            flow_label,
            sgid_index,
            traffic_class,
            dlid,
            is_global,
            static_rate: request.static_rate,
            ..QpDest::default()
        };
        let (card, pd) = (self.card.clone(), request.pd_handle.into());
        self.context()?;
        require(request.port_num == PORT_NUMBER, EINVAL, "the only port is 1")?;
        let pdn = lookup!(self, pd, Object::Pd { pdn } => *pdn);
        card.port.check_path(&av)?;
        D::check_path(&av)?;
        let path = card.path_to(&av, 0)?.for_datagrams();
        let (driver, context) = self.driver()?;
        let vendor = driver.create_ah(context, pdn, &path, udata)?;
        card.nic.hold_path(&path)?;
        Ok(CreateAhResp { ah_handle: self.insert(Object::Ah { path, _vendor: vendor }, &[pd]) })
    }

    pub(in crate::uverbs) fn destroy_ah(&mut self, handle: i64) -> Result<()> {
        lookup!(self, handle, Object::Ah { .. } => self.remove(handle))
    }
}
