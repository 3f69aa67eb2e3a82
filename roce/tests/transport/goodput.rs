//! What loss costs, on virtual time. A change to the window or the timers shows in the snapshot.

use std::fmt::Write;

use bellpull_roce::{Mtu, Operation, Status};

use crate::host::{at, sge, wqe};
use crate::rig::{A, B, Rig, Setup, lossy};

/// Gigabits per second, and packets on the cable for each one that a clean cable would need.
fn measure(operation: Operation, len: u32, count: usize, loss: f64) -> (f64, f64) {
    let faults = lossy(loss, 2);
    let setup =
        Setup { memory: 16 << 20, buffer: 4 << 20, mtu: Mtu::MAX, faults, ..Setup::default() };
    let rig = &mut Rig::new(setup);
    (0..count).for_each(|_| rig.post(A, wqe(operation, &[sge(0, len)])));
    let nanos = rig.run().as_nanos() as f64;
    assert_eq!(rig.statuses(A), vec![Status::Success; count]);
    let sender = if let Operation::Read(_) = operation { B } else { A };
    let needed = f64::from(Mtu::MAX.packets(len)) * count as f64;
    let sent = rig.sides[sender].counters().packets_sent as f64;
    (8.0 * f64::from(len) * count as f64 / nanos, sent / needed)
}

#[test]
fn goodput_by_loss() {
    let (write, read) = (Operation::Write(at(0), None), Operation::Read(at(0)));
    let mut table = String::from(
        "Gb/s of payload (and packets sent per packet needed) on a simulated 25 Gb/s cable\n\
         with a 10 µs round trip, which loses packets in both directions.\n\n  \
         loss   1 MiB writes    16 MiB reads    256 B writes\n",
    );
    for loss in [0.0, 0.001, 0.01, 0.02, 0.05, 0.1, 0.2] {
        write!(table, "{:5.1}%", 100.0 * loss).unwrap();
        for (operation, len, count) in
            [(write, 1 << 20, 32), (read, 16 << 20, 2), (write, 256, 8000)]
        {
            let (rate, effort) = measure(operation, len, count, loss);
            write!(table, "  {rate:5.1} ({effort:5.2}×)").unwrap();
        }
        table.push('\n');
    }
    let snapshot = include_str!("goodput.txt");
    assert!(table == snapshot, "if this is intended, put it in goodput.txt:\n{table}");
}
