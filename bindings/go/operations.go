package bellpull

// #include <bellpull.h>
import "C"

import "unsafe"

// Each operation is written once, as a function that waits if it has no place for a request.
type operation func(previous *C.uint64_t, request *C.bellpull_request) C.bellpull_status

func (op operation) wait() error {
	return call(func() C.bellpull_status { return op(nil, nil) })
}

func (op operation) fetch() (uint64, error) {
	var previous C.uint64_t
	err := call(func() C.bellpull_status { return op(&previous, nil) })
	return uint64(previous), err
}

func (op operation) start() (request Request, err error) {
	err = call(func() C.bellpull_status { return op(nil, &request.handle) })
	return request, err
}

// Put writes data at offset in the key's range, and waits until it is visible there.
func (p Peer) Put(key Key, offset int, data []byte) error {
	return p.put(key, offset, data).wait()
}

// StartPut is [Peer.Put] without the wait. The slice may be reused at once.
func (p Peer) StartPut(key Key, offset int, data []byte) (Request, error) {
	return p.put(key, offset, data).start()
}

func (p Peer) put(key Key, offset int, data []byte) operation {
	return func(_ *C.uint64_t, request *C.bellpull_request) C.bellpull_status {
		return C.bellpull_put(p.handle, key.handle, C.size_t(offset), unsafe.Pointer(&indexable(data)[0]), C.size_t(len(data)), request)
	}
}

// PutFrom is [Peer.Put] with no copy.
func (p Peer) PutFrom(key Key, offset int, from Span) error {
	return p.putFrom(key, offset, from).wait()
}

// StartPutFrom is [Peer.PutFrom] without the wait. The device reads the span until it is complete.
func (p Peer) StartPutFrom(key Key, offset int, from Span) (Request, error) {
	return p.putFrom(key, offset, from).start()
}

func (p Peer) putFrom(key Key, offset int, s Span) operation {
	return func(_ *C.uint64_t, request *C.bellpull_request) C.bellpull_status {
		return C.bellpull_put_from(p.handle, key.handle, C.size_t(offset), s.memory, s.offset, s.len, request)
	}
}

// Get fills into from offset in the key's range.
func (p Peer) Get(key Key, offset int, into []byte) error {
	return call(func() C.bellpull_status {
		return C.bellpull_get(p.handle, key.handle, C.size_t(offset), unsafe.Pointer(&indexable(into)[0]), C.size_t(len(into)))
	})
}

// GetInto is [Peer.Get] with no copy.
func (p Peer) GetInto(key Key, offset int, into Span) error {
	return p.getInto(key, offset, into).wait()
}

// StartGetInto is [Peer.GetInto] without the wait. The device writes the span until it is complete.
func (p Peer) StartGetInto(key Key, offset int, into Span) (Request, error) {
	return p.getInto(key, offset, into).start()
}

func (p Peer) getInto(key Key, offset int, s Span) operation {
	return func(_ *C.uint64_t, request *C.bellpull_request) C.bellpull_status {
		return C.bellpull_get_into(p.handle, key.handle, C.size_t(offset), s.memory, s.offset, s.len, request)
	}
}

// FetchAdd adds to the aligned 64-bit word at offset, wrapping, and returns what it held.
func (p Peer) FetchAdd(key Key, offset int, value uint64) (uint64, error) {
	return p.fetchAdd(key, offset, C.uint64_t(value)).fetch()
}

// StartFetchAdd is [Peer.FetchAdd] without the wait.
func (p Peer) StartFetchAdd(key Key, offset int, value uint64) (Request, error) {
	return p.fetchAdd(key, offset, C.uint64_t(value)).start()
}

func (p Peer) fetchAdd(key Key, offset int, value C.uint64_t) operation {
	return func(previous *C.uint64_t, request *C.bellpull_request) C.bellpull_status {
		return C.bellpull_fetch_add(p.handle, key.handle, C.size_t(offset), value, previous, request)
	}
}

// CompareSwap stores desired in the aligned 64-bit word at offset if it holds expected. Either way
// it returns what the word held.
func (p Peer) CompareSwap(key Key, offset int, expected, desired uint64) (uint64, error) {
	return p.compareSwap(key, offset, C.uint64_t(expected), C.uint64_t(desired)).fetch()
}

// StartCompareSwap is [Peer.CompareSwap] without the wait.
func (p Peer) StartCompareSwap(key Key, offset int, expected, desired uint64) (Request, error) {
	return p.compareSwap(key, offset, C.uint64_t(expected), C.uint64_t(desired)).start()
}

func (p Peer) compareSwap(key Key, offset int, expected, desired C.uint64_t) operation {
	return func(previous *C.uint64_t, request *C.bellpull_request) C.bellpull_status {
		return C.bellpull_compare_swap(p.handle, key.handle, C.size_t(offset), expected, desired, previous, request)
	}
}

// Request is an operation in flight. Either wait for it or close it.
type Request struct{ handle C.bellpull_request }

// Test makes progress, and tells whether [Request.Wait] would return at once.
func (r Request) Test() (bool, error) {
	var done C.bool
	err := call(func() C.bellpull_status { return C.bellpull_request_test(r.handle, &done) })
	return bool(done), err
}

// Wait waits for the operation, and closes the request. It returns what an atomic fetched, or 0.
func (r Request) Wait() (uint64, error) {
	var previous C.uint64_t
	err := call(func() C.bellpull_status { return C.bellpull_request_wait(r.handle, &previous) })
	return uint64(previous), err
}

// Close closes the request without waiting. Its operation goes on, and a flush waits for it.
func (r Request) Close() error {
	return call(func() C.bellpull_status { return C.bellpull_request_close(r.handle) })
}
