-- What the call sees of its server, for internal/primary, which has the rules.
-- Only one of them is applied here: a server that is in a grace, or that needs one
-- and has not been given it yet, is closed. It then grants and reserves nothing.
local mode = ARGV[1]
local closed, report = mode:find('x', 1, true), nil

-- Sets closed and the report. Returns an error if the call must not go on.
--   ARGV[5]  "<known ids> <shunned ids> <the record's key>"
--   Keys     the record, and <record>:grace
--   Report   {INFO's error, INFO replication, 1 if closed, the record's key, the
--            record, ms of grace left, sentinels, more of INFO for an unknown id}
local function observe()
  local try = redis.pcall
  local info = try('info', 'replication')
  if type(info) ~= 'string' then
    report = { type(info) == 'table' and info.err or 'no answer' }
    return
  end
  local id = info:match('master_replid:(%x+)')
  if not id or mode:find('r', 1, true) then
    report = { '', info }
    return
  end
  local known, shunned, key = ARGV[5]:match('^(%x*) (%x*) (.*)$')
  -- go-redis drops a connection on this error, and the next may lead to the primary.
  if not info:find('role:master', 1, true) then
    return redis.error_reply("READONLY You can't write against a read only replica.")
  elseif shunned:find(id, 1, true) then
    return redis.error_reply('READONLY This server is no longer the primary.')
  end

  -- The record is the first of these keys that the server may keep. A cluster's
  -- node refuses those of other nodes, and those of slots that no node has.
  local function foreign(refusal)
    return refusal.err:find('non local') or refusal.err:find('not served')
  end
  local new, count = not known:find(id, 1, true), mode:find('s', 1, true)
  local record = (new or count or key == '') and {} or try('get', key)
  for tag = 0, type(record) == 'table' and 4095 or -1 do
    key = ARGV[3] .. 'leasehold-primary:{' .. tag .. '}'
    record = try('get', key)
    if type(record) ~= 'table' or not foreign(record) then
      break
    end
  end
  local grace, shut = 0, false
  -- A cluster's node that is cut off must not answer, even if it still allows reads.
  -- This write changes nothing. A DEL would let a full server accept the writes after it.
  local probe = type(record) == 'string' and try('set', key .. ':-', '', 'xx') or record
  if type(probe) == 'table' and probe.err:lower():find('cluster ?i?s? ?down') then
    return redis.error_reply('CLUSTERDOWN The cluster is down')
  end
  if type(record) == 'table' then
    if not foreign(record) then
      report = { record.err }
      return
    end
    key, record = '', ''
  elseif record then
    grace = tonumber(try('pttl', key .. ':grace')) or 0
    shut = grace > 0 or record:sub(1, #id) ~= id
  else
    record, shut = '', info:find('master_replid2:0*[1-9a-f]')
  end
  closed = closed or shut

  report = { '', info, closed and 1 or 0, key, record, grace }
  if new or count then
    report[7] = try('pubsub', 'numsub', '__sentinel__:hello')[2] or -1
  end
  for _, section in ipairs(new and { 'server', 'cluster', 'stats', 'memory' } or {}) do
    local text = try('info', section)
    report[8] = (report[8] or '\n') .. (type(text) == 'string' and text or '')
  end
end

if mode:find('[gr]') then
  local refusal = observe()
  if refusal then
    return refusal
  end
end

