// Package valuekey hashes a Go value, so that equal values have the same key in
// every process. leasehold.ValueKey says what counts as equal.
package valuekey

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math/big"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"time"
)

// These bound the stack and the time that one value can take.
const (
	maxValueDepth = 10_000
	maxValueBytes = 64 << 20
)

// For returns the function that hashes a T, or an error if T has room for
// something that means nothing outside this process.
func For[T any]() (func(T) (string, error), error) {
	if err := checkKeyType(reflect.TypeFor[T]()); err != nil {
		return nil, err
	}
	types := new(dynamicTypes)
	return func(arg T) (string, error) {
		e := keyEncoder{types: types, buf: make([]byte, 0, 256)}
		if err := e.value(reflect.ValueOf(&arg).Elem(), 0); err != nil {
			return "", err
		}
		sum := sha256.Sum256(e.buf)
		return hex.EncodeToString(sum[:]), nil
	}, nil
}

func errNoValueKey(format string, args ...any) error {
	return fmt.Errorf("ValueKey cannot %s; write a Key of the fields that matter", fmt.Sprintf(format, args...))
}

// An InterfaceError refuses a type that was found in an interface.
type InterfaceError struct{ Err error }

func (e *InterfaceError) Error() string { return "in an interface: " + e.Err.Error() }

// checkKeyType refuses a type whose values mean nothing outside this process.
func checkKeyType(t reflect.Type) error {
	seen := map[reflect.Type]bool{}
	var check func(t reflect.Type, path string) error
	check = func(t reflect.Type, path string) error {
		if seen[t] {
			return nil
		}
		seen[t] = true
		switch t.Kind() {
		case reflect.Func, reflect.Chan, reflect.Uintptr, reflect.UnsafePointer:
			return errNoValueKey("tell one %s from another, at %s", t, path)
		case reflect.Map:
			if err := check(t.Key(), path); err != nil {
				return err
			}
			fallthrough
		case reflect.Pointer, reflect.Slice, reflect.Array:
			return check(t.Elem(), path)
		case reflect.Struct:
			for _, f := range layoutOf(t).fields {
				if f.Name == "XXX_lazyUnmarshalInfo" {
					return errNoValueKey("read lazy protobuf fields, which change as they are used, at %s", path)
				}
				if err := check(f.Type, path+"."+f.Name); err != nil {
					return err
				}
			}
		}
		return nil
	}
	return check(t, t.String())
}

// A structLayout says what a struct's value is: some of its fields, or a text.
type structLayout struct {
	fields []reflect.StructField
	text   func(pointer reflect.Value) string
}

var structLayouts sync.Map // reflect.Type → *structLayout

func layoutOf(t reflect.Type) *structLayout {
	if known, ok := structLayouts.Load(t); ok {
		return known.(*structLayout)
	}
	l := &structLayout{}
	// These keep one value in many ways, which depend on the process's clock,
	// its zone and its word size.
	textAs(l, t, func(at *time.Time) string { return fmt.Sprint(at.Unix(), at.Nanosecond()) })
	textAs(l, t, func(zone *time.Location) string { return zone.String() + time.Unix(0, 0).In(zone).Format(" -070000") })
	textAs(l, t, func(n *big.Int) string { return n.Text(16) })
	if l.text == nil {
		l.fields = slices.DeleteFunc(fieldsOf(t), func(f reflect.StructField) bool {
			return f.Name == "_" || f.Type.Size() == 0 || isProtobufCache(t, f)
		})
	}
	structLayouts.Store(t, l)
	return l
}

func fieldsOf(t reflect.Type) []reflect.StructField {
	fields := make([]reflect.StructField, t.NumField())
	for i := range fields {
		fields[i] = t.Field(i)
	}
	return fields
}

// textAs gives l the text if t is S, or is defined as S: type Date time.Time.
func textAs[S any](l *structLayout, t reflect.Type, text func(*S) string) {
	if to := reflect.TypeFor[*S](); reflect.PointerTo(t).ConvertibleTo(to) {
		l.text = func(pointer reflect.Value) string { return text(pointer.Convert(to).Interface().(*S)) }
	}
}

// isProtobufCache reports whether f is one of the fields of a generated message
// that change when it is merely marshalled or logged.
func isProtobufCache(t reflect.Type, f reflect.StructField) bool {
	if first := t.Field(0); first.Name == "state" && first.Type.Name() == "MessageState" && first.Type.Kind() == reflect.Struct {
		if _, generated := first.Type.FieldByName("atomicMessageInfo"); generated {
			return f.Name == "state" || f.Name == "sizeCache"
		}
	}
	return f.Name == "XXX_sizecache"
}

// dynamicTypes names the types that one Key has met in interfaces.
type dynamicTypes struct {
	names sync.Map // reflect.Type → string
	types sync.Map // string → reflect.Type
}

func (d *dynamicTypes) name(t reflect.Type) (string, error) {
	if name, ok := d.names.Load(t); ok {
		return name.(string), nil
	}
	if err := checkKeyType(t); err != nil {
		return "", &InterfaceError{err}
	}
	name := t.String() + packagesOf(t)
	// Types declared inside different functions can share both name and package.
	if first, _ := d.types.LoadOrStore(name, t); first != t {
		return "", errNoValueKey("tell apart two types that are both called %s", t)
	}
	d.names.Store(t, name)
	return name, nil
}

// packagesOf lists the import paths that Type.String shortens.
func packagesOf(t reflect.Type) (paths string) {
	if t.Name() != "" {
		return " " + t.PkgPath()
	}
	switch t.Kind() {
	case reflect.Map:
		return packagesOf(t.Key()) + packagesOf(t.Elem())
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return packagesOf(t.Elem())
	case reflect.Struct:
		for _, f := range fieldsOf(t) {
			paths += " " + f.PkgPath + packagesOf(f.Type)
		}
	}
	return paths
}

