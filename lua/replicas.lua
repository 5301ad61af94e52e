-- The report on replication, which internal/sender reads.
local function replicas()
  -- How long the server has been seen without the replica that it once had. A
  -- client that has not been watching cannot tell whether that replica has just
  -- deposed it, so the first to look leaves a note for those after it.
  local function alone(report)
    -- A replica asks with PSYNC; a backup by redis-cli does not.
    local syncs = match(call('info', 'commandstats'), 'cmdstat_psync:calls=([1-9]%d*)')
    if not syncs then
      return nil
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
