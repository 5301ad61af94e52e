-- A second pass, for the commonest operations on a mutex that someone holds: a
-- refusal, a new waiter, a check-in, a waiter that gives up, and a hand-off. Like
-- first.lua, it spares the call the cost of defining the rest of the script. If
-- anything is unusual, it leaves the operation to owner.lua and queue.lua.
do
  -- The refusal of each mutex that this pass has looked at. It is false if the key
  -- is anything but a mutex that one owner holds.
  local refusals = {}
  local function refusal(key)
    if refusals[key] == nil then
      local field = call('hlen', key) == 1 and call('exists', key .. ':shares') == 0 and call('hgetall', key)
      local isOwner = field and field[1] and match(field[1], OWNER) and match(field[2], '^%d+$')
      refusals[key] = isOwner and { BUSY, call('pttl', key), 0, field[1] } or false
    end
    return refusals[key]
  end

  -- The record of a waiter, and the time. There is none where TIME is denied.
  local heading, micros
  local function waiting(label)
    if heading == nil then
      local time = redis.pcall('time')
      micros = time[1] and time[1] * 1000000 + time[2]
      heading = micros and format('w 0 0 %s %d 1 mutex:1 %s\n', ARGV[2], math.floor(micros / 1000), ARGV[4]) or false
    end
    return heading and heading .. label
  end

  local function take(key, owner, terms)
    local busy = refusal(key)
    if not busy or busy[4] == owner then
      return nil
    elseif terms.first and not terms.queues then
      return busy
    elseif busy[2] < SOON then
      return nil -- The queue must be rid of dead heads before the lease ends.
    end
    local record, rank, arrival = waiting(terms.label), nil, nil
    if record and not terms.first then
      rank = keepPlace(key, owner, '1 mutex:1', record, terms.oldest)
    elseif record and call('exists', key .. ':' .. owner) == 0 then
      rank, arrival = join(key, owner, '1 mutex:1', record, micros)
    end
    return rank and { BUSY, busy[2], rank, busy[4], arrival }
  end

  local function release(key, owner)
    local queueKey, holds = key .. ':queue', redis.pcall('hexists', key, owner)
    if holds ~= 1 then
      local busy = holds == 0 and refusal(key)
      if busy and busy[2] >= SOON then
        call('del', key .. ':' .. owner)
        call('zrem', queueKey, owner .. ' 1 mutex:1')
        return GONE
      end
      return nil
    end
    local head = call('zrange', queueKey, '0', '0')[1]
    local id = match(head or '', '^(%S+) 1 mutex:1$')
    local left = id and call('pttl', key .. ':' .. id) or 0
    local stamp = left >= SOON and match(call('get', key .. ':' .. id) or '', '^w 0 %d+ (%d+) ')
    if not stamp or call('hlen', key) ~= 1 then
      return nil
    end
    refusals[key] = nil
    call('del', key .. ':' .. owner)
    call('hdel', key, owner)
    call('hset', key, id, '1')
    call('pexpire', key, format('%d', left))
    call('zrem', queueKey, head)
    -- The sender's own waiter hears sooner from the reply.
    if match(id, CLIENT) == match(owner, CLIENT) then
      return { OK, 0, offer(id, stamp, '0') }
    end
    tell(key, offer(id, stamp, '0'))
    return OK
  end

  local unfinished = closed or importing
  for i = 1, unfinished and 0 or count do
    local reply, owner, terms = replies[i], ARGV[HEADER - 1 + 2 * i], ARGV[HEADER + 2 * i]
    if not reply and takes[terms] then
      reply = attempt(take, keys[keysAt + i], owner, takes[terms])
    elseif not reply and (terms == RELEASE or terms == RELEASE_BARE) then
      reply = attempt(release, keys[keysAt + i], owner)
    end
    -- dispatch.lua must see an error.
    replies[i], unfinished = reply, unfinished or not reply or type(reply) == 'string'
  end
  if not unfinished then
    replies[count + 1] = report
    return replies
  end
end
