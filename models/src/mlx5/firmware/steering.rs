//! How a frame finds its receive queue.
//!
//! ```text
//!   root flow table ─► flow table ─► … ─► TIR ─► RQ table ─► RQ
//! ```
//!
//! In each flow table the first entry that matches decides. Linux has tables for VLANs, for MAC
//! addresses and for kinds of traffic.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use bellpull_hw_specs::mlx5::ifc::{
    create_flow_group_in, create_flow_table_in, dest_format, destroy_flow_group_in, flow_context,
    flow_table_context, lyr_2_4, modify_sq_in, op, rqtc, set_fte_in, status, tirc,
};

use super::command::{Command, Failure, Outcome, check, fill, require};
use super::objects::{Kind, Name, Objects};
use crate::pci::offload::Headers;

pub(super) const LOG_MAX_RQT_SIZE: u32 = 8;
pub(super) const LOG_MAX_ROWS: u32 = 24;
/// How many entries all flow tables together can have.
pub(super) const LOG_MAX_ENTRIES: u32 = 16;

/// A frame's outer headers, or a mask of them.
type Pattern = [u8; lyr_2_4::SIZE];

#[derive(Debug)]
struct Table {
    /// A frame goes on only to tables of a higher level, so it never comes back.
    level: u32,
    rows: u32,
    /// The table for frames that match nothing here.
    on_miss: Option<Name>,
    entries: BTreeMap<u32, Entry>,
}

#[derive(Debug)]
struct Group {
    table: u32,
    rows: RangeInclusive<u32>,
    mask: Pattern,
}

#[derive(Debug)]
struct Entry {
    /// Its number among the objects.
    id: u32,
    mask: Pattern,
    value: Pattern,
    /// A table or a TIR. Without one, the frame is dropped.
    destination: Option<Name>,
}

#[derive(Debug, Default)]
pub(super) struct Steering {
    root: Option<Name>,
    tables: HashMap<u32, Table>,
    groups: HashMap<u32, Group>,
    /// Where each TIR leads, and each RQ table's first RQ. Frames are not spread over the others.
    links: HashMap<Name, Name>,
}

impl Steering {
    /// The RQ that is to have a frame.
    pub(super) fn route(&self, frame: &[u8]) -> Option<u32> {
        let (headers, mut next, mut level) = (pattern(frame), self.root?, None);
        while let Name(Kind::FlowTable, id) = next {
            let table = self.tables.get(&id).filter(|table| Some(table.level) > level)?;
            let matches = |it: &&Entry| {
                (0..headers.len()).all(|at| (headers[at] ^ it.value[at]) & it.mask[at] == 0)
            };
            next =
                table.entries.values().find(matches).map_or(table.on_miss, |it| it.destination)?;
            level = Some(table.level);
        }
        while next.0 != Kind::Rq {
            next = *self.links.get(&next)?;
        }
        Some(next.1)
    }

