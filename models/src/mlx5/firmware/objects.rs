//! The numbers of the objects that exist, which of them use which, and what they cost the host.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use bellpull_hw_specs::mlx5::ifc::{mbox_out, status};

use super::command::{Failure, Outcome, require};
use super::steering::LOG_MAX_ENTRIES;
use crate::ModelOptions;
use crate::mlx5::MAX_QPS;
use crate::mlx5::umr::LOG_PAGE;
use crate::nic::Dma;

/// How many bytes all objects together may make the model keep. That is the page lists of 128 GiB.
pub(super) const BUDGET: usize = 256 << 20;
/// What any object is reckoned to cost, without its lists.
const OVERHEAD: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Uar,
    Pd,
    Xrcd,
    TransportDomain,
    CounterSet,
    Eq,
    Cq,
    Mkey,
    Qp,
    Rmp,
    XrcSrq,
    Sq,
    Rq,
    Rqt,
    Tir,
    Tis,
    FlowTable,
    FlowGroup,
    /// Only the firmware knows its number. Software names it by its table and its row.
    FlowEntry,
}

impl Kind {
    /// The numbers that such objects have. Linux looks RMPs and XRC SRQs up in one table, and a
    /// doorbell does not say whether it is for a queue pair or an SQ, so those have none in common.
    pub(super) fn numbers(self, options: &ModelOptions) -> Range<u32> {
        match self {
            Self::Uar => uars(options),
            Self::Eq | Self::CounterSet => 0x10..0x100,
            Self::Mkey => 0x10..1 << 20,
            Self::Qp => 0x100..MAX_QPS,
            Self::Sq | Self::XrcSrq => MAX_QPS..MAX_QPS + (1 << 12),
            Self::FlowEntry => 0..1 << LOG_MAX_ENTRIES,
            _ => 0x10..1 << 16,
        }
    }
}

