//! `bellpull decode`, and the trace that prints through the same decoder.

use std::{fs, io};

use bellpull_tests::Outcome;

use crate::rig::{Server, bellpull, feed, run};

pub const LOG: &str = "mlx5: alpha: got completion with error:
00000000 00000000 00000000 00000000
00000000 00000000 00000000 00000000
00000002 00000000 00000000 00000000
00000000 00008813 10012abe 0dd0c1d3
";

pub fn explains_a_log(_: &()) -> Outcome {
    let text = feed(&mut bellpull("decode"), LOG.as_bytes())?.text();
    assert!(text.starts_with("line 1: mlx5-cqe: RDMA read on QP 0x12abe: remote access error\n"));
    assert!(text.contains("Likely causes:\n  - The remote key is wrong"), "{text}");
    let json = feed(&mut bellpull("decode - --json"), LOG.as_bytes())?.json();
    assert_eq!(json["status"], "remote-access");
    assert_eq!(json["fields"][2]["name"], "vendor_err_synd");
    assert_eq!(json["fields"][2]["value"], 0x88);

    let (_, closed) = io::pipe()?;
    feed(bellpull("decode").stdout(closed), LOG.as_bytes())?.bytes();
    Ok(())
}

pub fn says_what_is_missing(_: &()) -> Outcome {
    let cut = [&LOG[..LOG.len() - 36], LOG].concat();
    let rest = feed(&mut bellpull("decode"), cut.as_bytes())?.failed("line 1: the CQE has 48 of");
    assert!(rest.starts_with("line 5: mlx5-cqe"), "{rest}");
    run(&mut bellpull("decode"))?.failed("standard input holds no mlx5 error CQE");
    run(&mut bellpull("decode /no/such/log"))?.failed("cannot open /no/such/log");
    run(&mut bellpull("decode /"))?.failed("cannot read");
    assert_eq!(run(&mut bellpull("decode --format mlx4"))?.status, Some(2));
    Ok(())
}

pub fn a_trace_shows_request_doorbell_and_completion(flags: &str) -> Outcome {
    let server = Server::start("4k", flags)?;
    let ended = run(server.client("atomic ADDR add 0x77 --path rdma").env("BELLPULL_TRACE", "1"))?;
    assert_eq!((ended.status, &ended.stdout[..]), (Some(0), &b"0\n"[..]), "{}", ended.stderr);
    let expected: &[&str] = if flags.contains("mlx5") {
        &["mlx5-wqe: fetch-and-add", "swap_add=0x77", "mlx5-doorbell", "mlx5-cqe: fetch-and-add"]
    } else if flags.contains("bnxt") {
        &["bnxt-wqe: fetch-and-add", "swap_data=0x77", "bnxt-doorbell: send", "queue: success"]
    } else {
        &["wqe: FetchAdd", "cqe: success"]
    };
    let mut rest = ended.stderr.as_str();
    for text in expected {
        rest = rest.split_once(text).unwrap_or_else(|| panic!("no {text}: {}", ended.stderr)).1;
    }
    Ok(())
}

pub fn traces_and_captures_overwrite_nothing(_: &()) -> Outcome {
    let directory = tempfile::tempdir()?;
    let file = |name: &str| directory.path().join(name);
    fs::write(file("trace"), "earlier\n")?;
    fs::write(file("wire.pcap"), "earlier")?;
    for (device, capture) in [("soft", "wire-2.pcap"), ("bnxt-p7-model", "wire-3.pcap")] {
        let server = Server::start("4k", &format!("--device {device} --timeout 30"))?;
        let mut put = server.client("put ADDR - --path rdma");
        put.env("BELLPULL_TRACE", file("trace")).env("BELLPULL_PCAP", file("wire.pcap"));
        feed(&mut put, &b"on the wire"[..])?.bytes();
        let packets = fs::read(file(capture))?;
        assert!(packets.starts_with(&0xa1b2_c3d4u32.to_le_bytes()));
        assert!(packets.windows(11).any(|bytes| bytes == b"on the wire"));

        for (variable, complaint) in [("TRACE", "BELLPULL_TRACE"), ("PCAP", "the capture")] {
            let mut get = server.client("get ADDR --len 1");
            run(get.env(format!("BELLPULL_{variable}"), file("absent/file")))?.failed(complaint);
        }
    }
    let trace = fs::read_to_string(file("trace"))?;
    assert!(trace.starts_with("earlier\n") && trace.contains(" soft qp="), "{trace}");
    assert!(trace.contains("bnxt-wqe: RDMA write"), "{trace}");
    assert_eq!(fs::read(file("wire.pcap"))?, b"earlier");
    Ok(())
}
