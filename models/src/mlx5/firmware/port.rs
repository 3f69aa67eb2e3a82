//! The one port: its registers, and the contexts by which a function sees it.

use std::sync::Arc;

use bellpull_hw_specs::mlx5::ifc::{
    access_register_in, hca_vport_context, modify_nic_vport_context_in,
    modify_nic_vport_field_select, nic_vport_context, op, paos_reg, pmtu_reg, ptys_reg, pvlc_reg,
    query_hca_vport_context_out, query_hca_vport_gid_in, query_hca_vport_gid_out,
    query_hca_vport_pkey_out, query_nic_vport_context_out, query_vport_state_out, reg,
    set_roce_address_in,
};

use super::command::{Command, Failure, Outcome, check, fill};
use super::paths::{LID, Paths, ROCE_GIDS};
use crate::mlx5::qp::Qp;
use crate::nic::infiniband_gid;
use crate::pci::Slot;

/// An Ethernet MTU counts the MAC header, a VLAN tag and the frame check sequence.
const ETHERNET_MTU: u32 = 1522;
const LARGEST_ETHERNET_MTU: u32 = 10_000;
const FCS: usize = 4;
const INFINIBAND_MTU: u32 = 4096;
const INFINIBAND_GIDS: u32 = 8;
/// The capability by which an InfiniBand port says that it has a connection manager.
const HAS_CM: u32 = 1 << 16;

#[derive(Debug)]
pub(super) struct Port {
    slot: Slot<Qp>,
    pub(super) paths: Arc<Paths>,
    guid: u64,
    mtu: u32,
    capabilities: u32,
    description: [u8; 64],
}

impl Port {
    pub(super) fn new(slot: &Slot<Qp>) -> Self {
        let ([a, b, c, d, e, f], options) = (slot.mac, &slot.options);
        let guid = u64::from_be_bytes([a, b, c, 0xff, 0xfe, d, e, f]);
        slot.nic.wire().lid = options.infiniband.then_some(LID);
        let mut description = [0; 64];
        description.iter_mut().zip(slot.model.name().bytes()).for_each(|(to, byte)| *to = byte);
        let mtu = if options.infiniband { INFINIBAND_MTU } else { ETHERNET_MTU };
        Self {
            slot: slot.clone(),
            paths: Paths::new(options, guid).into(),
            guid,
            mtu,
            capabilities: 0,
            description,
        }
    }

    /// Whether a frame is short enough to be received.
    pub(super) fn admits(&self, frame: &[u8]) -> bool {
        frame.len() + FCS <= self.mtu as usize
    }

    fn is_up(&self) -> bool {
        !self.slot.nic.wire().unplugged
    }

    fn largest_mtu(&self) -> u32 {
        if self.slot.options.infiniband { INFINIBAND_MTU } else { LARGEST_ETHERNET_MTU }
    }

    fn set_mtu(&mut self, mtu: u32) -> Outcome {
        check(mtu <= self.largest_mtu(), format_args!("an MTU of {mtu} is too large"))?;
        self.mtu = mtu;
        Ok(())
    }

    pub(super) fn access_register(&mut self, command: Command<'_>, output: &mut [u8]) -> Outcome {
        const WRITE: u32 = 0;
        let given = access_register_in::REGISTER_DATA.of(command.input);
        access_register_in::REGISTER_DATA.put(output, given);
        let (register, writes) =
            (access_register_in::REGISTER_DATA.of_mut(output), command.modifier == WRITE);
        match access_register_in::REGISTER_ID.get(command.input) {
            reg::PTYS => {
                // 100GBASE-KR4, and four lanes of EDR.
                const ETHERNET: u32 = 1 << 22;
                let speeds = [
                    (ptys_reg::ETH_PROTO_CAPABILITY, ETHERNET),
                    (ptys_reg::ETH_PROTO_ADMIN, ETHERNET),
                    (ptys_reg::ETH_PROTO_OPER, ETHERNET),
                    (ptys_reg::IB_LINK_WIDTH_OPER, 1 << 2),
                    (ptys_reg::IB_PROTO_OPER, 1 << 5),
                ];
                fill(register, &speeds);
            }
            reg::PMTU => {
                if writes {
                    self.set_mtu(pmtu_reg::ADMIN_MTU.get(given))?;
                }
                pmtu_reg::MAX_MTU.set(register, self.largest_mtu());
                fill(register, &[(pmtu_reg::ADMIN_MTU, self.mtu), (pmtu_reg::OPER_MTU, self.mtu)]);
            }
            // The link stays up without its driver, as on a card that the host shares with a BMC.
            reg::PAOS => {
                let state = if self.is_up() { 1 } else { 2 };
                fill(register, &[(paos_reg::ADMIN_STATUS, 1), (paos_reg::OPER_STATUS, state)]);
            }
            // Lane 0 alone.
            reg::PVLC => pvlc_reg::VL_HW_CAP.set(register, 1_u8),
            reg::NODE_DESC => {
                if writes {
                    self.description = access_register_in::REGISTER_DATA.array(command.input);
                }
                access_register_in::REGISTER_DATA.put(output, &self.description);
            }
            reg::HOST_ENDIANNESS => {}
            // There are no pause frames, and nothing is counted.
            reg::PFCC | reg::PPCNT if !writes => {}
            id => return Err(Failure::bad_parameter(format_args!("it has no register {id:#x}"))),
        }
        Ok(())
    }

