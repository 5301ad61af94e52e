-- The layout of Redisson's read-write lock. The hash has a mode; a writer's
-- field ends in :write; a reader lives as long as one of its timeout keys.
function redisson()
  local SHAPE, WRITER = 'rwmutex:1000000000', 1000000000
  -- The value of our readers' timeout keys. Java's renewals can rewrite the TTL
  -- of those keys, so for our readers the record decides.
  local OURS = 'leasehold'
  -- Each check by a reader restores what a Java renewal has cut.
  local layout = { repairs = true }

  local function writes(claim)
    return claim.weight ~= '1'
  end

  local function timeout(id, level)
    local stem = key:find('{', 1, true) and key or '{' .. key .. '}'
    return stem .. ':' .. id .. ':rwlock_timeout:' .. level
  end

  function layout.field(id, claim)
    return writes(claim) and id .. ':write' or id
  end

  -- A reader's time left, or -2 if it has lapsed.
  function layout.remaining(reader)
    if call('get', timeout(reader.id, 1)) == OURS then
      return call('pttl', base .. ':' .. reader.id)
    end
    local left = call('pttl', base .. ':' .. reader.id)
    for level = 1, tonumber(reader.depth) do
      left = math.max(left, call('pttl', timeout(reader.id, level)))
    end
    return left
  end

  -- Drops lapsed readers and fits the hash's TTL to the living. Returns the
  -- time to the first expiry, or nil if nobody is left.
  local function sweep(readers)
    local first, last
    for _, reader in ipairs(readers) do
      local left = layout.remaining(reader)
      if left > 0 then
        first, last = math.min(first or left, left), math.max(last or left, left)
      else
        call('hdel', key, reader.id)
        call('del', timeout(reader.id, 1))
      end
    end
    if last then
      call('pexpire', key, format('%d', last))
    else
      call('del', key)
    end
    return first
  end

  function layout.expire(id, claim, ms)
    if writes(claim) then
      return sole.expire(id, claim, ms)
    end
    call('pexpire', base .. ':' .. id, ms)
    call('set', timeout(id, 1), OURS, 'px', ms)
    if call('pttl', key) < tonumber(ms) then
      call('pexpire', key, ms)
    end
  end

  function layout.seat(id, claim, ms)
    call('hset', key, 'mode', writes(claim) and 'write' or 'read', layout.field(id, claim), '1')
    layout.expire(id, claim, ms)
  end

  -- Removes a field of either language.
  function layout.evict(field)
    if call('hdel', key, field) == 0 then
      return false
    end
    call('del', timeout(field, 1))
    if call('hlen', key) == 1 then
      call('del', key)
    elseif field:find(':write$') then
      -- A Java writer may also hold the read lock.
      call('hset', key, 'mode', 'read')
    elseif call('hget', key, 'mode') == 'read' then
      sweep((use(queue).vet()))
    end
    return true
  end

  function layout.vacate(id, claim)
    return layout.evict(layout.field(id, claim))
  end

  function layout.left(id, claim)
    local left = sole.left(layout.field(id, claim))
    if not left or writes(claim) then
      return left
    end
    left = call('pttl', base .. ':' .. id)
    if left <= 0 then
      error('TRYAGAIN the keys of the lock are not all here', 0)
    end
    return left
  end

  -- As the survey of shares.lua.
  function layout.survey()
    local holders, mode = use(queue).vet()
    if mode == 'write' then
      return SHAPE, WRITER, call('pttl', key)
    end
    local due = mode and sweep(holders)
    if due then
      return SHAPE, 1, due
    end
  end

  return layout
end
