//! A sequencer and a lock, in the memory of a server that does nothing for either.
//!
//! Four clients draw numbers with fetch-add, and append them to a log under a compare-and-swap
//! lock. A holder that died would keep this lock for good: a real service gives each holder a
//! grant of its own, and revokes that before it clears the word.

use std::net::SocketAddr;
use std::thread;

use bellpull::{Access, Engine, EngineOptions, Peer, RemoteKey, Result};

const CLIENTS: u64 = 4;
const ENTRIES: u64 = 200;

// Offsets in the server's memory.
const NEXT_NUMBER: usize = 0;
const LOCK: usize = 8;
const LOG_END: usize = 16;
const LOG: usize = 24;

fn append(server: &mut Peer<'_>, key: &RemoteKey, client: u64, entry: u64) -> Result<()> {
    while server.compare_swap(key, LOCK, 0, client).wait()? != 0 {
        thread::yield_now();
    }
    let end: u64 = server.get_value(key, LOG_END).wait()?;
    server.batch(|server| {
        server.put(key, LOG + 8 * end as usize, entry).post()?;
        server.put(key, LOG_END, end + 1).post()?;
        // The next holder must find both puts in place.
        server.fence()?;
        server.compare_swap(key, LOCK, client, 0).post()
    })
}

fn client(name: u64, address: SocketAddr) -> Result<()> {
    let mut worker = Engine::open(&EngineOptions::default())?.worker()?;
    let id = worker.connect(address)?;
    let mut server = worker.peer(id)?;
    let key = server.look_up("sequencer")?;
    for _ in 0..ENTRIES / CLIENTS {
        let number = server.fetch_add(&key, NEXT_NUMBER, 1).wait()?;
        append(&mut server, &key, name, number)?;
    }
    worker.close(id)
}

fn main() -> Result<()> {
    let engine = Engine::open(&EngineOptions::default())?;
    let memory = engine.allocate(LOG + 8 * ENTRIES as usize)?;
    let grant = memory.grant(.., Access::READ | Access::WRITE | Access::ATOMIC)?;
    grant.publish("sequencer")?;
    let server = engine.listen("127.0.0.1:0")?.serve()?;

    let address = server.local_addr();
    let clients: Vec<_> =
        (1..=CLIENTS).map(|name| thread::spawn(move || client(name, address))).collect();
    clients.into_iter().try_for_each(|client| client.join().expect("a client"))?;

    let entries = (0..memory.load(LOG_END)? as usize).map(|index| memory.load(LOG + 8 * index));
    let mut log = entries.collect::<Result<Vec<_>>>()?;
    log.sort_unstable();
    assert!(log.into_iter().eq(0..ENTRIES), "a number was lost or repeated");
    println!("{CLIENTS} clients logged the numbers 0 to {}, each once", ENTRIES - 1);
    Ok(())
}
