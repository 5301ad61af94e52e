-- What is done to a lock that is already held: re-entry, hand-over, looking and
-- breaking.
local function manage()
  local q = use(queue)
  local m = {}

  local function fieldOf(claim)
    return t.layout.field and t.layout.field(owner, claim) or owner
  end

  -- depth: writes how many holds the owner has, and renews as renew does. The depth
  -- is absolute, and a request older than the last changes nothing. A bare grant
  -- gets its record here. With exact, the time left becomes ms even if it was more.
  --   Terms    ms, weight, shape, seq, depth, label; exact
  --   Keys     the hash, the owner's record, :shares
  --   Replies  OK, or GONE
  function m.depth()
    local left = t.layout.left(owner, t)
    if not left or left == 0 then
      return GONE
    end
    if left > 0 or t.ttl > 0 then
      raise(left)
    end
    local record = q.read(owner, newRecord('h', '0'))
    if not record or tonumber(record.seq) > tonumber(t.seq) then
      return OK
    end
    record.seq = t.seq
    if t.exact then
      left = t.ttl
      t.layout.expire(owner, t, t.ms)
    end
    q.write(owner, record, math.max(left, t.ttl, 1))
    call('hset', key, fieldOf(t), t.depth)
    return OK
  end

  -- Returns a verb that first makes the owner a reader, if it is still the writer. That
  -- is one step, so no other writer gets in.
  function m.downgrading(verb)
    return function()
      local writer = { weight = whole(WRITER), shape = RWMUTEX }
      local left = t.layout.left(owner, writer)
      local record = left and left > 0 and q.read(owner)
      if record then
        local depth = call('hget', key, fieldOf(writer))
        t.layout.vacate(owner, writer)
        record.rest = record.rest:gsub('^%d+', t.weight)
        q.write(owner, record, left)
        t.layout.seat(owner, t, whole(left))
        call('hset', key, fieldOf(t), depth)
        q.settle(true)
        if t.announce then
          announce(t)
        end
      end
      return verb()
    end
  end

  -- wanted: says whether anyone waits. Without a queue, those who wait are the
  -- subscribers of the lock's channel.
  --   Terms    announce, for a lock that has no queue
  --   Keys     the hash, :queue, :shares
  --   Replies  OK, or GONE
  function m.wanted()
    if not t.announce then
      return call('exists', queueKey) == 1 and q.settle().queued and OK or GONE
    end
    for _, count in ipairs(t.redisson and { 'numsub', 'shardnumsub' } or { 'numsub' }) do
      if (redis.pcall('pubsub', count, channelOf(t))[2] or 0) > 0 then
        return OK
      end
    end
    return GONE
  end

  -- resume: moves a seat to a new owner.
  --   Terms    ms, weight, shape, label, other as "<old owner>=<token>"; tombstone
  --   Keys     the hash, both owners' records, :shares
  --   Replies  {OK, ms left, token, 1 if the owner had it already}, or GONE
  function m.resume()
    local previous, token = match(t.other, '^(.*)=(.*)$')
    if call('exists', base .. ':' .. owner) == 1 then
      local left = t.layout.left(owner, t)
      if not left or left <= 0 then
        return GONE
      end
      raise(left)
      return { OK, math.max(left, t.ttl), token, 1 }
    end
    local record = q.read(previous)
    local same = record and record.token == token or not record and t.layout == sole
    local left = same and t.layout.left(previous, t)
    if not left or left <= 0 then
      return GONE
    end
    left = math.max(left, t.ttl)
    retire(previous)
    t.layout.vacate(previous, t)
    seat(owner, format('%d', left), newRecord('h', token))
    return { OK, left, token }
  end

  -- peek: says whether the lock is held.
  --   Keys     the hash, :queue, :shares
  --   Replies  {OK, weight in use, shape, a mutex's holder}, or GONE
  function m.peek()
    local lock = q.look()
    return lock.shape and { OK, lock.used, lock.shape, lock.holder and lock.holder.id } or GONE
  end

  -- force: removes the named owner, or with none every holder. The queue stays.
  --   Terms    announce
  --   Keys     the hash, the holders' records, :queue, :shares
  --   Replies  OK, or GONE
  function m.force()
    q.look()
    local holders, mode = q.vet()
    local broken = {}
    for _, holder in ipairs(holders) do
      if owner == '' or owner == holder.id then
        broken[#broken + 1] = holder.id
      end
    end
    if #broken == 0 then
      return GONE
    end
    for _, id in ipairs(broken) do
      local record = q.read(id)
      call('del', base .. ':' .. (id:gsub(':write$', '')))
      if mode then
        use(redisson).evict(id)
      elseif record and not t.redisson then
        local weight, shape = match(record.rest, '^(%d+) (%S+)')
        local claim = { weight = weight, shape = shape }
        layoutOf(claim).vacate(id, claim)
      else
        sole.vacate(id)
      end
    end
    q.settle(true)
    if t.announce then
      -- The caller may not know that it is a read-write lock of Redisson's.
      announce(mode and { redisson = true, channel = (t.channel:gsub('^redisson_lock__channel', 'redisson_rwlock')) } or t)
    end
    return OK
  end

  -- inspect: describes the lock, and changes nothing.
  --   Keys     the hash, every record, :queue, :shares
  --   Replies  {OK, the server's time in ms, Redisson's mode, ...}, or GONE. Five
  --            strings follow for each living holder, then for each waiter: the id,
  --            the depth (0 for a waiter), ms left, a waiter's arrival, the record.
  function m.inspect()
    local holders, mode = q.vet()
    local shared = call('exists', sharesKey) == 1
    local reply = { OK, math.floor(now() / 1000), mode or '' }
    local function add(id, depth, left, arrived, record)
      record = record or call('get', base .. ':' .. (id:gsub(':write$', ''))) or ''
      for _, value in ipairs({ id, depth, format('%d', left), whole(arrived), record }) do
        reply[#reply + 1] = value
      end
    end
    for _, holder in ipairs(holders) do
      local left = call('pttl', shared and base .. ':' .. holder.id or key)
      if mode == 'read' then
        left = use(redisson).remaining(holder)
      end
      if left ~= -2 then
        add(holder.id, holder.depth, left, 0)
      end
    end
    local waiters = call('zrange', queueKey, '0', '-1', 'withscores')
    for i = 1, #waiters, 2 do
      local id, claim = match(waiters[i], '^(%S+) (.*)$')
      local record = call('get', base .. ':' .. id)
      if not record then
        local _, process = vouched(base, waiters[i])
        record = process and 'w 0 0 0 0 ' .. claim .. ' ' .. process .. '\n'
      end
      if record then
        add(id, '0', 0, score(waiters[i + 1]) / 1000, record)
      end
    end
    return #reply > 3 and reply or GONE
  end

  return m
end
