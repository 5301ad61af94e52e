module github.com/leasehold/leasehold/gocronlock

go 1.25.0

// Only a checkout follows this. Everyone else gets the version required below,
// so that must be a commit or tag that exists.
replace github.com/leasehold/leasehold => ../

require (
	github.com/go-co-op/gocron/v2 v2.23.2
	github.com/leasehold/leasehold v0.0.0-20270104154004-c4cce3648fca
	github.com/stretchr/testify v1.12.1
)

require (
	github.com/alicebob/miniredis/v2 v2.40.0 // indirect
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	github.com/google/uuid v1.6.0 // indirect
	github.com/jonboulle/clockwork v0.5.0 // indirect
	github.com/redis/go-redis/v9 v9.19.0 // indirect
	github.com/robfig/cron/v3 v3.0.1 // indirect
	github.com/yuin/gopher-lua v1.1.1 // indirect
	go.uber.org/atomic v1.11.0 // indirect
	go.yaml.in/yaml/v3 v3.0.5 // indirect
)
