// Package conformance tests leasehold on real Redis processes: with replicas,
// under Sentinel, on a cluster and on a quorum. Each test here sets up one
// situation; package faultrun mixes them under load.
//
// The tests start their servers on loopback. LEASEHOLD_REDIS_SERVER names the
// binary, and the default is redis-server on PATH.
//
//	go test -race ./...
package conformance