/// A UAR's number is that of its page in BAR 0, above the init segment and the MSI-X table.
pub(super) fn uars(options: &ModelOptions) -> Range<u32> {
    if options.high_uars { 0x1_0010..0x1_2000 } else { 0x10..0x2000 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Name(pub(super) Kind, pub(super) u32);

impl Name {
    pub(super) fn missing(self) -> Failure {
        Failure::new(status::BAD_RES_ERR, format_args!("there is no {self}"))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:#x}", self.0, self.1)
    }
}

/// What the page list of a ring costs at most.
pub(super) fn cost_of(ring: &Dma) -> usize {
    (ring.len() >> LOG_PAGE) * size_of::<u64>()
}

#[derive(Debug, Default)]
struct Object {
    uses: Vec<Name>,
    users: usize,
    cost: usize,
}

/// What an object takes of the budget.
fn total(uses: &[Name], cost: usize) -> usize {
    OVERHEAD + size_of_val(uses) + cost
}

#[derive(Debug, Default)]
struct Census {
    count: u32,
    /// The number that was given out last. Numbers go round, so that a stale one names nothing.
    latest: u32,
}

#[derive(Debug)]
pub(super) struct Objects {
    options: ModelOptions,
    all: HashMap<Name, Object>,
    kinds: HashMap<Kind, Census>,
    spent: usize,
}

impl Objects {
    pub(super) fn new(options: &ModelOptions) -> Self {
        Self { options: options.clone(), all: HashMap::new(), kinds: HashMap::new(), spent: 0 }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = Name> {
        self.all.keys().copied()
    }

    /// Returns the number, if such an object exists.
    pub(super) fn find(&self, kind: Kind, number: u32) -> Outcome<u32> {
        let name = Name(kind, number);
        self.all.contains_key(&name).then_some(number).ok_or_else(|| name.missing())
    }

    /// Makes an object, and puts its number in the `output`. Those that it `uses` cannot be
    /// destroyed before it.
    pub(super) fn create(
        &mut self,
        kind: Kind,
        uses: &[Name],
        cost: usize,
        output: &mut [u8],
    ) -> Outcome<u32> {
        let numbers = kind.numbers(&self.options);
        let limit = match kind {
            Kind::Qp | Kind::Cq | Kind::Mkey => self.options.objects,
            Kind::Uar => self.options.doorbell_pages,
            _ => None,
        };
        let Census { count, latest } = *self.kinds.entry(kind).or_default();
        let mut candidates = (numbers.start.max(latest + 1)..numbers.end).chain(numbers);
        let free = candidates.find(|&number| !self.all.contains_key(&Name(kind, number)));
        // Linux makes EAGAIN of the first status and ENOMEM of the second, so programs meet both.
        let full = if kind == Kind::Mkey { status::NO_RES_ERR } else { status::LIM_ERR };
        let number = free.filter(|_| limit.is_none_or(|limit| count < limit)).ok_or_else(|| {
            Failure::new(full, format_args!("all {count} objects of the kind {kind:?} are in use"))
        })?;
        self.create_at(Name(kind, number), uses, cost, output)
    }

    /// The same, for an object whose number is fixed.
    pub(super) fn create_at(
        &mut self,
        name: Name,
        uses: &[Name],
        cost: usize,
        output: &mut [u8],
    ) -> Outcome<u32> {
        let is_free = !self.all.contains_key(&name);
        require(is_free, status::RES_BUSY, format_args!("{name} exists already"))?;
        self.admit(uses, cost, 0)?;
        self.all.insert(name, Object::default());
        self.spent += OVERHEAD;
        self.rewrite(name, uses, cost);
        let census = self.kinds.entry(name.0).or_default();
        *census = Census { count: census.count + 1, latest: name.1 };
        mbox_out::NUMBER.set(output, name.1);
        Ok(name.1)
    }

    /// Replaces what an object uses and costs.
    pub(super) fn change(&mut self, name: Name, uses: &[Name], cost: usize) -> Outcome {
        let old = self.all.get(&name).ok_or_else(|| name.missing())?;
        self.admit(uses, cost, total(&old.uses, old.cost))?;
        self.rewrite(name, uses, cost);
        Ok(())
    }

    /// Has an object use `new` in place of whatever else of that kind it uses.
    pub(super) fn switch(&mut self, name: Name, new: Name) -> Outcome {
        let Object { uses, cost, .. } = self.all.get(&name).ok_or_else(|| name.missing())?;
        let uses = Vec::from_iter(uses.iter().copied().filter(|it| it.0 != new.0).chain([new]));
        self.change(name, &uses, *cost)
    }

    pub(super) fn destroy(&mut self, kind: Kind, number: u32) -> Outcome {
        let name = Name(kind, number);
        let users = self.all.get(&name).ok_or_else(|| name.missing())?.users;
        require(users == 0, status::BAD_RES_STATE_ERR, format_args!("{name} is still in use"))?;
        self.rewrite(name, &[], 0);
        self.all.remove(&name);
        self.spent -= OVERHEAD;
        self.kinds.entry(kind).or_default().count -= 1;
        Ok(())
    }

    fn admit(&self, uses: &[Name], cost: usize, refund: usize) -> Outcome {
        uses.iter().try_for_each(|&Name(kind, number)| self.find(kind, number).map(drop))?;
        let fits = self.spent - refund + total(uses, cost) <= BUDGET;
        require(fits, status::LIM_ERR, "the card has no memory left for contexts and page lists")
    }

    fn rewrite(&mut self, name: Name, uses: &[Name], cost: usize) {
        let Some(object) = self.all.get_mut(&name) else { return };
        self.spent = self.spent + total(uses, cost) - total(&object.uses, object.cost);
        object.cost = cost;
        for used in std::mem::replace(&mut object.uses, uses.to_vec()) {
            self.all.entry(used).and_modify(|it| it.users -= 1);
        }
        for &used in uses {
            self.all.entry(used).and_modify(|it| it.users += 1);
        }
    }
}
