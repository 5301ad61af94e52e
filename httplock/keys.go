package httplock

import (
	"fmt"
	"net/http"
)

// PathValue returns a rule's Key that is the wildcard of that name in the route.
// Only a routed request has one, so wrap the route's handler, not the router.
func PathValue(name string) func(*http.Request) (string, error) {
	return key("path value", name, (*http.Request).PathValue)
}

// Header returns a rule's Key that is the first header of that name.
func Header(name string) func(*http.Request) (string, error) {
	return key("header", name, func(r *http.Request, name string) string { return r.Header.Get(name) })
}

// Query returns a rule's Key that is the first URL query parameter of that name.
// It leaves the body unread.
func Query(name string) func(*http.Request) (string, error) {
	return key("query parameter", name, func(r *http.Request, name string) string { return r.URL.Query().Get(name) })
}

func key(place, name string, get func(*http.Request, string) string) func(*http.Request) (string, error) {
	insist(name != "", "the name of the "+place+" is empty; give it one")
	missing := missingError(fmt.Sprintf("the %s %q is missing or empty", place, name))
	return func(r *http.Request) (string, error) {
		if value := get(r, name); value != "" {
			return value, nil
		}
		return "", missing
	}
}

// A missingError holds nothing from the request, and is fit for the caller to see.
type missingError string

func (e missingError) Error() string { return string(e) }
