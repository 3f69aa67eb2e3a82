//! What joins a chip to the network, and holds its lock.

use std::io;
use std::ops::DerefMut;

use bellpull_roce::{Path, Transport};

use super::{Chip, Rings};

pub(crate) trait Carrier<R: Rings> {
    /// Takes the chip's lock.
    fn enter(&self) -> impl Locked<R>;
}

/// A chip that stands still.
pub(crate) trait Locked<R: Rings>: DerefMut<Target = Transport<Chip<R>>> {
    /// Makes ready to send on a path until it is closed, and fills in what only the carrier knows.
    fn open_path(&mut self, _path: &mut Path) -> io::Result<()> {
        Ok(())
    }

    fn close_path(&mut self, _path: &Path) {}

    /// Pulls the cable, or puts it back.
    fn set_unplugged(&mut self, unplugged: bool);
}
