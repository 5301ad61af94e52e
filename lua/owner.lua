-- An owner's life: take, renew, release. Any request may come twice, or after
-- a newer one.
local verbs = {}

-- A token above every earlier one. The counter outlives its lead on the clock,
-- so the clock has passed it by the time that it expires.
local function fence()
  local counter = base .. ':token'
  local token = math.max((tonumber(call('get', counter)) or 0) + 1, now())
  local text, lead = format('%d', token), token - now()
  call('set', counter, text, 'px', lead < 1000 and '60000' or whole(60000 + lead / 1000))
  return text, token
end

-- The record comes first: a server out of memory then refuses before any change.
local function seat(id, ms, record, fresh)
  call('set', base .. ':' .. id, record, 'px', ms)
  t.layout.seat(id, t, ms, fresh)
end

local function grant(fresh)
  if t.fenced then
    local text, token = fence()
    seat(owner, t.ms, newRecord('h', text), fresh)
    return { OK, token }
  end
  t.held = t.held or newRecord('h', '0')
  seat(owner, t.ms, t.held, fresh)
  return OK
end

-- Where the waiters of a lock that has no queue listen.
local function channelOf(terms)
  if not terms.redisson then
    return key
  end
  local before, after = match(terms.channel, '^(.*)%*(.*)$')
  return before .. key .. after
end

-- Wakes the waiters of a lock that has no queue, and counts their connections.
-- Messages are hints, so a user without channel rights loses only speed.
local function announce(terms)
  local channel, listeners = channelOf(terms), 0
  -- On 1 Redisson wakes all the threads that are parked. On 0 it wakes one, even
  -- one that is about to park.
  for _, message in ipairs(terms.redisson and terms.shape ~= MUTEX and { '1', '0' } or { '0' }) do
    listeners = tonumber(redis.pcall('publish', channel, message)) or 0
    if terms.redisson then
      listeners = math.max(listeners, tonumber(redis.pcall('spublish', channel, message)) or 0)
    end
  end
  return listeners
end

-- take: asks for the lock, or checks in at the queue.
--   Terms    ms, weight, shape, label; first, queue, fenced; other as the arrival
--            from which a check-in vouches for its client's places
--   Keys     the hash, the owner's record, :queue, :shares, :token, clients' lines
--   Replies  OK or {OK, token, 1 if the owner had it already}
--            {BUSY, ms to the next expiry, rank, a mutex's holder, arrival}
--            GONE if the owner's place has lapsed, or 'SHAPE <shape in use>'
function verbs.take()
  if t.first and not closed and call('exists', key, queueKey, sharesKey, base .. ':' .. owner) == 0 then
    return grant(true)
  end
  return use(queue).take()
end

-- Raises the owner's remaining time to the ttl, and never lowers it. It writes
-- even when nothing changes, so that a WAIT after it covers the owner's grant.
local function raise(left)
  t.layout.expire(owner, t, left > t.ttl and format('%d', left) or t.ms)
end

-- renew: raises the owner's time left to ms. With 0 it only checks.
--   Terms    ms, weight, shape
--   Keys     the hash, the owner's record, :shares
--   Replies  OK, or {OK, ms left} if that was more than ms; or GONE
function verbs.renew()
  local left = t.layout.left(owner, t)
  if not left then
    return GONE
  end
  if t.ttl > 0 or (t.layout.repairs and left > 0) then
    raise(left)
  end
  return left > t.ttl and { OK, left } or OK
end

local function retire(id)
  -- After a DEL, a server out of memory allows the writes that follow.
  local recorded = call('del', base .. ':' .. id) == 1
  if t.tombstone then
    call('set', base .. ':' .. id, 'x', 'px', TOMBSTONE)
  end
  return recorded
end

-- release: ends the owner, holder or waiter, and lets the next in. With ms, a
-- placeholder that nobody can renew keeps its seat for that long.
--   Terms    ms, weight, shape, label; tombstone, announce
--   Keys     the hash, the owner's record, :queue, :shares
--   Replies  OK or {OK, listeners, a notice for the sender's own waiter}, or GONE if the owner did not hold
function verbs.release()
  local recorded = retire(owner)
  local seated, nobodyWaits = t.layout.vacate(owner, t)
  -- A share's lease is its record; its field may outlast that.
  local held = seated and (recorded or t.layout == sole or t.redisson)
  if held and t.ttl > 0 then
    seat(owner .. ':kept', t.ms, newRecord('k', '0'))
  end
  if not nobodyWaits and call('exists', queueKey) == 1 then
    use(queue).leave(seated)
  end
  if not held then
    return GONE
  end
  return t.announce and { OK, announce(t) } or OK
end
