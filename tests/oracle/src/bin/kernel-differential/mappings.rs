//! Compares what can be mapped.

use anyhow::Result;
use bellpull_providers::seam::Protection::{Read, ReadWrite};

use crate::commands::{alloc_pd, destroy};
use crate::fields::Name::{Cqn, Doorbells, New, Offset, Pd, Srqn};
use crate::fields::Value;
use crate::memory::PAGE;
use crate::pair::Pair;
use crate::side::errno_of;
use crate::vendor;

pub fn compare(pair: &mut Pair) -> Result<()> {
    map(pair, "the fixture's doorbells", Doorbells.into());
    // A bnxt has a page at 0. An mlx5 takes the second byte of a page's number for a command.
    for page in [0, 0x80, 0x300, 0x500, 0x700, 0x9ff, 1 << 24] {
        map(pair, &format!("page {page:#x}"), ((page * PAGE) as u64).into());
    }
    let mut pages = match pair.vendor.is_mlx5() {
        true => vec![("a UAR", vendor::alloc_uar(), vendor::destroy_uar(New))],
        false => vec![("a PD's doorbells", alloc_pd(pair.vendor), destroy(Pd, New))],
    };
    if pair.vendor.has_toggle_pages() {
        let toggle = |name, queue| (name, vendor::get_toggle(queue), vendor::release_toggle(New));
        pages.extend([toggle("a CQ's toggle", Cqn), toggle("an SRQ's toggle", Srqn)]);
    }
    for (name, grant, release) in pages {
        pair.prepare(&grant)?;
        map(pair, name, Offset.into());
        pair.prepare(&release)?;
        map(pair, &format!("{name} once released"), Offset.into());
    }
    Ok(())
}

fn map(pair: &mut Pair, name: &str, offset: Value) {
    for (len, protection) in [(PAGE, ReadWrite), (PAGE, Read), (1, Read), (2 * PAGE, Read)] {
        let replies = pair.sides.each_ref().map(|side| {
            let mapping =
                side.kernel.map(offset.among(&side.names) as u64, len as usize, protection);
            mapping.map(|_| Vec::new()).map_err(errno_of)
        });
        pair.verdict.compare(
            &format!("mmap {name}"),
            &format!("{len} bytes, {protection:?}"),
            &replies,
        );
    }
}
