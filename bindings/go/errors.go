package bellpull

// #cgo pkg-config: bellpull
// #include <bellpull.h>
// #include <stdlib.h>
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"unsafe"
)

// The kinds of [Error], for [errors.Is].
var (
	ErrInvalidInput = kind(C.BELLPULL_ERR_INVALID_INPUT, "invalid input")
	ErrOutOfBounds  = kind(C.BELLPULL_ERR_OUT_OF_BOUNDS, "out of bounds")
	ErrMisaligned   = kind(C.BELLPULL_ERR_MISALIGNED, "misaligned atomic")
	ErrPermission   = kind(C.BELLPULL_ERR_PERMISSION_DENIED, "permission denied")
	ErrNotFound     = kind(C.BELLPULL_ERR_NOT_FOUND, "not found")
	ErrUnsupported  = kind(C.BELLPULL_ERR_UNSUPPORTED, "unsupported")
	ErrExhausted    = kind(C.BELLPULL_ERR_EXHAUSTED, "resources exhausted")
	ErrQueueFull    = kind(C.BELLPULL_ERR_QUEUE_FULL, "queue full")
	ErrMalformed    = kind(C.BELLPULL_ERR_MALFORMED, "malformed key")
	ErrForeignKey   = kind(C.BELLPULL_ERR_FOREIGN_KEY, "another peer's key")
	ErrRevoked      = kind(C.BELLPULL_ERR_REVOKED, "key revoked")
	ErrUnreachable  = kind(C.BELLPULL_ERR_UNREACHABLE, "peer unreachable")
	ErrPeerFailed   = kind(C.BELLPULL_ERR_PEER_FAILED, "peer failed")
	ErrPeerClosed   = kind(C.BELLPULL_ERR_PEER_CLOSED, "closed by the peer")
	ErrTimeout      = kind(C.BELLPULL_ERR_TIMED_OUT, "timed out")
	ErrDeviceFailed = kind(C.BELLPULL_ERR_DEVICE_FAILED, "device failed")
	ErrIO           = kind(C.BELLPULL_ERR_IO, "system error")
	ErrClosed       = kind(C.BELLPULL_ERR_BAD_HANDLE, "handle is zero or closed")
	ErrInternal     = kind(C.BELLPULL_ERR_INTERNAL, "internal error")
)

var kinds = map[C.bellpull_status]error{}

func kind(status C.bellpull_status, text string) error {
	kinds[status] = errors.New("bellpull: " + text)
	return kinds[status]
}

// Error is the failure of a call. Its text names the object, the numbers and the remedy.
type Error struct {
	// MayHaveApplied tells whether the operation may have changed the target all the same, or may
	// yet. If not, it is safe to repeat.
	MayHaveApplied bool

	kind    error
	message string
}

func (e *Error) Error() string { return "bellpull: " + e.message }

// Unwrap returns its kind, such as [ErrTimeout].
func (e *Error) Unwrap() error { return e.kind }

func refusal(kind error, format string, arguments ...any) error {
	return &Error{kind: kind, message: fmt.Sprintf(format, arguments...)}
}

// call makes one C call. The reason for a failure is the thread's, so the goroutine stays on it.
func call(function func() C.bellpull_status) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	status := function()
	if status == C.BELLPULL_OK {
		return nil
	}
	return &Error{
		MayHaveApplied: bool(C.bellpull_error_may_have_applied()),
		kind:           kinds[status],
		message:        C.GoString(C.bellpull_error_message()),
	}
}

// callWith is call with a string, which C would cut short at a NUL.
func callWith(text string, function func(*C.char) C.bellpull_status) error {
	if strings.ContainsRune(text, 0) {
		return refusal(ErrInvalidInput, "%q has a NUL in it", text)
	}
	copied := C.CString(text)
	defer C.free(unsafe.Pointer(copied))
	return call(func() C.bellpull_status { return function(copied) })
}

// indexable lets even an empty slice be lent to C as &s[0]. Given any other spelling, cgo checks
// the whole object that holds the slice, and panics if that has a pointer in it.
func indexable[T any](elements []T) []T {
	if len(elements) == 0 {
		return make([]T, 1)
	}
	return elements
}
