package bellpull_test

import (
	"fmt"

	"bellpull"
)

// Errors are left unchecked here, for brevity.
func Example() {
	engine, _ := bellpull.Open(nil)
	defer engine.Close()
	memory, _ := engine.Allocate(4096, nil)
	defer memory.Close()
	grant, _ := memory.Grant(0, memory.Len(), bellpull.AccessRead|bellpull.AccessAtomic)
	defer grant.Close()
	grant.Publish("board")
	server, _ := engine.Serve("127.0.0.1:0", nil)
	defer server.Close()

	// The origin, which is usually another process.
	worker, _ := engine.NewWorker(nil)
	defer worker.Close()
	peer, _ := worker.Connect(fmt.Sprint("127.0.0.1:", server.Port()), nil)
	defer peer.Close()
	key, _ := peer.LookUp("board")
	defer key.Close()
	peer.FetchAdd(key, 0, 5)
	fmt.Println(peer.FetchAdd(key, 0, 1))
	// Output: 5 <nil>
}
