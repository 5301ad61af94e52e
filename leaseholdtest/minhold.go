package leaseholdtest

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"reflect"
	"strings"

	"github.com/leasehold/leasehold"
)

// withoutMinHold returns a hold of the same lock whose Unlock frees it at once.
//
// The library has no call that gives up a MinHold, and a test helper is no reason
// to add one. So the hold is handed over, and resumed from a ticket that does not
// mention it. If that fails, the hold comes back as it is.
func withoutMinHold(lock any, hold *leasehold.Hold) *leasehold.Hold {
	c := clientOf(reflect.ValueOf(lock))
	if c == nil {
		return hold
	}
	ticket, err := hold.HandOver(context.Background())
	if err != nil {
		return hold
	}
	_, resumed, err := c.Resume(context.Background(), dropMinHold(ticket))
	if err != nil {
		return hold
	}
	return resumed
}

// clientOf finds the Client among the fields of a lock, which never change.
func clientOf(lock reflect.Value) *leasehold.Client {
	if lock = reflect.Indirect(lock); lock.Kind() != reflect.Struct {
		return nil
	}
	for i := range lock.NumField() {
		switch field := lock.Field(i); {
		case field.Type() == reflect.TypeFor[*leasehold.Client]():
			return (*leasehold.Client)(field.UnsafePointer())
		case lock.Type().Field(i).Anonymous || field.Kind() == reflect.Struct:
			if c := clientOf(field); c != nil {
				return c
			}
		}
	}
	return nil
}

// dropMinHold edits a ticket, which is a version, a dot, and JSON in base64.
func dropMinHold(ticket string) string {
	version, encoded, _ := strings.Cut(ticket, ".")
	var fields map[string]json.RawMessage
	text, err := base64.RawURLEncoding.DecodeString(encoded)
	if err != nil || json.Unmarshal(text, &fields) != nil {
		return ticket
	}
	delete(fields, "MinHold")
	text, _ = json.Marshal(fields) // it has just been parsed
	return version + "." + base64.RawURLEncoding.EncodeToString(text)
}
