// Package bellpull is one-sided remote memory access over RDMA.
//
// A target allocates [Memory] and grants a key to it. Any [Peer] with the [Key] can then put, get
// and update that memory, and the target does nothing more. With no NIC it runs on a software
// device. It needs cgo, and libbellpull where pkg-config can find it.
//
// The types are small handles, to be passed by value. Close each once, in any order. Using one
// that is zero or closed, or closing it again, gives [ErrClosed].
//
// Any goroutine may use any handle. Calls on one [Worker], its peers and its requests take turns,
// so give each busy goroutine a worker of its own. A call that waits gives up when its peer has
// been silent for [Options.Timeout].
//
// No slice is used after the call that it was given to has returned.
package bellpull
