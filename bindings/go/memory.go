package bellpull

/*
#include <bellpull.h>
#include <sys/mman.h>

static void unmap(void *start, size_t len, void *context) {
	(void)context;
	munmap(start, len);
}

static bellpull_status register_mapping(bellpull_engine engine, uintptr_t start, size_t len,
		uint32_t flags, bellpull_memory *memory) {
	bellpull_status status =
		bellpull_memory_register(engine, (void *)start, len, flags, unmap, NULL, memory);
	if (status != BELLPULL_OK)
		unmap((void *)start, len, NULL);
	return status;
}
*/
import "C"

import (
	"io"
	"os"
	"runtime"
	"syscall"
	"unsafe"
)

// Memory is local memory that the device can reach. No peer can until it is granted.
//
// It lies outside Go's heap, and a peer may write it at any moment. So it lends no slice, and is
// an [io.ReaderAt] and [io.WriterAt] instead.
type Memory struct {
	handle C.bellpull_memory
	len    int
}

// MemoryOptions say how to allocate or register [Memory].
type MemoryOptions struct {
	// Shared lets peers on this host map allocated memory, which is far faster than RDMA. Such a
	// peer can write all of it, whatever its key says.
	Shared bool
	// HugePages allocates it on huge pages, which the system must have reserved unless it is
	// shared. [Engine.Register] refuses it.
	HugePages bool
	// LockedAccumulate has peers accumulate into it under a lock. That suits long accumulates,
	// needs all three rights, and is not atomic against plain atomics.
	LockedAccumulate bool
}

func (o MemoryOptions) flags() C.uint32_t {
	return flag(o.Shared, C.BELLPULL_MEMORY_SHARED) | flag(o.HugePages, C.BELLPULL_MEMORY_HUGE_PAGES) |
		flag(o.LockedAccumulate, C.BELLPULL_MEMORY_LOCKED_ACCUMULATE)
}

// Allocate allocates size zeroed bytes. The options may be nil.
func (e Engine) Allocate(size int, options *MemoryOptions) (Memory, error) {
	if size < 0 {
		return Memory{}, refusal(ErrInvalidInput, "a size of %d", size)
	}
	var handle C.bellpull_memory
	if err := call(func() C.bellpull_status {
		return C.bellpull_memory_allocate(e.handle, C.size_t(size), orZero(options).flags(), &handle)
	}); err != nil {
		return Memory{}, err
	}
	return Memory{handle, size}, nil
}

// Register registers all of a file that is open for reading and writing. The file may be closed
// afterwards, but must not shrink. A NIC needs it to be in memory, as in /dev/shm or hugetlbfs.
//
// To use the same bytes as a slice, map the file with [syscall.Mmap]. A slice of Go's own cannot
// be registered, as the device would have to keep a Go pointer. The options may be nil.
func (e Engine) Register(file *os.File, options *MemoryOptions) (Memory, error) {
	info, err := file.Stat()
	if err != nil {
		return Memory{}, err
	}
	size := info.Size()
	mapping, _, errno := syscall.Syscall6(syscall.SYS_MMAP, 0, uintptr(size),
		syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED, file.Fd(), 0)
	runtime.KeepAlive(file)
	if errno != 0 {
		return Memory{}, refusal(ErrInvalidInput, "cannot map the %d bytes of %s: %v", size, file.Name(), errno)
	}
	var handle C.bellpull_memory
	if err := call(func() C.bellpull_status {
		flags := orZero(options).flags()
		return C.register_mapping(e.handle, C.uintptr_t(mapping), C.size_t(size), flags, &handle)
	}); err != nil {
		return Memory{}, err
	}
	return Memory{handle, int(size)}, nil
}

// Len returns its size in bytes.
func (m Memory) Len() int { return m.len }

