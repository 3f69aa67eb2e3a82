//! What users type and pipe in, right and wrong.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};

use bellpull_tests::{Outcome, assert_same, pattern};
use serde_json::json;

use crate::rig::{Server, bellpull, feed, finish, run};

const SOFT: &str = "--device soft --timeout 30";

pub fn an_odd_region_keeps_exact_bounds(_: &()) -> Outcome {
    let server = Server::start(21, SOFT)?;
    for path in ["rdma", "p2p"] {
        let client = |words: &str| server.client(&format!("{words} --path {path}"));
        feed(&mut client("put ADDR - --offset 16"), &b"hello"[..])?.bytes();
        assert_eq!(run(&mut client("get ADDR --offset 0x10 --len 5"))?.text(), "hello");
        assert_eq!(run(&mut client("get ADDR --offset 21 --len 0"))?.text(), "");
        assert_eq!(run(&mut client("atomic ADDR add 0 --offset 8"))?.text(), "0\n");
        for beyond in ["get ADDR --len 22", "get ADDR --offset 21 --len 1"] {
            assert_eq!(run(&mut client(beyond))?.failed("do not fit in the server's 21 bytes"), "");
        }
        run(&mut client("get ADDR --offset 0xffffffffffffffff --len 2"))?.failed("is beyond");
        run(&mut client("atomic ADDR add 1 --offset 16"))?.failed("do not fit");
    }
    Server::start(7, SOFT)?.run("atomic ADDR add 1")?.failed("7 bytes hold no 8-byte word");
    Ok(())
}

pub fn what_does_not_fit_changes_nothing(_: &()) -> Outcome {
    const SIZE: usize = 6 << 20;
    let server = Server::start(SIZE, SOFT)?;
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, vec![1; SIZE])?;
    run(server.client("put ADDR --offset 1").arg(file.path()))?.failed("does not fit");
    feed(&mut server.client("put ADDR - --offset 1"), file.reopen()?)?.failed("does not fit");
    feed(&mut server.client("put ADDR -"), io::repeat(1))?.failed("does not fit");
    server.run("put ADDR /dev/urandom")?.failed("does not fit");
    let mut no_spool = server.client("put ADDR -");
    feed(no_spool.env("TMPDIR", "/nonexistent"), file.reopen()?)?.failed("/nonexistent");
    assert_same(&server.run("get ADDR --len 6MiB")?.bytes(), &vec![0; SIZE], "the region");
    Ok(())
}

pub fn pipes_and_files_that_lie_about_their_size(_: &()) -> Outcome {
    let data = pattern(2, (5 << 20) + 1);
    let server = Server::start(data.len(), SOFT)?;
    let read = |len: usize| server.run(&format!("get ADDR --len {len}")).map(|ended| ended.bytes());
    feed(&mut server.client("put ADDR /dev/stdin"), &data[..])?.bytes();
    assert_same(&read(data.len())?, &data, "a pipe");

    let mut file = tempfile::tempfile()?;
    io::copy(&mut &data[..], &mut file)?;
    file.seek(SeekFrom::Start(100))?;
    let report = run(server.client("put ADDR - --json").stdin(file))?.json();
    assert_eq!(report["len"], data.len() - 100);
    assert_same(&read(data.len() - 100)?, &data[100..], "the rest of a file");

    let version = fs::read("/proc/version")?;
    server.run("put ADDR /proc/version")?.bytes();
    server.run("put ADDR /dev/null")?.bytes();
    assert_eq!(read(version.len())?, version);
    Ok(())
}

