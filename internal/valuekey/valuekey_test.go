package valuekey_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	htmltemplate "html/template"
	"math"
	"math/big"
	randv1 "math/rand"
	"math/rand/v2"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

func valueKeyOf[T any](t *testing.T, v T) string {
	t.Helper()
	key, err := leasehold.ValueKey[T]()(v)
	require.NoError(t, err)
	return key
}

func requireDistinctKeys[T any](t *testing.T, values ...T) {
	t.Helper()
	seen := map[string]int{}
	for i, v := range values {
		key := valueKeyOf(t, v)
		require.NotContains(t, seen, key, "values %d and %d of type %T", seen[key], i, v)
		seen[key] = i
	}
}

type (
	keyOrder struct {
		keyAudit
		ID       uuid.UUID
		Items    []*keyItem
		Coupon   *string `json:"coupon,omitempty"`
		Note     sql.NullString
		Total    *big.Int
		Rate     float64
		From     netip.Addr
		Callback *url.URL
		Meta     map[string]any
		Raw      json.RawMessage
		Timeout  time.Duration
		Gift     bool
	}
	keyAudit struct{ created time.Time }
	keyItem  struct {
		SKU   string
		Count uint16
		Order *keyOrder
	}
	keyNode struct {
		next *keyNode
		n    int
	}
	keyDate time.Time
)

func newKeyOrder(t *testing.T) *keyOrder {
	o := &keyOrder{
		keyAudit: keyAudit{time.Unix(1_700_000_000, 5)},
		ID:       uuid.MustParse("f47ac10b-58cc-4372-a567-0e02b2c3d479"),
		Coupon:   ptr("TEN"),
		Note:     sql.NullString{String: "leave at the door", Valid: true},
		Total:    new(big.Int).Lsh(big.NewInt(3), 70),
		Rate:     0.19,
		From:     netip.MustParseAddr("2001:db8::1"),
		Raw:      json.RawMessage(`{"a":1}`),
		Timeout:  time.Minute,
	}
	o.Items = []*keyItem{{"tea", 2, o}, {"cup", 1, o}}
	require.NoError(t, json.Unmarshal([]byte(`{"a":[1,"x",null,true],"b":{"c":2.5},"d":"e"}`), &o.Meta))
	return o
}

// Replicas on different releases of the library must agree on a key.
func TestValueKeyIsTheSameInEveryProcess(t *testing.T) {
	require.Equal(t, "ef4b2a52caa7e7e7ed227ef94872db8457ece5a245b67645cea4072e938a2fce", valueKeyOf(t, newKeyOrder(t)))
}

func TestValueKeyCountsEveryField(t *testing.T) {
	orders := []*keyOrder{nil, newKeyOrder(t)}
	for _, change := range []func(*keyOrder){
		func(o *keyOrder) { o.created = o.created.Add(1) },
		func(o *keyOrder) { o.ID[15]++ },
		func(o *keyOrder) { o.Items[1].Count++ },
		func(o *keyOrder) { o.Items[1].Order = nil },
		func(o *keyOrder) { o.Items[0], o.Items[1] = o.Items[1], o.Items[0] },
		func(o *keyOrder) { o.Coupon = nil },
		func(o *keyOrder) { *o.Coupon = "" },
		func(o *keyOrder) { o.Note.Valid = false },
		func(o *keyOrder) { o.Total.Neg(o.Total) },
		func(o *keyOrder) { o.Rate = math.Nextafter(o.Rate, 1) },
		func(o *keyOrder) { o.From = o.From.WithZone("eth0") },
		func(o *keyOrder) { o.Callback = &url.URL{User: url.User("a")} },
		func(o *keyOrder) { o.Callback = &url.URL{User: url.User("b")} },
		func(o *keyOrder) { o.Meta["b"].(map[string]any)["c"] = 2.6 },
		func(o *keyOrder) { o.Raw[5] = '2' },
		func(o *keyOrder) { o.Timeout++ },
		func(o *keyOrder) { o.Gift = true },
	} {
		o := newKeyOrder(t)
		change(o)
		orders = append(orders, o)
	}
	requireDistinctKeys(t, orders...)
}

