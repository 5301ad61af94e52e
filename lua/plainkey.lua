-- The verbs on a plain key: the string that redsync, redislock, redis-py and
-- node-redlock set to a value of their own, with an expiry. Ours is the owner.
-- internal/plainkey sends these beside the verbs on the lock's hash.
local function plainKey()
  local p = {}

  -- Enough of the value to tell holders apart.
  local function holder()
    local value = call('get', key)
    return value and value:sub(1, 256)
  end

  -- It is in the key's cluster slot, unless the key has stray braces. A cluster may
  -- then refuse it, and a late request can keep the key for one lease.
  local function tombstone()
    return (match(key, '^[^{]*{[^}]+}') and key or '{' .. key .. '}') .. ':leasehold:' .. owner
  end

  -- renew: raises the time left to ms. With 0 it only checks.
  --   Replies  OK, or GONE
  function p.renew()
    if call('get', key) ~= owner then
      return GONE
    end
    if t.ttl > 0 then
      local left = call('pttl', key)
      call('pexpire', key, left > t.ttl and whole(left) or t.ms)
    end
    return OK
  end

  -- take: sets the key if it is free.
  --   Terms    ms
  --   Keys     the key, the owner's tombstone
  --   Replies  OK, or {OK, 0, 1} if the owner had it already
  --            {BUSY, ms left, 0, the holder's value}, or GONE after a tombstone
  function p.take()
    if redis.pcall('exists', tombstone()) == 1 then
      return GONE
    elseif not closed and not call('get', key) then -- On Kvrocks, SET NX replaces a key of another type.
      call('set', key, owner, 'px', t.ms)
      return OK
    elseif p.renew() == OK then
      return { OK, 0, 1 }
    end
    return { BUSY, call('pttl', key), 0, holder() or nil }
  end

  -- release: deletes the key if it is the owner's. With ms, it is kept for that long.
  --   Terms    ms; tombstone
  --   Replies  OK, or GONE
  function p.release()
    local held = call('get', key) == owner and call('del', key) == 1
    if held and t.ttl > 0 then
      call('set', key, owner .. ':kept', 'px', t.ms)
    end
    if t.tombstone then
      redis.pcall('set', tombstone(), 'x', 'px', TOMBSTONE)
    end
    return held and OK or GONE
  end

  -- inspect: replies as that of manage.lua does, with the value as the owner.
  function p.inspect()
    local value = holder()
    return value and { OK, 0, '', value, '1', whole(call('pttl', key)), '0', '' } or GONE
  end

  -- force: deletes the key if the owner is its value. A string that has no expiry
  -- may be anybody's data, and is left alone.
  --   Replies  OK, or GONE
  function p.force()
    if holder() ~= owner then
      return GONE
    elseif call('pttl', key) < 0 then
      error('WRONGTYPE the string is not a lock', 0)
    end
    call('del', key)
    return OK
  end

  return p
end

