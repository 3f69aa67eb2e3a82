package bellpull

// #include <bellpull.h>
// #include <stdlib.h>
import "C"

import (
	"math"
	"slices"
	"strings"
	"time"
	"unsafe"
)

// Engine is an open device, from which memory, listeners and workers are made.
type Engine struct {
	handle C.bellpull_engine
	device string
}

// Version returns the version of the libbellpull that is loaded, such as "0.1.0".
func Version() string { return C.GoString(C.bellpull_version()) }

// Settings are path settings, such as {"traffic-class": "106"}. They are named as the flags in
// `bellpull bench --help` are.
type Settings map[string]string

func (s Settings) list() string {
	var items []string
	for name, value := range s {
		items = append(items, name+"="+value)
	}
	slices.Sort(items)
	// C would stop at a NUL, and accept what came before it.
	return strings.ReplaceAll(strings.Join(items, ","), "\x00", `\0`)
}

// Options say how to open an [Engine]. The environment's BELLPULL_ variables fill what is zero.
type Options struct {
	// Device is a name such as "mlx5_0" or "soft". By default, it is the first usable of a NIC,
	// rxe and "soft".
	Device string
	// Path is how peers on this host are reached: "auto", "p2p" (a mapping) or "rdma".
	Path string
	// Settings are those of all its connections.
	Settings Settings
	// Timeout is how long a peer may leave work unanswered before it has failed: 5 s by default.
	Timeout time.Duration
	// RequireHardware refuses every device that is not a NIC.
	RequireHardware bool
}

// Open opens an engine. The options may be nil.
func Open(options *Options) (engine Engine, err error) {
	given := orZero(options)
	if strings.ContainsRune(given.Device+given.Path, 0) || given.Timeout < 0 {
		return engine, refusal(ErrInvalidInput, "%+v has a NUL or a negative timeout", given)
	}
	c := C.bellpull_engine_options{
		size:       C.sizeof_bellpull_engine_options,
		device:     optional(given.Device),
		path:       optional(given.Path),
		settings:   optional(given.Settings.list()),
		timeout_ms: C.uint32_t(min(math.Ceil(given.Timeout.Seconds()*1000), math.MaxUint32)),
		flags:      flag(given.RequireHardware, C.BELLPULL_ENGINE_REQUIRE_HARDWARE),
	}
	defer C.free(unsafe.Pointer(c.device))
	defer C.free(unsafe.Pointer(c.path))
	defer C.free(unsafe.Pointer(c.settings))
	var handle C.bellpull_engine
	var device *C.char
	err = call(func() C.bellpull_status {
		if status := C.bellpull_engine_open(&c, &handle); status != C.BELLPULL_OK {
			return status
		}
		return C.bellpull_engine_device(handle, &device)
	})
	return Engine{handle, C.GoString(device)}, err
}

// Device returns the name of the device that it has opened.
func (e Engine) Device() string { return e.device }

// Close closes the engine. What was made from it goes on working, and the device closes with the
// last of that.
func (e Engine) Close() error {
	return call(func() C.bellpull_status { return C.bellpull_engine_close(e.handle) })
}

// Listener is a TCP socket on which peers connect.
type Listener struct {
	handle C.bellpull_listener
	port   C.uint16_t
}

// ListenOptions say how to listen.
type ListenOptions struct {
	// Secret is what clients must prove they know. It never crosses the wire. Without one, whoever
	// can reach the address can use every key that is published.
	Secret string
}

// Listen listens on an address such as "127.0.0.1:7471", for [Worker.Accept]. Port 0 picks a free
// one. The options may be nil.
func (e Engine) Listen(address string, options *ListenOptions) (Listener, error) {
	return e.listen(address, orZero(options), 0)
}

// Serve is [Engine.Listen] for a target that only publishes memory: every client is accepted in
// the background, and freed when it has gone.
func (e Engine) Serve(address string, options *ListenOptions) (Listener, error) {
	return e.listen(address, orZero(options), C.BELLPULL_LISTEN_SERVE)
}

func (e Engine) listen(address string, options ListenOptions, flags C.uint32_t) (Listener, error) {
	c := C.bellpull_listen_options{
		size:       C.sizeof_bellpull_listen_options,
		secret:     unsafe.Pointer(optional(options.Secret)),
		secret_len: C.uint32_t(len(options.Secret)),
		flags:      flags,
	}
	defer C.free(c.secret)
	var l Listener
	err := callWith(address, func(address *C.char) C.bellpull_status {
		if status := C.bellpull_listen(e.handle, address, &c, &l.handle); status != C.BELLPULL_OK {
			return status
		}
		return C.bellpull_listener_port(l.handle, &l.port)
	})
	return l, err
}

// Port returns the TCP port that it is bound to.
func (l Listener) Port() int { return int(l.port) }

// Close stops listening. Clients that it serves are disconnected, and accepted peers are not.
func (l Listener) Close() error {
	return call(func() C.bellpull_status { return C.bellpull_listener_close(l.handle) })
}

func orZero[T any](options *T) (given T) {
	if options != nil {
		given = *options
	}
	return given
}

// optional copies text to C's heap, where a struct for C may point. Empty text is NULL.
func optional(text string) *C.char {
	if text == "" {
		return nil
	}
	return C.CString(text)
}

// count gives C a number that it will refuse in place of one that does not fit.
func count(number int) C.uint32_t { return C.uint32_t(min(uint64(number), math.MaxUint32)) }

func flag(set bool, bit C.uint32_t) C.uint32_t {
	if set {
		return bit
	}
	return 0
}
