package bellpull

// #include <bellpull.h>
import "C"

import (
	"reflect"
	"unsafe"
)

// Number is an element that atomics and accumulates work on.
type Number interface {
	~int8 | ~int16 | ~int32 | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~float32 | ~float64
}

// Reduce is how the target's value is combined with the origin's. These are MPI's operations.
type Reduce uint32

// The bitwise and logical operations are for integers only.
const (
	Sum        Reduce = C.BELLPULL_REDUCE_SUM     // Integers wrap.
	Product    Reduce = C.BELLPULL_REDUCE_PRODUCT // Integers wrap.
	Min        Reduce = C.BELLPULL_REDUCE_MIN     // A NaN yields to a number.
	Max        Reduce = C.BELLPULL_REDUCE_MAX     // A NaN yields to a number.
	And        Reduce = C.BELLPULL_REDUCE_AND
	Or         Reduce = C.BELLPULL_REDUCE_OR
	Xor        Reduce = C.BELLPULL_REDUCE_XOR
	LogicalAnd Reduce = C.BELLPULL_REDUCE_LOGICAL_AND
	LogicalOr  Reduce = C.BELLPULL_REDUCE_LOGICAL_OR
	LogicalXor Reduce = C.BELLPULL_REDUCE_LOGICAL_XOR
	Replace    Reduce = C.BELLPULL_REDUCE_REPLACE // A swap.
	NoOp       Reduce = C.BELLPULL_REDUCE_NO_OP   // An atomic read.
)

var types = [...]C.bellpull_type{
	reflect.Int8:    C.BELLPULL_TYPE_INT8,
	reflect.Int16:   C.BELLPULL_TYPE_INT16,
	reflect.Int32:   C.BELLPULL_TYPE_INT32,
	reflect.Int64:   C.BELLPULL_TYPE_INT64,
	reflect.Uint8:   C.BELLPULL_TYPE_UINT8,
	reflect.Uint16:  C.BELLPULL_TYPE_UINT16,
	reflect.Uint32:  C.BELLPULL_TYPE_UINT32,
	reflect.Uint64:  C.BELLPULL_TYPE_UINT64,
	reflect.Float32: C.BELLPULL_TYPE_FLOAT,
	reflect.Float64: C.BELLPULL_TYPE_DOUBLE,
}

func typeOf[T Number]() C.bellpull_type { return types[reflect.TypeOf(T(0)).Kind()] }

// Atomic combines the aligned element at offset with value, and returns what it was.
func Atomic[T Number](peer Peer, key Key, offset int, op Reduce, value T) (previous T, err error) {
	err = call(func() C.bellpull_status {
		return C.bellpull_atomic(peer.handle, key.handle, C.size_t(offset), typeOf[T](),
			C.bellpull_reduce(op), unsafe.Pointer(&value), unsafe.Pointer(&previous))
	})
	return previous, err
}

// Accumulate combines each element from the aligned offset on with its fellow in data. Each is
// updated atomically, though the whole is not.
func Accumulate[T Number](peer Peer, key Key, offset int, op Reduce, data []T) error {
	return accumulate(peer, key, offset, op, data, nil).wait()
}

// StartAccumulate is [Accumulate] with a request. It still makes the round trips that need the
// slice, which may then be reused.
func StartAccumulate[T Number](peer Peer, key Key, offset int, op Reduce, data []T) (Request, error) {
	return accumulate(peer, key, offset, op, data, nil).start()
}

// GetAccumulate is [Accumulate], and returns what the elements were.
func GetAccumulate[T Number](peer Peer, key Key, offset int, op Reduce, data []T) ([]T, error) {
	previous := make([]T, len(data))
	if err := accumulate(peer, key, offset, op, data, previous).wait(); err != nil {
		return nil, err
	}
	return previous, nil
}

func accumulate[T Number](peer Peer, key Key, offset int, op Reduce, data, previous []T) operation {
	return func(_ *C.uint64_t, request *C.bellpull_request) C.bellpull_status {
		return C.bellpull_accumulate(peer.handle, key.handle, C.size_t(offset), typeOf[T](),
			C.bellpull_reduce(op), unsafe.Pointer(&indexable(data)[0]), C.size_t(len(data)),
			unsafe.Pointer(unsafe.SliceData(previous)), request)
	}
}
