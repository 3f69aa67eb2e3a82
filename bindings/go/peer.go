package bellpull

// #include <bellpull.h>
// #include <stdlib.h>
import "C"

import (
	"context"
	"errors"
	"math"
	"unsafe"
)

// Worker has queues, and connections to any number of peers.
type Worker struct{ handle C.bellpull_worker }

// NewWorker creates a worker.
func (e Engine) NewWorker() (worker Worker, err error) {
	err = call(func() C.bellpull_status { return C.bellpull_worker_create(e.handle, &worker.handle) })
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

// ConnectOptions say how to connect.
type ConnectOptions struct {
	// Secret is the one that the listener requires.
	Secret string
	// QueuePairs is how many queue pairs large transfers are striped over: 1 by default.
	QueuePairs int
}

// Connect connects to a listener, at an address such as "server:7471". The options may be nil.
func (w Worker) Connect(address string, options *ConnectOptions) (peer Peer, err error) {
	given := orZero(options)
	c := C.bellpull_connect_options{
		size:        C.sizeof_bellpull_connect_options,
		secret:      unsafe.Pointer(optional(given.Secret)),
		secret_len:  C.uint32_t(len(given.Secret)),
		queue_pairs: C.uint32_t(min(uint64(given.QueuePairs), math.MaxUint32)),
	}
	defer C.free(c.secret)
	err = callWith(address, func(address *C.char) C.bellpull_status {
		return C.bellpull_connect(w.handle, address, &c, &peer.handle)
	})
	return peer, err
}

// Accept waits for the listener's next client. It gives up within 50 ms of the context's end, or
// of the closing of the listener or the worker. Other goroutines can use the worker meanwhile.
func (w Worker) Accept(ctx context.Context, listener Listener) (Peer, error) {
	var peer Peer
	for ctx.Err() == nil {
		if err := call(func() C.bellpull_status {
			return C.bellpull_accept(w.handle, listener.handle, 50, &peer.handle)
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
	return call(func() C.bellpull_status { return C.bellpull_peer_flush(p.handle) })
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
