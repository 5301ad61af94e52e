-- The layout of Redisson's read-write lock. The hash has a mode, a writer's
-- field ends in :write, and each reader has a timeout key for each level.
--
-- Java's writers go by the hash alone. A Java reader's release fits the hash's
-- TTL to the timeout keys, and its renewal resets that TTL, and in 3.x every
-- timeout key too. So for our readers the record decides, and each of their
-- checks restores the rest.
--
-- A living Java reader may have no timeout key: some versions renew only the
-- hash. A TTL that nothing else explains is therefore a Java reader's, and all
-- of them are credited with it before we overwrite it.
function redisson()
  -- The value of our readers' timeout keys.
  local OURS = 'leasehold'
  -- What Java sees of our readers outlasts their leases by this many
  -- milliseconds, so that its renewal with the same lease looks different.
  local SLACK = 250
  local layout = { repairs = true }

  local function writes(claim)
    return claim.weight ~= '1'
  end

  local function stem()
    return key:find('{', 1, true) and key or '{' .. key .. '}'
  end

  -- With stray braces in the name, the timeout keys are in other slots. No
  -- command may name one with another key: after that, Valkey 9.1 refuses every
  -- script's calls.
  local function stray()
    return base ~= stem() .. ':leasehold'
  end

  local function timeout(id, level)
    local tail = ':' .. id .. ':rwlock_timeout:' .. level
    if stray() and not tonumber(redis.pcall('exists', stem() .. tail)) then
      return base .. tail -- Java cannot use such a lock on a cluster, so any name does
    end
    return stem() .. tail
  end

  local function credit(id)
    return base .. ':' .. id .. ':credit'
  end

  -- The set of our readers. Its expiry is the one that we last gave the hash.
  local function roll()
    return base .. ':readers'
  end

  -- Whether a key expires with the hash. The clock may run during a script.
  local function inStep(other)
    local before, left, after = call('pttl', key), call('pttl', other), call('pttl', key)
    return left > 0 and left <= before + 2 and left >= after - 2
  end

  local function fit(ms)
    local at = whole(math.ceil(readClock() / 1000) + ms)
    for _, name in ipairs({ key, roll() }) do
      call(guessed and 'pexpire' or 'pexpireat', name, guessed and whole(ms) or at)
    end
  end

  local function isOurs(id)
    return call('sismember', roll(), id) == 1 or call('get', timeout(id, 1)) == OURS
  end

  -- The reader's time left by its own keys, and the key that says so.
  local function lease(reader, ours)
    local source = ours and base .. ':' .. reader.id or credit(reader.id)
    local left = call('pttl', source)
    for level = 1, ours and 0 or tonumber(reader.depth) do
      local ttl = call('pttl', timeout(reader.id, level))
      if ttl > left then
        left, source = ttl, timeout(reader.id, level)
      end
    end
    return left, source
  end

  -- Notes in each reader whether it is ours and its time left. Returns whether
  -- any is ours, and the hash's TTL if nothing explains it.
  local function census(readers)
    local explained, latest = inStep(roll()), nil
    for _, reader in ipairs(readers) do
      local source
      reader.ours = isOurs(reader.id)
      reader.left, source = lease(reader, reader.ours)
      if not reader.ours then
        explained = explained or inStep(source)
      elseif not latest or reader.left > latest.left then
        latest = reader
      end
    end
    explained = explained or (latest and inStep(timeout(latest.id, 1)))
    return latest ~= nil, not explained and call('pttl', key) or nil
  end

  -- A reader's time left, or -2 if it has lapsed.
  function layout.remaining(reader)
    local ours = isOurs(reader.id)
    local left = lease(reader, ours)
    if left > 0 or ours then
      return left
    end
    local _, unexplained = census((use(queue).vet()))
    return unexplained or -2
  end

  local function forget(id)
    call('srem', roll(), id)
    call('del', timeout(id, 1))
    call('del', credit(id))
  end

  -- Drops the reader named and ours that have lapsed, and fits the hash's TTL to
  -- the living. Java's stay for as long as the hash does, as they would without
  -- us. Returns the time to the first expiry, or nil if nobody is left.
  local function sweep(readers, leaving)
    local mixed, unexplained = census(readers)
    if not mixed and not leaving then
      return call('pttl', key)
    end
    local first, last
    for _, reader in ipairs(readers) do
      local left = reader.left
      if reader.id == leaving or (reader.ours and left <= 0) then
        left = 0
        call('hdel', key, reader.id)
        forget(reader.id)
      elseif not reader.ours and unexplained and unexplained > math.max(left, 0) then
        left = unexplained
        call('set', credit(reader.id), '1', 'px', format('%d', left))
      end
      if left > 0 then
        first, last = math.min(first or left, left), math.max(last or 0, left + (reader.ours and SLACK or 0))
      end
    end
    if last then
      fit(last)
    else
      call('del', key, roll())
    end
    return first
  end

  function layout.field(id, claim)
    return writes(claim) and id .. ':write' or id
  end

  function layout.expire(id, claim, ms)
    if writes(claim) then
      return sole.expire(id, claim, ms)
    end
    needHere(roll(), stray() and key or timeout(id, 1))
    call('pexpire', base .. ':' .. id, ms)
    call('sadd', roll(), id)
    if not inStep(roll()) then
      needHere(base .. ':-')
      sweep((use(queue).vet()))
    end
    call('set', timeout(id, 1), OURS, 'px', format('%d', ms + SLACK))
    if call('pttl', key) < ms + SLACK then
      fit(ms + SLACK)
    end
  end

  function layout.seat(id, claim, ms)
    if not writes(claim) then
      call('sadd', roll(), id) -- first, so that a user who may not leaves no hash behind
    end
    call('hset', key, 'mode', writes(claim) and 'write' or 'read', layout.field(id, claim), '1')
    layout.expire(id, claim, ms)
  end

  -- Removes a field of either language.
  function layout.evict(field)
    local held = call('hexists', key, field) == 1
    if held and call('hget', key, 'mode') == 'read' then
      sweep(use(queue).vet(), field)
      return true
    end
    forget(field)
    if held then
      call('hdel', key, field)
      if call('hlen', key) == 1 then
        call('del', key)
      elseif field:find(':write$') then
        -- A Java writer may also hold the read lock.
        call('hset', key, 'mode', 'read')
      end
    end
    return held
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
      needHere(base .. ':' .. id)
      return nil
    end
    return left
  end

  -- As the survey of shares.lua.
  function layout.survey()
    local holders, mode = use(queue).vet()
    if mode == 'write' then
      return RWMUTEX, WRITER, call('pttl', key)
    end
    local due = mode and sweep(holders)
    if due then
      return RWMUTEX, 1, due
    end
  end

  return layout
end
