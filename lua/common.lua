-- What the rest of the script shares. scripts.go joins the files of this folder into
-- one script, and docs/protocol.md describes the keys and the messages. The names
-- in capitals that no file defines come from Constants in internal/wire. mode, closed
-- and report come from primary.lua, importing from first.lua, and call from waiter.lua.
--
-- Redis runs all the text below on every call that first.lua and second.lua do not finish.
-- Parts that a free lock never needs are therefore modules: functions that use() runs at most once a call.

-- A node that is importing a slot refuses a command with several keys unless it
-- has them all. The client has seen that the old node has none of them.
if importing then
  call = function(command, ...)
    if command ~= 'exists' and command ~= 'del' then
      return redis.call(command, ...)
    end
    local count = 0
    for _, name in ipairs({ ... }) do
      count = count + redis.call(command, name)
    end
    return count
  end
end

-- A number as digits. Lua 5.4 refuses to format a fraction so.
local function whole(number)
  return format('%d', math.floor(number))
end

-- The operation in hand: the lock's hash, the stem of its other keys, the
-- owner that asks, and its terms (see dispatch.lua).
local key, base, owner, t
-- Its sorted sets of waiters and of shared holders.
local queueKey, sharesKey

-- Modules that other parts use before their text comes.
local queue, shares, redisson

local loaded = {}
local function use(module)
  local exports = loaded[module]
  if not exports then
    exports = module()
    loaded[module] = exports
  end
  return exports
end

-- Reads the server's clock in microseconds. Where TIME is denied, the expiry of a
-- key less its TTL is the time to the millisecond. If that is denied too, the
-- client's clock stands in, and guessed is set.
local guessed
local function readClock()
  local time = redis.pcall('time')
  if time[1] then
    return time[1] * 1000000 + time[2]
  end
  local probe = base .. ':clock'
  local expiry = redis.pcall('set', probe, '', 'px', '1000').ok and redis.pcall('pexpiretime', probe)
  redis.pcall('del', probe)
  guessed = type(expiry) ~= 'number'
  return guessed and ARGV[HEADER] * 1000 or (expiry - 1000) * 1000
end

-- The same, read once a call.
local clock
local function now()
  clock = clock or readClock()
  return clock
end

-- While a slot migrates, a key that seems absent may be on the other node.
-- Redis then refuses a command that names it with another.
local function needHere(...)
  redis.call('exists', key, ...)
end

-- A score as a number. miniredis's tonumber cannot read an exponent.
local function score(text)
  return text + 0
end

-- Every owner has a record at <base>:<id>, which expires with its place or its
-- lease. This is a new one for the terms in hand:
--   state token seq stamp since weight shape pid host \n label
-- The state is w (waits, or has a reservation), h (holds) or k (kept by MinHold).
local function newRecord(state, token)
  t.rest = t.rest or format('%s %s %s %s %s\n', ARGV[2], whole(now() / 1000), t.weight, t.shape, ARGV[4]) .. t.label
  return state .. ' ' .. token .. ' 0 ' .. t.rest
end

-- A layout says how holders sit in the hash. A claim is a weight and a shape.
--   seat(id, claim, ms, fresh)  adds a holder; fresh if the lock has no keys yet
--   vacate(id, claim)           removes one; says whether it was there, and true
--                               if it has seen that nobody waits
--   left(id, claim)             its remaining time, or nil if it does not hold
--   expire(id, claim, ms)       sets that time
-- In this one the only holder's lease is the hash's TTL.
local sole = {}

function sole.seat(id, _, ms)
  call('hset', key, id, '1')
  call('pexpire', key, ms)
end

function sole.vacate(id)
  return call('hdel', key, id) == 1
end

function sole.left(id)
  return call('hexists', key, id) == 1 and call('pttl', key) or nil
end

function sole.expire(id, _, ms)
  call('pexpire', key, ms)
  -- While a slot migrates the record may be on another node. The hash decides.
  redis.pcall('pexpire', base .. ':' .. id, ms)
end

local function layoutOf(claim)
  if claim.shape == MUTEX then
    return sole
  end
  return use(claim.redisson and redisson or shares)
end