    pub(super) fn execute(&mut self, command: Command<'_>, output: &mut [u8]) -> Outcome {
        let index = query_hca_vport_gid_in::GID_INDEX.get(command.input);
        match (command.opcode, self.slot.options.infiniband) {
            (op::QUERY_VPORT_STATE, _) => {
                query_vport_state_out::ADMIN_STATE.set(output, true);
                query_vport_state_out::STATE.set(output, self.is_up());
            }
            (op::QUERY_NIC_VPORT_CONTEXT, _) => {
                self.show_ethernet(query_nic_vport_context_out::NIC_VPORT_CONTEXT.of_mut(output));
            }
            // The address lists in it are for an eswitch. Frames are filtered by flow tables.
            (op::MODIFY_NIC_VPORT_CONTEXT, false) => {
                let input = command.body(modify_nic_vport_context_in::SIZE)?;
                let selected = modify_nic_vport_context_in::FIELD_SELECT.of(input);
                let context = modify_nic_vport_context_in::NIC_VPORT_CONTEXT.of(input);
                if modify_nic_vport_field_select::MTU.is_set(selected) {
                    self.set_mtu(nic_vport_context::MTU.get(context))?;
                }
            }
            (op::SET_ROCE_ADDRESS, false) => {
                self.set_gid(command.body(set_roce_address_in::SIZE)?)?
            }
            (op::QUERY_HCA_VPORT_CONTEXT, true) => {
                self.show_infiniband(query_hca_vport_context_out::HCA_VPORT_CONTEXT.of_mut(output));
            }
            (op::MODIFY_HCA_VPORT_CONTEXT, true) => {
                let input = command.body(query_hca_vport_context_out::SIZE)?;
                let context = query_hca_vport_context_out::HCA_VPORT_CONTEXT.of(input);
                let selected = hca_vport_context::CAP_MASK1_FIELD_SELECT.get(context);
                check(selected & !HAS_CM == 0, "that capability cannot be changed")?;
                self.capabilities &= !selected;
                self.capabilities |= hca_vport_context::CAP_MASK1.get(context) & selected;
            }
            (op::QUERY_HCA_VPORT_GID, true) => {
                check(index < INFINIBAND_GIDS, "the GID index is beyond the table")?;
                let gid = infiniband_gid(if index == 0 { self.guid } else { 0 });
                query_hca_vport_gid_out::GIDS_NUM.set(output, 1_u8);
                query_hca_vport_gid_out::GID.put(output, &gid.octets());
            }
            (op::QUERY_HCA_VPORT_PKEY, _) => {
                let pkey = self.paths.pkey(index).map_err(Failure::bad_parameter)?;
                query_hca_vport_pkey_out::PKEY.put(output, &u32::from(pkey).to_be_bytes());
            }
            _ => return Err(command.unknown()),
        }
        Ok(())
    }

    fn set_gid(&self, input: &[u8]) -> Outcome {
        let index = set_roce_address_in::ROCE_ADDRESS_INDEX.get(input);
        check(index < ROCE_GIDS, "the GID index is beyond the table")?;
        self.paths.set_source(index, set_roce_address_in::ROCE_ADDRESS.of(input));
        let mut macs = self.paths.macs();
        macs.push(self.slot.mac);
        macs.dedup();
        self.slot.nic.wire().macs = macs;
        Ok(())
    }

    fn show_ethernet(&self, context: &mut [u8]) {
        use nic_vport_context::{MTU, NODE_GUID, PERMANENT_ADDRESS, PORT_GUID, SYSTEM_IMAGE_GUID};
        [NODE_GUID, PORT_GUID, SYSTEM_IMAGE_GUID].iter().for_each(|it| it.set(context, self.guid));
        MTU.set(context, self.mtu);
        PERMANENT_ADDRESS.put(context, &[&[0, 0], &self.slot.mac[..]].concat());
    }

    fn show_infiniband(&self, context: &mut [u8]) {
        use hca_vport_context::{NODE_GUID, PORT_GUID, SYSTEM_IMAGE_GUID};
        [NODE_GUID, PORT_GUID, SYSTEM_IMAGE_GUID].iter().for_each(|it| it.set(context, self.guid));
        // Active with its link up, or down and polling.
        let (state, physical_state) = if self.is_up() { (4, 5) } else { (1, 2) };
        let fields = [
            (hca_vport_context::PORT_STATE, state),
            (hca_vport_context::VPORT_STATE, state),
            (hca_vport_context::PORT_PHYSICAL_STATE, physical_state),
            (hca_vport_context::CAP_MASK1, self.capabilities),
            (hca_vport_context::CAP_MASK1_FIELD_SELECT, HAS_CM),
            (hca_vport_context::LID, LID.into()),
            (hca_vport_context::SM_LID, LID.into()),
            (hca_vport_context::SUBNET_TIMEOUT, 18),
            (hca_vport_context::GRH_REQUIRED, self.slot.options.requires_grh.into()),
        ];
        fill(context, &fields);
    }
}
