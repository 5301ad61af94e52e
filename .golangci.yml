version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - gocritic
    - misspell
    - nolintlint
    - revive
    - testifylint
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    errcheck:
      # These log their own failures, so that they can be deferred.
      exclude-functions:
        - (*github.com/leasehold/leasehold.Hold).Unlock
        - (*github.com/leasehold/leasehold.Mutex).Unlock
        - (*github.com/leasehold/leasehold.MultiMutex).Unlock
        - (*github.com/leasehold/leasehold.RWMutex).Unlock
        - (*github.com/leasehold/leasehold.RWMutex).RUnlock
        - (*github.com/leasehold/leasehold.Semaphore).Release
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      enable-default-rules: true
      rules:
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T,testing.TB"
    testifylint:
      disable:
        - require-error
  exclusions:
    presets:
      - std-error-handling
formatters:
  enable:
    - gofmt
