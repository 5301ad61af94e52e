-- A first pass over the batch, for the commonest operations: the take of a free
-- mutex, and the release of one that nobody waits for. Redis defines the rest of
-- the script anew on every call, which costs more than these do. This pass makes
-- the changes that owner.lua would, and leaves false as the reply of whatever it
-- has not touched.
--
-- A record is a quarter of the cost of a short hold. In a crowded batch a grant
-- is therefore left bare, with the reply BARE. If it lasts, its
-- holder has the record written. A mutex's hash alone decides who holds it.
local replies = {}
do
  local try, keys, args = redis.pcall, KEYS, ARGV
  local terms, ms, label, text, time, others, unfinished
  local open, crowded, skip = not closed, mode:find('c', 1, true), mode:find('i', 1, true)
  for i = 1, (#args - HEADER) / 2 do
    local key, owner, reply = keys[i], args[HEADER - 1 + 2 * i], false
    local these = args[HEADER + 2 * i]
    local bare = these == 'release 0 1 mutex:1 -b'
    if skip then
      unfinished = true
    elseif bare or these == 'release 0 1 mutex:1 -' then
      if try('exists', key .. ':queue') == 0 and try('hdel', key, owner) == 1 then
        if not bare then
          try('del', key .. ':' .. owner)
        end
        reply = OK
      end
    elseif open and not (others and others[these]) then
      if terms ~= these then
        terms, text = these, nil
        ms, label = string.match(terms, '^take (%d+) 1 mutex:1 %-1q?(.*)$')
        label = label == '' and label or string.match(label or '', '^ 0 0  0 0 (.*)$')
        if not label then
          others = others or {}
          others[these] = true
        end
      end
      local record = label and key .. ':' .. owner
      if record and try('exists', key, key .. ':queue', record) == 0 then
        bare = crowded
        if not (bare or text) then
          time = time or try('time')
          text = time[1] and 'h 0 0 0 ' .. time[1] .. string.sub('00000' .. time[2], -6, -4) .. ' 1 mutex:1 ' .. args[4] .. '\n' .. label
        end
        if bare or text and try('set', record, text, 'px', ms).ok then
          reply = try('hset', key, owner, '1')
          reply = reply == 1 and try('pexpire', key, ms) or reply
          reply = reply ~= 1 and reply.err or bare and BARE or OK
        end
      end
    end
    replies[i], unfinished = reply, unfinished or not reply
  end
  if not unfinished then
    replies[#replies + 1] = report
    return replies
  end
end
