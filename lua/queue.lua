-- Waiting and hand-off. <base>:queue holds the waiters by arrival; a waiter's
-- place lasts as long as its record.
function queue()
  -- A waiter learns of any later expiry from its own check-ins.
  local SOON = 1500
  local OWNER = '^%x%x%x%x%x%x%x%x%-%x%x%x%x%-%x%x%x%x%-%x%x%x%x%-%x%x%x%x%x%x%x%x%x%x%x%x:%-?%d+[:%a]*$'
  local q = {}

  -- Returns nil for a tombstone, and for a missing record with nothing in its stead.
  function q.read(id, otherwise)
    local text = call('get', base .. ':' .. id) or otherwise
    local state, token, seq, stamp, since, rest = match(text or '', '^(%a) (%S+) (%d+) (%d+) (%d+) (.*)$')
    return state and { state = state, token = token, seq = seq, stamp = stamp, since = since, rest = rest }
  end

  function q.write(id, r, ms)
    local text = table.concat({ r.state, r.token, r.seq, r.stamp, r.since, r.rest }, ' ')
    call('set', base .. ':' .. id, text, 'px', format('%d', ms))
  end

  -- Fails unless the key is absent or a lock. Returns the holders' fields with
  -- their depths, and the mode if it is a read-write lock of Redisson's.
  function q.vet()
    local holders, mode, valid = {}, nil, call('hlen', key) <= 100000 or call('exists', sharesKey) == 1
    local all = valid and call('hgetall', key) or {}
    for i = 1, #all, 2 do
      if t.redisson and all[i] == 'mode' and (all[i + 1] == 'read' or all[i + 1] == 'write') then
        mode = all[i + 1]
      elseif match(all[i], OWNER) and match(all[i + 1], '^%d+$') then
        holders[#holders + 1] = { id = all[i], depth = all[i + 1] }
      else
        valid = false
      end
    end
    if not valid or (mode and #holders == 0) then
      error('WRONGTYPE the hash is not a lock', 0)
    end
    return holders, mode
  end

  -- The hash's TTL, or -2 if there is none. Kvrocks keeps the TTL of an emptied hash.
  local function timeLeft()
    return call('exists', key) == 1 and call('pttl', key) or -2
  end

  -- Who has the lock: the shape (nil if free), the weight in use, and the time
  -- to the next expiry.
  local function survey()
    local shape, used, due = use(t.redisson and redisson or shares).survey()
    if not shape then
      due = timeLeft()
      if due ~= -2 then
        shape, used = MUTEX, 1
      end
    end
    return { shape = shape, used = used or 0, due = due }
  end

  local function sameKind(shape, other)
    return shape == other or match(shape, '^%a+') == match(other, '^%a+')
  end

  -- A claim is measured against the size that it names itself.
  local function fits(lock, claim)
    return not closed and (not lock.shape or
      (sameKind(lock.shape, claim.shape) and lock.used + claim.weight <= tonumber(match(claim.shape, '%d+$'))))
  end

  local function tell(id, message)
    if id ~= owner then
      redis.pcall('publish', ARGV[3] .. 'inbox:' .. match(id, '^[^:]+'), id .. ' ' .. message)
    end
  end

  -- Names this server, so that a waiter can tell a reservation that a former or a
  -- new primary has made from one that it may rely on.
  local signed
  local function signature()
    if not signed then
      local info = not mode:find('n', 1, true) and (report and report[2] or redis.pcall('info', 'replication'))
      signed = type(info) == 'string' and match(info, 'master_replid:(%x+)') or ''
    end
    return signed == '' and '' or ' ' .. signed
  end

  -- A reservation lapses with the waiter's place. The offer carries the stamp
  -- of the request that last renewed that place.
  local function reserve(id, claim, left)
    local record = q.read(id)
    if record.token == '?' then
      record.token = fence()
      q.write(id, record, left)
    end
    layoutOf(claim).seat(id, claim, format('%d', left))
    tell(id, 'offer ' .. record.stamp .. ' ' .. record.token .. (record.stamp:find('^0%d') and signature() or ''))
  end

  -- Drops lapsed holders and heads, and reserves the lock for each head that
  -- fits. If anything has moved, the head that is left hears when to look.
  function q.settle(moved)
    local lock = survey()
    while true do
      local head = call('zrange', queueKey, '0', '0')[1]
      if not head then
        return lock
      end
      local id, weight, shape = match(head, '^(%S+) (%d+) (%S+)$')
      local claim, left = { weight = weight, shape = shape }, call('pttl', base .. ':' .. id)
      if left > 0 then
        if not fits(lock, claim) then
          if moved and lock.due >= 0 and lock.due < SOON then
            tell(id, format('look %d 0', lock.due))
          end
          -- Those behind may fit once the head has lapsed.
          lock.queued, lock.due = true, id ~= owner and math.min(lock.due, left) or lock.due
          return lock
        end
        reserve(id, claim, left)
        lock.due = lock.shape and math.min(lock.due, left) or left
        lock.shape, lock.used = shape, lock.used + weight
      end
      call('zrem', queueKey, head)
      if left > 0 and shape == MUTEX and left >= SOON then
        return lock -- nobody else fits, or needs telling
      end
      moved = true
    end
  end

  -- Like settle, for a newcomer: fails if the key is not a lock.
  function q.look()
    local lock = q.settle()
    if lock.shape == MUTEX then
      lock.holder = q.vet()[1]
    end
    return lock
  end

  local function member()
    return owner .. ' ' .. t.weight .. ' ' .. t.shape
  end

  local function waiting()
    return newRecord('w', t.fenced and '?' or '0')
  end

  local function join(lock)
    local last = score(call('zrange', queueKey, '-1', '-1', 'withscores')[2] or 0)
    call('set', base .. ':' .. owner, waiting(), 'px', PLACE)
    call('zadd', queueKey, format('%d', math.max(last + 1, now())), member())
    call('pexpire', queueKey, PLACE)
    local rank = call('zcard', queueKey) - 1
    -- Dead waiters behind a living head would pile up, so each arrival in a
    -- long queue looks at two places.
    for _, other in ipairs(rank >= 32 and call('zrandmember', queueKey, '2') or {}) do
      if call('exists', base .. ':' .. match(other, '^%S+')) == 0 then
        call('zrem', queueKey, other)
      end
    end
    return { BUSY, lock.due, rank, lock.holder and lock.holder.id }
  end

  -- Starts the real lease. Only a lease shorter than a place may cut the
  -- reservation, since its owner never starts work before this is answered.
  local function claim()
    local record = q.read(owner, t.layout == sole and not t.fenced and newRecord('h', '0'))
    local left = record and t.layout.left(owner, t)
    if not left then
      return GONE
    end
    if record.state ~= 'w' then
      raise(left)
      q.write(owner, record, math.max(left, t.ttl))
      return { OK, tonumber(record.token), 1 }
    end
    local ms = t.ttl < PLACE and t.ttl or math.max(left, t.ttl)
    t.layout.expire(owner, t, format('%d', ms))
    record.state, record.since = 'h', whole(now() / 1000)
    q.write(owner, record, ms)
    if ms < SOON then
      q.settle(true)
    end
    return { OK, tonumber(record.token) }
  end

  -- Locks that a check-in of this call has settled. Whatever frees a lock
  -- settles it again, so only the time to its expiry can be out of date.
  local settled = {}

  local function checkIn()
    local rank = call('zrank', queueKey, member())
    if not rank then
      return claim()
    end
    call('pexpire', queueKey, PLACE)
    if not call('set', base .. ':' .. owner, waiting(), 'px', PLACE, 'xx') then
      return GONE
    end
    if t.shape == MUTEX and (rank == 0 or settled[key]) then
      local due = timeLeft()
      if due >= 0 then
        return { BUSY, due, rank }
      end
    end
    local lock = q.settle()
    settled[key] = true
    rank = call('zrank', queueKey, member())
    if not rank then
      return claim()
    end
    if lock.due == -1 then
      q.vet()
    end
    return { BUSY, lock.due, rank }
  end

  -- The rest of take in owner.lua. A request that finds its own owner is a copy or a
  -- check-in, and creates nothing. Nor does one that finds the owner's tombstone.
  function q.take()
    if not t.first or call('exists', base .. ':' .. owner) == 1 or call('hexists', key, owner) == 1 then
      return checkIn()
    end
    local lock = q.look()
    if lock.shape and not sameKind(lock.shape, t.shape) then
      return 'SHAPE ' .. lock.shape
    end
    if not lock.queued and fits(lock, t) then
      return grant()
    end
    return t.queue and join(lock) or { BUSY, lock.due, 0, lock.holder and lock.holder.id }
  end

  function q.leave(seated)
    if not seated then
      call('zrem', queueKey, member())
    end
    q.settle(true)
  end

  return q
end
