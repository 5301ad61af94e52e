package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/examples/internal/demo"
	"github.com/leasehold/leasehold/httplock"
)

var payRule = leasehold.Rule[*http.Request]{
	Name: "order",
	Key:  httplock.PathValue("id"),
	Busy: "This order is being paid for. Try again shortly.",
	// Renewed while the handler runs, and free at most 3 seconds after a crash.
	Lease:   3 * time.Second,
	Options: []leasehold.LockOption{leasehold.Renewed()},
}

// serve is one service. It prints its URL, and runs until its standard input ends.
func serve(env *demo.Env, port string) error {
	mux := http.NewServeMux()
	mux.Handle("POST /orders/{id}/pay", httplock.Middleware(env.Locks, payRule)(http.HandlerFunc(pay)))

	listener, err := net.Listen("tcp", net.JoinHostPort("127.0.0.1", port))
	if err != nil {
		return err
	}
	server := &http.Server{Handler: mux}
	defer server.Close()
	go func() { _ = server.Serve(listener) }()
	fmt.Printf("http://%s\n", listener.Addr())
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

// pay sends its header at once, and then works for as long as the request says.
func pay(w http.ResponseWriter, r *http.Request) {
	takes, err := time.ParseDuration(r.FormValue("takes"))
	if err != nil {
		http.Error(w, "give a duration, as in ?takes=2s", http.StatusBadRequest)
		return
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_ = http.NewResponseController(w).Flush()
	if demo.Work(r.Context(), takes) != nil {
		fmt.Fprintln(w, "The payment was abandoned.")
		return
	}
	fmt.Fprintf(w, "Order %s is paid.\n", r.PathValue("id"))
}
