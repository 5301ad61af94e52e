-- Waiting and hand-off. <base>:queue holds the waiters by arrival; a waiter's
-- place lasts as long as its record, or as its client vouches for it.
function queue()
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

  local function notify(id, notice)
    if id ~= owner then
      tell(base, notice)
    end
  end

  -- A reservation lapses with the waiter's place.
  local function reserve(id, claim, left)
    local record = q.read(id)
    if record.token == '?' then
      record.token = fence()
      q.write(id, record, left)
    end
    layoutOf(claim).seat(id, claim, format('%d', left))
    notify(id, offer(id, record.stamp, record.token))
  end

  -- Notes in lock that those behind the head may fit once it has lapsed, in so many ms.
  local function lapses(lock, ms)
    lock.due = lock.shape and math.min(lock.due, ms) or ms
  end

  -- Ends a settle at a head that cannot be given the lock yet. It hears when to look:
  -- at once if it fits, or at an expiry that is near and may be news to it.
  local function stopAt(id, lock, room, moved, left)
    if room or moved and lock.due >= 0 and lock.due < SOON then
      notify(id, format('%s look %d 0', id, room and 0 or lock.due))
    end
    if id ~= owner then
      lapses(lock, left)
    end
    lock.queued = true
    return lock
  end

  -- Drops lapsed holders and heads, and reserves the lock for each head that fits.
  -- moved is set if a holder or a waiter has just left.
  function q.settle(moved)
    local lock = survey()
    while true do
      local head = call('zrange', queueKey, '0', '0')[1]
      if not head then
        return lock
      end
      local id, weight, shape = match(head, '^(%S+) (%d+) (%S+)$')
      local claim, left = { weight = weight, shape = shape }, call('pttl', base .. ':' .. id)
      local vouchedFor = left < SOON and vouched(base, head)
      if vouchedFor then
        -- Too little is left of its record to reserve with, so it must check in first.
        return stopAt(id, lock, fits(lock, claim), moved, vouchedFor)
      elseif left > 0 and not fits(lock, claim) then
        return stopAt(id, lock, false, moved, left)
      elseif left > 0 then
        reserve(id, claim, left)
        lapses(lock, left)
        lock.shape, lock.used = shape, lock.used + weight
      end
      call('zrem', queueKey, head)
      if shape == MUTEX and left >= SOON then
        return lock -- Nobody else fits, or needs telling.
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
    return owner .. ' ' .. t.claim
  end

  local function waiting()
    return newRecord('w', t.fenced and '?' or '0')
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

  local function checkIn()
    local rank = keepPlace(base, owner, t.claim, waiting(), t.other)
    if rank == false then
      return GONE
    end
    local lock = rank and q.settle()
    rank = rank and call('zrank', queueKey, member())
    if not rank then
      return claim()
    end
    if lock.due == -1 then
      q.vet()
    end
    return { BUSY, lock.due, rank, '', t.first and score(call('zscore', queueKey, member())) or 0 }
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
    local rank, arrival = 0, nil
    if t.queue then
      rank, arrival = join(base, owner, t.claim, waiting(), now())
    end
    return { BUSY, lock.due, rank, lock.holder and lock.holder.id or '', arrival }
  end

  function q.leave(seated)
    if not seated then
      call('zrem', queueKey, member())
    end
    q.settle(true)
  end

  return q
end
