package bellpull

// #include <bellpull.h>
// #include <stdlib.h>
import "C"

import (
	"context"
	"errors"
	"unsafe"
)

// Worker has queues, and connections to any number of peers.
type Worker struct{ handle C.bellpull_worker }

// WorkerOptions say how to create a [Worker].
type WorkerOptions struct {
	// MaxPeers is the most peers at once: 1024 by default.
	MaxPeers int
	// MaxOutstanding is the most requests in flight on the device, over all peers: 4096 by default.
	MaxOutstanding int
}

// NewWorker creates a worker. The options may be nil.
func (e Engine) NewWorker(options *WorkerOptions) (Worker, error) {
	given := orZero(options)
	c := C.bellpull_worker_options{
		size:            C.sizeof_bellpull_worker_options,
		max_peers:       count(given.MaxPeers),
		max_outstanding: count(given.MaxOutstanding),
	}
	var worker Worker
	err := call(func() C.bellpull_status { return C.bellpull_worker_create(e.handle, &c, &worker.handle) })
	return worker, err
}

// Progress does what can be done without waiting. Every call that waits does so too.
func (w Worker) Progress() error {
	return call(func() C.bellpull_status { return C.bellpull_worker_progress(w.handle) })
}

// Flush waits until every operation so far, to every peer, is complete.
func (w Worker) Flush() error {
	return call(func() C.bellpull_status { return C.bellpull_worker_flush(w.handle) })
}

// Close cuts its peers off, with whatever is in flight. To end in good order, close them first.
func (w Worker) Close() error {
	return call(func() C.bellpull_status { return C.bellpull_worker_close(w.handle) })
}

// Peer is one of a [Worker]'s connections.
//
// An operation is complete when it is visible in the target's memory and its result is here. Those
// in flight together are in no order, except that atomics apply as they were issued.
type Peer struct{ handle C.bellpull_peer }

// PeerOptions say how to connect to a [Peer], or accept one.
type PeerOptions struct {
	// Settings are those of its queue pairs. The engine's fill the rest.
	Settings Settings
	// Secret is the one that the listener requires. A side that accepts has no use for it.
	Secret string
	// QueuePairs is how many queue pairs large transfers are striped over: 1 by default, and at
	// most 16. The side that connects decides.
	QueuePairs int
	// Depth is that of each send queue, from 4 to 4096: 128 by default.
	Depth int
}

// lend returns them as C has them, and a function that frees that.
func (o PeerOptions) lend() (*C.bellpull_peer_options, func()) {
	c := &C.bellpull_peer_options{
		size:        C.sizeof_bellpull_peer_options,
		settings:    optional(o.Settings.list()),
		secret:      unsafe.Pointer(optional(o.Secret)),
		secret_len:  C.uint32_t(len(o.Secret)),
		queue_pairs: count(o.QueuePairs),
		depth:       count(o.Depth),
	}
	return c, func() {
		C.free(unsafe.Pointer(c.settings))
		C.free(c.secret)
	}
}

// Connect connects to a listener, at an address such as "server:7471". The options may be nil.
func (w Worker) Connect(address string, options *PeerOptions) (peer Peer, err error) {
	c, free := orZero(options).lend()
	defer free()
	err = callWith(address, func(address *C.char) C.bellpull_status {
		return C.bellpull_connect(w.handle, address, c, &peer.handle)
	})
	return peer, err
}

// Accept waits for the listener's next client. It gives up within 50 ms of the context's end, or
// of the closing of the listener or the worker. Other goroutines can use the worker meanwhile. The
// options may be nil.
func (w Worker) Accept(ctx context.Context, listener Listener, options *PeerOptions) (Peer, error) {
	c, free := orZero(options).lend()
	defer free()
	var peer Peer
	for ctx.Err() == nil {
		if err := call(func() C.bellpull_status {
			return C.bellpull_accept(w.handle, listener.handle, 50, c, &peer.handle)
		}); !errors.Is(err, ErrTimeout) {
			return peer, err
		}
	}
	return peer, ctx.Err()
}

// Loopback returns the worker's one connection to its own engine. The owner of some memory does
// its atomics through this, so that they are atomic against other peers' on any device.
func (w Worker) Loopback() (peer Peer, err error) {
	err = call(func() C.bellpull_status { return C.bellpull_loopback(w.handle, &peer.handle) })
	return peer, err
}

// Flush waits until every operation so far is complete.
func (p Peer) Flush() error {
	return operation(p.flush).wait()
}

// StartFlush is [Peer.Flush] without the wait.
func (p Peer) StartFlush() (Request, error) {
	return operation(p.flush).start()
}

func (p Peer) flush(_ *C.uint64_t, request *C.bellpull_request) C.bellpull_status {
	return C.bellpull_peer_flush(p.handle, request)
}

// Fence makes every operation so far take effect before any later one.
func (p Peer) Fence() error {
	return call(func() C.bellpull_status { return C.bellpull_peer_fence(p.handle) })
}

// Close flushes the peer, and closes it whatever the result.
func (p Peer) Close() error {
	return call(func() C.bellpull_status { return C.bellpull_peer_close(p.handle) })
}

// Key is the right to use a range of a peer's memory, which is addressed by offset from 0. It
// works with any of the engine's workers that is connected to its owner.
type Key struct {
	handle C.bellpull_key
	len    C.size_t
}

// Unpack opens a key from the peer's [Grant.Pack]. It takes a TCP round trip, so keep the key.
func (p Peer) Unpack(packed []byte) (key Key, err error) {
	err = call(func() C.bellpull_status {
		return key.measure(C.bellpull_key_unpack(p.handle, unsafe.Pointer(&indexable(packed)[0]), C.size_t(len(packed)), &key.handle))
	})
	return key, err
}

// LookUp fetches and opens the key that the peer has published as name.
func (p Peer) LookUp(name string) (key Key, err error) {
	err = callWith(name, func(name *C.char) C.bellpull_status {
		return key.measure(C.bellpull_key_look_up(p.handle, name, &key.handle))
	})
	return key, err
}

func (k *Key) measure(opened C.bellpull_status) C.bellpull_status {
	if opened != C.BELLPULL_OK {
		return opened
	}
	return C.bellpull_key_len(k.handle, &k.len)
}

// Len returns the size of its range in bytes.
func (k Key) Len() int { return int(k.len) }

// Close closes the key. Operations that are in flight with it go on.
func (k Key) Close() error {
	return call(func() C.bellpull_status { return C.bellpull_key_close(k.handle) })
}
