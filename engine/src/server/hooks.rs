//! A server whose owner vets each client, and hears when it has gone.

use std::collections::HashMap;

use bellpull_base::contain_panic;

use super::{Server, Service, tidy};
use crate::{Error, Event, Incoming, Listener, PeerId, PeerOptions, Result, Worker, WorkerOptions};

struct Hooks<C, A, D> {
    on_connect: A,
    on_disconnect: D,
    /// What `on_connect` gave for each client.
    clients: HashMap<PeerId, C>,
}

impl Listener {
    /// As [`serve_with`](Self::serve_with), with a hook at each end of a client's stay.
    ///
    /// `on_connect` sees a client that knows the secret, before anything is created for it on a
    /// device. It gives a greeting for the client and a value of its own, or a reason to
    /// [refuse](Incoming::refuse) it. `on_disconnect` gets each such value back once, with the cause:
    /// when the client has gone, if it could not be accepted after all, or when the server stops.
    ///
    /// Both run on the server's thread, so other clients wait for them. A panic goes no further than
    /// its hook, and in `on_connect` it refuses the client.
    ///
    /// ```
    /// # use bellpull::{Access, Engine, EngineOptions, PeerOptions, WorkerOptions};
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// # let (memory, mut worker) = (engine.allocate(4096)?, engine.worker()?);
    /// // Each client gets a key of its own, which is revoked when it leaves.
    /// let server = engine.listen("127.0.0.1:0")?.serve_with_hooks(
    ///     &WorkerOptions::default(),
    ///     &PeerOptions::default(),
    ///     move |client| match client.greeting() {
    ///         b"reader" => {
    ///             let grant = memory.grant(.., Access::READ).map_err(|it| it.to_string())?;
    ///             Ok((grant.pack(), grant))
    ///         }
    ///         _ => Err("only readers may connect".to_owned()),
    ///     },
    ///     |grant, _why| drop(grant),
    /// )?;
    ///
    /// let mut options = PeerOptions::default();
    /// options.greeting = b"reader".into();
    /// let id = worker.connect_with(server.local_addr(), &options)?;
    /// let packed = worker.peer(id)?.greeting().to_vec();
    /// assert_eq!(worker.peer(id)?.unpack(&packed)?.access(), Access::READ);
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    #[doc(alias("ucp_listener_conn_handler_t", "ucp_err_handler_t"))]
    pub fn serve_with_hooks<C: Send + 'static>(
        self,
        worker: &WorkerOptions,
        peers: &PeerOptions,
        on_connect: impl FnMut(&Incoming) -> Result<(Vec<u8>, C), String> + Send + 'static,
        on_disconnect: impl FnMut(C, &Error) + Send + 'static,
    ) -> Result<Server> {
        self.serve_by(worker, peers, Hooks { on_connect, on_disconnect, clients: HashMap::new() })
    }
}

impl<C, A, D> Service for Hooks<C, A, D>
where
    C: Send + 'static,
    A: FnMut(&Incoming) -> Result<(Vec<u8>, C), String> + Send + 'static,
    D: FnMut(C, &Error) + Send + 'static,
{
    type Client = C;

    fn vet(&mut self, incoming: &Incoming, greeting: &mut Vec<u8>) -> Result<C, String> {
        let mut verdict = None;
        contain_panic(|| verdict = Some((self.on_connect)(incoming)));
        let (its_own, client) = verdict.ok_or("its hook panicked")??;
        *greeting = its_own;
        Ok(client)
    }

    fn on_accepted(&mut self, client: C, accepted: &Result<PeerId>) {
        match accepted {
            Ok(peer) => _ = self.clients.insert(*peer, client),
            Err(why) => contain_panic(|| (self.on_disconnect)(client, why)),
        }
    }

    fn handle(&mut self, worker: &mut Worker, event: Event) -> Result<()> {
        // A client that has failed has no queue pairs left, so nothing of its lands after the hook.
        if let Event::Disconnected(peer) = event
            && let Some(why) = worker.peer(peer)?.failure()
            && let Some(client) = self.clients.remove(&peer)
        {
            contain_panic(|| (self.on_disconnect)(client, why));
        }
        tidy(worker, event)
    }

    fn on_stopped(&mut self, why: &Error) {
        for (_, client) in self.clients.drain() {
            contain_panic(|| (self.on_disconnect)(client, why));
        }
    }
}
