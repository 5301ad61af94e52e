// Command client serves a peer.Peer on its standard input and output.
package main

import (
	"log"
	"net/rpc"
	"os"

	"github.com/leasehold/leasehold/conformance/compat/peer"
)

func main() {
	if err := rpc.Register(new(peer.Peer)); err != nil {
		log.Fatal(err)
	}
	rpc.ServeConn(peer.Pipes{Reader: os.Stdin, WriteCloser: os.Stdout})
}