pub fn atomics_print_the_previous_value(_: &()) -> Outcome {
    let server = Server::start("4k", SOFT)?;
    for (words, previous) in [
        ("add 5 --repeat 3", "10"),
        ("cas 14 99", "15"),
        ("cas 15 0x10", "15"),
        ("add -17", "16"),
        ("cas -1 1_000", "18446744073709551615"),
    ] {
        assert_eq!(server.run(&format!("atomic ADDR {words}"))?.text(), format!("{previous}\n"));
    }
    let swap = server.run("atomic ADDR cas 0 1 --json --path RDMA")?.json();
    assert_eq!(
        swap,
        json!({
            "offset": 0,
            "path": "rdma",
            "previous": 1000,
            "previous_hex": "0x3e8",
            "swapped": false,
        })
    );
    let word = run(server.client("get ADDR --json").args(["--len", "3 B"]))?.json();
    assert_eq!(word, json!({ "offset": 0, "len": 3, "hex": "e80300", "path": "p2p" }));
    Ok(())
}

pub fn wrong_command_lines(_: &()) -> Outcome {
    for (words, reason) in [
        ("serve --size 0", "at least 1 byte"),
        ("serve --size 4q", "not a whole number of bytes"),
        ("serve --listen localhost:99999", "not a port"),
        ("serve --mtu 1500", "not an RDMA MTU"),
        ("serve --device-port 7000", "the TCP port goes in ADDR"),
        ("serve --loss 5", "not a fraction"),
        ("serve --timeout 0", "more than 0"),
        ("serve --secret hunter2", "--secret-file"),
        ("get 1", "--len"),
        ("get 1 --len 1 --path tcp", "auto, p2p, rdma"),
        ("bench accumulate --size 12", "whole words"),
        ("bench --size 1T", "the most is 1 GiB"),
        ("bench --tx-depth 0x2", "from 4 to 4096"),
        ("bench --csv --json", "cannot be used with"),
        ("atomic 1 add 1 2", "one VALUE"),
        ("atomic 1 cas 1", "OLD and NEW"),
        ("atomic 1 cas 1 2 --repeat 2", "for add"),
        ("atomic 1 add 1 --repeat 0", "at least 1"),
        ("atomic 1 add 1 --offset 4", "multiple of 8"),
        ("atomic 1 add 18446744073709551616", "too large"),
    ] {
        let ended = run(&mut bellpull(words))?;
        assert!(ended.stderr.contains(reason), "{words}: {}", ended.stderr);
        assert_eq!((ended.status, ended.stdout.len()), (Some(2), 0), "{words}");
    }
    Ok(())
}

pub fn failures_take_one_line(_: &()) -> Outcome {
    let server = Server::start("4k", SOFT)?;
    server.run("put ADDR /nonexistent")?.failed("cannot read \"/nonexistent\"");
    server.run("put ADDR /")?.failed("Is a directory");
    server.run("serve --listen ADDR")?.failed("in use");
    server.run("serve --listen 0 --size 1000000T")?.failed("1099511627776000000");
    server.run("get ADDR --len 1 --device mlx5_99")?.failed("no device is called \"mlx5_99\"");
    server.run("get ADDR --len 1 --path rdma --loss 100% --ack-timeout 5ms")?.failed("127.0.0.1");
    run(server.client("get ADDR --len 1").env("BELLPULL_MTU", "9000"))?.failed("BELLPULL_MTU");
    run(server.client("get ADDR --len 1").stdout(File::create("/dev/full")?))?.failed("No space");

    let silent = std::net::TcpListener::bind("127.0.0.1:0")?;
    let words = format!("get {} --len 1 --device soft --timeout 100ms", silent.local_addr()?);
    run(&mut bellpull(&words))?.failed("did not finish the handshake");
    drop(silent);
    run(&mut bellpull(&words))?.failed("check that the server is running");
    Ok(())
}

pub fn a_closed_pipe_ends_quietly(_: &()) -> Outcome {
    let server = Server::start("16M", SOFT)?;
    let mut get = server.client("get ADDR --len 16M").spawn()?;
    get.stdout.take().unwrap().read_exact(&mut [0; 10])?;
    finish(get)?.bytes();

    for (words, status) in [("completions bash", 0), ("selftest --device soft", 141)] {
        let (_, writer) = io::pipe()?;
        let ended = run(bellpull(words).stdout(writer))?;
        assert_eq!((ended.status, ended.stderr.as_str()), (Some(status), ""), "{words}");
    }
    Ok(())
}
