//! Text: what people type, what launchers and sysfs give, and the logs that `decode` reads.

mod logs;
mod settings;
mod sysfs;

use crate::support::Input;

pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let parsers = [
        settings::numbers,
        settings::addresses,
        settings::path,
        settings::words,
        settings::launcher,
        logs::entry,
        logs::log,
        logs::dump,
        sysfs::devices,
        sysfs::tables,
    ];
    input.pick(&parsers)(input);
}