func TestValueKeyTellsApart(t *testing.T) {
	type hidden struct {
		Skipped   string `json:"-"`
		state     string
		sizeCache int32
		inner     map[string]any
	}
	requireDistinctKeys(t, hidden{}, hidden{Skipped: "a"}, hidden{state: "a"}, hidden{sizeCache: 1}, hidden{inner: map[string]any{"a": 1}})
	requireDistinctKeys(t, [2]string{"ab", "c"}, [2]string{"a", "bc"}, [2]string{"abc", ""}, [2]string{"", "abc"})
	requireDistinctKeys(t, "", "\xff", "\xfe", "\ufffd", "\x00")
	requireDistinctKeys(t, nil, []string{}, []string{""}, []string{"", ""})
	requireDistinctKeys(t, nil, []byte{}, []byte{0})
	requireDistinctKeys(t, [][]int{{1}, {2}}, [][]int{{1, 2}}, [][]int{{1, 2}, nil}, [][]int{{1, 2}, {}})
	requireDistinctKeys(t, nil, map[int]int{}, map[int]int{0: 0}, map[int]int{1: 2, 3: 4}, map[int]int{1: 4, 3: 2}, map[int]int{2: 1, 4: 3})
	requireDistinctKeys(t, map[*int]bool{ptr(1): true}, map[*int]bool{ptr(1): true, ptr(1): true})
	requireDistinctKeys(t, nil, new(*int), ptr(ptr(0)))
	requireDistinctKeys(t, 0, math.Copysign(0, -1), math.NaN(), math.Inf(1), math.Inf(-1), math.SmallestNonzeroFloat64)
	requireDistinctKeys(t, 0, 1, 1i, 1+1i)
	requireDistinctKeys[uint64](t, 1<<53, 1<<53+1, math.MaxUint64)
	requireDistinctKeys(t, time.Time{}, time.Unix(0, 0), time.Unix(1, 11), time.Unix(11, 1), time.Unix(1<<40, 0))
	requireDistinctKeys(t, nil, time.UTC, time.FixedZone("", 3600), time.FixedZone("", 7200), time.FixedZone("CET", 3600))
	requireDistinctKeys[any](t, nil, (*int)(nil), (*string)(nil), 1, int64(1), uint(1), 1.0, "1", time.Duration(1), []any{1}, []int{1},
		htmltemplate.HTML("1"), struct{}{}, struct{ A int }{1}, struct{ B int }{1})
	// Both packages are called rand.
	requireDistinctKeys[any](t, []randv1.Source{}, []rand.Source{},
		map[int]struct{ S *randv1.Source }{}, map[int]struct{ S *rand.Source }{})
}

func TestValueKeyIgnoresHowAValueIsKept(t *testing.T) {
	now, zone := time.Now(), time.FixedZone("east", 3600)
	require.Equal(t, valueKeyOf(t, keyAudit{now}), valueKeyOf(t, keyAudit{now.Round(0)}), "a monotonic reading")
	require.Equal(t, valueKeyOf[any](t, now), valueKeyOf[any](t, now.In(zone)), "a zone")
	require.Equal(t, valueKeyOf(t, keyDate(now)), valueKeyOf(t, keyDate(now.UTC())), "a type defined as time.Time")
	require.Equal(t, valueKeyOf(t, new(big.Int)), valueKeyOf(t, new(big.Int).Sub(big.NewInt(7), big.NewInt(7))))
	require.Equal(t, valueKeyOf(t, math.NaN()), valueKeyOf(t, math.Float64frombits(0xfff8_0000_0000_0000)))
	require.Equal(t, valueKeyOf(t, []int{1}), valueKeyOf(t, []int{1, 2}[:1]), "spare capacity")
	one := ptr(1)
	require.Equal(t, valueKeyOf(t, []*int{one, one}), valueKeyOf(t, []*int{ptr(1), ptr(1)}), "addresses")

	up, down := map[int]string{}, map[int]string{}
	for i := range 200 {
		up[i], down[199-i] = fmt.Sprint(i), fmt.Sprint(199-i)
	}
	require.Equal(t, valueKeyOf(t, up), valueKeyOf(t, down))
}

func TestValueKeyOfAProtobufMessage(t *testing.T) {
	// The shape that protoc-gen-go writes.
	type MessageState struct {
		_                 [0]func()
		atomicMessageInfo *func()
	}
	type message struct {
		state         MessageState
		Name          string
		unknownFields []byte
		sizeCache     int32
	}
	marshalled := &message{state: MessageState{atomicMessageInfo: new(func())}, Name: "a", sizeCache: 3}
	require.Equal(t, valueKeyOf(t, &message{Name: "a"}), valueKeyOf(t, marshalled))
	requireDistinctKeys(t, &message{Name: "a"}, &message{Name: "b"}, &message{Name: "a", unknownFields: []byte{1}})
}

