-- The steps of waiting that second.lua and queue.lua share. Each is given the stem
-- of the lock's keys.
local call, format, match = redis.call, string.format, string.match

-- The head of the queue is told of an expiry within this many ms. It learns of a later one at its next check-in.
local SOON = 1500
local OWNER = '^%x%x%x%x%x%x%x%x%-%x%x%x%x%-%x%x%x%x%-%x%x%x%x%-%x%x%x%x%x%x%x%x%x%x%x%x:%-?%d+[:%a]*$'
local CLIENT = '^[^:]+'

-- Sends a notice to a waiter's client. PUBLISH goes to every node of a cluster, so
-- there it is only for a client that does not listen on the lock's own shard.
local function tell(base, notice)
  local inbox = ARGV[3] .. 'inbox:' .. match(notice, CLIENT)
  if not onNode or (tonumber(redis.pcall('spublish', base .. ':' .. inbox, notice)) or 0) == 0 then
    redis.pcall('publish', inbox, notice)
  end
end

-- The notice of a reservation. It carries the stamp of the request that last renewed
-- the waiter's place. It names this server too, so that the waiter can tell a
-- reservation that a former or a new primary has made from one that it may rely on.
local signature
local function offer(id, stamp, token)
  local signs = stamp:find('^0%d')
  if signs and not signature then
    local info = not mode:find('n', 1, true) and (report and report[2] or redis.pcall('info', 'replication'))
    signature = type(info) == 'string' and match(info, 'master_replid:(%x+)') or ''
  end
  return id .. ' offer ' .. stamp .. ' ' .. token .. (signs and signature ~= '' and ' ' .. signature or '')
end

-- Waiters at the back of a client's long line do not check in, so their records
-- lapse. Those at its front keep <base>:<client>:line instead. It is "<arrival> <pid>
-- <host>", with the arrival of the oldest that still waits, and it vouches for that
-- client's places from there on. This returns for how long it does so for a member of
-- the queue, and the process.
local function vouched(base, member)
  local line = base .. ':' .. match(member, CLIENT) .. ':line'
  local oldest, process = match(call('get', line) or '', '^(%d+) (.*)$')
  if oldest and call('zscore', base .. ':queue', member) + 0 >= oldest + 0 then
    return call('pttl', line), process
  end
end

-- Gives an owner the last place in the queue. Returns its rank and its arrival.
local function join(base, id, claim, record, micros)
  local queueKey = base .. ':queue'
  local last = call('zrange', queueKey, '-1', '-1', 'withscores')[2]
  local arrival = math.floor(math.max((last or 0) + 1, micros))
  call('set', base .. ':' .. id, record, 'px', PLACE_MS)
  call('zadd', queueKey, format('%d', arrival), id .. ' ' .. claim)
  call('pexpire', queueKey, PLACE_MS)
  local rank = last and call('zcard', queueKey) - 1 or 0
  -- Dead waiters behind a living head would pile up, so each arrival in a
  -- long queue looks at two places.
  for _, other in ipairs(rank >= 32 and call('zrandmember', queueKey, '2') or {}) do
    if call('exists', base .. ':' .. match(other, '^%S+')) == 0 and not vouched(base, other) then
      call('zrem', queueKey, other)
    end
  end
  return rank, arrival
end

-- Renews a waiter's place, and with oldest the places that it vouches for. Returns its
-- rank, nil if it is not in the queue, or false if its place has lapsed.
local function keepPlace(base, id, claim, record, oldest)
  local queueKey, recordKey, member = base .. ':queue', base .. ':' .. id, id .. ' ' .. claim
  -- After this, a server out of memory allows the writes that follow.
  call('pexpire', queueKey, PLACE_MS)
  -- This does not depend on the place. When a whole line has lost its places, those
  -- at the back queue again while the front has none.
  if oldest ~= '' then
    call('set', base .. ':' .. match(id, CLIENT) .. ':line', oldest .. ' ' .. ARGV[4], 'px', PLACE_MS)
  end
  local rank = call('zrank', queueKey, member)
  if not rank then
    return nil
  elseif oldest == '' and call('exists', recordKey) == 0 and not vouched(base, member) then
    return false
  end
  call('set', recordKey, record, 'px', PLACE_MS)
  return rank
end

-- Runs an operation, which fails alone. Returns its reply, or an error's text.
local function attempt(operation, key, ...)
  -- Redis checks a declared key before the call. This is the same check: it fails
  -- unless this node has the key's slot, and that slot is not migrating.
  if undeclared and type(redis.pcall('exists', key, key .. ':-')) ~= 'number' then
    return ELSEWHERE
  end
  local ok, reply = pcall(operation, key, ...)
  return ok and reply or not ok and (type(reply) == 'table' and reply.err or tostring(reply))
end
