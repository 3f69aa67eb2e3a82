//! `bellpull bench`.

use bellpull_tests::{Outcome, assert_same, pattern};

use crate::faulty::{self, FAULT};
use crate::rig::{Server, bellpull, feed, run};

pub fn measures_each_operation(flags: &str) -> Outcome {
    let report = run(&mut bellpull(&format!("bench -s 8 -s 5000 -n 20 --json {flags}")))?.json();
    let mut measured = Vec::new();
    for result in report["results"].as_array().unwrap() {
        measured.push(format!("{} {}", result["operation"].as_str().unwrap(), result["size"]));
        let number = |field: &str| result[field].as_u64().unwrap();
        assert!(["min_ns", "p50_ns", "p99_ns", "p99_9_ns", "max_ns"].map(number).is_sorted());
        assert_eq!(["latency_iterations", "bandwidth_iterations"].map(number), [20, 20]);
        assert_eq!(result["path"], "rdma");
    }
    let all = "put 8, put 5000, get 8, get 5000, fetch-add 8, cas 8, accumulate 8";
    assert_eq!(measured.join(", "), all);
    Ok(())
}

pub fn sweeps_a_server_and_puts_the_bytes_back(_: &()) -> Outcome {
    let data = pattern(6, 4099);
    let server = Server::start(data.len(), "--device soft")?;
    feed(&mut server.client("put ADDR -"), &data[..])?.bytes();

    let csv = server.run("bench write --all --peer ADDR -D 1ms --csv")?.text();
    let sizes: Vec<_> = csv.lines().map(|line| line.split(',').nth(1).unwrap()).collect();
    assert_eq!(sizes.join(" "), "size 2 4 8 16 32 64 128 256 512 1024 2048 4096");
    let table = server.run("bench read accumulate --peer ADDR -D 1ms --path p2p")?.text();
    assert!(table.contains("path    p2p") && table.contains("4 KiB  █"), "{table}");
    server.run("bench put -s 8k --peer ADDR")?.failed("a larger --size");
    assert_same(&server.run("get ADDR --len 4099")?.bytes(), &data, "the region");
    Ok(())
}

pub fn takes_the_flags_of_perftest(_: &()) -> Outcome {
    let same = "-s 64 -n 5 -t 16 -i 1 -m 512 -S 3 --tclass 106 --csv";
    for words in ["-d soft -q 2", "--ib-dev soft --qp 2"] {
        let csv = run(&mut bellpull(&format!("bench write {words} {same}")))?.text();
        let setup = format!(",soft,,rdma,512,2,16,{}\n", env!("CARGO_PKG_VERSION"));
        assert!(csv.contains("\nput,64,5,") && csv.ends_with(&setup), "{csv}");
    }
    Ok(())
}

pub fn names_the_first_wrong_offset(_: &()) -> Outcome {
    let (server, _grant) = faulty::serve()?;
    let bench = |words| {
        run(&mut bellpull(&format!("bench {words} -d soft --peer {}", server.local_addr())))
    };
    for words in ["put -s 256k -n 1", "get -s 256k -n 1"] {
        let table = bench(words)?.failed(&format!("of 256 KiB: wrong data at offset {FAULT}:"));
        assert!(!table.contains("MB/s"), "{table}");
    }
    bench("cas")?.failed("no atomics");
    Ok(())
}