func TestValueKeyOfCycles(t *testing.T) {
	chain := func(backTo int) *keyNode {
		nodes := []*keyNode{{n: 1}, {n: 2}, {n: 3}}
		nodes[0].next, nodes[1].next, nodes[2].next = nodes[1], nodes[2], nodes[backTo]
		return nodes[0]
	}
	ring, twin := chain(0), chain(0)
	require.Equal(t, valueKeyOf(t, ring), valueKeyOf(t, twin))
	requireDistinctKeys(t, chain(0), chain(1), chain(2))

	m, s := map[string]any{}, []any{nil}
	m["self"], s[0] = m, s
	requireDistinctKeys[any](t, m, s, map[string]any{"self": nil}, []any{nil})
}

func TestValueKeyRefusesATypeAtOnce(t *testing.T) {
	type request struct {
		Steps []struct{ done func() }
	}
	for want, declare := range map[string]func(){
		"func() from another, at valuekey_test.request.Steps.done": func() { leasehold.ValueKey[request]() },
		"one chan int":       func() { leasehold.ValueKey[map[chan int]string]() },
		"one uintptr":        func() { leasehold.ValueKey[map[string]*uintptr]() },
		"one unsafe.Pointer": func() { leasehold.ValueKey[[2]unsafe.Pointer]() },
		"at *http.Request":   func() { leasehold.ValueKey[*http.Request]() },
		"lazy protobuf":      func() { leasehold.ValueKey[struct{ XXX_lazyUnmarshalInfo *int }]() }, //nolint:revive // protoc-gen-go's name
	} {
		t.Run(want, func(t *testing.T) {
			defer func() {
				refusal, _ := recover().(error)
				require.ErrorIs(t, refusal, leasehold.ErrInvalid)
				require.ErrorContains(t, refusal, want)
			}()
			declare()
		})
	}
}

func TestValueKeyRefusesAValue(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var long *keyNode
	for range 100_000 {
		long = &keyNode{next: long}
	}
	// Small in memory, with 2^60 paths to its end.
	var doubling any = strings.Repeat("x", 1<<16)
	for range 60 {
		doubling = []any{doubling, doubling}
	}

	key := leasehold.ValueKey[any]()
	for want, v := range map[string]any{
		"one func()":      map[string]any{"then": func() {}},
		"in an interface": ctx,
		"levels deep":     long,
		"64 MiB":          doubling,
	} {
		got, err := key(v)
		require.ErrorIs(t, err, leasehold.ErrInvalid, want)
		require.ErrorContains(t, err, want)
		require.Empty(t, got)
	}
}

func TestValueKeyRefusesTwoTypesOfOneName(t *testing.T) {
	key := leasehold.ValueKey[any]()
	{
		type id int
		_, err := key(id(1))
		require.NoError(t, err)
	}
	type id int
	_, err := key(id(1))
	require.ErrorIs(t, err, leasehold.ErrInvalid)
	require.ErrorContains(t, err, "both called valuekey_test.id")
}

func TestValueKeyMatchesEqualityOfRandomValues(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var generate func(depth int) any
	generate = func(depth int) any {
		switch pick := random.IntN(3 + min(depth, 2)); pick {
		case 0:
			return nil
		case 1:
			return random.IntN(3)
		case 2:
			return strings.Repeat("\x02", random.IntN(3))
		case 3:
			list := []any{}
			for range random.IntN(3) {
				list = append(list, generate(depth-1))
			}
			return list
		}
		object := map[string]any{}
		for range random.IntN(3) {
			object[strings.Repeat("\x02", random.IntN(3))] = generate(depth - 1)
		}
		return object
	}

	key, keys, texts := leasehold.ValueKey[any](), map[string]string{}, map[string]string{}
	for range 5000 {
		v := generate(4)
		k, err := key(v)
		require.NoError(t, err)
		text := fmt.Sprintf("%#v", v)
		if _, seen := keys[text]; !seen {
			require.NotContains(t, texts, k, "%s has the key of %s", text, texts[k])
			keys[text], texts[k] = k, text
		}
		require.Equal(t, keys[text], k, text)
	}
	require.Greater(t, len(keys), 300)
}

func ptr[T any](v T) *T { return &v }