// ReadAt copies out of it, as [io.ReaderAt] says. A put at the same moment can show in part.
func (m Memory) ReadAt(to []byte, offset int64) (int, error) {
	at := min(offset, int64(m.len))
	n := min(len(to), m.len-int(max(at, 0)))
	if err := call(func() C.bellpull_status {
		return C.bellpull_memory_read(m.handle, C.size_t(at), unsafe.Pointer(&indexable(to)[0]), C.size_t(n))
	}); err != nil {
		return 0, err
	}
	if n < len(to) {
		return n, io.EOF
	}
	return n, nil
}

// WriteAt copies into it: everything or, if that does not fit, nothing.
func (m Memory) WriteAt(from []byte, offset int64) (int, error) {
	if err := call(func() C.bellpull_status {
		return C.bellpull_memory_write(m.handle, C.size_t(offset), unsafe.Pointer(&indexable(from)[0]), C.size_t(len(from)))
	}); err != nil {
		return 0, err
	}
	return len(from), nil
}

// Load reads the aligned 64-bit word at offset whole, even while peers write it.
func (m Memory) Load(offset int) (uint64, error) {
	var value C.uint64_t
	err := call(func() C.bellpull_status { return C.bellpull_memory_load(m.handle, C.size_t(offset), &value) })
	return uint64(value), err
}

// Store writes the aligned 64-bit word at offset whole, after earlier writes. To update a word
// that peers update too, use an atomic through [Worker.Loopback].
func (m Memory) Store(offset int, value uint64) error {
	return call(func() C.bellpull_status {
		return C.bellpull_memory_store(m.handle, C.size_t(offset), C.uint64_t(value))
	})
}

// Close closes it. It is freed once its grants and its operations have ended too.
func (m Memory) Close() error {
	return call(func() C.bellpull_status { return C.bellpull_memory_close(m.handle) })
}

// Span is a range of [Memory], which the device reads or writes in place.
type Span struct {
	memory      C.bellpull_memory
	offset, len C.size_t
}

// Span returns size bytes of it at offset. The call that uses the span checks its bounds.
func (m Memory) Span(offset, size int) Span {
	return Span{m.handle, C.size_t(offset), C.size_t(size)}
}

// Access is what a key allows. Combine its rights with |.
type Access uint32

const (
	// AccessRead lets peers get.
	AccessRead Access = C.BELLPULL_ACCESS_READ
	// AccessWrite lets peers put.
	AccessWrite Access = C.BELLPULL_ACCESS_WRITE
	// AccessAtomic lets peers use atomics and accumulate. The range must be whole aligned 8-byte
	// words.
	AccessAtomic Access = C.BELLPULL_ACCESS_ATOMIC
)

// Grant is a range of [Memory] that peers with its key may use.
type Grant struct{ handle C.bellpull_grant }

// Grant makes a key to size bytes at offset. The device itself enforces the range and the rights.
func (m Memory) Grant(offset, size int, access Access) (grant Grant, err error) {
	s := m.Span(offset, size)
	err = call(func() C.bellpull_status {
		return C.bellpull_memory_grant(s.memory, s.offset, s.len, C.bellpull_access(access), &grant.handle)
	})
	return grant, err
}

// Pack returns the key as bytes, to send by any means to [Peer.Unpack].
func (g Grant) Pack() (packed []byte, err error) {
	var size C.size_t
	err = call(func() C.bellpull_status {
		if status := C.bellpull_grant_pack(g.handle, nil, 0, &size); status != C.BELLPULL_OK {
			return status
		}
		packed = make([]byte, size)
		return C.bellpull_grant_pack(g.handle, unsafe.Pointer(&indexable(packed)[0]), size, &size)
	})
	return packed, err
}

// Publish lets every connected peer look the key up by a name of 1 to 255 bytes.
func (g Grant) Publish(name string) error {
	return callWith(name, func(name *C.char) C.bellpull_status {
		return C.bellpull_grant_publish(g.handle, name)
	})
}

// Close revokes the key. After success, nothing more lands through it.
func (g Grant) Close() error {
	return call(func() C.bellpull_status { return C.bellpull_grant_close(g.handle) })
}
