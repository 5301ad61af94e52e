-- The layout of read-write locks and semaphores. Each holder's lease is the TTL
-- of its record, and the hash outlives them all. <base>:shares orders the
-- holders by expiry; its first member, USED, scores minus their total weight.
function shares()
  local USED = 'used'
  local layout, expiries = {}, {}

  local function member(id, claim)
    return id .. ' ' .. claim.weight .. ' ' .. claim.shape
  end

  local function index(id, claim, ms, ...)
    expiries[ms] = expiries[ms] or whole(now() / 1000 + ms)
    call('zadd', sharesKey, expiries[ms], member(id, claim), ...)
  end

  -- The index expires after the hash: a hash without one reads as a mutex.
  local function cover(ms, exactly)
    if exactly or call('pttl', key) < tonumber(ms) then
      call('pexpire', key, ms)
      call('pexpire', sharesKey, ms)
    end
  end

  function layout.seat(id, claim, ms, fresh)
    call('hset', key, id, '1')
    if fresh then
      index(id, claim, ms, '-' .. claim.weight, USED)
    else
      index(id, claim, ms)
      call('zincrby', sharesKey, '-' .. claim.weight, USED)
    end
    cover(ms, fresh)
  end

  function layout.vacate(id, claim)
    local held = call('hdel', key, id) == 1
    if call('exists', key, queueKey) == 0 then
      call('del', sharesKey)
      return held, true
    end
    local ttl = call('pttl', key)
    if ttl == -2 or call('zrem', sharesKey, member(id, claim)) == 1 and score(call('zincrby', sharesKey, claim.weight, USED)) >= 0 then
      call('del', sharesKey)
      return held
    end
    -- A long lease that has left must not keep the keys after the others die.
    local last = held and call('zrange', sharesKey, '-1', '-1', 'withscores')[2]
    local needed = last and math.max(score(last) - now() / 1000, 0) + 1000
    if needed and needed < ttl and not guessed then
      cover(whole(needed), true)
    end
    return held
  end

  function layout.left(id, claim)
    if call('hexists', key, id) == 0 then
      return nil
    end
    local left = call('pttl', base .. ':' .. id)
    if left <= 0 or not call('zscore', sharesKey, member(id, claim)) then
      needHere(base .. ':' .. id, sharesKey)
      return nil
    end
    return left
  end

  function layout.expire(id, claim, ms)
    call('pexpire', base .. ':' .. id, ms)
    index(id, claim, ms)
    cover(ms)
  end

  -- Drops lapsed holders. Returns the shape, the weight in use and the time to
  -- the next expiry, or nothing if no share is held.
  function layout.survey()
    while true do
      local first = call('zrange', sharesKey, '0', '1', 'withscores')
      if not first[3] then
        return nil
      end
      local id, weight, shape = match(first[3], '^(%S+) (%d+) (%S+)$')
      local left = call('pttl', base .. ':' .. id)
      if left == -2 and importing then -- The record may not have arrived yet.
        left = math.floor(score(first[4]) - now() / 1000) + 1000
      end
      if left > 0 and call('hexists', key, id) == 1 then
        return shape, -score(first[2]), left
      end
      layout.vacate(id, { weight = weight, shape = shape })
    end
  end

  return layout
end
