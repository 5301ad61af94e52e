-- The report on replication, which internal/sender reads.
local function replicas()
  -- Whether this node of a cluster has a replica that is not agreed to have failed.
  local function followed()
    local nodes = redis.pcall('cluster', 'nodes')
    nodes = type(nodes) == 'string' and nodes or ''
    for flags in nodes:gmatch(' (%S+) ' .. (match(nodes, '(%x+) %S+ myself') or 'none') .. ' ') do
      if not (flags .. ','):find('fail,', 1, true) then
        return true
      end
    end
    return false
  end

  -- How long the server has been seen without the replica that it once had. A
  -- client that has not been watching cannot tell whether that replica has just
  -- deposed it. A cluster watches for it; elsewhere the first to look leaves a
  -- note for those after it.
  local function alone(report)
    -- A replica asks with PSYNC; a backup by redis-cli does not.
    local syncs = match(call('info', 'commandstats'), 'cmdstat_psync:calls=([1-9]%d*)')
    if not syncs then
      return nil
    end
    if call('info', 'cluster'):find('cluster_enabled:1') then
      return followed() and 0
    end
    local note = ARGV[3] .. 'leasehold-alone:' .. match(report, 'master_replid:(%x+)') .. ':' .. syncs
    local since = tonumber(redis.pcall('get', note)) or now()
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
