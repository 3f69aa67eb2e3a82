//! A key-value store that eight threads read with one-sided gets, while its owner rewrites it.
//!
//! The owner does nothing for a read. A get can meet a slot in mid-write, so each slot carries a
//! checksum, and a reader that finds a wrong one reads again.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::thread;

use bellpull::{Access, Engine, EngineOptions, Memory, Peer, RemoteKey, Result};

const SLOTS: usize = 1024;
const KEYS: u64 = 100;

/// A key, its value, and their checksum. Key 0 marks a free slot.
type Slot = [u64; 3];

fn slot(key: u64, value: u64) -> Slot {
    [key, value, BuildHasherDefault::<DefaultHasher>::new().hash_one((key, value))]
}

/// The offsets at which a key may be, in order.
fn probes(key: u64) -> impl Iterator<Item = usize> {
    let home = slot(key, 0)[2] as usize % SLOTS;
    (home..home + SLOTS).map(|index| index % SLOTS * size_of::<Slot>())
}

fn insert(table: &Memory, key: u64, value: u64) -> Result<()> {
    for offset in probes(key) {
        if [0, key].contains(&table.load(offset)?) {
            return table.write(offset, slot(key, value).map(u64::to_le_bytes).as_flattened());
        }
    }
    panic!("the table is full");
}

fn look_up(owner: &mut Peer<'_>, table: &RemoteKey, key: u64) -> Result<Option<u64>> {
    for offset in probes(key) {
        let mut found: Slot = [0; 3];
        loop {
            owner.get(table, offset, &mut found).wait()?;
            match found {
                [0, ..] => return Ok(None),
                [other, value, _] if found != slot(other, value) => {}
                [other, value, _] if other == key => return Ok(Some(value)),
                _ => break,
            }
        }
    }
    Ok(None)
}

fn main() -> Result<()> {
    let owner = Engine::open(&EngineOptions::default())?;
    let table = owner.allocate(SLOTS * size_of::<Slot>())?;
    (1..=KEYS).try_for_each(|key| insert(&table, key, key))?;
    let grant = table.grant(.., Access::READ)?;
    grant.publish("table")?;
    let server = owner.listen("127.0.0.1:0")?.serve()?;

    // The readers, which would be on other hosts. They share an engine, and each has a worker.
    let engine = Engine::open(&EngineOptions::default())?;
    let read = || -> Result<()> {
        let mut worker = engine.worker()?;
        let id = worker.connect(server.local_addr())?;
        let mut owner = worker.peer(id)?;
        let table = owner.look_up("table")?;
        for key in 1..=KEYS {
            let value = look_up(&mut owner, &table, key)?.expect("a key that was inserted");
            assert_eq!(value % key, 0, "every value is a multiple of its key");
        }
        assert_eq!(look_up(&mut owner, &table, KEYS + 1)?, None);
        worker.close(id)
    };
    thread::scope(|scope| {
        let readers = [(); 8].map(|()| scope.spawn(read));
        let mut version = 1;
        while !readers.iter().all(|reader| reader.is_finished()) {
            version += 1;
            (1..=KEYS).try_for_each(|key| insert(&table, key, key * version))?;
            thread::yield_now();
        }
        readers.into_iter().try_for_each(|reader| reader.join().expect("a reader"))?;
        println!("8 threads read {KEYS} keys while the owner wrote {version} versions");
        Ok(())
    })
}
