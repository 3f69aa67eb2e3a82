package bellpull_test

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"bellpull"
)

// The board of the Rust peer, which is bindings/c/examples/peer.rs.
const (
	counter, sums, word, greeting, answer, bulk, narrow = 0, 8, 24, 64, 128, 4096, 256
)

func must[T any](value T, err error) T {
	ok(err)
	return value
}

func ok(err error) {
	if err != nil {
		panic(err)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func fails(t *testing.T, kind, err error) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Errorf("got %v, want %v", err, kind)
	}
}

func same[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

// keep closes a handle when the test ends, and checks that a second close is refused.
func keep[T io.Closer](t *testing.T, handle T) T {
	t.Cleanup(func() {
		same(t, handle.Close(), nil)
		fails(t, bellpull.ErrClosed, handle.Close())
	})
	return handle
}

func connect(t *testing.T) (bellpull.Engine, bellpull.Peer, bellpull.Key) {
	address := os.Getenv("RUST_PEER")
	if address == "" {
		t.Fatal("this test needs the Rust peer: run `cargo xtask bindings`")
	}
	engine := keep(t, must(bellpull.Open(nil)))
	peer := keep(t, must(keep(t, must(engine.NewWorker(nil))).Connect(address, nil)))
	return engine, peer, keep(t, must(peer.LookUp("board")))
}

func TestKeys(t *testing.T) {
	_, peer, _ := connect(t)
	packed := must(hex.DecodeString(os.Getenv("RUST_PEER_KEY")))
	key, text := must(peer.Unpack(packed)), make([]byte, 15)
	same(t, key.Len(), 1<<20)
	ok(peer.Get(key, greeting, text))
	same(t, string(text), "hello from Rust")

	holder := &struct {
		pointer *testing.T
		bytes   [5]byte
	}{pointer: t}
	ok(peer.Get(key, greeting, holder.bytes[:]))
	same(t, string(holder.bytes[:]), "hello")

	ok(key.Close())
	fails(t, bellpull.ErrClosed, peer.Get(key, greeting, text))
	fails(t, bellpull.ErrClosed, peer.Get(bellpull.Key{}, greeting, text))
	fails(t, bellpull.ErrMalformed, errorOf(peer.Unpack(nil)))
	fails(t, bellpull.ErrMalformed, errorOf(peer.Unpack(packed[1:])))
	fails(t, bellpull.ErrInvalidInput, errorOf(peer.LookUp("board\x00more")))
}

func TestTransfers(t *testing.T) {
	engine, peer, key := connect(t)
	data := bytes.Repeat([]byte("0123456789abc"), 20000)
	file := must(os.CreateTemp(t.TempDir(), ""))
	must(file.Write(data))
	source := keep(t, must(engine.Register(file, nil)))
	ok(file.Close())
	sink := keep(t, must(engine.Allocate(len(data), nil)))

	ok(peer.PutFrom(key, bulk, source.Span(0, 100)))
	must(must(peer.StartPutFrom(key, bulk+100, source.Span(100, len(data)-100))).Wait())
	ok(peer.GetInto(key, bulk, sink.Span(0, 7)))
	request := must(peer.StartGetInto(key, bulk+7, sink.Span(7, len(data)-7)))
	for !must(request.Test()) {
	}
	must(request.Wait())
	fails(t, bellpull.ErrClosed, errorOf(request.Wait()))
	same(t, bytes.Equal(must(io.ReadAll(io.NewSectionReader(sink, 0, 1<<30))), data), true)

	text := []byte("hello mars")
	ok(must(peer.StartPut(key, answer, text)).Close())
	clear(text)
	ok(peer.Fence())
	ok(peer.Put(key, answer+6, []byte("Rust")))
	ok(peer.Put(key, 0, nil))
	must(must(peer.StartFlush()).Wait())
	ok(peer.Flush())

	var failure *bellpull.Error
	same(t, errors.As(peer.Put(key, key.Len(), text), &failure) && !failure.MayHaveApplied, true)
	fails(t, bellpull.ErrOutOfBounds, peer.Put(key, -1, text))
	fails(t, bellpull.ErrOutOfBounds, peer.GetInto(key, 0, sink.Span(1, -1)))
	fails(t, bellpull.ErrOutOfBounds, errorOf(sink.ReadAt(text, -1)))
	fails(t, bellpull.ErrInvalidInput, errorOf(engine.Allocate(-1, nil)))
}

func TestAtomics(t *testing.T) {
	_, peer, key := connect(t)
	var tickets [400]atomic.Bool
	var adders sync.WaitGroup
	for adder := 0; adder < 4; adder++ {
		adders.Add(1)
		go func() {
			defer adders.Done()
			for count := 0; count < 50; count++ {
				request := must(peer.StartFetchAdd(key, counter, 1))
				same(t, tickets[must(peer.FetchAdd(key, counter, 1))].Swap(true), false)
				same(t, tickets[must(request.Wait())].Swap(true), false)
				fails(t, bellpull.ErrMisaligned, errorOf(peer.FetchAdd(key, 1, 1)))
			}
		}()
	}
	adders.Wait()
	same(t, must(peer.CompareSwap(key, word, 0, 7)), 0)
	same(t, must(must(peer.StartCompareSwap(key, word, 1, 9)).Wait()), 7)
	same(t, must(bellpull.Atomic(peer, key, word, bellpull.NoOp, uint64(0))), 7)

	must(must(bellpull.StartAccumulate(peer, key, sums, bellpull.Sum, []float64{1, 2})).Wait())
	before := must(bellpull.GetAccumulate(peer, key, sums, bellpull.Sum, []float64{1, 2}))
	same(t, slices.Equal(before, []float64{1.5, 3.5}), true)
	fails(t, bellpull.ErrInvalidInput, bellpull.Accumulate(peer, key, sums, bellpull.Xor, before))
}

// Each operation on -6 and 3, in each type: a wrong width, sign or operation changes a result.
func reductions[T bellpull.Number](t *testing.T, peer bellpull.Peer, key bellpull.Key) {
	a, b := T(0), T(3)
	a -= 6
	want := map[bellpull.Reduce]T{
		bellpull.Sum: a + b, bellpull.Product: a * b, bellpull.Min: min(a, b),
		bellpull.Max: max(a, b), bellpull.Replace: b, bellpull.NoOp: a,
	}
	if b/2 == 1 {
		want[bellpull.And], want[bellpull.Or], want[bellpull.Xor] = 2, a+1, a-1
		want[bellpull.LogicalAnd], want[bellpull.LogicalOr], want[bellpull.LogicalXor] = 1, 1, 0
	}
	for op, result := range want {
		ok(bellpull.Accumulate(peer, key, narrow, bellpull.Replace, []T{a}))
		same(t, must(bellpull.Atomic(peer, key, narrow, op, b)), a)
		same(t, must(bellpull.Atomic(peer, key, narrow, bellpull.NoOp, b)), result)
	}
}

func TestReductions(t *testing.T) {
	_, peer, key := connect(t)
	for _, each := range []func(*testing.T, bellpull.Peer, bellpull.Key){
		reductions[int8], reductions[int16], reductions[int32], reductions[int64],
		reductions[uint8], reductions[uint16], reductions[uint32], reductions[uint64],
		reductions[float32], reductions[float64],
	} {
		each(t, peer, key)
	}
}

func TestAccepting(t *testing.T) {
	engine := keep(t, must(bellpull.Open(&bellpull.Options{Path: "rdma"})))
	memory := keep(t, must(engine.Allocate(64, nil)))
	must(memory.WriteAt([]byte("mine"), 8))
	grant := keep(t, must(memory.Grant(8, 4, bellpull.AccessRead)))
	listener := keep(t, must(engine.Listen("127.0.0.1:0", &bellpull.ListenOptions{Secret: "a\x00b"})))
	address := fmt.Sprint("127.0.0.1:", listener.Port())
	target, origin := keep(t, must(engine.NewWorker(nil))), keep(t, must(engine.NewWorker(nil)))

	ended, cancel := context.WithCancel(context.Background())
	cancel()
	fails(t, context.Canceled, errorOf(target.Accept(ended, listener, nil)))
	wrong := &bellpull.PeerOptions{Secret: "a\x00c"}
	fails(t, bellpull.ErrPermission, errorOf(origin.Connect(address, wrong)))

	accepted := make(chan bellpull.Peer)
	go func() {
		accepted <- must(target.Accept(context.Background(), listener, &bellpull.PeerOptions{Depth: 8}))
	}()
	t.Cleanup(func() { (<-accepted).Close() })
	peer := keep(t, must(origin.Connect(address, &bellpull.PeerOptions{Secret: "a\x00b"})))

	key, text := keep(t, must(peer.Unpack(must(grant.Pack())))), make([]byte, 4)
	ok(peer.Get(key, 0, text[:2]))
	ok(keep(t, must(origin.Loopback())).Get(key, 2, text[2:]))
	same(t, string(text), "mine")
	fails(t, bellpull.ErrPermission, peer.Put(key, 0, text))
	same(t, must(memory.Load(8)), 0x656e696d)
	ok(memory.Store(8, 0x7372756f))
	ok(peer.Get(key, 0, text))
	same(t, string(text), "ours")
	ok(origin.Progress())
	ok(origin.Flush())
	fails(t, bellpull.ErrNotFound, errorOf(bellpull.Open(&bellpull.Options{Device: "none"})))
}

func TestOptions(t *testing.T) {
	open := func(mtu string) (bellpull.Engine, error) {
		settings := bellpull.Settings{"traffic-class": "106", "mtu": mtu}
		return bellpull.Open(&bellpull.Options{Device: "soft", Settings: settings})
	}
	fails(t, bellpull.ErrInvalidInput, errorOf(open("1500")))
	fails(t, bellpull.ErrInvalidInput, errorOf(open("1024\x00")))
	engine, address := keep(t, must(open("1024"))), os.Getenv("RUST_PEER")
	same(t, engine.Device(), "soft")
	same(t, strings.Count(bellpull.Version(), "."), 2)

	fails(t, bellpull.ErrInvalidInput, errorOf(engine.NewWorker(&bellpull.WorkerOptions{MaxPeers: -1})))
	worker := keep(t, must(engine.NewWorker(&bellpull.WorkerOptions{MaxPeers: 1})))
	fails(t, bellpull.ErrInvalidInput, errorOf(worker.Connect(address, &bellpull.PeerOptions{Depth: -1})))
	keep(t, must(worker.Connect(address, &bellpull.PeerOptions{QueuePairs: 2, Depth: 4})))
	fails(t, bellpull.ErrExhausted, errorOf(worker.Connect(address, nil)))
}

func TestClosingUnderUse(t *testing.T) {
	engine, _, _ := connect(t)
	worker := must(engine.NewWorker(nil))
	peer := keep(t, must(worker.Connect(os.Getenv("RUST_PEER"), nil)))
	key := keep(t, must(peer.LookUp("board")))
	var closes atomic.Int32
	var users sync.WaitGroup
	for user := 0; user < 4; user++ {
		users.Add(1)
		go func(patience int) {
			defer users.Done()
			var err error
			for count := 0; err == nil; count++ {
				if count == patience && worker.Close() == nil {
					closes.Add(1)
				}
				err = peer.Get(key, 0, make([]byte, 8))
				if count > 1<<20 {
					err = errors.New("the worker never closed")
				}
			}
			fails(t, bellpull.ErrClosed, err)
		}(20 + user)
	}
	users.Wait()
	same(t, closes.Load(), 1)
}
