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
  -- The note's name changes whenever a replica comes or goes.
  local function alone(report, syncs)
    local id, connected = match(report, 'master_replid:(%x+)'), match(report, 'connected_slaves:(%d+)')
    local note, since = find(ARGV[3] .. format('leasehold-alone:%s:%s:%s:', id, syncs, connected))
    since = type(since) == 'string' and tonumber(since) or now()
    redis.pcall('set', note, format('%d', since), 'ex', '3600')
    return math.max(now() - since, 0) / 1000
  end

  -- The time since a restart, if that is recent and from a snapshot that was made
  -- beside a replica. It leaves a second id, as a promotion does, but the server
  -- has never followed another.
  local function restarted(report)
    if report:find('master_replid2:0*[1-9a-f]') and call('info', 'stats'):find('total_net_repl_input_bytes:0%s') then
      local seconds = math.max(match(call('info', 'server'), 'uptime_in_seconds:(%d+)') - 1, 0)
      return seconds < 15 and seconds * 1000
    end
  end

  local r = {}

  function r.report(newcomer)
    local report = call('info', 'replication')
    if report:find('state=online') or not report:find('repl_backlog_active:1') then
      return report
    end
    -- A replica asks with PSYNC; a backup by redis-cli does not.
    local syncs = match(call('info', 'commandstats'), 'cmdstat_psync:calls=([1-9]%d*)')
    local ms = restarted(report) or newcomer and syncs and not deserted() and alone(report, syncs)
    return report .. format('psyncs:%s\r\nalone_ms:%s\r\n', syncs or '', ms and format('%d', ms) or '')
  end

  return r
end
