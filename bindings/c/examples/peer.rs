//! The Rust side of the bindings' tests: `peer PROGRAM [ARGUMENT]...`.
//!
//! It publishes a board, runs the program with the address and the packed key in its environment,
//! and then checks what the program has left there.

use std::process::Command;

use bellpull::{Access, Engine, EngineOptions};

const COUNTER: usize = 0;
const SUMS: usize = 8;
const GREETING: usize = 64;
const ANSWER: usize = 128;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::open(&EngineOptions::default())?;
    let board = engine.allocate(1 << 20)?;
    board.write(GREETING, b"hello from Rust")?;
    board.write(SUMS, [0.5f64, 1.5].map(f64::to_le_bytes).as_flattened())?;
    let grant = board.grant(.., Access::READ | Access::WRITE | Access::ATOMIC)?;
    grant.publish("board")?;
    let server = engine.listen("127.0.0.1:0")?.serve()?;

    let mut words = std::env::args_os().skip(1);
    let key: String = grant.pack().iter().map(|byte| format!("{byte:02x}")).collect();
    let status = Command::new(words.next().ok_or("usage: peer PROGRAM [ARGUMENT]...")?)
        .args(words)
        .env("RUST_PEER", server.local_addr().to_string())
        .env("RUST_PEER_KEY", key)
        .status()?;
    assert!(status.success(), "the program failed: {status}");

    let mut answer = [0; 10];
    board.read(ANSWER, &mut answer)?;
    assert_eq!(&answer, b"hello Rust");
    assert_eq!(board.load(COUNTER)?, 400);
    assert_eq!([board.load(SUMS)?, board.load(SUMS + 8)?].map(f64::from_bits), [2.5, 5.5]);
    println!("the Rust peer found what it expected");
    Ok(())
}
