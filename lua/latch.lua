-- A count-down latch: a hash of its count, the id that created it, and how
-- often it has been set again after opening. An open latch stays until it
-- expires, so that waiters can tell opened from expired.
local function latch()
  local LINGER = 10000
  local l = {}

  local function read()
    local fields = call('hmget', key, 'latch:count', 'latch:origin', 'latch:round')
    if not fields[1] and call('exists', key) == 1 then
      error('WRONGTYPE the hash is not a latch', 0)
    end
    return tonumber(fields[1]), fields[2], tonumber(fields[3])
  end

  -- A receipt makes a change happen once, however often its request comes.
  local function repeated()
    -- It writes, so that a WAIT after it covers the first request too.
    local left = call('pttl', key .. ':' .. owner)
    return left > 0 and call('pexpire', key .. ':' .. owner, whole(math.max(left, TOMBSTONE))) == 1
  end

  local function receipt(ms)
    call('set', key .. ':' .. owner, 'x', 'px', whole(math.max(ms or 0, TOMBSTONE)))
  end

  -- latchset: sets the count, unless one above zero is set.
  --   Terms    ms, and the count as the weight
  --   Keys     the latch, the request's receipt
  --   Replies  OK, or BUSY
  function l.latchset()
    if repeated() then
      return OK
    end
    local count, origin, round = read()
    if count and count > 0 then
      return BUSY
    end
    receipt()
    call('hset', key, 'latch:count', t.weight, 'latch:origin', origin or owner, 'latch:round', (round or 0) + 1)
    call('pexpire', key, t.ms)
    return OK
  end

  -- latchdown: takes one from the count, and announces a latch that opens. If it
  -- names a round, it counts only in that one, and its receipt lasts as long.
  --   Terms    other as "<origin>/<round>", or empty
  --   Keys     the latch, the request's receipt
  --   Replies  OK, or GONE
  function l.latchdown()
    if repeated() then
      return OK
    end
    local count, origin, round = read()
    local named = t.other and t.other ~= ''
    if not count or named and t.other ~= origin .. '/' .. whole(round) then
      return GONE
    end
    receipt(named and call('pttl', key))
    if count > 0 and call('hincrby', key, 'latch:count', '-1') == 0 then
      if call('pttl', key) < LINGER then
        call('pexpire', key, LINGER)
      end
      announce(t)
    end
    return OK
  end

  -- latchread: changes nothing.
  --   Keys     the latch
  --   Replies  {OK, count, round, origin}, or GONE
  function l.latchread()
    local count, origin, round = read()
    return count and { OK, count, round, origin } or GONE
  end

  return l
end
