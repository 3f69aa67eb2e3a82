//! `bellpull serve`: its life, its secret and its devices.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Child;

use bellpull_tests::{Outcome, assert_same, pattern};
use nix::sys::signal::Signal;

use crate::rig::{Server, bellpull, feed, finish, run};

const SOFT: &str = "--device soft --timeout 30";

pub fn stops_cleanly(_: &()) -> Outcome {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let server = Server::start("4k", SOFT)?;
        assert!(server.address.parse::<SocketAddr>()?.ip().is_loopback());
        let by_name = server.address.replace("127.0.0.1", "localhost");
        assert_eq!(server.run(&format!("atomic {by_name} add 1"))?.text(), "0\n");
        server.stop(signal)?.bytes();
    }
    Ok(())
}

/// A client that is adding by RDMA, and will not finish.
fn busy_client(server: &Server) -> Outcome<Child> {
    let words = "atomic ADDR add 1 --repeat 1_000_000_000_000 --path rdma --verbose";
    let mut child = server.client(words).spawn()?;
    let log = BufReader::new(child.stderr.as_mut().unwrap());
    assert!(log.lines().map_while(Result::ok).any(|line| line.contains("path: rdma")));
    Ok(child)
}

pub fn outlives_any_client(_: &()) -> Outcome {
    let server = Server::start("4k", SOFT)?;
    let _silent = TcpStream::connect(&server.address)?;
    for rubbish in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xFF; 64], &pattern(3, 100_000), &[]] {
        // It may hang up first.
        TcpStream::connect(&server.address)?.write_all(rubbish).ok();
    }
    let mut killed = busy_client(&server)?;
    killed.kill().and_then(|()| killed.wait())?;

    assert_eq!(server.run("atomic ADDR add 2 --repeat 3 --offset 8 --path rdma")?.text(), "4\n");
    assert_eq!(server.stop(Signal::SIGTERM)?.status, Some(0));
    Ok(())
}

pub fn its_death_fails_a_client(_: &()) -> Outcome {
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        let server = Server::start("4k", SOFT)?;
        let (client, address) = (busy_client(&server)?, server.address.clone());
        server.stop(signal)?;
        let ended = finish(client)?;
        assert_eq!((ended.status, ended.stdout.len()), (Some(1), 0), "{}", ended.stderr);
        assert!(ended.stderr.lines().last().unwrap().contains(&address), "{}", ended.stderr);
    }
    Ok(())
}

pub fn keeps_a_secret(_: &()) -> Outcome {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, "open sesame\r\n")?;
    let mut serve = bellpull("serve --size 8 --listen 0 --device soft --secret-file");
    let server = Server::from(serve.arg(file.path()), SOFT)?;
    let with =
        |secret: &str| run(server.client("atomic ADDR add 1").env("BELLPULL_SECRET", secret));
    server.run("atomic ADDR add 1")?.failed("requires a secret");
    with("open barley")?.failed("secret");
    with(" ")?.failed("BELLPULL_SECRET: the secret is empty");
    server.run("atomic ADDR add 1 --secret-file /dev/zero")?.failed("longer than");
    assert_eq!(with("open sesame")?.text(), "0\n");
    Ok(())
}

pub fn works_without_atomics(_: &()) -> Outcome {
    let mut serve = bellpull("serve --size 4k --listen 0 --device bnxt-p5-model");
    let server = Server::from(serve.env("BELLPULL_MODEL", "no-atomics"), "--path rdma")?;
    feed(&mut server.client("put ADDR - -d soft"), &b"plain"[..])?.bytes();
    assert_eq!(server.run("get ADDR --len 5 -d soft")?.text(), "plain");
    server.run("atomic ADDR add 1 -d soft")?.failed("the server's device has no atomics");

    let server = Server::start("4k", "")?;
    let mut add = server.client("atomic ADDR add 1 --device bnxt-p5-model");
    run(add.env("BELLPULL_MODEL", "no-atomics"))?.failed("bnxt-p5-model has no atomics");
    Ok(())
}

pub fn uses_several_devices(_: &()) -> Outcome {
    let data = pattern(4, 3 << 20);
    let server = Server::start("3M", "--device soft --device mlx5-model --mtu 512")?;
    let put = feed(&mut server.client("put ADDR - --path rdma -v"), &data[..])?;
    for device in ["soft: ", "mlx5-model: "] {
        let is_used = |line: &str| line.contains(device) && line.ends_with("MTU 512");
        assert!(put.stderr.lines().any(is_used), "{}", put.stderr);
    }
    assert_same(&server.run("get ADDR --len 3M --path rdma")?.bytes(), &data, "the file");
    Ok(())
}
