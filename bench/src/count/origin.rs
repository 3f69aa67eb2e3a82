//! The engine whose instructions are counted, and the means to check what it has moved.

use std::path::Path;

use anyhow::{Result, ensure};
use bellpull::{Engine, EngineOptions, Memory, PeerId, RemoteKey, Worker};

use crate::posting::KEY_SIZE;
use crate::{Keys, harness, pattern};

pub struct Origin {
    pub engine: Engine,
    /// Holds the [`pattern`].
    pub source: Memory,
    pub sink: Memory,
    addresses: Vec<String>,
    pattern: Vec<u8>,
    /// Prepares and reads the target's memory, so that a counted worker does nothing else.
    checker: Client,
}

/// A worker with default options, and its connection to the first target.
pub struct Client {
    pub worker: Worker,
    pub peer: PeerId,
    pub key: RemoteKey,
}

impl Client {
    fn connect(engine: &Engine, address: &str) -> Result<Self> {
        let mut worker = engine.worker()?;
        let (peer, [.., key]) = connect(&mut worker, address)?;
        Ok(Self { worker, peer, key })
    }
}

pub fn connect(worker: &mut Worker, address: &str) -> Result<(PeerId, Keys)> {
    let id = worker.connect(address)?;
    let mut peer = worker.peer(id)?;
    Ok((id, [peer.look_up("0")?, peer.look_up("1")?, peer.look_up("2")?, peer.look_up("3")?]))
}

impl Origin {
    pub fn open(options: &EngineOptions, directory: &Path) -> Result<Self> {
        let addresses = std::fs::read_to_string(directory.join("targets"))?;
        let addresses: Vec<_> = addresses.lines().map(str::to_owned).collect();
        let engine = Engine::open(options)?;
        let (source, sink) = (engine.allocate(KEY_SIZE)?, engine.allocate(KEY_SIZE)?);
        let pattern = pattern(KEY_SIZE / 8);
        source.write(0, &pattern)?;
        let checker = Client::connect(&engine, &addresses[0])?;
        Ok(Self { engine, source, sink, addresses, pattern, checker })
    }

    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// Each case has a new one, so that its count does not depend on which cases ran before.
    pub fn client(&self) -> Result<Client> {
        Client::connect(&self.engine, &self.addresses[0])
    }

    /// Prepares the words that some operations will touch, and then holds the network.
    pub fn prepare(&mut self, effect: Effect, words: usize) -> Result<()> {
        let len = 8 * words;
        self.sink.write(0, &vec![0; len])?;
        let contents = if effect == Effect::Write { &self.sink } else { &self.source };
        let Client { worker, peer, key } = &mut self.checker;
        worker.peer(*peer)?.put(key, 0, contents.span(..len)?).wait()?;
        harness::settle();
        Ok(())
    }

    /// Checks the words that were [prepared](Self::prepare), once the operations are complete.
    pub fn verify(&mut self, effect: Effect, words: usize) -> Result<()> {
        harness::release();
        let mut found = vec![0; 8 * words];
        if effect != Effect::ReadIntoSink {
            let Client { worker, peer, key } = &mut self.checker;
            worker.peer(*peer)?.get(key, 0, self.sink.span(..found.len())?).wait()?;
        }
        self.sink.read(0, &mut found)?;
        let is_right = match effect {
            Effect::Add => (1..=words as u64).flat_map(|word| (2 * word).to_ne_bytes()).eq(found),
            _ => found == self.pattern[..found.len()],
        };
        ensure!(is_right, "the data that arrived are wrong");
        Ok(())
    }
}

/// What some operations do to the first words of the key.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    /// They write the pattern over zeroes.
    Write,
    /// They read the pattern into the sink.
    ReadIntoSink,
    /// They fetch the pattern's words.
    Fetch,
    /// They fetch the pattern's words, and add the pattern to them.
    Add,
}
