//! The main job: a file there and back, and a counter that several processes share.

use bellpull_tests::{Outcome, assert_same, is_emulated, pattern};

use crate::rig::{Server, finish, run};

pub fn a_large_file_by_rdma(flags: &str) -> Outcome {
    a_large_file(flags, "rdma")
}

pub fn a_large_file_by_p2p(flags: &str) -> Outcome {
    a_large_file(flags, "p2p")
}

pub fn four_adders_by_rdma(flags: &str) -> Outcome {
    four_adders(flags, "rdma")
}

pub fn four_adders_by_p2p(flags: &str) -> Outcome {
    four_adders(flags, "p2p")
}

fn a_large_file(flags: &str, path: &str) -> Outcome {
    let data = pattern(1, 50_000_017);
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, &data)?;
    let server = Server::start(data.len() + 4, flags)?;

    let mut put = server.client(&format!("put ADDR --offset 3 --path {path} --json"));
    let report = run(put.arg(file.path()))?.json();
    assert_eq!(report, serde_json::json!({ "offset": 3, "len": data.len(), "path": path }));
    let back = server.run(&format!("get ADDR --len {} --path {path}", data.len() + 4))?.bytes();
    assert_same(&back[3..back.len() - 1], &data, "the file");
    assert_eq!([back[0], back[1], back[2], back[back.len() - 1]], [0; 4], "its neighbours");
    Ok(())
}

fn four_adders(flags: &str, path: &str) -> Outcome {
    let repeat: u64 = if is_emulated() { 500 } else { 5_000 };
    let server = Server::start("4k", flags)?;
    let addends = [1, 1 << 16, 1 << 32, 1 << 48];
    let adders = addends.map(|value: u64| {
        let words = format!("atomic ADDR add {value} --offset 8 --repeat {repeat} --path {path}");
        server.client(&words).spawn()
    });
    for (adder, value) in adders.into_iter().zip(addends) {
        // Each counts in 16 bits of its own, so it knows those of the last previous value.
        let previous: u64 = finish(adder?)?.text().trim().parse()?;
        assert_eq!(previous / value % (1 << 16), repeat - 1);
    }
    let total = repeat * addends.iter().sum::<u64>();
    let words = server.run(&format!("get ADDR --len 24 --path {path}"))?.bytes();
    assert_eq!(words, [0, total, 0].map(u64::to_le_bytes).concat());
    Ok(())
}
