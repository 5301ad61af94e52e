-- A first pass over the batch, for the commonest operations: the take of a free
-- mutex, and the release of one that nobody waits for. Redis defines the rest of
-- the script anew on every call, which costs more than these do. This pass makes
-- the changes that owner.lua would, and leaves false as the reply of whatever it
-- has not touched.
--
-- A record is a quarter of the cost of a short hold. In a crowded batch a grant
-- is therefore left bare, with the reply BARE. If it lasts, its
-- holder has the record written. Until then a re-entry only writes the depth. A
-- mutex's hash alone decides who holds it.
local replies = {}
-- The terms of each take of a plain mutex, and each depth that may leave a grant bare,
-- by their text. Any other text gives false.
local takes, depths = {}, {}
local RELEASE, RELEASE_BARE = 'release 0 1 mutex:1 -', 'release 0 1 mutex:1 -b'
local importing, onNode, undeclared = mode:find('i', 1, true), mode:find('k', 1, true), mode:find('u', 1, true)
-- The key of the i-th operation is keys[keysAt + i].
local count, keys, keysAt = (#ARGV - HEADER) / 2, KEYS, 0
if undeclared then
  count = (#ARGV - HEADER) / 3
  keys, keysAt = ARGV, HEADER + 2 * count
end
do
  local try, args = redis.pcall, ARGV
  local time, unfinished
  local open, crowded, taken = not closed, mode:find('c', 1, true), {}
  for i = 1, count do
    local key, owner, reply = keys[keysAt + i], args[HEADER - 1 + 2 * i], false
    local these = args[HEADER + 2 * i]
    local bare = these == RELEASE_BARE
    -- Each operation starts by finding that a key is absent. On a cluster, only a node
    -- that has the slot, and is not migrating it, says so.
    if importing then
      unfinished = true
    elseif bare or these == RELEASE then
      if try('exists', key .. ':queue') == 0 and try('hdel', key, owner) == 1 then
        if not bare then
          try('del', key .. ':' .. owner)
        end
        reply = OK
      end
    else
      local terms = takes[these]
      if terms == nil then
        depths[these] = string.match(these, '^depth 0 1 mutex:1 %-b %d+ (%d+) ')
        local ms, first, queues, more = string.match(these, '^take (%d+) 1 mutex:1 %-(1?)(q?)(.*)$')
        local oldest, label = more, more
        if more ~= '' then
          oldest, label = string.match(more or '', '^ 0 0 (%d*)   (.*)$')
        end
        terms = label and { ms = ms, first = first ~= '', queues = queues ~= '', oldest = oldest, label = label } or false
        takes[these] = terms
      end
      local record = open and terms and terms.first and not taken[key] and key .. ':' .. owner
      if not terms then
        local depth = depths[these]
        if depth and try('exists', key .. ':' .. owner) == 0 and try('hexists', key, owner) == 1 then
          reply = try('hset', key, owner, depth) == 0 and BARE
        end
      elseif record and try('exists', key, key .. ':queue', record) ~= 0 then
        taken[key] = true
      elseif record then
        bare = crowded
        if not (bare or terms.record) then
          time = time or try('time')
          terms.record = time[1] and 'h 0 0 0 ' .. time[1] .. string.sub('00000' .. time[2], -6, -4) .. ' 1 mutex:1 ' .. args[4] .. '\n' .. terms.label
        end
        if bare or terms.record and try('set', record, terms.record, 'px', terms.ms).ok then
          reply = try('hset', key, owner, '1')
          reply = reply == 1 and try('pexpire', key, terms.ms) or reply
          reply = reply ~= 1 and reply.err or bare and BARE or OK
        end
      end
    end
    replies[i], unfinished = reply, unfinished or not reply
  end
  if not unfinished then
    replies[count + 1] = report
    return replies
  end
end
