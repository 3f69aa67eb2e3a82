//! What an operator reads in the engine's log.

use std::io::{self, Write};
use std::sync::Mutex;

use bellpull_tests::{Outcome, cases};
use tracing::Level;

use crate::Cases;
use crate::child::Child;
use crate::rig::{Setting, Visit, disconnection, until};

pub const ALONE: Cases = cases![a_failure_warns_once_and_an_orderly_life_never];

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The lines since the last call.
fn lines() -> Outcome<Vec<String>> {
    let text = String::from_utf8(std::mem::take(&mut LOG.lock().unwrap()))?;
    Ok(text.lines().map(|line| line.trim().to_owned()).collect())
}

fn a_failure_warns_once_and_an_orderly_life_never(setting: &Setting) -> Outcome {
    let (site, mut worker) = (setting.site()?, setting.worker()?);
    let log = tracing_subscriber::fmt().with_writer(|| Log).with_max_level(Level::INFO);
    tracing::subscriber::set_global_default(log.without_time().with_target(false).finish())?;

    // The server hangs up in answer to a goodbye, which only sometimes overtakes the close.
    for _ in 0..100 {
        let visit = Visit::new(&mut worker, site.address())?;
        visit.assert_works(&mut worker)?;
        until("the server has it", || site.server.clients() == 1);
        worker.close(visit.id)?;
        until("the server has let it go", || site.server.clients() == 0);
        let [came, left] = <[_; 2]>::try_from(lines()?).expect("a line for each end of the visit");
        let client = came.strip_prefix("INFO client connected address=").expect(&came);
        assert!(left.starts_with(&format!("INFO peer {client}: ")), "{left}");
    }

    let (target, address) = Child::target(setting)?;
    let visit = Visit::new(&mut worker, address)?;
    drop(target);
    let why = disconnection(&mut worker, visit.id)?;
    worker.peer(visit.id)?.put(&visit.key, 0, 1u64).wait().unwrap_err();
    assert_eq!(lines()?, [format!("WARN a peer has failed error={why}")]);
    Ok(())
}
