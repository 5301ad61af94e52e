// Package redisson tests that a Client made WithRedisson shares its locks with
// the real Redisson. The tests drive testdata/Peer.java, and need a JDK, Maven
// and redis-server. Without them they skip, or fail when CI is "true".
//
// The jars and classes are kept under leasehold-conformance in the user's cache
// directory.
package redisson
