-- The report on replication, which internal/sender reads.
local function replicas()
  -- Whether this is a cluster's node, and lists no replica but failed ones.
  local function deserted()
    local nodes = call('info', 'cluster'):find('cluster_enabled:1') and redis.pcall('cluster', 'nodes')
    local id = type(nodes) == 'string' and match(nodes, '(%x+) %S+ myself')
    if not id then
      return false
    end
    for flags in nodes:gmatch(' (%S+) ' .. id .. ' ') do
      if not (flags .. ','):find('fail,', 1, true) then
        return false
      end
    end
    return true
  end

  -- Returns the first of stem{0}, stem{1}... that this server may keep, and its
  -- value. A cluster's node refuses the keys of other nodes.
  local function find(stem)
    for tag = 0, 4095 do
      local name = stem .. '{' .. tag .. '}'
      local value = redis.pcall('get', name)
      if type(value) ~= 'table' or not value.err:find('non local') then
        return name, value
      end
    end
    return stem
  end

  -- How long the server has been seen without the replica that it once had. A
  -- client that has not been watching cannot tell whether that replica has just
  -- deposed it, so the first to look leaves a note for those after it.
  local function alone(report)
    -- A replica asks with PSYNC; a backup by redis-cli does not.
    local syncs = match(call('info', 'commandstats'), 'cmdstat_psync:calls=([1-9]%d*)')
    if not syncs or deserted() then
      return nil
    end
    local note, since = find(ARGV[3] .. 'leasehold-alone:' .. match(report, 'master_replid:(%x+)') .. ':' .. syncs .. ':')
    since = type(since) == 'string' and tonumber(since) or now()
    redis.pcall('set', note, format('%d', since), 'ex', '3600')
    return math.max(now() - since, 0) / 1000
  end

  local r = {}

  function r.report(newcomer)
    local report = call('info', 'replication')
    if newcomer and report:find('repl_backlog_active:1') and not report:find('state=online') then
      local ms = alone(report)
      return ms and report .. format('alone_ms:%d\r\n', ms) or report
    end
    return report
  end

  return r
end
