//! Compares what two drivers wrote for their NICs, and the completions that they gave.

use anyhow::{Context, Result, bail, ensure};
use bellpull_hw_specs::bnxt::{DB_EPOCH, DB_INDEX_MASK, DB_TYPE_SHIFT, DB_XID_MASK, SLOT, db_type};
use bellpull_hw_specs::mlx5::UAR_SIZE;
use bellpull_hw_specs::uverbs::wc_status::{SUCCESS, WR_FLUSH_ERR};

use crate::differences::{Difference, Tally, is_empty_read};
use crate::player::{Completion, Names};
use crate::recorder::Store;
use crate::script::{Post, Round};

/// In each pair, rdma-core comes first.
pub struct Judge<'a> {
    is_mlx5: bool,
    qps: [[u32; 2]; 2],
    /// Bits of a 32-bit word, as it lies in memory, and the name that each side has there.
    names: Vec<(u32, [u32; 2])>,
    /// A bnxt's first consumer doorbell, less its index.
    consumer: Option<u64>,
    /// What the rings were filled with before this round.
    pub marker: u8,
    tally: &'a mut Tally,
}

impl<'a> Judge<'a> {
    pub fn new(is_mlx5: bool, sides: [Names; 2], tally: &'a mut Tally) -> Self {
        let order = if is_mlx5 { u32::to_be } else { u32::to_le };
        let (mask, shift) = if is_mlx5 { (!0xff, 8) } else { (DB_XID_MASK, 0) };
        let qp = |index: usize| (order(mask), sides.map(|side| order(side.qps[index] << shift)));
        let key = |of: fn(Names) -> u32| (!0, sides.map(|side| order(of(side))));
        let mut names = vec![key(|side| side.key), key(|side| side.buffers_key), qp(0), qp(1)];
        if is_mlx5 && sides[0].host != sides[1].host {
            // An address vector has the peer's number, the end of its GID and the end of its MAC.
            let part = |mask: u32, of: &dyn Fn(Names) -> u32| {
                (order(mask), sides.map(|side| order(of(side))))
            };
            names.extend([0, 1].map(|index| part(0xff_ffff, &|side| side.qps[index])));
            names.extend(
                [0, 16].map(|shift| part(0xffff << shift, &|side| u32::from(side.host) << shift)),
            );
        }
        Self { is_mlx5, qps: sides.map(|side| side.qps), names, consumer: None, marker: 0, tally }
    }

    /// Compares a ring, or a copy from one.
    pub fn ring(&mut self, [theirs, ours]: [&[u8]; 2], variable: bool) -> Result<()> {
        ensure!(theirs.len() == ours.len(), "the lengths differ\n{}", show(theirs, ours));
        for (index, (their_slot, our_slot)) in
            theirs.chunks(SLOT).zip(ours.chunks(SLOT)).enumerate()
        {
            if their_slot != our_slot && !self.explains(their_slot, our_slot, variable) {
                let around = index.saturating_sub(3) * SLOT..theirs.len().min((index + 2) * SLOT);
                let (at, start, marker) = (index * SLOT, around.start, self.marker);
                let bytes = show(&theirs[around.clone()], &ours[around]);
                bail!(
                    "16 bytes at {at:#x} differ; from {start:#x}, with marker {marker:02x}:\n{bytes}"
                );
            }
        }
        Ok(())
    }

    fn explains(&mut self, theirs: &[u8], ours: &[u8], variable: bool) -> bool {
        let unwritten = |bytes: &[u8]| bytes.iter().all(|&byte| byte == self.marker);
        let words = theirs.as_chunks().0.iter().zip(ours.as_chunks().0);
        for (start, (&their_word, &our_word)) in (0..).step_by(4).zip(words) {
            let [a, b] = [their_word, our_word].map(u32::from_ne_bytes);
            let renames = |&(mask, names): &(u32, [u32; 2])| {
                [a & mask, b & mask] == names && a & !mask == b & !mask
            };
            if a != b && self.names.iter().any(renames) {
                self.tally.note(Difference::Names);
                continue;
            }
            for at in (start..start + 4).filter(|&at| theirs[at] != ours[at]) {
                if theirs[at] == self.marker && ours[at] == 0 {
                    self.tally.note(Difference::Zeroes);
                } else if variable
                    && unwritten(&theirs[at..])
                    && is_inline_tail(theirs, ours, self.marker)
                {
                    self.tally.note(Difference::StagedPadding);
                } else {
                    return false;
                }
            }
        }
        true
    }

    pub fn stores(&mut self, mut sides: [Vec<Store>; 2]) -> Result<()> {
        if !self.is_mlx5 {
            sides.iter_mut().try_for_each(|stores| self.set_aside_consumer_doorbells(stores))?;
        }
        let [theirs, ours] = &sides;
        for (index, (theirs, ours)) in theirs.iter().zip(ours).enumerate() {
            let [a, b] = [theirs, ours].map(|store| store.offset % UAR_SIZE as u64);
            ensure!(a == b, "store {index} is at {a:#x} in rdma-core and {b:#x} in Bellpull");
            self.ring([&theirs.bytes, &ours.bytes], false)
                .with_context(|| format!("store {index}"))?;
            records([&theirs.records, &ours.records])
                .with_context(|| format!("at store {index}"))?;
        }
        ensure!(theirs.len() == ours.len(), "rdma-core stores {theirs:x?}\nand Bellpull {ours:x?}");
        Ok(())
    }

