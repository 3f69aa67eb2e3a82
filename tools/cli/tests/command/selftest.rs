//! `bellpull selftest`.

use bellpull::{Access, Engine, EngineOptions, Path};
use bellpull_tests::{Outcome, assert_same, pattern};
use serde_json::{Value, json};

use crate::faulty::{self, FAULT};
use crate::rig::{Server, bellpull, feed, run};

pub fn passes(flags: &str) -> Outcome {
    let results = run(&mut bellpull(&format!("selftest --json {flags}")))?.json();
    let [rdma, p2p] = &results["rows"].as_array().unwrap()[..] else { panic!("{results}") };
    assert_eq!(rdma["path"], "rdma");
    assert!(p2p["path"].as_str().unwrap().starts_with("p2p"), "{p2p}");
    for step in ["first doorbell", "verbs", "ring wrap", "cas", "get 1MiB"] {
        assert!(rdma["passed"].as_array().unwrap().contains(&json!(step)), "{step}: {rdma}");
    }
    assert_eq!(rdma["median_ns"].as_object().unwrap().len(), 8);
    Ok(())
}

pub fn crosses_the_wire_and_puts_the_bytes_back(_: &()) -> Outcome {
    let data = pattern(5, 2 << 20);
    let server = Server::start(data.len(), "--device soft")?;
    feed(&mut server.client("put ADDR -"), &data[..])?.bytes();
    let mut selftest = bellpull(&format!("selftest -d bnxt-p5-model --peer {}", server.address));
    let table = run(selftest.env("BELLPULL_MODEL", "no-atomics"))?.text();
    let wire = format!("ok against {} (bnxt-p5-model has no atomics)", server.address);
    assert!(table.contains(&wire), "{table}");
    assert_same(&server.run("get ADDR --len 2M")?.bytes(), &data, "the region");
    Ok(())
}

pub fn catches_wrong_data(_: &()) -> Outcome {
    let (server, _grant) = faulty::serve()?;
    let ended = run(&mut bellpull(&format!("selftest -d soft --peer {}", server.local_addr())))?;
    let report = ended.failed(&format!("put 1MiB: wrong data at offset {FAULT}:"));
    assert!(
        report.contains("without BlueFlame: FAILED") && report.contains("send ring"),
        "{report}"
    );
    Ok(())
}

/// Every packet is lost, so the first write stays in the ring for the dump to show.
pub fn dumps_and_retries_after_a_timeout(_: &()) -> Outcome {
    for (device, state) in [
        ("soft", "16 entries, 1 written, 1 published"),
        ("mlx5-model", "1 written, 1 rung, doorbell record 1"),
        ("bnxt-p5-model", "doorbell index 0x1\n"),
        ("bnxt-p7-model", "doorbell index 0x3\n"),
    ] {
        let mut selftest = bellpull(&format!(
            "selftest -d {device} --loss 1 --timeout 100ms --ack-timeout 1s --json"
        ));
        let ended = run(selftest.env("BELLPULL_SECRET", "hunter2"))?;
        let results: Value =
            serde_json::from_str(&ended.failed("first doorbell: write: no completion"))?;
        let report = results["report"].as_str().unwrap();
        let in_hex = ["62656c6c", "70756c6c"];
        let retries = ["without BlueFlame: FAILED", "or inline data: FAILED"];
        for text in [state, "sends: 1 posted, 0 ended"].iter().chain(&in_hex).chain(&retries) {
            assert!(report.contains(text), "{text}: {report}");
        }
        assert!(!report.contains("hunter2"));
        let row = &results["rows"][0];
        let uses_blueflame = |attempt: &Value| {
            let dump = attempt["failure"]["dump"].as_str().unwrap();
            dump.contains("BlueFlame for") && !dump.contains("BlueFlame for 0 bytes")
        };
        assert_eq!([row, &row["retries"][0]].map(uses_blueflame), [device == "mlx5-model", false]);
    }
    Ok(())
}

/// The dump is of the real ring, on devices too that cannot be made to lose packets.
pub fn a_dump_shows_the_latest_request(device: &str) -> Outcome {
    let mut options = EngineOptions::device(device);
    options.path = Some(Path::Rdma);
    let engine = Engine::open(&options)?;
    let grant = engine.allocate(64)?.grant(.., Access::WRITE)?;
    let mut worker = engine.worker()?;
    let id = worker.loopback()?;
    let mut peer = worker.peer(id)?;
    let key = peer.unpack(&grant.pack())?;
    assert!(!peer.dump().contains("70756c6c"));
    peer.put(&key, 0, "pull").wait()?;
    let dump = peer.dump();
    assert!(dump.contains("70756c6c") && dump.contains("completion ring"), "{dump}");
    Ok(())
}
