//! VNICs, which receive frames, and the filters that choose among them.

use std::rc::Rc;

use bellpull_hw_specs::bnxt::hwrm::{
    CfaL2FilterAllocInput, CfaL2SetRxMaskInput, VnicCfgInput, rx_mask,
};
use bellpull_roce::Mac;

use super::receive::Target;
use super::{Rings, limit};
use crate::bnxt::firmware::Result;
use crate::bnxt::firmware::objects::Objects;

const BROADCAST: Mac = [0xff; 6];

#[derive(Debug, Default)]
struct Vnic {
    target: Option<Target>,
    /// Bits of [`rx_mask`].
    mask: u32,
}

#[derive(Debug)]
struct Filter {
    address: Mac,
    vnic: u32,
}

#[derive(Debug)]
pub(in crate::bnxt::firmware) struct Vnics {
    vnics: Objects<Vnic>,
    filters: Objects<Filter>,
}

impl Vnics {
    pub(super) fn new() -> Self {
        Self {
            vnics: Objects::new("VNIC", 1..=0xfff, limit::VNICS.into()),
            filters: Objects::new("filter", 1..=0xfff, limit::FILTERS.into()),
        }
    }

    pub fn create(&mut self) -> Result<u32> {
        self.vnics.add(Vnic::default())
    }

    pub fn destroy(&mut self, id: u32) -> Result<()> {
        let is_filtered = self.filters.iter().any(|(_, filter)| filter.vnic == id);
        self.vnics.remove_unused(id, |_| is_filtered).map(drop)
    }

    /// All its frames go to these rings, since nothing is spread by hash.
    pub fn configure(&mut self, request: VnicCfgInput, rings: &Rings) -> Result<()> {
        self.vnics.get_mut(request.vnic_id.get().into())?.target = Some(Target {
            buffers: Rc::downgrade(rings.buffers(request.default_rx_ring_id.get().into())?),
            completions: rings.completions(request.default_cmpl_ring_id.get().into())?,
            mru: request.mru.get().into(),
        });
        Ok(())
    }

    pub fn set_mask(&mut self, request: CfaL2SetRxMaskInput) -> Result<()> {
        self.vnics.get_mut(request.vnic_id.get()).map(|vnic| vnic.mask = request.mask.get())
    }

    pub fn add_filter(&mut self, request: CfaL2FilterAllocInput) -> Result<u32> {
        let vnic = request.dst_id.get().into();
        self.vnics.get(vnic)?;
        self.filters.add(Filter { address: request.l2_addr, vnic })
    }

    pub fn remove_filter(&mut self, id: u32) -> Result<()> {
        self.filters.remove(id).map(drop)
    }

    /// The addresses that the port has been given.
    pub fn addresses(&self) -> impl Iterator<Item = Mac> {
        self.filters.iter().map(|(_, filter)| filter.address)
    }

    /// Who wants a frame. One that lists some multicast addresses gets them all.
    pub(super) fn targets(&self, frame: &[u8]) -> impl Iterator<Item = &Target> {
        let class = match frame {
            _ if frame.starts_with(&BROADCAST) => rx_mask::BCAST,
            [first, ..] if first & 1 != 0 => rx_mask::MCAST | rx_mask::ALL_MCAST,
            _ => 0,
        };
        let is_steered_to = move |id| {
            self.filters.iter().any(|(_, it)| it.vnic == id && frame.starts_with(&it.address))
        };
        let wanting = self.vnics.iter().filter(move |&(id, vnic)| {
            vnic.mask & (class | rx_mask::PROMISCUOUS) != 0 || is_steered_to(id)
        });
        wanting.filter_map(|(_, vnic)| vnic.target.as_ref())
    }
}
