//! `bellpull selftest`.

use bellpull::{Access, Engine, EngineOptions, Path};
use bellpull_tests::{Outcome, assert_same, pattern};
use serde_json::{Value, json};

use crate::faulty::{self, FAULT};
use crate::rig::{Server, bellpull, feed, run};

pub fn passes(flags: &str) -> Outcome {
    let results = run(&mut bellpull(&format!("selftest --json {flags}")))?.json();
    let [rdma, p2p] = &results["results"].as_array().unwrap()[..] else { panic!("{results}") };
    assert_eq!(rdma["path"], "rdma");
    assert_eq!(p2p["path"], "p2p");
    for step in ["first-doorbell", "verbs", "ring-wrap", "cas", "large-get"] {
        assert!(rdma["passed"].as_array().unwrap().contains(&json!(step)), "{step}: {rdma}");
    }
    assert_eq!(rdma["p50_ns"].as_object().unwrap().len(), 8);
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

pub fn reports_no_bug_for_a_typo(_: &()) -> Outcome {
    assert_eq!(run(&mut bellpull("selftest -d mlx5_99"))?.failed("no device is called"), "");
    let mut selftest = bellpull("selftest -d soft");
    assert_eq!(run(selftest.env("BELLPULL_TIMEOUT", "soon"))?.failed("BELLPULL_TIMEOUT"), "");
    Ok(())
}

pub fn catches_wrong_data(_: &()) -> Outcome {
    let (server, _grant) = faulty::serve()?;
    let ended = run(&mut bellpull(&format!("selftest -d soft --peer {}", server.local_addr())))?;
    let report = ended.failed(&format!("large-put: wrong data at offset {FAULT}:"));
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
            serde_json::from_str(&ended.failed("first-doorbell: write: no completion"))?;
        let report = results["report"].as_str().unwrap();
        let in_hex = ["62656c6c", "70756c6c"];
        let retries = ["without BlueFlame: FAILED", "or inline data: FAILED"];
        for text in [state, "sends: 1 posted, 0 ended"].iter().chain(&in_hex).chain(&retries) {
            assert!(report.contains(text), "{text}: {report}");
        }
        assert!(!report.contains("hunter2"));
        let row = &results["results"][0];
        let uses_blueflame = |attempt: &Value| {
            let dump = attempt["failure"]["dump"].as_str().unwrap();
            dump.contains("BlueFlame for") && !dump.contains("BlueFlame for 0 bytes")
        };
        assert_eq!([row, &row["retries"][0]].map(uses_blueflame), [device == "mlx5-model", false]);
    }
    Ok(())
}

pub fn finds_the_short_cut_that_is_broken(_: &()) -> Outcome {
    let data = pattern(7, 2 << 20);
    let server = Server::start(data.len(), "--device soft --timeout 30")?;
    feed(&mut server.client("put ADDR -"), &data[..])?.bytes();
    let selftest = |variant: &str, words: &str| {
        let words = format!("selftest -d mlx5-model --timeout 30 {words}");
        run(bellpull(&words).env("BELLPULL_MODEL", variant))
    };

    let ended = selftest("broken-blueflame", "")?;
    let table = String::from_utf8(ended.stdout)?;
    assert_eq!(ended.status, Some(1));
    assert!(table.contains("FAILED at first-doorbell; passes without BlueFlame\n"), "{table}");
    assert!(!table.contains("inline data:"), "{table}");

    // Against a peer there is no climb, so it is the engine that must do without inline data.
    let ended = selftest("broken-inline", &format!("--json --peer {}", server.address))?;
    let report: Value = serde_json::from_str(&ended.failed("first-doorbell: wrong data"))?;
    for (row, step) in [(0, "first-doorbell"), (1, "put")] {
        let result = &report["results"][row];
        let [first, second] = &result["retries"].as_array().unwrap()[..] else {
            panic!("{result}")
        };
        assert_eq!([&result["failure"]["step"], &first["failure"]["step"]], [step; 2]);
        let cure = json!({ "blueflame": false, "inline": false, "ok": true, "failure": null });
        assert_eq!(*second, cure);
    }
    assert_same(&server.run("get ADDR --len 2M")?.bytes(), &data, "the region");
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