    fn set_aside_consumer_doorbells(&mut self, stores: &mut Vec<Store>) -> Result<()> {
        let word = |store: &Store| store.bytes[..].try_into().map_or(0, u64::from_le_bytes);
        for store in
            stores.extract_if(.., |store| word(store) >> DB_TYPE_SHIFT == db_type::CQ.into())
        {
            let rest = word(&store) & !(DB_INDEX_MASK | DB_EPOCH);
            let first = *self.consumer.get_or_insert(rest);
            ensure!(rest == first, "consumer doorbells differ: {first:#x} and {rest:#x}");
            self.tally.note(Difference::ConsumerCadence);
        }
        Ok(())
    }

    /// Each datagram is from the other queue pair. Its number, which is a name, is then made 0.
    fn check_senders(&mut self, sides: &mut [Vec<Completion>; 2]) -> Result<()> {
        for (side, completions) in sides.iter_mut().enumerate() {
            for done in completions {
                let Some(named) = done.sender.as_mut().map(std::mem::take) else { continue };
                let real = self.qps[side][1 - done.qp];
                if named != real {
                    let is_known = side == 0 && !self.is_mlx5 && named as u16 == real as u16;
                    ensure!(is_known, "side {side} has {named:#x} for the sender {real:#x}");
                    self.tally.note(Difference::SenderNumber);
                }
            }
        }
        Ok(())
    }

    /// Each queue's completions must be the same and in the same order.
    pub fn completions(&mut self, round: &Round, mut sides: [Vec<Completion>; 2]) -> Result<()> {
        self.check_senders(&mut sides)?;
        for post in &round.posts {
            let Post::Send { batch, .. } = post else { continue };
            for _ in batch.iter().filter(|request| is_empty_read(request)) {
                self.tally.note(Difference::EmptyReadKey);
            }
        }
        let is_receive = |id| {
            round.posts.iter().all(|post| match post {
                Post::Send { batch, .. } => batch.iter().all(|request| request.id != id),
                _ => true,
            })
        };
        let [mut theirs, mut ours] = sides.map(|mut completions| {
            completions.sort_by_cached_key(|it| (it.qp, is_receive(it.id)));
            completions.into_iter().map(Completion::defined).collect::<Vec<_>>()
        });
        let failed =
            |it: &Completion| !matches!(it.status, SUCCESS | WR_FLUSH_ERR) && !is_receive(it.id);
        let blamed = ours.iter().find(|it| failed(it)).map(|it| it.id);
        ensure!(
            blamed == round.culprit,
            "{:?} was to fail, and Bellpull has {ours:?}",
            round.culprit
        );

        if let (Some(culprit), Some(&oldest)) = (blamed, theirs.iter().find(|it| failed(it)))
            && !self.is_mlx5
            && oldest.id < culprit
        {
            let disputed =
                |it: &Completion| (oldest.id..culprit).contains(&it.id) && !is_receive(it.id);
            theirs.retain(|it| !disputed(it));
            ours.retain(|it| !disputed(it) || it.status != SUCCESS);
            theirs
                .iter_mut()
                .filter(|it| it.id == culprit)
                .for_each(|it| it.status = oldest.status);
            self.tally.note(Difference::Blame);
        }
        let at = theirs.iter().zip(&ours).take_while(|(a, b)| a == b).count();
        let (a, b) = (theirs.get(at), ours.get(at));
        ensure!(a == b, "completion {at} differs\nrdma-core {a:?}\nBellpull  {b:?}");
        Ok(())
    }
}

/// Whether both slots start with the same data, after which rdma-core wrote nothing.
fn is_inline_tail(theirs: &[u8], ours: &[u8], marker: u8) -> bool {
    let written = theirs.iter().rposition(|&byte| byte != marker).map_or(1, |last| last + 1);
    theirs[..written] == ours[..written]
}

pub fn records([theirs, ours]: [&[u8]; 2]) -> Result<()> {
    ensure!(theirs == ours, "the doorbell records differ\n{}", show(theirs, ours));
    Ok(())
}

fn show(theirs: &[u8], ours: &[u8]) -> String {
    let hex = |bytes: &[u8]| -> String {
        let gap = |at: usize| match at % SLOT {
            0 => "  ",
            4 | 8 | 12 => " ",
            _ => "",
        };
        bytes.iter().enumerate().map(|(at, byte)| format!("{}{byte:02x}", gap(at))).collect()
    };
    format!("rdma-core{}\nBellpull {}", hex(theirs), hex(ours))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_and_zeroes_in_unwritten_bytes_may_differ() {
        let side = |qp, key| Names { qps: [qp, qp + 1], key, ..Names::default() };
        let mut tally = Tally::default();
        let mut judge = Judge::new(true, [side(0x10, 0x1111), side(0x20, 0x2222)], &mut tally);
        judge.marker = 0xaa;
        let slot = |words: [u32; 4]| words.map(u32::to_be_bytes).concat();
        let (theirs, ours) = (slot([8, 0x1003, 0x1111, 0xaaaa_aaaa]), slot([8, 0x2003, 0x2222, 0]));
        judge.ring([&theirs, &ours], false).unwrap();
        for bit in 0..8 * SLOT {
            let mut broken = ours.clone();
            broken[bit / 8] ^= 1 << (bit % 8);
            assert!(judge.ring([&theirs, &broken], false).is_err(), "bit {bit}");
        }
    }
}