    pub(super) fn execute(
        &mut self,
        objects: &mut Objects,
        command: Command<'_>,
        output: &mut [u8],
    ) -> Outcome {
        let Command { opcode, number, input, .. } = command;
        let id = destroy_flow_group_in::TABLE_ID.get(input);
        if opcode >= op::SET_FLOW_TABLE_ROOT {
            let is_for_receiving = !create_flow_table_in::TABLE_TYPE.is_set(input);
            check(is_for_receiving, "the only flow tables are those of the NIC's receive side")?;
        }
        match opcode {
            op::CREATE_RQT => {
                let rqs = listed_rqs(command)?;
                let rqtn = objects.create(Kind::Rqt, &rqs, 0, output)?;
                self.links.insert(Name(Kind::Rqt, rqtn), rqs[0]);
            }
            op::MODIFY_RQT => {
                let rqs = listed_rqs(command)?;
                objects.change(Name(Kind::Rqt, number), &rqs, 0)?;
                self.links.insert(Name(Kind::Rqt, number), rqs[0]);
            }
            op::CREATE_TIR => {
                let context = modify_sq_in::CTX.of(command.body(modify_sq_in::SIZE)?);
                let domain = Name(Kind::TransportDomain, tirc::TRANSPORT_DOMAIN.get(context));
                let target = match tirc::DISP_TYPE.is_set(context) {
                    true => Name(Kind::Rqt, tirc::INDIRECT_TABLE.get(context)),
                    false => Name(Kind::Rq, tirc::INLINE_RQN.get(context)),
                };
                let tirn = objects.create(Kind::Tir, &[domain, target], 0, output)?;
                self.links.insert(Name(Kind::Tir, tirn), target);
            }
            // What can change is its hash, LRO and the blocking of loopback. It has none of them.
            op::MODIFY_TIR => _ = objects.find(Kind::Tir, number)?,
            op::DESTROY_RQT | op::DESTROY_TIR => {
                let kind = if opcode == op::DESTROY_RQT { Kind::Rqt } else { Kind::Tir };
                objects.destroy(kind, number)?;
                self.links.remove(&Name(kind, number));
            }
            op::SET_FLOW_TABLE_ROOT if command.modifier != 0 => self.root = None,
            op::SET_FLOW_TABLE_ROOT => {
                self.root = Some(Name(Kind::FlowTable, objects.find(Kind::FlowTable, id)?));
            }
            op::CREATE_FLOW_TABLE => self.create_table(objects, command, output)?,
            op::MODIFY_FLOW_TABLE => {
                let on_miss = on_miss(command)?;
                objects.change(Name(Kind::FlowTable, id), on_miss.as_slice(), 0)?;
                self.table(id)?.on_miss = on_miss;
            }
            op::DESTROY_FLOW_TABLE => {
                objects.destroy(Kind::FlowTable, id)?;
                self.tables.remove(&id);
                // To be the root is not to be in use: Linux destroys its last table as it stands.
                self.root.take_if(|root| root.1 == id);
            }
            op::CREATE_FLOW_GROUP => self.create_group(objects, id, command, output)?,
            op::DESTROY_FLOW_GROUP => {
                let group = destroy_flow_group_in::GROUP_ID.get(input);
                self.group(id, group)?;
                objects.destroy(Kind::FlowGroup, group)?;
                self.groups.remove(&group);
            }
            op::SET_FLOW_TABLE_ENTRY => self.set_entry(objects, id, command)?,
            op::DELETE_FLOW_TABLE_ENTRY => {
                let entry = self.table(id)?.entries.remove(&set_fte_in::FLOW_INDEX.get(input));
                let empty = || Failure::new(status::BAD_RES_ERR, "the row is empty");
                objects.destroy(Kind::FlowEntry, entry.ok_or_else(empty)?.id)?;
            }
            _ => return Err(command.unknown()),
        }
        Ok(())
    }

    fn table(&mut self, id: u32) -> Outcome<&mut Table> {
        self.tables.get_mut(&id).ok_or_else(|| Name(Kind::FlowTable, id).missing())
    }

    fn group(&self, table: u32, id: u32) -> Outcome<&Group> {
        let group = self.groups.get(&id).filter(|group| group.table == table);
        group.ok_or_else(|| Name(Kind::FlowGroup, id).missing())
    }

    fn create_table(
        &mut self,
        objects: &mut Objects,
        command: Command<'_>,
        output: &mut [u8],
    ) -> Outcome {
        let on_miss = on_miss(command)?;
        let context = create_flow_table_in::FLOW_TABLE_CONTEXT.of(command.input);
        let [level, log_rows] =
            [flow_table_context::LEVEL, flow_table_context::LOG_SIZE].map(|it| it.get(context));
        check(log_rows <= LOG_MAX_ROWS, "the flow table is too large")?;
        let id = objects.create(Kind::FlowTable, on_miss.as_slice(), 0, output)?;
        self.tables.insert(id, Table { level, rows: 1 << log_rows, on_miss, entries: [].into() });
        Ok(())
    }

    fn create_group(
        &mut self,
        objects: &mut Objects,
        table: u32,
        command: Command<'_>,
        output: &mut [u8],
    ) -> Outcome {
        const OUTER_HEADERS: u32 = 1;
        let input = command.body(create_flow_group_in::SIZE)?;
        let first = create_flow_group_in::START_FLOW_INDEX.get(input);
        let last = create_flow_group_in::END_FLOW_INDEX.get(input);
        check(first <= last && last < self.table(table)?.rows, "its rows are not in the table")?;
        let mut siblings = self.groups.values().filter(|it| it.table == table);
        let overlaps = siblings.any(|it| first <= *it.rows.end() && *it.rows.start() <= last);
        check(!overlaps, "its rows belong to another group")?;
        let criteria = create_flow_group_in::MATCH_CRITERIA_ENABLE.get(input);
        check(criteria & !OUTER_HEADERS == 0, "only outer headers can be matched")?;
        let id = objects.create(Kind::FlowGroup, &[Name(Kind::FlowTable, table)], 0, output)?;
        let mask = create_flow_group_in::MATCH_CRITERIA.array(input);
        self.groups.insert(id, Group { table, rows: first..=last, mask });
        Ok(())
    }