// A keyEncoder writes a value so that, given its type, no encoding is the start
// of another. A change to the encoding splits locks during a rolling deploy.
type keyEncoder struct {
	types  *dynamicTypes
	buf    []byte
	hashed int               // bytes that buf now holds only the hash of
	open   map[reference]int // the references being followed, and their depths
}

// A reference identifies a pointer, slice or map.
type reference struct {
	typ     reflect.Type
	address uintptr
	length  int
}

// What a pointer, slice, map or interface starts with.
const (
	markNil = iota
	markValue
	markCycle
)

func (e *keyEncoder) number(n int64) { e.buf = binary.AppendVarint(e.buf, n) }

func (e *keyEncoder) text(s string) {
	e.number(int64(len(s)))
	e.buf = append(e.buf, s...)
}

// value writes v, which is addressable and of a type that checkKeyType accepts.
func (e *keyEncoder) value(v reflect.Value, depth int) error {
	if depth > maxValueDepth {
		return errNoValueKey("follow a value more than %d levels deep", maxValueDepth)
	}
	var err error
	switch kind := v.Kind(); {
	case kind == reflect.String:
		e.text(v.String())
	case kind == reflect.Bool:
		e.text(strconv.FormatBool(v.Bool()))
	case v.CanInt():
		e.number(v.Int())
	case v.CanUint():
		e.buf = binary.AppendUvarint(e.buf, v.Uint())
	case v.CanFloat(): // as text, since the bits of a NaN depend on the processor
		e.text(strconv.FormatFloat(v.Float(), 'x', -1, 64))
	case v.CanComplex():
		e.text(strconv.FormatComplex(v.Complex(), 'x', -1, 128))
	case kind == reflect.Array:
		err = e.elements(v, depth+1)
	case kind == reflect.Struct:
		err = e.fields(v, depth+1)
	case v.IsNil():
		e.number(markNil)
	case kind == reflect.Interface:
		err = e.dynamic(v.Elem(), depth+1)
	default:
		err = e.follow(v, depth+1)
	}
	if err == nil && e.hashed+len(e.buf) > maxValueBytes {
		return errNoValueKey("take a value of more than %d MiB", maxValueBytes>>20)
	}
	return err
}

func (e *keyEncoder) elements(v reflect.Value, depth int) error {
	e.number(int64(v.Len()))
	if v.Type().Elem().Kind() == reflect.Uint8 {
		e.buf = append(e.buf, v.Bytes()...)
		return nil
	}
	for i := range v.Len() {
		if err := e.value(v.Index(i), depth); err != nil {
			return err
		}
	}
	return nil
}

func (e *keyEncoder) fields(v reflect.Value, depth int) error {
	l := layoutOf(v.Type())
	if l.text != nil {
		e.text(l.text(v.Addr()))
	}
	for _, f := range l.fields {
		field := v.Field(f.Index[0])
		if !f.IsExported() { // reflect lets it be copied only by way of its address
			field = reflect.NewAt(f.Type, field.Addr().UnsafePointer()).Elem()
		}
		if err := e.value(field, depth); err != nil {
			return err
		}
	}
	return nil
}

func (e *keyEncoder) dynamic(v reflect.Value, depth int) error {
	name, err := e.types.name(v.Type())
	if err != nil {
		return err
	}
	e.number(markValue)
	e.text(name)
	return e.copyOf(v, depth)
}

// copyOf is value for a v that is not addressable.
func (e *keyEncoder) copyOf(v reflect.Value, depth int) error {
	addressable := reflect.New(v.Type()).Elem()
	addressable.Set(v)
	return e.value(addressable, depth)
}

// follow writes the hash of what a pointer, slice or map refers to. One that
// leads back to an enclosing value, as an item does to its order, is written as
// that value's depth.
func (e *keyEncoder) follow(v reflect.Value, depth int) (err error) {
	ref := reference{typ: v.Type(), address: uintptr(v.UnsafePointer())}
	if v.Kind() == reflect.Slice {
		ref.length = v.Len()
	}
	if enclosing, ok := e.open[ref]; ok {
		e.number(markCycle)
		e.number(int64(enclosing))
		return nil
	}
	if e.open == nil {
		e.open = map[reference]int{}
	}
	e.open[ref] = depth
	defer delete(e.open, ref)

	e.number(markValue)
	start := len(e.buf)
	switch v.Kind() {
	case reflect.Pointer:
		err = e.value(v.Elem(), depth)
	case reflect.Slice:
		err = e.elements(v, depth)
	default:
		err = e.entries(v, depth)
	}
	sum := e.cut(start)
	e.buf = append(e.buf, sum[:]...)
	return err
}

// entries writes the hashes of a map's entries, in order.
func (e *keyEncoder) entries(v reflect.Value, depth int) error {
	sums := make([][sha256.Size]byte, 0, v.Len())
	for key, value := range v.Seq2() {
		start := len(e.buf)
		for _, half := range []reflect.Value{key, value} {
			if err := e.copyOf(half, depth); err != nil {
				return err
			}
		}
		sums = append(sums, e.cut(start))
	}
	slices.SortFunc(sums, func(a, b [sha256.Size]byte) int { return bytes.Compare(a[:], b[:]) })
	for _, sum := range sums {
		e.buf = append(e.buf, sum[:]...)
	}
	return nil
}

// cut takes back what was written from start on, and returns its hash.
func (e *keyEncoder) cut(start int) [sha256.Size]byte {
	sum := sha256.Sum256(e.buf[start:])
	e.hashed += len(e.buf) - start
	e.buf = e.buf[:start]
	return sum
}
