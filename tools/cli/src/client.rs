//! A connection to `bellpull serve`.

use anyhow::{Context, Result, bail, ensure};
use bellpull::internal::PeerExt;
use bellpull::{
    Engine, ErrorKind, Path, Peer, PeerId, PeerOptions, RemoteKey, Secret, Worker, WorkerOptions,
};

use crate::address::Address;
use crate::flags::{self, DeviceFlags};
use crate::{secret, serve};

/// The flags of `put`, `get` and `atomic`.
#[derive(clap::Args)]
pub struct ClientFlags {
    /// Where in the region, in bytes
    #[arg(long, value_name = "N", default_value = "0", value_parser = flags::size)]
    pub offset: usize,

    /// Reach the region by mapping it (p2p), by RDMA, or by a mapping if possible [default: auto]
    #[arg(long, ignore_case = true, value_parser = flags::path())]
    path: Option<Path>,

    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    device: DeviceFlags,
}

impl ClientFlags {
    pub fn connect(&self, address: &Address) -> Result<Client> {
        let secret = self.device.secret()?;
        Client::connect(&self.device.open(self.path)?, address, secret)
    }
}

pub struct Client {
    worker: Worker,
    id: PeerId,
    /// The key to the whole region.
    pub bytes: RemoteKey,
}

impl Client {
    pub fn connect(engine: &Engine, address: &Address, secret: Option<Secret>) -> Result<Self> {
        let mut options = PeerOptions::default();
        options.secret = secret;
        Self::connect_with(engine, address, &options)
    }

    pub fn connect_with(engine: &Engine, address: &Address, options: &PeerOptions) -> Result<Self> {
        let mut sizes = WorkerOptions::default();
        sizes.max_peers = 1;
        let mut worker = engine.worker_with(&sizes)?;
        let id = match worker.connect_with(&address.resolve()?[..], options) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let variable = secret::VARIABLE;
                bail!("{error}; give both ends the same --secret-file or {variable}, or neither")
            }
            connected => connected?,
        };
        let mut peer = worker.peer(id)?;
        let bytes = peer.look_up(serve::BYTES).context("cannot use the server's region")?;
        for (device, connection) in peer.devices().zip(peer.connections()) {
            tracing::info!("{}: {connection}", device.name());
        }
        tracing::info!("path: {}", peer.path(&bytes));
        Ok(Self { worker, id, bytes })
    }

    pub fn peer(&mut self) -> Result<Peer<'_>> {
        Ok(self.worker.peer(self.id)?)
    }

    /// The key for atomics, or why there can be none.
    pub fn words(&mut self) -> Result<Result<RemoteKey, String>> {
        let engine = self.worker.engine();
        if let Some(device) = engine.devices().next().filter(|_| !engine.has_atomics()) {
            return Ok(Err(format!("{} has no atomics", device.name())));
        }
        let len = self.bytes.len();
        match self.peer()?.look_up(serve::WORDS) {
            Ok(key) => Ok(Ok(key)),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            Err(_) if len < 8 => Ok(Err(format!("the region's {len} bytes hold no 8-byte word"))),
            Err(_) => Ok(Err("the server's device has no atomics".into())),
        }
    }

    /// The bytes from `offset` to the end of the region.
    pub fn room(&self, offset: usize) -> Result<usize> {
        let size = self.bytes.len();
        let room = size.checked_sub(offset);
        room.with_context(|| format!("offset {offset} is beyond the server's {size} bytes"))
    }

    pub fn check_fit(&self, offset: usize, len: usize) -> Result<()> {
        let size = self.bytes.len();
        ensure!(
            len <= self.room(offset)?,
            "{len} bytes at offset {offset} do not fit in the server's {size} bytes"
        );
        Ok(())
    }

    /// Runs `work`, which may overwrite the region's first `len` bytes, and then puts them back.
    pub fn preserving<T>(
        &mut self,
        len: usize,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (key, mut saved) = (self.bytes.clone(), vec![0u8; len]);
        self.peer()?.get(&key, 0, &mut saved[..]).wait().context("cannot read the region")?;
        let result = work(self);
        let mut peer = self.peer()?;
        let restored = peer.flush().and_then(|()| peer.put(&key, 0, &saved[..]).wait());
        let value = result?;
        restored.context("cannot put the region's bytes back").map(|()| value)
    }

    /// Waits until everything is in the server's memory, and says goodbye.
    pub fn close(mut self) -> Result<()> {
        Ok(self.worker.close(self.id)?)
    }
}