    fn set_entry(&mut self, objects: &mut Objects, table: u32, command: Command<'_>) -> Outcome {
        const FORWARD: u32 = 1 << 2;
        let input = command.body(set_fte_in::SIZE)?;
        let (row, context) =
            (set_fte_in::FLOW_INDEX.get(input), set_fte_in::FLOW_CONTEXT.of(input));
        let group_id = flow_context::GROUP_ID.get(context);
        let group = self.group(table, group_id)?;
        check(group.rows.contains(&row), "the row is not its group's")?;
        let forwards = flow_context::ACTION.get(context) & FORWARD != 0;
        let destination = forwards.then(|| destination(context)).transpose()?;
        let (mask, value) = (group.mask, flow_context::MATCH_VALUE.array(context));
        let uses = Vec::from_iter(destination.into_iter().chain([Name(Kind::FlowGroup, group_id)]));

        let (is_new, entries) = (command.modifier == 0, &mut self.table(table)?.entries);
        let reason = if is_new { "the row is taken" } else { "the row is empty" };
        require(entries.contains_key(&row) != is_new, status::BAD_RES_STATE_ERR, reason)?;
        let id = match entries.get(&row) {
            Some(old) => objects.change(Name(Kind::FlowEntry, old.id), &uses, 0).map(|()| old.id),
            None => objects.create(Kind::FlowEntry, &uses, 0, &mut []),
        }?;
        entries.insert(row, Entry { id, mask, value, destination });
        Ok(())
    }
}

/// The RQs that a command lists for a table of them. There is at least one.
fn listed_rqs(command: Command<'_>) -> Outcome<Vec<Name>> {
    let context = modify_sq_in::CTX.of(command.input);
    let count = rqtc::RQT_ACTUAL_SIZE.get(context) as usize;
    check((1..=1 << LOG_MAX_RQT_SIZE).contains(&count), "no RQ table has that size")?;
    command.body(modify_sq_in::SIZE + count * size_of::<u32>())?;
    let list = rqtc::RQ_NUM.of(context).as_chunks().0.iter().take(count);
    Ok(list.map(|&rqn| Name(Kind::Rq, u32::from_be_bytes(rqn))).collect())
}

fn on_miss(command: Command<'_>) -> Outcome<Option<Name>> {
    let context =
        create_flow_table_in::FLOW_TABLE_CONTEXT.of(command.body(create_flow_table_in::SIZE)?);
    let next = Name(Kind::FlowTable, flow_table_context::TABLE_MISS_ID.get(context));
    Ok(flow_table_context::TABLE_MISS_ACTION.is_set(context).then_some(next))
}

fn destination(context: &[u8]) -> Outcome<Name> {
    check(flow_context::DESTINATION_LIST_SIZE.get(context) == 1, "it needs one destination")?;
    let destination = flow_context::DESTINATION.of(context);
    let kind = match dest_format::DESTINATION_TYPE.get(destination) {
        1 => Kind::FlowTable,
        2 => Kind::Tir,
        _ => return Err(Failure::bad_parameter("its destination is neither a table nor a TIR")),
    };
    Ok(Name(kind, dest_format::DESTINATION_ID.get(destination)))
}

/// The fields of a frame that can be matched.
fn pattern(frame: &[u8]) -> Pattern {
    let (Headers { vlan, ether_type, transport, .. }, mut pattern) =
        (Headers::of(frame), [0; lyr_2_4::SIZE]);
    for (field, mac) in [lyr_2_4::DMAC_47_16, lyr_2_4::SMAC_47_16].iter().zip(frame.chunks(6)) {
        field.put(&mut pattern, mac);
    }
    let fields = [
        (lyr_2_4::CVLAN_TAG, vlan.is_some().into()),
        (lyr_2_4::FIRST_VID, vlan.unwrap_or(0).into()),
        (lyr_2_4::ETHERTYPE, ether_type.into()),
        (lyr_2_4::IP_PROTOCOL, transport.map_or(0, |(protocol, _)| protocol.into())),
    ];
    fill(&mut pattern, &fields);
    pattern
}
